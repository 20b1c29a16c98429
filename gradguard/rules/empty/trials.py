"""The proof that means over nothing may count as 0, which every step makes anew.

One trial leaves them NaN until backward, and follows them. Another has them 0 from the start, and is the step that is
taken. What cannot be followed, such as a branch on `float(mean)` or a comparison in TorchScript, shows as a difference
between the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from gradguard._torch import OutOfStep
from gradguard.records.incident import GRADIENTS, Site
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan, Sites, Use
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.empty import marks
from gradguard.rules.empty.following import HasOtherNans, Verdict
from gradguard.rules.empty.in_step import in_step
from gradguard.rules.empty.marks import Attribute
from gradguard.rules.empty.zeroing import IS_AMBIGUOUS

_ROUNDS = 3  # a mean that is assumed to be 0 may have hidden another
_LEAST_SHARE = 3e-3  # a GPU adds in another order each time
_STEERS = "the step goes another way when it is 0, by a Python number or by code that the guard cannot see into"


class Refused(Exception):
    """The message, if there is one, is the skip's reason."""


def verdicts_in(findings: Iterable[PassReport]) -> list[Verdict]:
    return [verdict for each in findings for verdict in each.notes.get(Verdict, ())]


class Proof:
    """Each method is a collective, and gives all ranks the same answer."""

    def __init__(self, search: SearchState, sites: Sites) -> None:
        self._search_state = search
        self._following = Plan.of(marks.FOLLOW, sites)
        self._assumed = NOTHING
        self.is_finite = False
        """Whether the plan leaves nothing for another rule."""

    def plan(self) -> Plan:
        """The calls that may be 0. Raises `Refused`."""
        self._assume_the_doubted(_needed_in(self._search_state.reports))
        late = self._settled()
        counted = _needed_in(late.reports)
        if not (counted or self._assumed) or set(late.symptoms) - {GRADIENTS}:
            raise Refused
        plan = self._assumed | _zeros(marks.COUNT_CALL, counted) | _wholly_empty(late, counted)
        doubt = self._doubt(late, plan, counted)
        if doubt is None:
            return plan
        self._assume(counted, doubt)
        return self._assumed

    def _settled(self) -> Trial:
        """The trial that follows the means, once those whose value matters are 0."""
        for _ in range(_ROUNDS):
            late = self._run(self._following | self._assumed)
            if not self._assume_the_doubted(_needed_in(late.reports)):
                return late
        raise Refused

    def _assume_the_doubted(self, verdicts: Sequence[Verdict]) -> bool:
        doubted = [each for each in verdicts if each.doubt]
        for verdict in doubted:
            self._assume([verdict], str(verdict.doubt))
        return bool(doubted)

    def _assume(self, verdicts: Sequence[Verdict], doubt: str) -> None:
        for verdict in verdicts:
            if verdict.is_handled:
                raise Refused(f"{verdict.phrase}, and that mean can be no 0, since the loss also tests it for NaN")
            if "approximate" not in verdict.accepted:
                matters = f"since its value can matter: {doubt}"
                raise Refused(f"{verdict.phrase}, and 0 for that mean would be `approximate`, {matters}")
        self._assumed |= _zeros(marks.ASSUME_CALL, verdicts)

    def _doubt(self, late: Trial, plan: Plan, counted: Sequence[Verdict]) -> str | None:
        """How the value of the counted means matters after all. Where it does not, the step itself runs last."""
        extra = Plan.of(marks.SILENCE, plan.sites) if late.symptoms else NOTHING
        holders = {holder for each in late.reports for holder in each.notes.get(Attribute, ())}
        reference = self._run(self._following | self._assumed | extra) if extra and counted else late
        disturbed = self._run(plan | extra | Plan.of(marks.DISTURB, holders)) if holders and counted else None
        early = self._run(plan | extra)
        self.is_finite = not (extra or early.symptoms)
        if counted and not self._match(reference, early):
            return _STEERS
        if disturbed and not self._match(disturbed, early):
            return f"it is written to {_names_of(holders)}, on which later steps depend"
        return None

    def _match(self, first: Trial, second: Trial) -> bool:
        share = max(_LEAST_SHARE, *(4 * each.epsilon for each in first.reports))
        return first.symptoms == second.symptoms and self._search_state.match(first, second, share)

    def _run(self, plan: Plan) -> Trial:
        """A 0 may send one rank down a branch of its own, or make it raise."""
        search = self._search_state
        try:
            with in_step(search.gather) if search.context.has_peers else nullcontext():
                trial = search.try_out(plan)
        except OutOfStep:
            error = None
        except (ArithmeticError, ValueError) as raised:  # a logarithm for the log, say, which takes NaN but not 0
            error = repr(raised)
            search.gather(None)  # which stops the other ranks at their next collective
        else:
            if any(IS_AMBIGUOUS in each.notes for each in trial.reports):
                raise Refused(IS_AMBIGUOUS)
            return trial
        error = next(filter(None, search.gather(error)), None)
        outcome = f"the step raises {error}" if error else "the ranks make different collectives"
        raise Refused(f"with 0 for a mean over nothing, {outcome}")


def _needed_in(findings: Iterable[PassReport]) -> list[Verdict]:
    """An occurrence stands for a call in every batch and on every rank, so it must need its 0 in all of them."""
    verdicts = verdicts_in(findings)
    needed = [each for each in verdicts if each.is_needed]
    spared = {each.occurrence for each in verdicts if not each.is_needed}
    for verdict in needed:
        if verdict.occurrence in spared:
            raise Refused(f"{verdict.phrase}, and a 0 for that mean is not shown to be right in each batch of the step")
        if not verdict.doubt and "convention" not in verdict.accepted:
            raise Refused
    return needed


def _zeros(use: Use, verdicts: Sequence[Verdict]) -> Plan:
    calls = [each.occurrence for each in verdicts]
    return Plan.of(use, calls) | Plan.of(marks.LASTING[use], (each.site for each in calls))


def _wholly_empty(late: Trial, verdicts: Sequence[Verdict]) -> Plan:
    calls = [each.occurrence for each in verdicts]
    mixed = {call for call in calls for each in late.reports if HasOtherNans(call) in each.notes}
    return Plan.of(marks.ALL_EMPTY, set(calls) - mixed)


def _names_of(attributes: Iterable[Site]) -> str:
    return " or ".join(sorted(f"`{each}`" for each in attributes))
