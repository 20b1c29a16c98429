"""What a singular slope comes to beside its point, where it is finite.

At the point a zero slope hides the infinite one. A small step away their product shows: for `sqrt(x * x)` it is 1 on
one side and -1 on the other, for `sign(x) * sqrt(x * x)` it is 1 on both, and for `sqrt(abs(x))` it has no bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis.graph import NodeIndex, made_since
from gradguard.diagnosis.invocation import is_pointwise
from gradguard.diagnosis.recording import Entry, Recording, Value
from gradguard.ops import all_finite
from gradguard.records.reasons import Reason
from gradguard.repair.double import widened
from gradguard.rules.immaterial import refusals
from gradguard.rules.immaterial.reevaluation import Evaluation, NotRepeatable, Subgraph, WithoutUnderflow
from gradguard.rules.immaterial.rounding import FiniteTerms, Jitter
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import floats_in

_FAR = 2.0**-12
_NEAR = 2.0**-16
"""Steps, as shares of each input. Their squares must stand well clear of float64's rounding."""
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_GROWTH = 1.25
"""A gradient that grows by more than this factor from the far step to the near one is taken to have no bound."""
_NEGLIGIBLE = 1e-3
"""The share that counts as zero, of the most that the same singular elements give to any element of a tensor."""


@dataclass(frozen=True)
class SingularSlope:
    """Elements of one gradient of a node that are not finite."""

    node: Node
    index: int
    mask: Tensor


class Beside:
    """The test beside the point, for one singular slope."""

    def __init__(
        self, slope: SingularSlope, node_index: NodeIndex, recording: Recording, request: BackwardCall
    ) -> None:
        self._slope = slope
        self._node_index = node_index
        self._recording = recording
        self._request = request

    def refusal(self) -> Reason | None:
        """Why zero cannot stand for the slope; None if it can."""
        entry = self._node_index.calls[self._slope.node].entry
        if entry is None or not entry.operands:
            return refusals.NOT_REPEATABLE
        found = None
        with self._apart():
            # A layer's output can be moved in more ways than the weights can move it, so the leaves have the last word.
            for stops_at_layers in (True, False):
                try:
                    before = Subgraph(entry.operands, entry.edits, stops_at_layers)
                    if _rests_on_an_underflow(entry, before):
                        return refusals.UNDERFLOWED
                    if not self._operand_moves(entry, before):
                        return None
                except NotRepeatable:
                    break
                with suppress(NotRepeatable):
                    found = self._compare_sides(entry, stops_at_layers)
                    if found is None:
                        return None
                if not before.stops_short:
                    break
        return found or refusals.NOT_REPEATABLE

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Keep the test apart from the real pass: its modes, its autocast, the other ranks and its random state."""
        streams = RandomStreams({self._slope.mask.device} - {torch.device("cpu")}, ())
        try:
            with _torch.without_function_modes(), _torch.without_autocast(), _torch.collectives_refused():
                yield
        finally:
            streams.restore()

    def _operand_moves(self, entry: Entry, before: Subgraph) -> bool:
        """Whether a step of the inputs takes the operand off the point.

        If not, as for a row of padding or a point's distance to itself, no slope there can matter.
        """
        return any(self._moves_while_holding(entry, before, held) for held in _ways_to_move(entry, before))

    def _moves_while_holding(self, entry: Entry, before: Subgraph, held: frozenset[Entry]) -> bool:
        """Whether the operand moves by more than its rounding, in one of the ways to move."""
        here = self._singular_operands(entry, before, held, 0)
        there = self._singular_operands(entry, before, held, _FAR)
        moves = (there - here).abs().masked_fill(there == here, 0)
        for draw in range(2):
            if (moves == 0).all():
                break
            with Jitter(_ROUNDING, draw):
                shaken = self._singular_operands(entry, before, held, _FAR)
            moves = moves.masked_fill(moves <= (shaken - there).abs(), 0)
        return not (moves == 0).all()

    def _singular_operands(self, entry: Entry, before: Subgraph, held: frozenset[Entry], step: float) -> Tensor:
        """The elements that the singular slopes are taken with respect to, or where that is unclear, all."""
        evaluation = Evaluation(before, step, has_grad=False, held=held)
        for call in before.calls:
            evaluation.run(call)
        mask = self._slope.mask
        own = self._own_operands(entry)
        values = own or [value for value in entry.operands if value.requires_grad]
        parts = []
        for value in values:
            operand = evaluation[value].detach()
            is_aligned = operand.shape == mask.shape and bool(own or is_pointwise(entry.op))
            parts.append(operand[mask.to(operand.device)] if is_aligned else operand.flatten())
        return torch.cat(parts)

    def _own_operands(self, entry: Entry) -> list[Value]:
        """The call's operands that the singular gradient goes to directly."""
        child, slot = self._slope.node.next_functions[self._slope.index]
        assert child is not None
        edge = (_torch.node_number(child), slot) if child.next_functions else None
        pairs = zip(entry.operands, entry.edges, strict=False)
        return [value for value, own in pairs if own == edge and value.requires_grad]

    def _compare_sides(self, entry: Entry, stops_at_layers: bool) -> Reason | None:
        """Run the pass up to its losses at two steps to either side of the point, and judge each leaf's gradients."""
        roots = [root for root in self._request.roots if isinstance(root, Tensor)]
        losses = [*map(self._recording.value_of, roots)]
        edits = [entry, *self._recording.edits_of(roots)]
        whole = Subgraph(losses, edits, stops_at_layers)
        whole.untangle()
        if len(roots) < len(self._request.roots) or any(value.has_unheard_maker for value in whole.inputs):
            raise NotRepeatable

        for held in _ways_to_move(entry, whole):
            points = (Evaluation(whole, step, has_grad=True, held=held) for step in (_FAR, -_FAR, _NEAR, -_NEAR))
            sides = [self._contribution(entry, whole, losses, evaluation) for evaluation in points]
            if not all(sides):
                return refusals.ONE_SIDED
            for gradients in zip(*sides, strict=True):
                if refusal := _judge(*gradients):
                    return refusal
        return None

    def _contribution(self, entry: Entry, whole: Subgraph, losses: list[Value], evaluation: Evaluation) -> list[Tensor]:
        """What the singular elements alone add to each leaf's gradient. Empty if the loss is not finite there."""
        for call in whole.calls:
            first_node = _torch.next_node_number()
            results = evaluation.run(call)
            if call is entry:
                edited = [_torch.base_of(evaluation[value]) for value in entry.operands]
                counterpart = self._counterpart_among(_nodes_behind(floats_in([*results, *edited]), first_node))
        roots = tuple(evaluation[loss] for loss in losses)
        if not all_finite(roots):
            return []

        index = self._slope.index
        child, slot = counterpart.next_functions[index]
        if child is None or not all(root.requires_grad for root in roots):
            raise NotRepeatable
        operand = GradientEdge(child, slot)
        # A hook gets this node's gradient alone. The operand's own would include that of its other uses.
        sent: list[Tensor | None] = []
        counterpart.register_hook(lambda gradients, _: sent.append(gradients[index]))
        seeds = tuple(None if seed is None else widened(seed) for seed in self._request.seeds)
        with FiniteTerms():
            _gradients(roots, seeds, (operand,))
            if not sent or sent[0] is None:
                raise NotRepeatable
            singular = sent[0] * self._slope.mask.to(sent[0].device)
            gradients = _gradients((operand,), (singular,), tuple(evaluation.leaves))
        pairs = zip(evaluation.leaves, gradients, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient.to_dense() for leaf, gradient in pairs]

    def _counterpart_among(self, copies: list[Node]) -> Node:
        """The node that stands where the singular one does, among those that the same call has made."""
        node = self._slope.node
        calls = self._node_index.calls
        call = calls[node]
        real = [other for other, maker in calls.items() if maker is call and other.name() == node.name()]
        candidates = [copy for copy in copies if copy.name() == node.name()]
        if len(real) != len(candidates):
            raise NotRepeatable
        position = sorted(real, key=_torch.node_number).index(node)
        return sorted(candidates, key=_torch.node_number)[position]


