"""Evaluate recorded calls again, on copies, in float64, at a point a small step from the real one.

No hook and no `autograd.Function` of the user's runs, and nothing of the real pass is written to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.recording import Entry, Value
from gradguard.diagnosis.underflows import is_truly_nonzero
from gradguard.repair.double import widened
from gradguard.tensors import Noise, flattened, floats_in, in_double, is_dense_float, mapped

_NARROWING = frozenset({"float", "half", "bfloat16"})


class NotRepeatable(Exception):
    """Some call that is needed was not heard or is the user's own, or an operand of it is gone."""


class Subgraph:
    """The calls that some values depend on, and the inputs at which those begin."""

    def __init__(self, values: list[Value], edits: list[Entry], stops_at_layers: bool) -> None:
        """Gather the calls behind these values and these edits in place. Raises `NotRepeatable`.

        Args:
            stops_at_layers: Begin at the nearest values that the recording has kept, and not as early as it can.
        """
        self._stops_at_layers = stops_at_layers
        self._computed: set[Value] = set()
        """Values that may not be inputs, although they are at hand."""
        self._calls: set[Entry] = set()
        self.inputs: set[Value] = set()
        self._add(values, edits)

    def untangle(self) -> None:
        """Begin early enough that no input is computed from anything else in the subgraph.

        Inputs are moved apart from each other, which would lose a tie such as that of `x.sign()` to `layer(x)`.
        """
        while dependent := self._dependent_inputs():
            self._computed |= dependent
            self.inputs -= dependent
            self._add(dependent, [])

    @property
    def calls(self) -> list[Entry]:
        """In the order in which they ran."""
        return sorted(self._calls, key=lambda entry: entry.order)

    @property
    def stops_short(self) -> bool:
        """Whether some input could be computed from earlier ones."""
        return any(value.maker is not None and value.maker.function is not None for value in self.inputs)

    def calls_that_may_hold_back(self, call: Entry) -> frozenset[Entry]:
        """The calls in which a detached value may keep this one's operands still, as `x + (x.round() - x).detach()`.

        Those beside it count too, since they may quantize the same value again. Those that use its result do not.
        """
        users = {call}
        for entry in self.calls:
            if not users.isdisjoint(_sources_of(entry)):
                users.add(entry)
        mixed = frozenset(filter(_mixes_in_a_detached_value, self._calls - users))
        return mixed if any(entry.order < call.order for entry in mixed) else frozenset()

    def _add(self, values: Iterable[Value], edits: list[Entry]) -> None:
        pending = [*edits, *self._makers_needed_for(values)]
        while pending:
            entry = pending.pop()
            if entry.function is None:
                raise NotRepeatable
            if entry not in self._calls:
                self._calls.add(entry)
                pending += [*entry.edits, *self._makers_needed_for(entry.operands)]

    def _makers_needed_for(self, values: Iterable[Value]) -> list[Entry]:
        """Take as inputs those of the values that can be, and return the calls that made the others."""
        makers = []
        for value in values:
            maker = value.maker
            may_be_input = maker is None or maker.function is None or self._stops_at_layers
            if may_be_input and value.is_at_hand and value not in self._computed:
                self.inputs.add(value)
            elif maker is None:
                raise NotRepeatable
            else:
                makers.append(maker)
        return makers

    def _dependent_inputs(self) -> set[Value]:
        """The inputs that were computed from another input, or from a call of the subgraph."""
        earlier: set[Entry] = set()
        pending = [value.maker for value in self.inputs if value.maker is not None]
        while pending:
            entry = pending.pop()
            if entry not in earlier:
                earlier.add(entry)
                pending += _sources_of(entry)

        moved = {value for value in self.inputs if value.requires_grad}
        dependent = set(self._calls)
        for entry in sorted(earlier, key=lambda entry: entry.order):
            if not moved.isdisjoint(entry.operands) or not dependent.isdisjoint(_sources_of(entry)):
                dependent.add(entry)
        return {value for value in self.inputs if value.maker in dependent}


def _mixes_in_a_detached_value(entry: Entry) -> bool:
    moving = [operand for operand in entry.operands if operand.moves]
    return entry.has_grad and len(moving) > 1 and any(operand.is_detached for operand in moving)


def _sources_of(entry: Entry) -> list[Entry]:
    """The calls that made or edited this one's operands."""
    return [*entry.edits, *(operand.maker for operand in entry.operands if operand.maker is not None)]


