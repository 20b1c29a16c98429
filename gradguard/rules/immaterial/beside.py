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
from gradguard.repair.double import widened
from gradguard.rules.immaterial.reevaluation import Evaluation, Excerpt, NotRepeatable, WithoutUnderflow
from gradguard.rules.immaterial.rounding import FiniteTerms, Jitter
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import floats_in

_FAR = 2.0**-12
_NEAR = 2.0**-16
"""Steps, as shares of each input. Their squares must stand well clear of float64's rounding."""
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_GROWTH = 1.25
_NEGLIGIBLE = 1e-3
"""Of what the same singular elements give to the rest of a tensor."""

_AGREES = "the slope is undefined at the point, but the gradients on both sides of it agree on a value other than zero"
_UNBOUNDED = "a zero slope hides an infinite one: the gradient grows without bound towards the point"
_ONE_SIDED = "a zero slope hides an infinite one, and the loss is not defined on both sides of the point"
_UNDERFLOWED = "the operand is on the singular point only because it has underflowed, as it does in float64 too"
_UNTESTED = "the slope cannot be tested beside its point, since some code on the way cannot be run again"


@dataclass(frozen=True)
class Singularity:
    """Elements of one gradient of a node that are not finite."""

    node: Node
    index: int
    mask: Tensor


class Beside:
    def __init__(
        self, singularity: Singularity, node_index: NodeIndex, recording: Recording, request: BackwardCall
    ) -> None:
        self._singularity = singularity
        self._node_index = node_index
        self._recording = recording
        self._request = request

    def objection(self) -> str | None:
        """Why zero cannot stand for the slope; None if it can."""
        entry = self._node_index.calls[self._singularity.node].entry
        if entry is None or not entry.operands:
            return _UNTESTED
        found = None
        with self._apart():
            # A layer's output can be moved in more ways than the weights can move it, so the leaves have the last word.
            for stops_at_layers in (True, False):
                try:
                    before = Excerpt(entry.operands, entry.edits, stops_at_layers)
                    if _rests_on_an_underflow(entry, before):
                        return _UNDERFLOWED
                    if not self._operand_moves(entry, before):
                        return None
                except NotRepeatable:
                    break
                with suppress(NotRepeatable):
                    if (found := self._compare_sides(entry, stops_at_layers)) is None:
                        return None
                if not before.stops_short:
                    break
        return found or _UNTESTED

    @contextmanager
    def _apart(self) -> Iterator[None]:
        streams = RandomStreams({self._singularity.mask.device} - {torch.device("cpu")}, ())
        try:
            with _torch.without_function_modes(), _torch.without_autocast(), _torch.collectives_refused():
                yield
        finally:
            streams.restore()

    def _operand_moves(self, entry: Entry, before: Excerpt) -> bool:
        """If not, as for a row of padding or a point's distance to itself, no slope there can matter."""
        return any(self._moves_while_holding(entry, before, held) for held in _ways_to_move(entry, before))

    def _moves_while_holding(self, entry: Entry, before: Excerpt, held: frozenset[Entry]) -> bool:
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

    def _singular_operands(self, entry: Entry, before: Excerpt, held: frozenset[Entry], step: float) -> Tensor:
        """The elements that the singular slopes are taken with respect to, or where that is unclear, all."""
        evaluation = Evaluation(before, step, has_grad=False, held=held)
        for each in before.calls:
            evaluation.run(each)
        mask = self._singularity.mask
        own = self._own_operands(entry)
        parts = []
        for value in own or [each for each in entry.operands if each.requires_grad]:
            operand = evaluation[value].detach()
            is_aligned = operand.shape == mask.shape and bool(own or is_pointwise(entry.op))
            parts.append(operand[mask.to(operand.device)] if is_aligned else operand.flatten())
        return torch.cat(parts)

    def _own_operands(self, entry: Entry) -> list[Value]:
        """Those that the singular gradient goes to directly."""
        child, slot = self._singularity.node.next_functions[self._singularity.index]
        assert child is not None
        edge = (_torch.node_number(child), slot) if child.next_functions else None
        pairs = zip(entry.operands, entry.edges, strict=False)
        return [value for value, own in pairs if own == edge and value.requires_grad]

    def _compare_sides(self, entry: Entry, stops_at_layers: bool) -> str | None:
        roots = [each for each in self._request.roots if isinstance(each, Tensor)]
        losses = [*map(self._recording.value_of, roots)]
        edits = [entry, *self._recording.edits_of(roots)]
        whole = Excerpt(losses, edits, stops_at_layers)
        whole.untangle()
        if len(roots) < len(self._request.roots) or any(each.has_unheard_maker for each in whole.inputs):
            raise NotRepeatable
        for held in _ways_to_move(entry, whole):
            points = (Evaluation(whole, step, has_grad=True, held=held) for step in (_FAR, -_FAR, _NEAR, -_NEAR))
            sides = [self._contribution(entry, whole, losses, evaluation) for evaluation in points]
            if not all(sides):
                return _ONE_SIDED
            if objection := next(filter(None, (_judge(*gradients) for gradients in zip(*sides, strict=True))), None):
                return objection
        return None

    def _contribution(self, entry: Entry, whole: Excerpt, losses: list[Value], evaluation: Evaluation) -> list[Tensor]:
        """What the singular elements alone add to each leaf's gradient. Empty if the loss is not finite there."""
        for each in whole.calls:
            first_node = _torch.next_node_number()
            results = evaluation.run(each)
            if each is entry:
                edited = [_torch.base_of(evaluation[value]) for value in entry.operands]
                twin = self._twin_among(_nodes_behind(floats_in([*results, *edited]), first_node))
        roots = tuple(evaluation[each] for each in losses)
        if not all_finite(roots):
            return []
        index = self._singularity.index
        child, slot = twin.next_functions[index]
        if child is None or not all(each.requires_grad for each in roots):
            raise NotRepeatable
        operand = GradientEdge(child, slot)
        sent: list[Tensor | None] = []
        twin.register_hook(lambda gradients, _: sent.append(gradients[index]))
        seeds = tuple(None if each is None else widened(each) for each in self._request.seeds)
        with FiniteTerms():
            _gradients(roots, seeds, (operand,))
            if not sent or sent[0] is None:
                raise NotRepeatable
            singular = sent[0] * self._singularity.mask.to(sent[0].device)
            gradients = _gradients((operand,), (singular,), tuple(evaluation.leaves))
        pairs = zip(evaluation.leaves, gradients, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient.to_dense() for leaf, gradient in pairs]

    def _twin_among(self, copies: list[Node]) -> Node:
        """The node that stands where the singular one does, among those that the same call has made."""
        node = self._singularity.node
        call = self._node_index.calls[node]
        real = [each for each, maker in self._node_index.calls.items() if maker is call and each.name() == node.name()]
        twins = [each for each in copies if each.name() == node.name()]
        if len(real) != len(twins):
            raise NotRepeatable
        return sorted(twins, key=_torch.node_number)[sorted(real, key=_torch.node_number).index(node)]


