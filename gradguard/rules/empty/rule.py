"""The rule Empty: a mean over nothing counts as 0, where its value cannot matter to the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradguard.records.incident import Culprit
from gradguard.records.reasons import Reason
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.plan import NOTHING, Plan, Sites
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.empty import marks
from gradguard.rules.empty.following import Following
from gradguard.rules.empty.other_uses import OtherUses
from gradguard.rules.empty.proof import ZeroProof, verdicts_in
from gradguard.rules.empty.refusals import ZeroRefused
from gradguard.rules.empty.zeroing import RULE, Zeroing

_DISABLED = Reason("needs_convention", "a mean over nothing would count as 0 if the policy accepted `convention` there")


class Empty(Rule):
    """Counts means over nothing as 0. Each step that has one shows anew that it may."""

    name = RULE
    fidelity = "convention"
    uses = marks.USES
    cause = "empty"
    keeps_loss = False

    def propose(self, search: SearchState) -> Plan:
        sites = frozenset(verdict.occurrence.site for verdict in verdicts_in(search.reports) if verdict.is_needed)
        if not sites or (Empty, search.plan) in search.tried:
            return NOTHING
        search.tried.add((Empty, search.plan))
        try:
            return ZeroProof(search, sites).plan()
        except ZeroRefused as refusal:
            if refusal.reason:
                search.refusals.append(refusal.reason)
            return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        proof = ZeroProof(search, remembered[marks.KEPT] | remembered[marks.ASSUMED])
        try:
            plan = proof.plan()
        except ZeroRefused:
            return NOTHING
        is_news = bool(plan.lasting - remembered)  # which needs a trace for its report
        return plan if proof.is_finite and not is_news else NOTHING

    def apply(self, run: Pass) -> Hooks | None:
        has_zeros = bool(run.plan[marks.COUNT_CALL] or run.plan[marks.ASSUME_CALL])
        if run.trace:
            return OtherUses(run) if has_zeros else Following(run)
        if run.plan[marks.FOLLOW]:
            return Following(run)
        return Zeroing(run) if has_zeros else None

    def explain(self) -> str:
        return (
            "a mean over nothing counts as 0, which is approximate "
            "only if it reaches the loss through more than sums and constant factors"
        )

    def advise(self, culprits: Sequence[Culprit]) -> str:
        return "sum the terms, then divide by `torch.where(count > 0, count, 1)`"

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        only_summed = used[marks.KEPT] - used[marks.ASSUMED] - used[marks.OTHER_USES]
        return [
            replace(culprit, rule=self.name, is_only_summed=_is_at(culprit, only_summed))
            for culprit in culprits
            if culprit.emptiness and _is_at(culprit, used[marks.KEPT] | used[marks.ASSUMED])
        ]

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        needed = [verdict for verdict in verdicts_in(search.reports) if verdict.is_needed]
        if not needed or any(verdict.doubt for verdict in needed):
            return None
        return _DISABLED


def _is_at(culprit: Culprit, sites: Sites) -> bool:
    place = culprit.op, culprit.file, culprit.line, culprit.column
    return any(place == (site.op, site.file, site.line, site.column) for site in sites)
