"""The decision for one step. The callback and the optimizer wrapper share it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Protocol

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from gradguard.incident import Action, Fidelity, GuardWarning, Incident, Site, Swap, TrainingHalted
from gradguard.observed import ObservedLosses
from gradguard.policy import Policy
from gradguard.repair.frozen import STEPS_TO_WARN, FrozenWatch
from gradguard.repair.session import Session
from gradguard.repair.swaps import Plan
from gradguard.rescue import Diagnosis, Rescue
from gradguard.state.weights import SavedWeights
from gradguard.state.window import Bookmark, Runner
from gradguard.step import GRADIENTS, LOSS, Detector, Step
from gradguard.tally import SkipBudget, Tally


class Reporter(Protocol):
    def incident(self, incident: Incident) -> None: ...

    def counts(self, step: int, tally: Tally) -> None: ...

    def halt_message(self, incident: Incident) -> str: ...


class StepSkipped(Exception):
    """Raised out of the closure, so that the optimizer does nothing more."""


class Guard:
    """For each step: `run` each batch, then `begin`, `check` after each call of the closure, and `finish`."""

    def __init__(self, policy: Policy, reporter: Reporter) -> None:
        self.policy, self.reporter = policy, reporter
        self.incidents: list[Incident] = []
        self.tally = Tally()
        self._swaps: dict[Site, Swap] = {}
        self._plan = Plan()
        self._place_of: dict[Site, str] = {}
        self._budget = SkipBudget(policy.skip)
        self._detector, self._frozen, self._observed = Detector(), FrozenWatch(), ObservedLosses()
        self._overflowing = self._closure_repeats = False
        self.forget_step()

    @property
    def swaps(self) -> tuple[Swap, ...]:
        return tuple(self._swaps.values())

    def forget_step(self) -> None:
        self._used, self._unproven = Plan(), False
        self._incident: Incident | None = None
        self._first: Step | None = None
        self._weights: SavedWeights | None = None

    def run(self, runner: Runner, model: nn.Module, parameters: list[Tensor]) -> Any:
        """One batch's forward and backward pass. Nothing is intercepted until there is a swap."""
        if not self._plan:
            return runner()
        session = Session(self._plan, model, parameters)
        result = session.run(runner)
        self._used |= session.findings.used
        for error in session.findings.errors[:1]:
            _warn_of(error)
            self._unproven |= bool(session.findings.used)
        return result

    def begin(self, optimizer: Optimizer) -> None:
        """LBFGS has moved the weights by its second closure call, so only a copy can undo its step."""
        if self._closure_repeats or isinstance(optimizer, LBFGS):
            self._weights = SavedWeights(optimizer)

    def check(self, step: Step) -> bool:
        """Returns whether the step now stands as a replay left it. Raises `StepSkipped` if it must not be taken."""
        is_first_call = self._first is None
        self._closure_repeats |= not is_first_call
        self._first = self._first or step
        replayed = self._decide(step)
        if is_first_call:
            self._warn_of_frozen(step)
        return replayed

    def _decide(self, step: Step) -> bool:
        symptoms = self._detector.symptoms(step, step.window.losses) or ((GRADIENTS,) if self._unproven else ())
        self._overflowing &= symptoms == (GRADIENTS,) and step.loss_scale > 1
        if not symptoms or self._overflowing:
            return False

        fallback = self._fallback(symptoms)
        is_observed_loss = fallback == "observed" and symptoms == (LOSS,)
        if is_observed_loss and (known := self._observed.recall(step)):
            self._incident = known
            return False
        bookmark = Bookmark(step.window.state, step.parameters, step.scaler)
        rescue = Rescue(step, self._plan, self._detector)
        try:
            rescue.run(symptoms, self._accepted(symptoms))
        except Exception as error:
            _warn_of(error)
            rescue.diagnosis = Diagnosis(rescue.diagnosis.culprits, f"the replay failed: {error!r}")
        found = rescue.diagnosis
        incident = Incident(
            step.number, fallback, None, found.culprits, symptoms, found.reason, rescue.replays, path=rescue.path
        )
        if found.repair:
            self._install(found, found.repair, incident)
            self._frozen.suspect(bookmark.gradients, incident.place)
            return True
        bookmark.restore()
        if found.scaler_overflow and not self._unproven:
            self._overflowing = True
            return False
        self._incident = incident
        if is_observed_loss:
            self._observed.remember(step, incident)
        if fallback == "observed":
            return False
        raise StepSkipped

    def finish(self, optimizer: Optimizer) -> None:
        """Undo the step if it was skipped, then count and report it. May raise `TrainingHalted`."""
        step, incident, used, weights = self._first, self._incident, self._used, self._weights
        self.forget_step()
        if step is None:  # the optimizer never called the closure
            return
        skipped = incident is not None and incident.action in ("skipped", "halted")
        if skipped:
            _undo(step, optimizer, weights)
        self._count(step, incident, Plan() if skipped else used)
        if incident and incident.action == "halted":
            raise TrainingHalted(self.reporter.halt_message(incident), incident)
        if (limit := self._budget.spend(skipped)) and incident:
            self._budget = SkipBudget(self.policy.skip)
            halt = replace(incident, action="halted", reason=f"{limit}; on the last, {incident.reason}", replays=0)
            self._record(halt)
            raise TrainingHalted(self.reporter.halt_message(halt), halt)

    def _warn_of_frozen(self, step: Step) -> None:
        for frozen in self._frozen.update(mended=bool(self._used)):
            name = next((name for name, each in step.model.named_parameters() if each is frozen.parameter), "?")
            warnings.warn(
                f"GradGuard: {int(frozen.elements.sum())} element(s) of `{name}` had exactly zero gradient on all of "
                f"{STEPS_TO_WARN} steps repaired for {frozen.place}. The branch that your code selects there does not "
                "depend on them, so they are frozen. Give that branch their first-order term, or start them elsewhere.",
                GuardWarning,
                stacklevel=1,
            )

    def _fallback(self, symptoms: tuple[str, ...]) -> Literal["skipped", "observed", "halted"]:
        if symptoms == (LOSS,) and self.policy.nonfinite_loss == "observe":
            return "observed"
        for action in self.policy.actions:
            if action != "repair":
                return "skipped" if action == "skip" else "observed"
        return "halted"

    def _accepted(self, symptoms: tuple[str, ...]) -> Iterable[Fidelity]:
        """With finite gradients and buffers the run must stay bit-identical, so there is nothing to repair."""
        repairs = self.policy.actions[:1] == ("repair",) and symptoms != (LOSS,)
        return self.policy.repair.accept if repairs else ()

    def _install(self, found: Diagnosis, repair: Plan, incident: Incident) -> None:
        is_news = replace(self._plan | repair, watch=self._plan.watch) != self._plan
        self._plan, self._used, self._unproven = self._plan | repair, repair, False
        for site in sorted(repair.mend | repair.mask_products, key=lambda site: (site.file, site.line, site.column)):
            self._swaps.setdefault(site, Swap(site)).rules.update(found.rules.get(site, ()))
            self._place_of.setdefault(site, incident.place)
        if is_news:
            fidelity: Fidelity = "convention" if repair.immaterial else "exact"
            self._incident = replace(incident, action="repaired", fidelity=fidelity)

    def _count(self, step: Step, incident: Incident | None, used: Plan) -> None:
        sites = used.mend | used.mask_products
        for site in sites:
            self._swaps[site].mended_steps += 1
        if incident is None and not sites:
            self.tally.count("clean")
            return
        action: Action = (
            "repaired" if incident is None else "skipped" if incident.action == "halted" else incident.action
        )
        # The cause of a non-finite loss is reported once; after that it is only counted.
        if incident and not (action == "observed" and self.tally.by_place[incident.place]["observed"]):
            self._record(incident)
        places = {self._place_of[site] for site in sites} if action == "repaired" else set()
        self.tally.count(action, places | ({incident.place} if incident else set()))
        self.reporter.counts(step.number, self.tally)

    def _record(self, incident: Incident) -> None:
        self.incidents.append(incident)
        self.reporter.incident(incident)


def _undo(step: Step, optimizer: Optimizer, weights: SavedWeights | None) -> None:
    step.window.start.restore()
    if weights is not None:
        weights.restore()
    if step.scaler is not None and any(parameter.grad is not None for parameter in step.parameters):
        with suppress(RuntimeError):  # the user may have unscaled already
            step.scaler.unscale_(optimizer)  # so that the scaler learns of the step, as it would have
        step.scaler.update()
    for parameter in step.parameters:
        parameter.grad = None


def _warn_of(error: Exception) -> None:
    warnings.warn(f"GradGuard could not examine a step and left it unrepaired: {error!r}", GuardWarning, stacklevel=1)