def _rests_on_an_underflow(entry: Entry, before: Excerpt) -> bool:
    """Whether a number too small for float64 would show in the result, as in the 300th root of a long product."""
    if entry.op.rstrip("_") == "sqrt":  # the commonest, and the root of such a number is still negligible
        return False
    lifted = WithoutUnderflow(before)
    for each in before.calls:
        lifted.run(each)
    if not lifted.met_an_underflow:
        return False
    plain = Evaluation(before, 0, has_grad=False)
    for each in before.calls:
        plain.run(each)
    pairs = zip(floats_in(lifted.run(entry)), floats_in(plain.run(entry)), strict=True)
    return any(((first - second).abs() > torch.finfo(torch.float32).tiny).any() for first, second in pairs)


def _ways_to_move(entry: Entry, excerpt: Excerpt) -> list[frozenset[Entry]]:
    """As the values move, and where that may differ, as autograd takes them to. Each is the calls to hold."""
    held = excerpt.calls_that_may_hold_back(entry)
    return [frozenset(), held] if held else [frozenset()]


def _nodes_behind(outputs: list[Tensor], first_node: int) -> list[Node]:
    is_new = made_since(first_node)
    found: dict[Node, None] = {}
    pending = [each.grad_fn for each in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and is_new(node):
            found[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(found)


def _gradients(roots: tuple[object, ...], seeds: tuple[Tensor | None, ...], inputs: tuple[object, ...]) -> list[Tensor]:
    return BackwardCall(roots, seeds, True, False, inputs, True, False).run()


def _judge(far_above: Tensor, far_below: Tensor, above: Tensor, below: Tensor) -> str | None:
    """Zero must lie between the limits from the two sides. What shrinks with the step is no part of a limit."""
    if not above.numel():
        return None
    sides = torch.stack([far_above, far_below, above, below])
    far_above, far_below, above, below = torch.view_as_real(sides) if sides.is_complex() else sides
    size = above.abs().maximum(below.abs())
    floor = max(_NEGLIGIBLE * float(size.max()), torch.finfo(torch.float32).tiny)
    if (size > _GROWTH * far_above.abs().maximum(far_below.abs()) + floor).any():
        return _UNBOUNDED
    agree = (above.sign() == below.sign()) & (above.abs().minimum(below.abs()) > floor)
    persist = 2 * (above + below).abs() > (far_above + far_below).abs()
    return _AGREES if (agree & persist).any() else None
