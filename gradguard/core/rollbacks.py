"""Keep snapshots of a run's good state, and go back to one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from gradguard.core.history import History
from gradguard.core.recent_steps import RecentSteps
from gradguard.diagnosis.growth import may_be_diverging
from gradguard.records.errors import warn_of
from gradguard.records.incident import Incident
from gradguard.records.reasons import Reason
from gradguard.repair.context import RunContext
from gradguard.state.host_copy import HostCopy
from gradguard.state.rates import factor_of, set_factor

if TYPE_CHECKING:
    from gradguard.core.step import Step

_RESTORED = Reason("restored", "the state from before step {step} is restored")
_TOO_LATE = Reason("no_earlier_snapshot", "(no snapshot is from before the onset)")
_LOWERED = Reason("lowered_rate", "updates now use {factor:.3g} times the scheduled rate")
_USED_UP = Reason("rollbacks_used_up", "all {count} rollbacks are used up")


@dataclass(frozen=True)
class _Kept:
    step: int
    state: HostCopy


class Rollbacks:
    """All ranks hold snapshots of the same steps."""

    def __init__(self, context: RunContext, history: History, recent_steps: RecentSteps) -> None:
        self._context = context
        self._history = history
        self._recent_steps = recent_steps
        policy = context.policy
        self._policy = policy.rollback
        every_actions = [policy.actions, *(override.actions or () for override in policy.modules.values())]
        self._is_enabled = any("rollback" in actions for actions in every_actions)

        self._snapshots: list[_Kept] = []
        self._next_at = 0
        self._spent = 0
        self._last: tuple[int, int] | None = None
        """When the last rollback happened, and the step that it went back to."""

    @property
    def is_empty(self) -> bool:
        return not self._snapshots

    @property
    def has_some_left(self) -> bool:
        return self._spent < self._policy.max_rollbacks

    @property
    def used_up(self) -> Reason:
        return _USED_UP.format(count=self._policy.max_rollbacks)

    def spend_one(self) -> None:
        self._spent += 1

    def wants_snapshot(self, number: int) -> bool:
        return self._is_enabled and number >= self._next_at

    def take_snapshot(self, step: Step) -> None:
        """Take one if it is due, before the optimizer steps, of weights that an audit has passed. A collective."""
        if not self.wants_snapshot(step.number):
            return
        loop = step.loop
        self._next_at = (step.number // self._policy.every_n_steps + 1) * self._policy.every_n_steps
        if self._snapshots and self._suspects_growth(loop.optimizers()):
            return  # or it might push out the last one from before the onset
        del self._snapshots[: max(len(self._snapshots) + 1 - self._policy.keep, 0)]  # first, to bound the memory
        earlier = len(self._snapshots)

        def add() -> None:
            others = [*loop.companions(), *filter(None, [loop.scaler])]
            with step.start.unedited():
                state = HostCopy(self._context.model, step.start, step.attributes, loop.optimizers(), others)
            self._snapshots.append(_Kept(step.number, state))

        if error := self._context.ranks.attempt(add):
            del self._snapshots[earlier:]
            warn_of(f"no snapshot was taken {error}")

    def roll_back(self, incident: Incident, optimizers: list[Optimizer]) -> Incident:
        """Restore a snapshot and lower the learning rate. With no rollbacks left, the run halts on the snapshot."""
        goes_on = self.has_some_left
        lowering = self._policy.lr_factor if goes_on else 1.0
        factors = (factor_of(optimizer, self._history.lr_factor) for optimizer in optimizers)
        factor = lowering * min(factors, default=1.0)

        restored = self._restore(incident.step, incident.onset)
        self._recent_steps.forget_from(restored)
        self._history.lr_factor = factor
        if factor != 1:
            for optimizer in optimizers:
                set_factor(optimizer, factor)

        incident = incident.with_reason(_RESTORED.format(step=restored))
        is_too_late = incident.onset is not None and restored > incident.onset
        if is_too_late:
            incident = incident.with_reason(_TOO_LATE, joint=" ")
        if not goes_on:
            halt = replace(incident, action="halted", left_bad_weights=is_too_late)
            return halt.with_reason(self.used_up, joint=", but ")
        return incident if lowering == 1 else incident.with_reason(_LOWERED.format(factor=factor), joint=", and ")

    def _restore(self, number: int, onset: int | None) -> int:
        """Go back to before the onset, and further than last time if the failure has returned soon.

        Returns the step gone back to.
        """
        if onset is not None:
            self._drop_from(onset + 1)
        if self._last is not None:
            happened_at, went_back_to = self._last
            if number - happened_at <= 2 * self._policy.every_n_steps:
                self._drop_from(went_back_to)
        snapshot = self._snapshots[-1]
        snapshot.state.restore()
        self._last = number, snapshot.step
        self._next_at = number + self._policy.every_n_steps
        self.spend_one()
        return snapshot.step

    def _drop_from(self, number: int) -> None:
        """Drop the snapshots of this step and later ones, but keep the oldest."""
        self._snapshots = [kept for kept in self._snapshots if kept.step < number] or self._snapshots[:1]

    def _suspects_growth(self, optimizers: list[Optimizer]) -> bool:
        own = any(may_be_diverging(self._recent_steps.points(optimizer)) for optimizer in optimizers)
        return any(self._context.ranks.gather(own))
