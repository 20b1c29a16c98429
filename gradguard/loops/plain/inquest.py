"""What can be learnt from a bad step that cannot be replayed: only what its own passes recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradguard.diagnosis.culprits import merged
from gradguard.diagnosis.quick_sites import running_functions
from gradguard.diagnosis.reentrant import HIDES_ITS_BLOCK
from gradguard.loops.plain.waiting import Wait
from gradguard.records import reasons
from gradguard.records.errors import warn_of
from gradguard.records.incident import GRADIENTS, LOSS
from gradguard.records.reasons import Reason, joined
from gradguard.repair.exposure import Exposure
from gradguard.repair.open_pass import OpenReport, rules_that_need_a_replay
from gradguard.repair.pass_report import is_mended_and_steered
from gradguard.repair.plan import NOTHING, Plan, Use
from gradguard.repair.proposals import NoRuleApplies, proposal
from gradguard.repair.replays import Replay
from gradguard.repair.result import RepairResult
from gradguard.repair.rule import SearchState
from gradguard.repair.search import RepairSearch

_FOLLOW = Use("followed", is_swap=False, hears_all=True)
"""A candidate, or a call that infinities came through. What a proof will need to hear is not yet known."""
_NOT_TRACED = Reason(
    "not_traced",
    "with no closure the step cannot be replayed, so the next {steps} steps are traced in case the fault returns",
)
_NEXT_TIME = Reason(
    "mended_next_time", "the step cannot be replayed, but the next such fault is mended if a rule can prove that right"
)
_NOT_SEEN = joined(Reason("not_seen", "no traced op made the non-finite value"), HIDES_ITS_BLOCK)
_TRACE_FAILED = Reason("trace_failed", "the trace failed: {error}")
_STEERED = Reason("steered", "a value that is not finite may have made a choice in it, which no swap can put right")
_MORE_RULES = Reason(
    "needs_a_closure", "a closure, Lightning or Hugging Face's Trainer would also allow the repairs that need a replay"
)


class Inquest(RepairSearch):
    """It never repairs. It names the culprits, and leaves the rules' proposals with the wait."""

    wait: Wait
    passes: Sequence[OpenReport]
    """This rank's."""
    exposure: Exposure
    """What has spoiled them."""
    may_overflow: bool
    """Whether the step has any value that the loss scale can push out of range."""
    is_eager: bool
    """If not, a wait would change how steps round, and so begins only when one has to be skipped."""

    def run(
        self, symptoms: tuple[str, ...], is_scaled: bool, why_no_replay: Reason | None, lacked_swaps: bool
    ) -> RepairResult:
        if obstacle := self._ranks.first(why_no_replay):
            if obstacle == reasons.TESTS_GRADIENTS:  # each fault must show again that it gets past the tests
                self._context.exposure.routes.clear()
                self._context.exposure.tests_gradients = True
                self.wait.begin()
            return RepairResult(obstacle)
        if error := self._ranks.attempt(lambda: self._inquire(symptoms, is_scaled)):
            warn_of(error)
            return RepairResult(Reason("not_examined", f"the step could not be examined {error}"))
        return self._result

    def _inquire(self, symptoms: tuple[str, ...], is_scaled: bool) -> None:
        result, wait, scaler = self._result, self.wait, self._step.loop.scaler
        self.exposure.loop = running_functions()
        own = self.passes, self.may_overflow, self.is_eager, self.exposure
        by_rank, may_overflow, is_eager, exposures = zip(*self._ranks.gather(own), strict=True)
        is_a_new_route = any(each.routes - self._context.exposure.routes for each in exposures)
        for each in exposures:
            self._context.exposure.update(each)
        passes = [each for own in by_rank for each in own]
        is_traced = any(each.is_traced for each in passes)
        result.overflows = is_scaled and symptoms == (GRADIENTS,) and any(may_overflow)
        result.overflows &= not any(each.has_a_fault for each in passes)
        if any(map(is_mended_and_steered, by_rank)):
            result.culprits = merged([*(each.unmended for each in passes), *(each.mended for each in passes)])
            result.culprits = tuple(replace(each, rule=None) for each in result.culprits)
            result.reason = _STEERED
        elif result.overflows and scaler is not None:
            if is_traced:
                wait.after_a_proven_overflow(scaler.get_scale())
            elif all(is_eager):
                wait.after_an_overflow(scaler.get_scale())
        elif is_traced:
            self._name(Replay([], list(by_rank), symptoms, True), passes, is_a_new_route)
        else:
            if symptoms != (LOSS,):
                wait.begin()
            elif all(is_eager):
                wait.after_a_bad_loss()
            result.reason = _NOT_TRACED.format(steps=wait.length) if wait.is_on else reasons.ONLY_THE_LOSS

    def _name(self, seen: Replay, passes: list[OpenReport], is_a_new_route: bool) -> None:
        symptoms = seen.symptoms
        result, wait, is_only_the_loss = self._result, self.wait, symptoms == (LOSS,)
        result.culprits = merged(each.unmended for each in passes)
        result.path = next((each.path for each in passes if each.path), ())
        result.rank = next((rank for rank, own in enumerate(seen.by_rank) if any(e.unmended for e in own)), 0)
        self._accepted = frozenset() if is_only_the_loss else self._context.permissions.anywhere
        self._refusals += [refusal for each in passes for refusal in each.refusals]
        plan = self._step.swaps | wait.candidates
        search = self._state_after(plan, seen)
        # A replay would first show whether a slope is singular. Here that costs a step, so any of them may be.
        hopeful = replace(search, reports=[replace(each, met_a_singular_slope=True) for each in passes])
        left_out = rules_that_need_a_replay(self._rules)
        proposed = (
            proposal(hopeful, self._accepted, left_out) if self._accepted and self._is_allowed(search) else NOTHING
        )
        if proposed:
            proposed |= Plan.of(_FOLLOW, proposed.calls.union(*(each.met_infinities for each in passes)))
        was_left_alone = is_a_new_route and not plan.calls.isdisjoint(search.carriers)
        is_refuted = not (proposed or was_left_alone) and LOSS not in symptoms
        failed = wait.candidates - wait.candidates.without(search.carriers) if is_refuted else NOTHING
        wait.after_naming(result.culprits, proposed, failed, is_only_the_loss)
        result.reason = (
            _NEXT_TIME if proposed or was_left_alone else NoRuleApplies(search, result.culprits).reason(symptoms)
        )
        if not (proposed or result.culprits):
            result.reason = next(
                (_TRACE_FAILED.format(error=error) for each in passes for error in each.errors), _NOT_SEEN
            )
        elif self._accepted:
            result.reason = joined(result.reason, _MORE_RULES)

    def _is_allowed(self, search: SearchState) -> bool:
        ops = [each for each in self._result.culprits if each.phase != "input"]
        if any(each.is_steered for each in search.reports):
            return False
        return not ops or any(map(self._context.permissions.of, ops))
