"""Warn of parameter elements that a repair leaves with no gradient for good."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from gradguard.checks.check import Check, CheckedStep
from gradguard.checks.measurements import Measurements
from gradguard.ops import all_finite
from gradguard.records.errors import GuardWarning
from gradguard.records.incident import Incident
from gradguard.repair.context import RunContext
from gradguard.repair.result import RepairResult
from gradguard.state.gradients import is_compacted
from gradguard.tensors import all_set, is_dense

STEPS_TO_WARN = 5
_STEPS_TO_WATCH = 200


@dataclass
class _Suspect:
    """Elements whose gradient has been zero on every step since a repair."""

    parameter: Tensor
    elements: Tensor
    place: str
    mended_steps: int = 0
    steps: int = 0


class FrozenWeights(Check):
    """`where(angle > 0, rotate(x), x)` gives a rotation that starts at zero an exact gradient: zero, for ever."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._suspects: dict[int, _Suspect] = {}
        self._reported: set[int] = set()

    def note_new_repair(self, step: CheckedStep, incident: Incident, result: RepairResult) -> None:
        with suppress(torch.OutOfMemoryError):  # a warning is not worth a step
            for parameter, spoiled in zip(step.parameters, result.first_gradients, strict=True):
                zeroed = None if id(parameter) in self._reported else _zeroed_by_the_repair(parameter, spoiled)
                if zeroed is not None and zeroed.any():
                    self._suspects.setdefault(id(parameter), _Suspect(parameter, zeroed, incident.place))

    def is_due(self, step: CheckedStep, measured: Measurements) -> bool:
        return bool(self._suspects)

    def review(self, step: CheckedStep, measured: Measurements) -> None:
        if not step.is_first_check:
            return
        with suppress(torch.OutOfMemoryError):
            for suspect in list(self._suspects.values()):
                self._follow(suspect, step.is_mended)

    def _follow(self, suspect: _Suspect, is_mended: bool) -> None:
        """Clear the elements that this step moves, and warn if the rest have stood still for long enough."""
        gradient = suspect.parameter.grad
        if gradient is not None and is_dense(gradient):
            suspect.elements &= gradient == 0
        suspect.steps += 1
        suspect.mended_steps += is_mended
        key = id(suspect.parameter)
        if not suspect.elements.any() or suspect.steps > _STEPS_TO_WATCH:
            del self._suspects[key]
        elif suspect.mended_steps >= STEPS_TO_WARN:
            del self._suspects[key]
            self._reported.add(key)
            self._warn(suspect)

    def _warn(self, frozen: _Suspect) -> None:
        named = self.context.model.named_parameters()
        name = next((name for name, parameter in named if parameter is frozen.parameter), "?")
        warnings.warn(
            f"GradGuard: {int(frozen.elements.sum())} element(s) of `{name}` had exactly zero gradient on all of "
            f"{STEPS_TO_WARN} steps repaired for {frozen.place}. The branch that your code selects there does not "
            "depend on them, so they are frozen. Give that branch their first-order term, or start them elsewhere.",
            GuardWarning,
            stacklevel=1,
        )


def _zeroed_by_the_repair(parameter: Tensor, spoiled: Tensor | None) -> Tensor | None:
    """The mask of elements whose gradient was not finite, as in `spoiled`, and now is zero."""
    if spoiled is None or parameter.grad is None or not is_dense(spoiled):
        return None
    if all_set(parameter.grad) or (not is_compacted(spoiled) and all_finite(spoiled)):
        return None
    was_bad = torch.ones_like(spoiled, dtype=torch.bool) if is_compacted(spoiled) else ~spoiled.isfinite()
    was_bad = was_bad.to(parameter.device)
    zeroed = was_bad & (parameter.grad == 0)
    # NaN also covers weights that are idle for their own reasons, as behind a dead ReLU. Those are a few among many
    # that move, and do not sit at zero.
    if not zeroed.equal(was_bad):
        zeroed &= parameter == 0
    return zeroed