class Evaluation:
    """A subgraph's values at one point. `step` is a share of each input's size, along one fixed random direction.

    The `held` calls get their detached operands as they are at the real point, which is how autograd sees them.
    """

    def __init__(self, subgraph: Subgraph, step: float, has_grad: bool, held: frozenset[Entry] = frozenset()) -> None:
        self._has_grad = has_grad or bool(held)
        self._held = held
        self._at_the_point = Evaluation(subgraph, 0, has_grad=False) if held else None
        self._results: dict[Entry, list[Any]] = {}
        self._inputs: dict[Value, Tensor] = {}
        self.leaves: list[Tensor] = []
        """The tensors to differentiate by, in the same order at each point."""
        for value in sorted(subgraph.inputs, key=lambda value: (value.seed, id(value))):
            self._inputs[value] = self._moved(value, step)

    def __getitem__(self, value: Value) -> Tensor:
        if value in self._inputs:
            return self._inputs[value]
        assert value.maker is not None
        return self._results[value.maker][value.index]

    def run(self, entry: Entry) -> list[Any]:
        """Run one call at this point, and return its results. Calls must come in the subgraph's order."""
        function = Tensor.double if entry.op in _NARROWING else entry.function
        assert function is not None
        is_held = entry in self._held and any(self[operand].requires_grad for operand in entry.operands)
        args, kwargs = mapped(self._held_argument if is_held else self._argument, entry.arguments)
        if is_held and entry.op.endswith(("_", "setitem")):
            target = self[entry.operands[0]]
            if not target.requires_grad:  # a held argument is a copy, and the edit must reach the tensor itself
                args = (target.copy_(args[0]), *args[1:])
        if self._at_the_point is not None:
            self._at_the_point.run(entry)
        if entry.streams is not None:
            entry.streams.restore()
        with torch.set_grad_enabled(self._has_grad and entry.has_grad):
            results = self._results_of(entry.op, function, args, kwargs)
        if entry.op == "requires_grad_" and results[0].requires_grad and results[0].is_leaf:
            self.leaves.append(results[0])
        self._results[entry] = results
        return results

    def _results_of(self, op: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return flattened(function(*args, **kwargs))

    def _argument(self, argument: Any) -> Any:
        return self[argument] if isinstance(argument, Value) else in_double(argument)

    def _held_argument(self, argument: Any) -> Any:
        """An argument of a held call: a detached value as it is at the real point, and any other as it is here."""
        if not (isinstance(argument, Value) and argument.is_detached) or self[argument].requires_grad:
            return self._argument(argument)
        assert self._at_the_point is not None
        return self._at_the_point[argument].clone()

    def _moved(self, value: Value, step: float) -> Tensor:
        """A float64 copy of an input, moved by the step if it has a gradient."""
        assert value.kept is not None
        copy = widened(value.kept).clone()
        if not (value.requires_grad and is_dense_float(copy)):
            return copy
        if step and copy.numel():
            copy += step * _direction(copy, value.seed)
        if not self._has_grad:
            return copy
        self.leaves.append(copy.requires_grad_())
        with torch.enable_grad():
            return copy.clone()  # which a call may edit in place


class WithoutUnderflow(Evaluation):
    """The values at the real point, with the least normal number for each that is smaller but not truly zero."""

    def __init__(self, subgraph: Subgraph) -> None:
        super().__init__(subgraph, 0, has_grad=False)
        self.met_an_underflow = False

    def _results_of(self, op: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        before = args
        if op.endswith("_") and is_dense_float(args[0]):  # it is about to be overwritten
            before = (args[0].clone(), *args[1:])
        results = flattened(function(*args, **kwargs))
        for result in floats_in(results):
            least = torch.finfo(result.dtype).tiny
            is_tiny = result.abs() < least
            is_lost = is_tiny & ((result != 0) | is_truly_nonzero(op, function, before, kwargs, result))
            if is_lost.any():
                self.met_an_underflow = True
                result.masked_fill_(is_lost, least)
        return results


def _direction(tensor: Tensor, seed: int) -> Tensor:
    """A random direction, with each element's own size. A zero has none, and takes the tensor's mean size."""
    if tensor.is_complex():
        return torch.view_as_complex(_direction(torch.view_as_real(tensor.resolve_conj()).contiguous(), seed))
    sizes = tensor.abs().nan_to_num_(0, 0, 0)
    usual = float(sizes.mean()) or 1.0
    return sizes.masked_fill_(sizes == 0, usual) * Noise(seed).signed_like(tensor)
