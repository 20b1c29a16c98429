"""The replays of a bad step, on all ranks together: find the culprits, try the rules, and ask the verifier."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from torch import OutOfMemoryError, Tensor
from torch.optim import Optimizer

from gradguard.diagnosis.culprits import merged
from gradguard.diagnosis.raised import may_come_from_a_nan
from gradguard.engine.guard import Guard
from gradguard.engine.look import Look
from gradguard.engine.loop import Loop
from gradguard.engine.ranks import pooled
from gradguard.incident import GRADIENTS, LOSS, Culprit, Hop, TrainingHalted, warn_of
from gradguard.ops import all_finite
from gradguard.repair.findings import Findings
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Inquiry, Rule, Trial
from gradguard.repair.rules import RULES, rules_in, why_it_is_right
from gradguard.replays.comparison import sketch_of
from gradguard.replays.reasons import Reason
from gradguard.replays.replayer import Replay, Replayer
from gradguard.replays.side_effects import SideEffectAhead
from gradguard.replays.verify import Bound, FirstPass, Repeat, may_count, trials_match, verify
from gradguard.state.bookmark import Bookmark
from gradguard.state.snapshots import Snapshot
from gradguard.state.window import Window

_ROUNDS = 5


@dataclass
class Result:
    """The same on every rank."""

    reason: str = ""
    culprits: tuple[Culprit, ...] = ()
    path: tuple[Hop, ...] = ()
    rank: int = 0
    replays: int = 0
    repair: Plan | None = None
    """If set, the gradients now hold the repaired step, which needed these swaps."""
    findings: list[Findings] = field(default_factory=list)
    """Of the repair."""
    overflows: bool = False
    """The gradients, repaired or not, overflow only at the loss scale. The scaler will withhold the step."""
    is_compiled: bool = False
    tests_gradients: bool = False
    is_lost: bool = False
    """The first pass's gradients could not be put back, so the step must not be taken."""
    is_transient: bool = False
    gave_up: bool = False
    """The step found a non-finite value itself. What it does about that is its own business."""


