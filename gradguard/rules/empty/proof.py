"""The proof that means over nothing may count as 0, which every step makes anew.

One trial leaves them NaN until backward, and follows them. Another has them 0 from the start, and is the step that is
taken. What cannot be followed, such as a branch on `float(mean)` or a comparison in TorchScript, shows as a difference
between the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from gradguard._torch import OutOfStep
from gradguard.records.incident import GRADIENTS
from gradguard.records.reasons import Reason, joined
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan, Sites, Use
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.empty import marks, refusals
from gradguard.rules.empty.following import HasOtherNans, MeanVerdict
from gradguard.rules.empty.in_step import in_step
from gradguard.rules.empty.marks import ModuleAttribute
from gradguard.rules.empty.refusals import ZeroRefused

_ROUNDS = 3  # a mean that is assumed to be 0 may have hidden another
_LEAST_SHARE = 3e-3  # a GPU adds in another order each time


def verdicts_in(reports: Iterable[PassReport]) -> list[MeanVerdict]:
    return [verdict for report in reports for verdict in report.notes.get(MeanVerdict, ())]


class ZeroProof:
    """The trials for the means at some sites. All ranks make the same calls, and get the same answers.

    A mean is counted if its 0 is proven not to matter, and assumed if it is 0 only as an approximate repair.
    """

    def __init__(self, search: SearchState, sites: Sites) -> None:
        self._search = search
        self._following = Plan.of(marks.FOLLOW, sites)
        self._assumed = NOTHING
        self.is_finite = False
        """Whether the plan leaves nothing for another rule."""

    def plan(self) -> Plan:
        """Make the proof, and give the calls that may be 0. Raises `ZeroRefused`."""
        self._assume_the_doubted(_needed_in(self._search.reports))
        followed = self._follow_until_settled()
        counted = _needed_in(followed.reports)
        has_zeros = bool(counted or self._assumed)
        if not has_zeros or set(followed.symptoms) - {GRADIENTS}:  # a bad gradient may be for another rule
            raise ZeroRefused
        plan = self._assumed | _zeros(marks.COUNT_CALL, counted) | _wholly_empty(followed, counted)
        doubt = self._doubt(followed, plan, counted)
        if doubt is None:
            return plan
        self._assume(counted, doubt)
        return self._assumed

    def _follow_until_settled(self) -> Trial:
        """The trial that follows the means, once those whose value matters are 0."""
        for _ in range(_ROUNDS):
            followed = self._run(self._following | self._assumed)
            if not self._assume_the_doubted(_needed_in(followed.reports)):
                return followed
        raise ZeroRefused

    def _assume_the_doubted(self, verdicts: Sequence[MeanVerdict]) -> bool:
        """Returns whether there were any."""
        for verdict in verdicts:
            if verdict.doubt:
                self._assume([verdict], verdict.doubt)
        return any(verdict.doubt for verdict in verdicts)

    def _assume(self, verdicts: Sequence[MeanVerdict], doubt: Reason) -> None:
        """Make these means 0 in spite of the doubt, or refuse where that is not allowed."""
        for verdict in verdicts:
            if verdict.is_handled:
                raise ZeroRefused(refusals.HANDLED_BY_THE_LOSS.format(emptiness=verdict.phrase))
            if "approximate" not in verdict.accepted:
                raise ZeroRefused(joined(refusals.VALUE_MATTERS.format(emptiness=verdict.phrase), doubt, by=": "))
        self._assumed |= _zeros(marks.ASSUME_CALL, verdicts)

    def _doubt(self, followed: Trial, plan: Plan, counted: Sequence[MeanVerdict]) -> Reason | None:
        """How the value of the counted means matters after all. Where it does not, the step itself runs last."""
        silence = Plan.of(marks.SILENCE, plan.sites) if followed.symptoms else NOTHING
        holders = {holder for report in followed.reports for holder in report.notes.get(ModuleAttribute, ())}
        if silence and counted:
            followed = self._run(self._following | self._assumed | silence)
        disturbed = None
        if holders and counted:
            disturbed = self._run(plan | silence | Plan.about(marks.DISTURB, holders))
        zeroed = self._run(plan | silence)
        self.is_finite = not (silence or zeroed.symptoms)

        if counted and not self._match(followed, zeroed):
            return refusals.STEERS_THE_STEP
        if disturbed and not self._match(disturbed, zeroed):
            return refusals.IN_AN_ATTRIBUTE.format(attributes=_names_of(holders))
        return None

    def _match(self, first: Trial, second: Trial) -> bool:
        """Whether two trials differ by no more than rounding."""
        share = max(_LEAST_SHARE, *(4 * report.epsilon for report in first.reports))
        return first.symptoms == second.symptoms and self._search.match(first, second, share)

    def _run(self, plan: Plan) -> Trial:
        """Make a trial. Refuses on all ranks if a 0 sends one down a branch of its own, or makes it raise."""
        search = self._search
        try:
            with in_step(search.gather) if search.context.has_peers else nullcontext():
                trial = search.try_out(plan)
        except OutOfStep:
            own_error = None
        except (ArithmeticError, ValueError) as raised:  # a logarithm for the log, say, which takes NaN but not 0
            own_error = repr(raised)
            search.gather(None)  # which stops the other ranks at their next collective
        else:
            if any(refusals.AMBIGUOUS_IN_A_CHECKPOINT in report.notes for report in trial.reports):
                raise ZeroRefused(refusals.AMBIGUOUS_IN_A_CHECKPOINT)
            return trial
        if error := next(filter(None, search.gather(own_error)), None):
            raise ZeroRefused(refusals.ZERO_RAISES.format(error=error))
        raise ZeroRefused(refusals.ZERO_SPLITS_THE_RANKS)


def _needed_in(reports: Iterable[PassReport]) -> list[MeanVerdict]:
    """The verdicts of the means that need a 0. Raises `ZeroRefused` if one of them cannot have it.

    An occurrence stands for a call in every batch and on every rank, so it must need its 0 in all of them.
    """
    verdicts = verdicts_in(reports)
    needed = [verdict for verdict in verdicts if verdict.is_needed]
    spared = {verdict.occurrence for verdict in verdicts if not verdict.is_needed}
    for verdict in needed:
        if verdict.occurrence in spared:
            raise ZeroRefused(refusals.DIFFERS_BY_BATCH.format(emptiness=verdict.phrase))
        if not verdict.doubt and "convention" not in verdict.accepted:
            raise ZeroRefused
    return needed


def _zeros(use: Use, verdicts: Sequence[MeanVerdict]) -> Plan:
    """The plan that zeroes these calls by this use, and remembers their sites."""
    calls = [verdict.occurrence for verdict in verdicts]
    return Plan.of(use, calls) | Plan.of(marks.LASTING[use], (call.site for call in calls))


def _wholly_empty(followed: Trial, verdicts: Sequence[MeanVerdict]) -> Plan:
    """The plan that marks those of these calls whose every NaN was over nothing."""
    calls = [verdict.occurrence for verdict in verdicts]
    mixed = {call for call in calls for report in followed.reports if HasOtherNans(call) in report.notes}
    return Plan.of(marks.ALL_EMPTY, set(calls) - mixed)


def _names_of(attributes: Iterable[ModuleAttribute]) -> str:
    return " or ".join(sorted(f"`{attribute}`" for attribute in attributes))
