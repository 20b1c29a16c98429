"""The rule Samples: the step of the batch without its bad samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradguard.diagnosis.culprits import culprit_at
from gradguard.records.incident import EXCEPTION, LOSS, Culprit
from gradguard.records.reasons import Reason
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import BatchEdit, BatchRule, Hooks, SearchState
from gradguard.rules.samples import hints, marks
from gradguard.rules.samples.arranging import Noise, Watching, staging_in
from gradguard.rules.samples.births import Births
from gradguard.rules.samples.budget import LeftOut, SampleBudget, dropped_in
from gradguard.rules.samples.dropping import dropping_edit
from gradguard.rules.samples.evidence import Evidence, is_a_graph, require_no_table_of_rows
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.masks import MaskWatch
from gradguard.rules.samples.narrowing import Narrowing
from gradguard.rules.samples.suspects import Lineup, spoils_a_whole_batch, traced_lineup
from gradguard.rules.samples.trials import Trials
from gradguard.rules.samples.verdict import Refused, Verdict

_DISABLED = Reason(
    "needs_partial",
    "to train on the batch's other samples, add `repair: {accept: [exact, convention, partial]}` to the policy",
)


class Samples(BatchRule):
    """Each step that loses rows shows anew that they are bad, and that they are samples."""

    name = marks.NAME
    fidelity = "partial"
    uses = marks.USES

    def propose(self, search: SearchState) -> Plan:
        def is_allowed(culprit: Culprit) -> bool:
            return self.fidelity in search.context.permissions.of(culprit)

        lineup = traced_lineup(search, is_allowed)
        if not lineup.suspects:
            if spoils_a_whole_batch(search):
                search.refusals.append(Verdict.NONE_LEFT.reason)
            elif lineup.anchor is None and any(c.samples for each in search.reports for c in each.unmended):
                search.refusals.append(Verdict.NO_BATCH.reason)
            return NOTHING
        try:
            return _proven_drop(search, lineup)
        except Refused as refusal:
            search.refusals.extend(refusal.reasons)
            if refusal.verdict is not Verdict.UNCLEAR:
                return NOTHING
        wider = traced_lineup(search, is_allowed, widely=True)
        try:
            return _proven_drop(search, wider) if wider.rows.keys() - lineup.rows.keys() else NOTHING
        except Refused as refusal:
            search.refusals.extend(refusal.reasons)
            return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        if {LOSS, EXCEPTION}.isdisjoint(search.symptoms):  # under a finite loss, an exact rule may keep every row
            return NOTHING
        lineup = hints.hinted_lineup(search, remembered)
        if not (lineup.suspects and hints.can_spare_the_trace(search, lineup, remembered)):
            return NOTHING
        trials = Trials(search, lineup)
        try:
            bad = _bad_rows(trials)
            if not hints.explain_all_of(search, lineup, bad, remembered):
                return NOTHING
            plan = lineup.plan_for(bad)
            _prove(Evidence(trials, bad, search.context.memory.get(Noise, True)), plan, search.context)
        except Refused:
            return NOTHING
        return plan

    def edit(self, batch: Any, plan: Plan, context: RunContext, microbatch: int) -> BatchEdit | None:
        if staging := staging_in(plan):
            return staging.edit(batch, (context.ranks.rank, microbatch))
        return dropping_edit(batch, plan, context, microbatch)

    def charge(self, context: RunContext, step: int, reports: Sequence[PassReport], batches: int) -> Reason | None:
        budget = context.memory.setdefault(SampleBudget, SampleBudget(context.policy.samples))
        step_size = batches * max(report.notes_of(LeftOut).batch_size for report in reports)
        return budget.charge(step, len(dropped_in(reports)), step_size)

    def losses(self, reports: Sequence[PassReport]) -> dict[str, Any]:
        return {"dropped_samples": dropped_in(reports)}

    def apply(self, run: Pass) -> Hooks | None:
        if staging := staging_in(run.plan):
            return Watching(run, staging)
        if run.trace and self.fidelity in run.context.permissions.anywhere:
            return Births(run)
        return MaskWatch(run) if run.plan[marks.ROW] or run.plan[marks.MASKS] else None

    def explain(self) -> str:
        return "some samples are bad and the rest are not, so the step is that of the batch without them"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        root = next(each for each in culprits if each.rule == self.name)
        listed = "; `gradguard report` lists their dataset indices" if root.dataset_indices else ""
        if root.phase == "input":
            return f"clean or filter out the samples in which {root.input or 'the batch'} is not finite{listed}"
        return f"filter out the samples on which `{root.op}` fails, or handle them there{listed}"

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        """Only the ops. The pass on fewer rows names the inputs itself, without the values that the step handles."""
        named = [each for each in culprits if each.site in used[marks.BLAMED_OP]]
        hidden = used[marks.BLAMED_OP].difference(each.site for each in named)
        own = [*named, *map(culprit_at, sorted(hidden, key=str))]
        return [replace(each, rule=self.name, rows_are_samples=True) for each in own]

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        if not search.context.permissions.anywhere or search.symptoms == (LOSS,):
            return None
        if self.fidelity in search.context.permissions.anywhere:  # it is kept from this place on purpose
            return None
        lineup = traced_lineup(search, lambda culprit: True)
        if not lineup.suspects:
            return None
        verdict = _verdict_for_a_report(Trials(search, lineup))
        _keep_for_reports(verdict, lineup, search.context)
        return _DISABLED if verdict is Verdict.SAMPLES else None

    def qualify(self, culprits: Sequence[Culprit], search: SearchState) -> list[Culprit]:
        lengths = {each.shape[0] for each in culprits if each.shape}
        own = {length for length in lengths if any(is_a_graph(batch, length) for batch in search.batches)}
        nodes = set().union(*search.gather(own))
        memory = search.context.memory
        # The culprits that share a first dimension share its meaning.
        known = {each.shape[:1]: memory[Samples, each.place] for each in culprits if (Samples, each.place) in memory}
        known |= {(length,): False for length in nodes}
        return [replace(each, rows_are_samples=known.get(each.shape[:1])) for each in culprits]


def _proven_drop(search: SearchState, lineup: Lineup) -> Plan:
    """The plan that drops the bad rows, with hints for later steps. Raises `Refused` where the proof fails."""
    trials = Trials(search, lineup)
    try:
        bad = _bad_rows(trials)
        plan = lineup.plan_for(bad)
        _prove(Evidence(trials, bad), plan, search.context)
    except Refused as refusal:
        _keep_for_reports(refusal.verdict, lineup, search.context)
        raise
    _keep_for_reports(Verdict.SAMPLES, lineup, search.context)
    return plan | hints.hints_from(search, lineup, bad)


def _prove(evidence: Evidence, plan: Plan, context: RunContext) -> None:
    """Also notes whether the next step had better watch for noise from its first trial on."""
    evidence.allows_the_drop(plan)
    context.memory[Noise] = evidence.needed_the_watch


def _bad_rows(trials: Trials) -> frozenset[Row]:
    require_no_table_of_rows(trials)
    bad = Narrowing(trials).bad_rows()
    if not bad:
        raise Refused(Verdict.UNCLEAR)
    ops = [each for each in trials.lineup.to_blame_for(bad) if each.is_an_op]
    if trials.lineup.is_most(sum(any(row in each.rows for each in ops) for row in bad)):
        raise Refused(Verdict.UNCLEAR)
    return bad


def _verdict_for_a_report(trials: Trials) -> Verdict:
    """Where the policy lets no row go. It only decides on a line of advice, so one skip's trials serve the later."""
    lineup = trials.lineup
    context = trials.search.context
    key = Verdict, frozenset(lineup.layouts[row[:2]] for row in lineup.rows)
    try:
        require_no_table_of_rows(trials)
    except Refused as refusal:
        return refusal.verdict
    if context.is_sharded:  # a report is not worth a pass that may raise half way
        return Verdict.UNCLEAR
    if context.memory.get(key) in (None, Verdict.TOO_FEW, Verdict.NONE_LEFT):  # those two took no trial
        try:
            Evidence(trials, frozenset(lineup.rows)).suggests_a_drop()
            context.memory[key] = Verdict.SAMPLES
        except Refused as refusal:
            context.memory[key] = refusal.verdict
    return context.memory[key]


def _keep_for_reports(verdict: Verdict, lineup: Lineup, context: RunContext) -> None:
    """For `qualify`, which tells a skip's report whether to speak of samples."""
    context.memory.update({(Samples, each.place): verdict.rows_are_samples for each in lineup.suspects})
