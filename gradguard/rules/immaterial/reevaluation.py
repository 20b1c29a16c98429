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


class Excerpt:
    """The calls that some values depend on, and the inputs at which those begin."""

    def __init__(self, values: list[Value], edits: list[Entry], stops_at_layers: bool) -> None:
        self._stops_at_layers = stops_at_layers
        self._computed: set[Value] = set()
        self._calls: set[Entry] = set()
        self.inputs: set[Value] = set()
        self._add(values, edits)

    def untangle(self) -> None:
        """Begin early enough that no input is computed from anything else in the excerpt.

        Inputs are moved apart from each other, which would lose a tie such as that of `x.sign()` to `layer(x)`.
        """
        while dependent := self._dependent_inputs():
            self._computed |= dependent
            self.inputs -= dependent
            self._add(dependent, [])

    @property
    def calls(self) -> list[Entry]:
        return sorted(self._calls, key=lambda entry: entry.order)

    @property
    def stops_short(self) -> bool:
        """Whether some input could be computed from earlier ones."""
        return any(each.maker is not None and each.maker.function is not None for each in self.inputs)

    def calls_that_may_hold_back(self, call: Entry) -> frozenset[Entry]:
        """Those in which a detached value may keep this call's operands still, as in `x + (x.round() - x).detach()`.

        Those beside it count too, since they may quantize the same value again. Those that use its result do not.
        """
        users = {call}
        for entry in self.calls:
            if not users.isdisjoint(_sources_of(entry)):
                users.add(entry)
        mixed = frozenset(filter(_mixes_in_a_detached_value, self._calls - users))
        return mixed if any(each.order < call.order for each in mixed) else frozenset()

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
        earlier: set[Entry] = set()
        pending = [each.maker for each in self.inputs if each.maker is not None]
        while pending:
            if (entry := pending.pop()) not in earlier:
                earlier.add(entry)
                pending += _sources_of(entry)
        moved = {each for each in self.inputs if each.requires_grad}
        dependent = set(self._calls)
        for entry in sorted(earlier, key=lambda entry: entry.order):
            if not (moved.isdisjoint(entry.operands) and dependent.isdisjoint(_sources_of(entry))):
                dependent.add(entry)
        return {each for each in self.inputs if each.maker in dependent}


def _mixes_in_a_detached_value(entry: Entry) -> bool:
    moving = [each for each in entry.operands if each.moves]
    return entry.has_grad and len(moving) > 1 and any(each.is_detached for each in moving)


def _sources_of(entry: Entry) -> list[Entry]:
    return [*entry.edits, *(each.maker for each in entry.operands if each.maker is not None)]


class Evaluation:
    """An excerpt's values at one point. `step` is a share of each input's size, along one fixed random direction.

    The `held` calls get their detached operands as they are at the real point, which is how autograd sees them.
    """

    def __init__(self, excerpt: Excerpt, step: float, has_grad: bool, held: frozenset[Entry] = frozenset()) -> None:
        self._has_grad = has_grad or bool(held)
        self._held = held
        self._at_the_point = Evaluation(excerpt, 0, has_grad=False) if held else None
        self._results: dict[Entry, list[Any]] = {}
        self._inputs: dict[Value, Tensor] = {}
        self.leaves: list[Tensor] = []
        """In the same order at each point."""
        for value in sorted(excerpt.inputs, key=lambda value: (value.seed, id(value))):
            self._inputs[value] = self._moved(value, step)

    def __getitem__(self, value: Value) -> Tensor:
        if value in self._inputs:
            return self._inputs[value]
        assert value.maker is not None
        return self._results[value.maker][value.index]

    def run(self, entry: Entry) -> list[Any]:
        """Call in the excerpt's order. Returns the results."""
        function = Tensor.double if entry.op in _NARROWING else entry.function
        assert function is not None
        is_held = entry in self._held and any(self[each].requires_grad for each in entry.operands)
        args, kwargs = mapped(self._held_argument if is_held else self._argument, entry.arguments)
        if is_held and entry.op.endswith(("_", "setitem")) and not (target := self[entry.operands[0]]).requires_grad:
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
        if not (isinstance(argument, Value) and argument.is_detached) or self[argument].requires_grad:
            return self._argument(argument)
        assert self._at_the_point is not None
        return self._at_the_point[argument].clone()

    def _moved(self, value: Value, step: float) -> Tensor:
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
    """At the real point, with the least normal number for each result that is smaller but not truly zero."""

    def __init__(self, excerpt: Excerpt) -> None:
        super().__init__(excerpt, 0, has_grad=False)
        self.met_an_underflow = False

    def _results_of(self, op: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        before = (args[0].clone(), *args[1:]) if op.endswith("_") and is_dense_float(args[0]) else args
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
    """Of each element's own size. A zero has none, and takes that of its neighbours."""
    if tensor.is_complex():
        return torch.view_as_complex(_direction(torch.view_as_real(tensor.resolve_conj()).contiguous(), seed))
    sizes = tensor.abs().nan_to_num_(0, 0, 0)
    usual = float(sizes.mean()) or 1.0
    return sizes.masked_fill_(sizes == 0, usual) * Noise(seed).signed_like(tensor)