def _rests_on_an_underflow(entry: Entry, before: Subgraph) -> bool:
    """Whether a number too small for float64 would show in the result, as in the 300th root of a long product."""
    if entry.op.rstrip("_") == "sqrt":  # the commonest, and the root of such a number is still negligible
        return False
    lifted = WithoutUnderflow(before)
    for call in before.calls:
        lifted.run(call)
    if not lifted.met_an_underflow:
        return False
    plain = Evaluation(before, 0, has_grad=False)
    for call in before.calls:
        plain.run(call)
    pairs = zip(floats_in(lifted.run(entry)), floats_in(plain.run(entry)), strict=True)
    return any(((first - second).abs() > torch.finfo(torch.float32).tiny).any() for first, second in pairs)


def _ways_to_move(entry: Entry, subgraph: Subgraph) -> list[frozenset[Entry]]:
    """The sets of calls to hold: none, as the values move, and where that may differ, as autograd takes them to."""
    held = subgraph.calls_that_may_hold_back(entry)
    return [frozenset(), held] if held else [frozenset()]


def _nodes_behind(outputs: list[Tensor], first_node: int) -> list[Node]:
    """The nodes that lead to these outputs, and were made since the one with this number."""
    is_new = made_since(first_node)
    found: dict[Node, None] = {}
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and is_new(node):
            found[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(found)


def _gradients(roots: tuple[object, ...], seeds: tuple[Tensor | None, ...], inputs: tuple[object, ...]) -> list[Tensor]:
    return BackwardCall(roots, seeds, True, False, inputs, True, False).run()


def _judge(far_above: Tensor, far_below: Tensor, above: Tensor, below: Tensor) -> Reason | None:
    """Refuse unless zero lies between the limits of one leaf's gradient from the two sides.

    What shrinks with the step is no part of a limit.
    """
    if not above.numel():
        return None
    sides = torch.stack([far_above, far_below, above, below])
    if sides.is_complex():
        sides = torch.view_as_real(sides)
    far_above, far_below, above, below = sides

    size = above.abs().maximum(below.abs())
    far_size = far_above.abs().maximum(far_below.abs())
    floor = max(_NEGLIGIBLE * float(size.max()), torch.finfo(torch.float32).tiny)
    if (size > _GROWTH * far_size + floor).any():
        return refusals.UNBOUNDED

    agree = (above.sign() == below.sign()) & (above.abs().minimum(below.abs()) > floor)
    persist = 2 * (above + below).abs() > (far_above + far_below).abs()
    return refusals.NONZERO_LIMIT if (agree & persist).any() else None
