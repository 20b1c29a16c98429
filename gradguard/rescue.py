"""The replays of a bad step: one to diagnose it, up to two to repair it, and at most one to confirm."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

import torch

from gradguard.diagnosis.culprits import merged
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Culprit, Fidelity, Hop, Rule, Site
from gradguard.ops import all_finite
from gradguard.repair.findings import Findings
from gradguard.repair.session import Session
from gradguard.repair.swaps import Plan
from gradguard.state.replaying import replaying
from gradguard.state.window import Loss, as_loss
from gradguard.step import GRADIENTS, LOSS, Detector, Step

_ATTEMPTS = 2  # the exact rules alone, then Immaterial as well: the better label wins
_LOSS_TOLERANCE = 1e-4
_UNFAITHFUL = "a replay gave another loss, so the step depends on something that the guard cannot rewind"


@dataclass
class Replay:
    losses: list[Loss]
    findings: list[Findings]
    symptoms: tuple[str, ...]

    @property
    def used(self) -> Plan:
        return reduce(or_, (each.used for each in self.findings))

    @property
    def worth_trying(self) -> Plan:
        return reduce(or_, (each.worth_trying for each in self.findings))


@dataclass
class Diagnosis:
    culprits: tuple[Culprit, ...] = ()
    reason: str = ""
    repair: Plan | None = None
    """If set, the gradients now hold the repaired step, which needed these swaps."""
    rules: dict[Site, set[Rule]] = field(default_factory=dict)
    scaler_overflow: bool = False


class Rescue:
    def __init__(self, step: Step, installed: Plan, detector: Detector) -> None:
        self._step, self._installed, self._detector = step, installed, detector
        self.replays = 0
        self.path: tuple[Hop, ...] = ()
        self.diagnosis = Diagnosis()
        """The best so far, which survives an error."""

    def run(self, symptoms: tuple[str, ...], accept: Iterable[Fidelity]) -> None:
        """Diagnose, and repair if a rule of an accepted fidelity applies."""
        scaled, accept = self._step.loss_scale > 1, set(accept)
        if obstacle := self._step.obstacle():
            self.diagnosis = Diagnosis(reason=obstacle, scaler_overflow=scaled and symptoms == (GRADIENTS,))
            return
        with self._step.unscaled():
            replay = self._traced(self._installed)
            if scaled and symptoms == (GRADIENTS,) and not replay.symptoms:
                self.diagnosis.scaler_overflow = True
                return
            if accept and _agree(self._step.window.losses, replay.losses):
                replay = self._attempt_repair(replay, accept)
        if not _agree(self._step.window.losses, replay.losses):
            self.diagnosis.reason = _UNFAITHFUL
        elif replay.symptoms:
            self.diagnosis.reason = _why_no_rule_applies(replay, accept)
        elif not replay.used or not accept:
            self.diagnosis.reason = "the fault did not come back on a replay"
        elif "exact" not in accept and not replay.used.immaterial:
            self.diagnosis.reason = "the repair would be exact, which the policy does not accept"
        elif not scaled and LOSS not in symptoms:
            self._adopt(replay)
        else:
            self._confirm(replay, scaled)

    def _attempt_repair(self, replay: Replay, accept: set[Fidelity]) -> Replay:
        plan = self._installed
        for _ in range(_ATTEMPTS):
            wider = plan | replay.worth_trying
            if "convention" not in accept:
                wider = replace(wider, immaterial=plan.immaterial)
            may_change_the_loss = wider.mask_products != plan.mask_products or any(
                each.forward_took_a_bad_gradient for each in replay.findings
            )
            if not replay.symptoms or wider == plan or (LOSS in replay.symptoms and not may_change_the_loss):
                break
            plan, replay = wider, self._traced(wider)
        return replay

    def _confirm(self, repaired: Replay, scaled: bool) -> None:
        """Run at the real loss scale. Also, two NaN losses are no evidence that a replay saw the same batch."""
        again = self._replay(self._installed | repaired.used, traced=False)
        if not _agree(repaired.losses, again.losses):
            self.diagnosis.reason = _UNFAITHFUL
        elif again.symptoms and not (scaled and again.symptoms == (GRADIENTS,)):
            self.diagnosis.reason = "the repair did not hold on a second replay"
        else:
            self._adopt(repaired)

    def _adopt(self, replay: Replay) -> None:
        culprits = merged(each.mended for each in replay.findings)
        self.diagnosis = Diagnosis(culprits, _why_it_is_right(culprits), replay.used)
        for findings in replay.findings:
            for site, rules in findings.rules.items():
                self.diagnosis.rules.setdefault(site, set()).update(rules)

    def _traced(self, plan: Plan) -> Replay:
        replay = self._replay(plan, traced=True)
        self.diagnosis.culprits = merged(each.unmended for each in replay.findings) or self.diagnosis.culprits
        self.path = self.path or next((each.path for each in replay.findings if each.path), ())
        return replay

    def _replay(self, plan: Plan, traced: bool) -> Replay:
        step, losses, findings = self._step, [], []
        self.replays += 1
        if step.scaler is not None:
            step.scaler.update(step.loss_scale)  # a closure may call `unscale_`, which is allowed once per update
        with replaying(), torch.compiler.set_stance("force_eager") if traced else ExitStack():
            for index, rerun in enumerate(step.window.reruns()):
                trace = Trace(step.model, rerun.inputs, index) if traced else None
                session = Session(plan, step.model, step.parameters, trace)
                losses.append(as_loss(session.run(rerun.run)))
                findings.append(session.findings)
                if session.findings.errors:
                    raise session.findings.errors[0]
        return Replay(losses, findings, self._detector.symptoms(step, losses))


def _agree(first: list[Loss], second: list[Loss]) -> bool:
    """Whether each finite loss came back. Accelerators do not repeat sums bit for bit."""
    for old, new in zip(first, second, strict=True):
        if old is None or new is None:
            if old is not new:
                return False
        elif all_finite(old):
            tolerance = max(_LOSS_TOLERANCE, 2 * torch.finfo(old.dtype).eps)
            if old.shape != new.shape or not torch.allclose(new, old, rtol=tolerance, atol=0):
                return False
    return True


def _why_no_rule_applies(replay: Replay, accept: set[Fidelity]) -> str:
    refusals = [refusal for each in replay.findings for refusal in each.refusals]
    if replay.symptoms == (LOSS,):
        return "the loss is not finite, but every gradient is"
    if LOSS in replay.symptoms:
        return "the non-finite value reaches the loss: nothing discards it"
    if GRADIENTS not in replay.symptoms:
        return "a non-finite value was written to a buffer"
    if not accept:
        return "the policy allows no repair"
    if refusals:
        return refusals[0]
    if replay.worth_trying.immaterial and "convention" not in accept:
        return "the slope is infinite or undefined, and the policy accepts exact repairs only"
    return "the non-finite gradient reaches a parameter from elements that no selection discards"


def _why_it_is_right(culprits: tuple[Culprit, ...]) -> str:
    reasons = {
        "discarded": "the bad elements are discarded by a selection, but backward multiplied their zero by NaN or inf",
        "planted": "the bad elements are infinities from the batch, a buffer or a literal, so no parameter moves them",
        "immaterial": "the slope there is infinite or undefined, but no value in its place changes the gradient",
    }
    return "; ".join(dict.fromkeys(reasons[culprit.rule] for culprit in culprits if culprit.rule))
