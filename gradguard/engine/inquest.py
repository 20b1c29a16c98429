"""What can be learnt from a bad step that cannot be replayed: only what its own passes recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradguard.diagnosis.culprits import merged
from gradguard.diagnosis.quick_sites import running_functions
from gradguard.diagnosis.reentrant import HIDES_ITS_BLOCK
from gradguard.engine.look import Look
from gradguard.engine.rescue import Rescue, Result
from gradguard.engine.waiting import Wait
from gradguard.incident import GRADIENTS, LOSS, warn_of
from gradguard.repair.exposure import Exposure
from gradguard.repair.findings import is_mended_and_steered
from gradguard.repair.open_session import OpenFindings, rules_that_need_a_replay
from gradguard.repair.plan import NOTHING, Plan, Use
from gradguard.replays.reasons import Reason
from gradguard.replays.replayer import Replay

_FOLLOW = Use("followed", is_swap=False, hears_all=True)
"""A candidate, or a call that infinities came through. What a proof will need to hear is not yet known."""
_NOT_TRACED = "with no closure the step cannot be replayed, so the next {} steps are traced in case the fault returns"
_NEXT_TIME = "the step cannot be replayed, but the next such fault is mended if a rule can prove that right"
_NOT_SEEN = f"no traced op made the non-finite value; {HIDES_ITS_BLOCK}"
_STEERED = "a value that is not finite may have made a choice in it, which no swap can put right"
_MORE_RULES = "a closure, Lightning or Hugging Face's Trainer would also allow the repairs that need a replay"


class Inquest(Rescue):
    """It never repairs. It names the culprits, and leaves the rules' proposals with the wait."""

    wait: Wait
    passes: Sequence[OpenFindings]
    """This rank's."""
    exposure: Exposure
    """What has spoiled them."""
    may_overflow: bool
    """Whether the step has any value that the loss scale can push out of range."""
    is_eager: bool
    """If not, a wait would change how steps round, and so begins only when one has to be skipped."""

    def run(self, look: Look, obstacle: str | None, lacked_swaps: bool) -> Result:
        if obstacle := self._ranks.first(obstacle):
            if obstacle is Reason.TESTS_GRADIENTS:  # each fault must show again that it gets past the tests
                self._scene.exposure.routes.clear()
                self._scene.exposure.tests_gradients = True
                self.wait.begin()
            return Result(obstacle)
        if error := self._ranks.attempt(lambda: self._examine(look)):
            warn_of(error)
            return Result(f"the step could not be examined {error}")
        return self._result

    def _examine(self, look: Look) -> None:
        result, wait, scaler = self._result, self.wait, self._loop.scaler
        self.exposure.loop = running_functions()
        own = self.passes, self.may_overflow, self.is_eager, self.exposure
        by_rank, may_overflow, is_eager, exposures = zip(*self._ranks.gather(own), strict=True)
        is_a_new_route = any(each.routes - self._scene.exposure.routes for each in exposures)
        for each in exposures:
            self._scene.exposure.update(each)
        passes = [each for own in by_rank for each in own]
        is_traced = any(each.is_traced for each in passes)
        result.overflows = look.is_scaled and look.symptoms == (GRADIENTS,) and any(may_overflow)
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
            self._name(look, Replay([], list(by_rank), look.symptoms, True), passes, is_a_new_route)
        else:
            if look.symptoms != (LOSS,):
                wait.begin()
            elif all(is_eager):
                wait.after_a_bad_loss()
            result.reason = _NOT_TRACED.format(wait.length) if wait.is_on else Reason.ONLY_THE_LOSS

    def _name(self, look: Look, seen: Replay, passes: list[OpenFindings], is_a_new_route: bool) -> None:
        result, wait, is_only_the_loss = self._result, self.wait, look.symptoms == (LOSS,)
        result.culprits = merged(each.unmended for each in passes)
        result.path = next((each.path for each in passes if each.path), ())
        result.rank = next((rank for rank, own in enumerate(seen.by_rank) if any(e.unmended for e in own)), 0)
        self._accepted = frozenset() if is_only_the_loss else self._scene.permissions.anywhere
        self._refusals += [refusal for each in passes for refusal in each.refusals]
        plan = self._installed | wait.candidates
        self._unchanged = inquiry = self._inquiry(plan, seen)
        # A replay would first show whether a slope is singular. Here that costs a step, so any of them may be.
        hopeful = replace(inquiry, findings=[replace(each, met_a_singular_slope=True) for each in passes])
        left_out = rules_that_need_a_replay()
        proposed = self._proposal(hopeful, left_out) if self._accepted and self._is_allowed() else NOTHING
        if proposed:
            proposed |= Plan.of(_FOLLOW, proposed.calls.union(*(each.met_infinities for each in passes)))
        was_left_alone = is_a_new_route and not plan.calls.isdisjoint(inquiry.carriers)
        is_refuted = not (proposed or was_left_alone) and LOSS not in look.symptoms
        failed = wait.candidates - wait.candidates.without(inquiry.carriers) if is_refuted else NOTHING
        wait.after_naming(result.culprits, proposed, failed, is_only_the_loss)
        result.reason = _NEXT_TIME if proposed or was_left_alone else self._why_no_rule_applies(seen)
        if not (proposed or result.culprits):
            result.reason = next((f"the trace failed: {error}" for each in passes for error in each.errors), _NOT_SEEN)
        elif self._accepted:
            result.reason += f"; {_MORE_RULES}"

    def _is_allowed(self) -> bool:
        ops = [each for each in self._result.culprits if each.phase != "input"]
        if any(each.is_steered for each in self._unchanged.findings):
            return False
        return not ops or any(map(self._scene.permissions.of, ops))
