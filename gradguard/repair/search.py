"""Search a bad step for a repair, on all ranks together: trace it, try what the rules propose, and confirm."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from gradguard.diagnosis.culprits import merged
from gradguard.ops import all_finite
from gradguard.records import reasons
from gradguard.records.errors import warn_of
from gradguard.records.incident import GRADIENTS, LOSS, Culprit
from gradguard.records.reasons import Reason, joined
from gradguard.repair.confirmation import Confirmation, lost_state
from gradguard.repair.permissions import Accepted
from gradguard.repair.plan import Plan
from gradguard.repair.proposals import NoRuleApplies, on_any_rank, proposal
from gradguard.repair.replays import BadStep, Replay, Replays
from gradguard.repair.result import RepairResult
from gradguard.repair.rule import Rule, SearchState, Trial
from gradguard.repair.verify import Bound, FirstPass, may_count, trials_match

_ROUNDS = 5
_REPLAY_IS_USED = Reason("replay_is_used", "so that replay's gradient is used")
_BOUND_BY_WEIGHTS = Reason(
    "bound_by_weights", "with no earlier step to compare with, its size was checked against the weights' only"
)


class RepairSearch:
    """One search. Unless it ends in a repair, the step is left as its first pass left it."""

    def __init__(self, step: BadStep, find_bound: Callable[[], Bound], wants_own_gradients: bool = False) -> None:
        self._step = step
        self._find_bound = find_bound
        self._wants_own_gradients = wants_own_gradients
        self._context = step.context
        self._ranks = step.context.ranks
        self._rules = step.context.rules
        self._replays = Replays(step)

        self._result = RepairResult()
        self._confirmation: Confirmation | None = None
        self._accepted: Accepted = frozenset()
        self._cured: list[Culprit] = []
        self._refusals: list[Reason] = []
        self._remarks: list[Reason] = []
        self._tried: set[Hashable] = set()
        self._was_traced = False
        self._has_raised = False

    def run(
        self, symptoms: tuple[str, ...], is_scaled: bool, why_no_replay: Reason | None, lacked_swaps: bool
    ) -> RepairResult:
        """Search a step whose first pass ran to its end.

        Args:
            symptoms: What was not finite, on any rank.
            is_scaled: Whether the loss scale is above 1.
            why_no_replay: This rank's reason against replaying the step, if it has one.
            lacked_swaps: Whether the first pass could not use the installed swaps in full.
        """
        self._replays.is_scaled = is_scaled
        self._result.overflows = is_scaled and symptoms == (GRADIENTS,)  # until a replay shows otherwise
        if reason := self._ranks.first(why_no_replay):
            return replace(self._result, reason=reason)

        self._result.is_compiled = self._step.is_compiled
        if error := self._ranks.attempt(lambda: self._examine(symptoms, lacked_swaps)):
            found = self._ranks.gather(self._result)[0]  # some ranks may have got further than others
            self._result = replace(found, reason=reasons.REPLAY_FAILED.format(error=error), repair=None)
            if not found.overflows:
                warn_of(error)

        result = self._result
        result.replays = self._replays.count
        if result.repair is not None:
            result.first_gradients = self._replays.first_pass.gradients.values
            result.own_gradients = self._confirmation.own_gradients if self._confirmation else None
        elif error := self._ranks.attempt(self._replays.go_back):
            warn_of(error)
            result = replace(result, reason=reasons.REPLAY_FAILED.format(error=error), overflows=False, is_lost=True)
        return result

    def run_after_exception(
        self, raised: RepairResult, symptoms: tuple[str, ...], is_scaled: bool, why_no_replay: Reason | None
    ) -> RepairResult:
        """Search a step whose first pass raised for the NaN that `raised` names. For a single process."""
        is_in_some_rows = any(0 < len(found.samples) < found.shape[0] for found in raised.culprits if found.shape)
        if why_no_replay or raised.is_lost or not is_in_some_rows:  # only such a fault is worth more replays
            return raised
        self._has_raised = True
        result = self.run(symptoms, is_scaled, None, lacked_swaps=False)
        result.replays += raised.replays
        if result.repair is None and raised.reason is not None:
            result.reason = joined(raised.reason, *self._remarks)
            result.culprits = result.culprits or raised.culprits
        return result

    def _examine(self, symptoms: tuple[str, ...], lacked_swaps: bool) -> None:
        """Fill in the result. Each stage costs more than the one before it."""
        self._replays.begin()
        gradients = self._replays.first_pass.gradients.values
        self._first = FirstPass(self._step.record.losses, gradients, self._step.is_compiled, self._replays.is_scaled)
        # With finite gradients and buffers the run must stay bit-identical, so there is nothing to repair.
        if symptoms != (LOSS,):
            self._accepted = self._context.permissions.anywhere

        if self._is_settled_by_the_installed_swaps(symptoms, lacked_swaps):
            return
        self._result.overflows = False
        if self._is_repaired_as_before(symptoms):
            return
        self._conclude(*self._search())

    def _is_settled_by_the_installed_swaps(self, symptoms: tuple[str, ...], lacked_swaps: bool) -> bool:
        """Replay with the swaps and no loss scale, if the first pass lacked the one or had the other."""
        may_need_swaps = self._accepted and lacked_swaps and LOSS not in symptoms
        if not (self._result.overflows or may_need_swaps):
            return False
        replay = self._replays.run(self._step.swaps, real=not self._replays.is_scaled)
        if replay.symptoms or (replay.used and replay.may_be_steered):  # only a trace can vouch for such a mend
            return False
        if replay.used and lacked_swaps:
            self._confirm(replay)
            return True
        return self._result.overflows

    def _is_repaired_as_before(self, symptoms: tuple[str, ...]) -> bool:
        """Try what earlier steps needed, with the same proof but no trace."""
        swaps = self._step.swaps
        remembered = self._step.plan - swaps
        if not (self._accepted and remembered):
            return False
        # With refusals of its own, since the search that follows a failure knows more.
        search = replace(self._state_after(swaps, Replay([], [], symptoms, False)), refusals=[])
        # First where it surely takes a replay, or that would come between a rule's trials and the verifier.
        if LOSS in symptoms and not self._first_pass_returns():
            return False

        for rule in self._rules.used_in(remembered):
            if rule.fidelity not in self._accepted:
                continue
            new = on_any_rank(search, rule.recall(search, remembered))
            if new and self._repairs_by(rule, swaps | new):
                return True
        self._tried.clear()
        return False

    def _repairs_by(self, rule: Rule, plan: Plan) -> bool:
        """Confirm a plan that this rule has recalled."""
        is_vouched_for = self._first_pass_returns()
        latest = self._replays.latest
        found = latest[-1] if latest and latest[-1].plan == plan else self._replays.run(plan)
        if is_vouched_for and not (found.symptoms or found.may_be_steered) and rule in self._rules.used_in(found.used):
            self._confirm(found)
        if self._result.repair is None:
            return False
        self._result.rank = found.first_rank_with(lambda report: report.has_another_batch)
        return True

    def _first_pass_returns(self) -> bool:
        """Whether the step as written gives its finite losses again. A repair that changes them cannot show that."""
        has_a_finite_loss = any(loss is not None and all_finite(loss) for loss in self._first.losses)
        if not any(self._ranks.gather(has_a_finite_loss)):
            return True
        # Only a trace can tell that a pass raises for a NaN.
        replay = self._replays.as_written or self._replays.run(self._step.swaps, traced=self._has_raised)
        return bool(replay.symptoms) and self._may_count(replay)

    def _search(self) -> tuple[Replay, SearchState]:
        """Add to the plan until the step is finite, or no rule has more to propose.

        Returns the finite replay, or else the last that had the step's own loss. The state is always of the latter.
        """
        result = self._result
        plan = self._step.swaps
        spent: set[Rule] = set()
        replay = unchanged = self._traced(plan)
        result.culprits = _culprits_of(replay) or result.culprits  # in case a later replay fails

        for _ in range(0 if self._lost_state() else _ROUNDS):
            if not (self._accepted and replay.symptoms and self._may_count(replay)):
                break
            new = proposal(self._state_after(plan, replay), self._accepted, spent)
            if not new:
                break
            attempt = self._traced(plan | new)
            if self._rules.keep_the_loss(new) or not attempt.used.entries.isdisjoint(new.entries):
                for rule in self._rules.used_in(attempt.used):
                    self._cured += rule.cured(_culprits_of(replay), attempt.used, self._context)
                plan |= new
                replay = attempt
            if replay.symptoms and self._rules.keep_the_loss(plan - self._step.swaps):
                unchanged = replay

        # What a skip must report is the user's own step, not one that a rule has changed in vain.
        result.culprits = _culprits_of(unchanged) or result.culprits
        result.rank = unchanged.first_rank_with(lambda report: report.unmended, default=result.rank)
        return unchanged if replay.symptoms else replay, self._state_after(plan, unchanged)

    def _conclude(self, replay: Replay, search: SearchState) -> None:
        """Confirm the replay that the search ended with, or say why it is no repair."""
        result = self._result
        if self._accepted and replay.symptoms != (LOSS,) and (lost := self._lost_state()):
            result.reason = lost
        elif not self._may_count(replay):
            has_edits = self._ranks.first(self._replays.first_pass.finds_edits())
            result.reason = reasons.EDITS_WEIGHTS if has_edits else reasons.OTHER_LOSS
        elif replay.symptoms:
            no_rule = NoRuleApplies(search, result.culprits)
            self._remarks = no_rule.remarks
            result.reason = no_rule.reason(replay.symptoms)
            for rule in self._rules:
                result.culprits = tuple(rule.qualify(result.culprits, search))
        elif self._accepted:
            self._confirm(replay)

        if not (replay.symptoms or replay.used):
            result.is_transient = True
            result.reason = self._reason_for_a_transient()

    def _reason_for_a_transient(self) -> Reason:
        if self._result.repair is not None:
            return joined(reasons.NO_RETURN, _REPLAY_IS_USED, by=", ")
        if self._accepted and self._result.reason is not None:
            return joined(reasons.NO_RETURN, self._result.reason, by=", but ")
        return reasons.NO_RETURN

    def _confirm(self, found: Replay) -> None:
        """Take the repair that the latest replay has found, if the verifier allows it."""
        result = self._result
        result.overflows = False
        self._confirmation = confirmation = Confirmation(
            self._replays,
            self._first,
            self._accepted,
            self._find_bound,
            has_raised=self._has_raised,
            was_traced=self._was_traced,
            wants_own_gradients=self._wants_own_gradients,
        )
        if refusal := confirmation.refusal_of(found):
            result.reason = refusal
            return

        later = self._replays.latest[-1]
        self._replays.first_pass.keep_first_draws()
        self._step.record.losses = later.losses
        result.overflows = bool(later.symptoms)
        result.culprits = merged([self._cured, *(report.mended for report in found.reports)])
        result.repair = found.used | later.used
        result.reports = [*found.reports, *later.reports]
        result.reason = self._rules.explain(result.culprits)
        if confirmation.bound and confirmation.bound.is_from_weights and not self._rules.keep_the_loss(result.repair):
            result.reason = joined(*filter(None, [result.reason, _BOUND_BY_WEIGHTS]))

    def _traced(self, plan: Plan) -> Replay:
        """Replay the step with every op watched, and note what that shows of the user's code."""
        result = self._result
        replay = self._replays.run(plan, traced=True)
        self._was_traced = True
        if replay.used and not replay.symptoms and any(report.is_steered for report in replay.reports):
            replay = replace(replay, symptoms=(GRADIENTS,))  # finite, but of a branch that was taken by accident
        for report in replay.reports:
            self._refusals += report.refusals
            result.path = result.path or report.path
            result.is_compiled |= report.is_compiled
            result.tests_gradients |= report.tests_gradients
        self._first = replace(self._first, is_compiled=result.is_compiled)
        return replay

    def _state_after(self, plan: Plan, replay: Replay) -> SearchState:
        """What the rules are shown of this replay, and the means for their own trials."""

        def try_out(more: Plan) -> Trial:
            trial = self._replays.run(plan | more)
            return Trial(trial.symptoms, trial.reports, trial.losses, trial.sketches)

        def match(first: Trial, second: Trial, share: float) -> bool:
            return all(self._ranks.gather(trials_match(first, second, share)))

        def why_too_large() -> Reason | None:
            share = self._context.norm_of(self._step.gradients()) / self._ranks.size  # of the ranks' average
            return self._find_bound().refusal(share)

        return SearchState(
            self._context,
            plan,
            replay.symptoms,
            replay.reports,
            try_out=try_out,
            match=match,
            gather=self._ranks.gather,
            why_too_large=why_too_large,
            refusals=self._refusals,
            tried=self._tried,
            batches=self._replays.replayer.batches,
        )

    def _may_count(self, replay: Replay) -> bool:
        return all(self._ranks.gather(may_count(self._first, replay, self._rules.used_in(replay.used))))

    def _lost_state(self) -> Reason | None:
        return self._ranks.first(lost_state(self._replays))


def _culprits_of(replay: Replay) -> tuple[Culprit, ...]:
    return merged(report.unmended for report in replay.reports)
