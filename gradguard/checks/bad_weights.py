"""Notice weights and optimizer state that earlier steps have left non-finite. Only an audit scans those."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard._torch import local_part
from gradguard.checks.check import Check, CheckedStep, Problem
from gradguard.checks.measurements import Measurements
from gradguard.checks.scan import LEAST_HUGE, are_finite
from gradguard.ops.magnitude import scan_with_sizes
from gradguard.ranks import pooled
from gradguard.records.errors import warn_of
from gradguard.records.incident import OPTIMIZER_STATE, WEIGHTS, Incident
from gradguard.records.reasons import Reason
from gradguard.repair.context import RunContext
from gradguard.repair.result import RepairResult
from gradguard.state.gradients import gradients_of
from gradguard.tensors import flattened

_STEPS_BETWEEN_AUDITS = 100
_LEFT_SO = Reason("earlier_weights", "an earlier step left them so")
_OVERFLOWED = Reason(
    "optimizer_overflow",
    "a huge but finite gradient can overflow it, and the parameters that it belongs to stop learning",
)


class BadWeights(Check):
    """What was there at the first look is the user's own: a CRF's infinities, or a NaN that does no harm."""

    is_ever_due = False  # an audit is never routine

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._next_audit = 0
        self._observed: set[str] = set()
        """Damage that the run has gone on with, and that is not reported again."""
        self._own_infinities: dict[str, int] | None = None
        """How many each weight may hold. None until the first look."""
        self._own_nans: dict[str, int] = {}  # as `torch.empty` may leave in a weight that nothing reads
        self._norms_at_audits = deque[float](maxlen=3)

    def begins_an_audit(self, number: int, snapshot_is_due: bool) -> bool:
        """Whether this step is to scan the weights and the optimizer state. A snapshot must be of good ones."""
        if number < self._next_audit and not (snapshot_is_due and not self._observed):
            return False
        # The second step too: an optimizer that cannot work with its weights ruins them in its first update.
        self._next_audit = number + (_STEPS_BETWEEN_AUDITS if self._next_audit else 1)
        return True

    def note_audit(self, weight_norms: list[float], is_clean: bool) -> None:
        self._norms_at_audits.append(_size_of(weight_norms))
        if is_clean and self._own_infinities is None:
            self._own_infinities = {}

    def notice(self, step: CheckedStep, measured: Measurements) -> tuple[str, ...]:
        if measured.is_audit and measured.saw_huge_values:
            return self._own_damage(step.loop.optimizers())
        return ()

    def review(self, step: CheckedStep, measured: Measurements) -> Problem | None:
        return self.problem_with(measured.damage)

    def problem_with(self, damage: tuple[str, ...]) -> Problem | None:
        """None if there is no damage, or none that has not been observed before."""
        if self._observed.issuperset(damage):
            return None
        return Problem(damage, RepairResult(_LEFT_SO if WEIGHTS in damage else _OVERFLOWED))

    def note_decision(self, incident: Incident) -> None:
        if incident.action == "observed":
            self._observed.update(incident.symptoms)

    def damage(self, optimizers: list[Optimizer]) -> tuple[str, ...]:
        """The symptoms in the weights and in these optimizers' state, on any rank. A collective."""
        try:
            own = self._own_damage(optimizers)
        except Exception as error:
            warn_of(repr(error))
            own = ()
        return pooled(self.context.ranks.gather(own))

    def growth(self) -> float:
        """By what factor the weights' norm exceeds that of the latest audits."""
        _, norms = scan_with_sizes([*self.weights().values()])
        size = _size_of(norms)
        return size / min(self._norms_at_audits, default=size)

    def weights(self) -> dict[str, Tensor]:
        """This rank's part of each, by name."""
        named = self.context.model.named_parameters()
        return {name: local_part(weight) for name, weight in named if not nn.parameter.is_lazy(weight)}

    def _own_damage(self, optimizers: list[Optimizer]) -> tuple[str, ...]:
        found = []
        if self._has_bad_weights():
            found.append(WEIGHTS)
        if not are_finite(state_of(optimizers)):
            found.append(OPTIMIZER_STATE)
        return tuple(found)

    def _has_bad_weights(self) -> bool:
        weights = self.weights()
        spoiled = {}
        if not are_finite(weights.values()):
            spoiled = {name: weight.cpu() for name, weight in weights.items() if not are_finite([weight])}

        if self._own_infinities is None:
            self._own_infinities = {name: int(weight.isinf().sum()) for name, weight in spoiled.items()}
            gradients = gradients_of([*self.context.model.parameters()])
            if gradients and are_finite(map(local_part, gradients)):
                self._own_nans = {name: int(weight.isnan().sum()) for name, weight in spoiled.items()}
        for name, weight in spoiled.items():
            if _is_masked(weight, weights[name].grad):
                self._own_infinities[name] = int(weight.isinf().sum())

        infinities = self._own_infinities
        return any(
            weight.isnan().sum() > self._own_nans.get(name, 0) or weight.isinf().sum() > infinities.get(name, 0)
            for name, weight in spoiled.items()
        )


def state_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """This rank's part of each tensor that they keep."""
    values = flattened([dict(state) for optimizer in optimizers for state in optimizer.state.values()])
    return [local_part(value) for value in values if isinstance(value, Tensor)]


def _is_masked(weight: Tensor, gradient: Tensor | None) -> bool:
    """Whether the user has set some of it to -inf, as to prune a choice. An overflow comes with other huge values."""
    if weight.is_complex() or torch.finfo(weight.dtype).max < LEAST_HUGE:
        return False
    rest = weight.detach()[~weight.isneginf()]
    return bool(rest.numel()) and scan_with_sizes([rest, gradient])[0]


def _size_of(norms: list[float]) -> float:
    """The norm of all finite ones, and at least 1, since weights that start near zero grow by any factor."""
    return max(math.hypot(*filter(math.isfinite, norms)), 1.0)