class Rescue:
    """Unless it ends in a repair, the step is left as its first pass left it."""

    def __init__(
        self, guard: Guard, loop: Loop, window: Window, optimizer: Optimizer, parameters: list[Tensor], start: Snapshot
    ) -> None:
        self._guard, self._loop, self._optimizer, self._start = guard, loop, optimizer, start
        self._ranks = guard.ranks
        self._installed = guard.history.plan.within_passes
        self._remembered = guard.history.plan - self._installed
        self._latest = deque[Replay](maxlen=2)
        self._as_written: Replay | None = None
        """The latest replay that had the first pass's values."""
        self._without_new_values: Replay | None = None
        """The same, where not even an installed swap could change a value."""
        self._replayer = replayer = Replayer(window, loop, guard.scene, parameters, loop.scaler)
        self._window, self._scene, self._parameters = replayer.window, replayer.scene, replayer.parameters
        self._result, self._cured, self._refusals = Result(), list[Culprit](), list[str]()
        self._was_traced = self._has_raised = False
        self._tried = set[Hashable]()
        self._remarks: list[str] = []
        self.bookmark: Bookmark | None = None
        self.wants_gradients = False
        self.own_gradients: list[Tensor | None] | None = None
        """If wanted: this rank's repaired gradients, before the ranks' average and without a loss scale."""

    def run(self, look: Look, obstacle: str | None, lacked_swaps: bool) -> Result:
        """`lacked_swaps` says that the first pass could not use the installed swaps in full."""
        self._result.overflows = look.is_scaled and look.symptoms == (GRADIENTS,)  # until a replay shows otherwise
        if obstacle := self._ranks.first(obstacle):
            return replace(self._result, reason=obstacle)
        self._result.is_compiled = self._guard.history.is_compiled
        if error := self._ranks.attempt(lambda: self._rescue(look, lacked_swaps)):
            found = self._ranks.gather(self._result)[0]  # some may have got further than others
            self._result = replace(found, reason=f"the replay failed {error}", repair=None)
            if not found.overflows:
                warn_of(error)
        if self._result.repair is None and (error := self._ranks.attempt(self._go_back)):
            warn_of(error)
            self._result = replace(self._result, reason=f"the replay failed {error}", overflows=False, is_lost=True)
        return replace(self._result, replays=self._replayer.count)

    def explain_exception(self, error: Exception) -> Result | None:
        """On this rank alone. None unless a NaN caused it."""
        found, again = self._replay_alone(may_be_healthy=not may_come_from_a_nan(error))
        if not found or type(again) not in (type(error), SideEffectAhead):
            return None
        if not (findings := found[-1]).raised_for_a_nan:
            return self._given_up([findings], Reason.RAISED_ITSELF)
        reason = f"the forward pass raised on a non-finite value: {_headline(error)}"
        return Result(reason, merged([findings.unmended]), findings.path, self._ranks.rank, replays=1)

    def explain_missing_gradient(self) -> Result | None:
        """On this rank alone. None unless a batch gave up on a non-finite value."""
        return self._given_up(self._replay_alone(may_be_healthy=True)[0], Reason.GAVE_UP)

    def _given_up(self, findings: list[Findings], reason: str) -> Result | None:
        culprits = merged(each.gave_up_on for each in findings)
        return Result(reason, culprits, rank=self._ranks.rank, replays=1, gave_up=True) if culprits else None

    def _replay_alone(
        self, plan: Plan | None = None, may_be_healthy: bool = False
    ) -> tuple[list[Findings], BaseException | None]:
        try:
            self._set_bookmark()
            return self._replayer.alone(self._installed if plan is None else plan, may_be_healthy)
        finally:
            self._go_back()

    def blame_swaps(self, error: Exception) -> Result | None:
        """On a single rank. None unless the pass raises again with the swaps that change values, and not without."""
        changing = Plan(frozenset(entry for entry in self._installed.entries if entry[0].changes_values))
        is_about_values = isinstance(error, RuntimeError | TypeError | ValueError | ArithmeticError)
        if not (changing and is_about_values and self._raises_only_beyond(self._installed - changing, error)):
            return None
        reason = f"the step raises only with the guard's swaps, which change its values: {_headline(error)}"
        return Result(reason, replays=2, is_lost=True)

    def _raises_only_beyond(self, plan: Plan, error: Exception) -> bool:
        if isinstance(error, TrainingHalted | OutOfMemoryError) or type(self._replay_alone()[1]) is not type(error):
            return False
        found, again = self._replay_alone(plan)
        return again is None or bool(found and found[-1].raised_for_a_nan)

    def after_exception(self, raised: Result, look: Look, obstacle: str | None) -> Result:
        """On a single rank, for what `explain_exception` found. Only a fault in some rows is worth more replays."""
        is_in_some_rows = any(0 < len(each.samples) < each.shape[0] for each in raised.culprits if each.shape)
        if obstacle or raised.is_lost or not is_in_some_rows:
            return raised
        self._has_raised = True
        found = self.run(look, None, lacked_swaps=False)
        if found.repair is None:
            reason = "; ".join([raised.reason, *self._remarks])
            found = replace(found, reason=reason, culprits=found.culprits or raised.culprits)
        return replace(found, replays=found.replays + raised.replays)

    def _set_bookmark(self) -> Bookmark:
        self.bookmark = Bookmark(self._window, self._parameters, self._loop.optimizers(), self._replayer.scaler)
        self.bookmark.gradients.spoil()
        self._replayer.stray_writes = self.bookmark.stray_writes
        self._replayer.source_writes = self.bookmark.source_writes
        return self.bookmark

    def _go_back(self) -> None:
        if self.bookmark is not None:
            self.bookmark.restore()

    def _rescue(self, look: Look, lacked_swaps: bool) -> None:
        result, bookmark = self._result, self._set_bookmark()
        self._first = FirstPass(self._window.losses, bookmark.gradients.values, result.is_compiled, look.is_scaled)
        # With finite gradients and buffers the run must stay bit-identical, so there is nothing to repair.
        self._accepted = self._scene.permissions.anywhere if look.symptoms != (LOSS,) else frozenset()
        if result.overflows or (self._accepted and lacked_swaps and LOSS not in look.symptoms):
            replay = self._replay(self._installed, real=not look.is_scaled)
            if not replay.symptoms and replay.used and lacked_swaps and not replay.may_be_steered:
                return self._confirm(replay)
            if not replay.symptoms and result.overflows:
                return
        result.overflows = False
        if self._accepted and self._remembered and self._recall(look.symptoms):
            return
        replay = self._search()
        if self._accepted and replay.symptoms != (LOSS,) and (lost := self._ranks.first(self._lost_state())):
            result.reason = lost
        elif not all(self._ranks.gather(may_count(self._first, replay))):
            result.reason = Reason.EDITS_WEIGHTS if self._ranks.first(bookmark.finds_edits()) else Reason.OTHER_LOSS
        elif replay.symptoms:
            result.reason = self._why_no_rule_applies(replay)
            for rule in RULES:
                result.culprits = tuple(rule.qualify(result.culprits, self._unchanged))
        elif self._accepted:
            self._confirm(replay)
        if not (replay.symptoms or replay.used):
            sequel = ", so that replay's gradient is used" if result.repair is not None else f", but {result.reason}"
            result.reason, result.is_transient = Reason.NO_RETURN + (sequel if self._accepted else ""), True

    def _recall(self, symptoms: tuple[str, ...]) -> bool:
        """Try what earlier steps needed, with the same proof but no trace. Returns whether that repaired the step."""
        # Its own refusals, since the search that follows a failure knows more.
        inquiry = replace(self._inquiry(self._installed, Replay([], [], symptoms, False)), refusals=[])
        # First where it surely takes a replay, or that would come between a rule's trials and the verifier.
        if LOSS in symptoms and not self._first_pass_returns():
            return False
        for rule in (each for each in rules_in(self._remembered) if each.fidelity in self._accepted):
            if not (new := reduce(or_, self._ranks.gather(rule.recall(inquiry, self._remembered)))):
                continue
            plan, is_vouched_for = self._installed | new, self._first_pass_returns()
            found = self._latest[-1] if self._latest and self._latest[-1].plan == plan else self._replay(plan)
            if is_vouched_for and not (found.symptoms or found.may_be_steered) and rule in rules_in(found.used):
                self._confirm(found)
            if self._result.repair is not None:
                self._result.rank = min((row[0] for each in found.findings for row in each.left_out), default=0)
                return True
        self._tried.clear()
        return False

    def _first_pass_returns(self) -> bool:
        """Whether the step as written gives its finite losses again. A repair that changes them cannot show that."""
        if not any(self._ranks.gather(any(each is not None and all_finite(each) for each in self._first.losses))):
            return True
        # Only a trace can tell that a pass raises for a NaN.
        replay = self._as_written or self._replay(self._installed, traced=self._has_raised)
        return bool(replay.symptoms) and all(self._ranks.gather(may_count(self._first, replay)))

    def _search(self) -> Replay:
        """Add to the plan until the step is finite, or no rule has more to propose."""
        plan, tried = self._installed, set[Rule]()
        replay = unchanged = self._traced(plan)
        self._result.culprits = _culprits_of(replay) or self._result.culprits  # in case a later replay fails
        for _ in range(0 if self._ranks.first(self._lost_state()) else _ROUNDS):
            if not (self._accepted and replay.symptoms and all(self._ranks.gather(may_count(self._first, replay)))):
                break
            if not (new := self._proposal(self._inquiry(plan, replay), tried)):
                break
            earlier, attempt = _culprits_of(replay), self._traced(plan | new)
            if all(rule.keeps_loss for rule in rules_in(new)) or not attempt.used.entries.isdisjoint(new.entries):
                plan, replay = plan | new, attempt
                self._cured += [c for r in rules_in(replay.used) for c in r.cured(earlier, replay.used, self._scene)]
            if replay.symptoms and all(rule.keeps_loss for rule in rules_in(plan - self._installed)):
                unchanged = replay
        self._unchanged = self._inquiry(plan, unchanged)
        # What a skip must report is the user's own step, not one that a rule has changed in vain.
        self._result.culprits = _culprits_of(unchanged) or self._result.culprits
        self._result.rank = next(
            (rank for rank, own in enumerate(unchanged.by_rank) if any(e.unmended for e in own)), self._result.rank
        )
        return unchanged if replay.symptoms else replay

    def _proposal(self, inquiry: Inquiry, tried: set[Rule]) -> Plan:
        """Exact rules are always asked, since the others build on them."""
        may_cure_loss = any(each.forward_took_a_bad_gradient for each in inquiry.findings)

        def is_worth_a_replay(new: Plan) -> bool:
            cures_loss = may_cure_loss or any(use.changes_values for use in new.uses)
            return bool(new) and (cures_loss or LOSS not in inquiry.symptoms)

        together = NOTHING
        for rule in (each for each in RULES if each.fidelity in self._accepted | {"exact"} and each not in tried):
            if not rule.keeps_loss and is_worth_a_replay(together):
                break
            new = reduce(or_, self._ranks.gather(rule.propose(inquiry))) - inquiry.plan
            if new and not rule.keeps_loss:
                tried.add(rule)
                return new
            together |= new
        return together if is_worth_a_replay(together) else NOTHING

    def _inquiry(self, plan: Plan, replay: Replay) -> Inquiry:
        def try_out(more: Plan) -> Trial:
            trial = self._replay(plan | more)
            return Trial(trial.symptoms, trial.findings, trial.losses, trial.sketches)

        def match(first: Trial, second: Trial, share: float) -> bool:
            return all(self._ranks.gather(trials_match(first, second, share)))

        def why_too_large() -> str | None:
            share = self._guard.norm_of(self._gradients()) / self._ranks.size  # of the ranks' average
            return self._guard.bound_for(self._loop, self._optimizer).refusal(share)

        state = self._ranks.gather, self._refusals, why_too_large, self._tried, self._replayer.batches
        return Inquiry(self._scene, plan, replay.symptoms, replay.findings, try_out, match, *state)

    def _confirm(self, found: Replay) -> None:
        """Take the repair that the latest replay has found, if a second replay agrees with it."""
        result, plan = self._result, self._installed | found.used
        result.overflows = False
        if not self._keeps_the_rates(found):
            result.reason = Reason.OTHER_RATES
            return
        bound = self._guard.bound_for(self._loop, self._optimizer)
        if not (self._ends_with_a_pair() and self._refusal_of_latest(bound) is None):
            if not found.is_real:
                if self.wants_gradients:
                    self.own_gradients = [g if g is None else g.to("cpu", copy=True) for g in self._gradients()]
                self._replay(plan, real=True)
            self._replay(plan, real=True)
            if refusal := self._refusal_of_latest(bound):
                result.reason = refusal
                return
        assert self.bookmark is not None
        self.bookmark.keep_first_draws()
        later = self._latest[-1]
        self._window.losses, result.overflows = later.losses, bool(later.symptoms)
        result.culprits = merged([self._cured, *(each.mended for each in found.findings)])
        result.reason, result.repair = why_it_is_right(result.culprits), found.used | later.used
        if bound.is_from_weights and not all(rule.keeps_loss for rule in rules_in(result.repair)):
            result.reason += "; with no earlier step to compare with, its size was checked against the weights' only"
        result.findings = [*found.findings, *later.findings]

    def _keeps_the_rates(self, found: Replay) -> bool:
        """The first pass's rates stand, so the repaired step must change them as the step as written does."""
        if not _changes_values(found.used):
            return True
        if self._without_new_values is None and any(found.changes_of_rates):
            self._replay(NOTHING, traced=self._has_raised)
            self._replay(found.plan)  # which must be the latest again
        return self._without_new_values is None or self._without_new_values.changes_of_rates == found.changes_of_rates

    def _ends_with_a_pair(self) -> bool:
        """Whether a rule's last two trials can serve as the two replays. If they agree, so would two that are alike."""
        are_finite = len(self._latest) == 2 and all(each.is_real and not each.symptoms for each in self._latest)
        return are_finite and not self._was_traced and all(each.used - self._installed for each in self._latest)

    def _refusal_of_latest(self, bound: Bound) -> str | None:
        assert self.bookmark is not None
        scale = self._loop.scaler.get_scale() if self._loop.scaler else 1
        norm = self._guard.norm_of(self._gradients()) / scale
        earlier, later = self._latest
        repeat = Repeat(earlier, later, self._gradients(), self.bookmark.finds_edits(), norm)
        refusal = self._lost_state() or self._out_of_range(later) or self._other_draws()
        refusal = refusal or verify(self._first, repeat, self._accepted, bound)
        return self._ranks.first(refusal and refusal.replace("{fidelity}", later.fidelity))

    def _lost_state(self) -> str | None:
        assert self.bookmark is not None
        state = self.bookmark.lost_state()
        return state and Reason.LOST_STATE.format(state=state)

    def _out_of_range(self, replay: Replay) -> str | None:
        may_be = any(rule.exceeds_the_range for rule in rules_in(replay.used))
        place = self._window.python.spoiled_now() if may_be else None
        return None if place is None else Reason.OUT_OF_RANGE.format(state=place)

    def _other_draws(self) -> str | None:
        """Compiled code draws in its own way, and a pass that raised did not get to all of its draws."""
        is_comparable = not (self._first.is_compiled or self._has_raised)
        return Reason.OTHER_DRAWS if is_comparable and self._replayer.drew_otherwise else None

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def _traced(self, plan: Plan) -> Replay:
        replay, result = self._replay(plan, traced=True), self._result
        self._was_traced = True
        if replay.used and not replay.symptoms and any(each.is_steered for each in replay.findings):
            replay = replace(replay, symptoms=(GRADIENTS,))  # finite, but of a branch that was taken by accident
        self._refusals += [refusal for each in replay.findings for refusal in each.refusals]
        result.path = result.path or next((each.path for each in replay.findings if each.path), ())
        result.is_compiled |= any(each.is_compiled for each in replay.findings)
        result.tests_gradients |= any(each.tests_gradients for each in replay.findings)
        self._first = replace(self._first, is_compiled=result.is_compiled)
        return replay

    def _replay(self, plan: Plan, traced: bool = False, real: bool = False) -> Replay:
        real = real or not (self._scene.has_peers or self._first.is_scaled)
        self._ranks.gather(None)  # a rank that has failed says so here, before any collective of the model's
        losses, findings = self._replayer.run(plan, traced, real)
        assert self.bookmark is not None
        own_rates = self.bookmark.changes_of_rates()
        self.bookmark.restore_rates()
        own = self._guard.scanner.symptoms(losses, self._parameters, self._start)
        by_rank, symptoms, again, rates = zip(
            *self._ranks.gather((findings, own, self._replayer.must_run_again, own_rates)), strict=True
        )
        if any(again):
            return self._replay(plan, traced, real)
        sketches = [*map(sketch_of, self._gradients())]
        replay = Replay(losses, list(by_rank), pooled(symptoms), real, plan, sketches, rates)
        self._latest.append(replay)
        if not _changes_values(plan - self._installed):
            self._as_written = replay
        if not _changes_values(plan):
            self._without_new_values = replay
        return replay

    def _why_no_rule_applies(self, replay: Replay) -> str:
        permissions, inquiry = self._scene.permissions, self._unchanged
        ops = (each for each in self._result.culprits if each.phase != "input")
        accepted = permissions.anywhere.intersection(*map(permissions.of, ops))
        refusals = self._refusals[-1:]
        by_rule = {rule: each for rule in RULES if rule.fidelity not in accepted and (each := rule.regret(inquiry))}
        regrets, offers = list(by_rule.values()), [each for rule, each in by_rule.items() if not rule.keeps_loss]
        self._remarks = [*refusals, *offers]
        if replay.symptoms == (LOSS,):
            return Reason.ONLY_THE_LOSS
        if LOSS in replay.symptoms:
            return "; ".join([Reason.REACHES_THE_LOSS, *refusals, *regrets])
        if GRADIENTS not in replay.symptoms:
            return Reason.REACHES_A_BUFFER
        if not accepted:
            return Reason.NO_REPAIR_ALLOWED_THERE if permissions.anywhere else Reason.NO_REPAIR_ALLOWED
        reasons = [*refusals, *(each for each in regrets if each not in offers), Reason.REACHES_A_PARAMETER]
        return "; ".join([reasons[0], *offers])


def _changes_values(plan: Plan) -> bool:
    return any(use.changes_values for use in plan.uses)


def _culprits_of(replay: Replay) -> tuple[Culprit, ...]:
    return merged(each.unmended for each in replay.findings)


def _headline(error: Exception) -> str:
    message = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {message}"
