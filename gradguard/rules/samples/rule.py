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
from gradguard.rules.samples.arranging import NoiseMode, TrialWatch, staging_in
from gradguard.rules.samples.births import Births
from gradguard.rules.samples.budget import LeftOut, SampleBudget, dropped_in
from gradguard.rules.samples.dropping import dropping_edit
from gradguard.rules.samples.marks import Row
from gradguard.rules.samples.masks import MaskWatch
from gradguard.rules.samples.narrowing import Narrowing
from gradguard.rules.samples.proof import DropProof
from gradguard.rules.samples.row_numbers import is_a_graph, require_no_row_numbers
from gradguard.rules.samples.suspects import StepRows, spoils_a_whole_batch, suspects_from_trace
from gradguard.rules.samples.trials import Trials
from gradguard.rules.samples.verdict import DropRefused, RowVerdict

_DISABLED = Reason(
    "needs_partial",
    "to train on the batch's other samples, add `repair: {accept: [exact, convention, partial]}` to the policy",
)


class Samples(BatchRule):
    """Drops a step's bad rows. Each step that loses some shows anew that they are bad, and that they are samples."""

    name = marks.NAME
    fidelity = "partial"
    uses = marks.USES

    def propose(self, search: SearchState) -> Plan:
        def is_allowed(culprit: Culprit) -> bool:
            return self.fidelity in search.context.permissions.of(culprit)

        step_rows = suspects_from_trace(search, is_allowed)
        if not step_rows.suspects:
            if verdict := _why_no_suspects(search, step_rows):
                search.refusals.append(verdict.reason)
            return NOTHING
        try:
            return _proven_drop(search, step_rows)
        except DropRefused as refusal:
            search.refusals.extend(refusal.reasons)
            if refusal.verdict is not RowVerdict.UNCLEAR:
                return NOTHING

        # The rest may have failed for a bad row that the trace did not name.
        wider = suspects_from_trace(search, is_allowed, widely=True)
        if wider.suspected.keys() <= step_rows.suspected.keys():
            return NOTHING
        try:
            return _proven_drop(search, wider)
        except DropRefused as refusal:
            search.refusals.extend(refusal.reasons)
            return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        if {LOSS, EXCEPTION}.isdisjoint(search.symptoms):  # under a finite loss, an exact rule may keep every row
            return NOTHING
        step_rows = hints.suspects_from_hints(search, remembered)
        if not (step_rows.suspects and hints.can_spare_the_trace(search, step_rows, remembered)):
            return NOTHING
        trials = Trials(search, step_rows)
        try:
            bad = _bad_rows(trials)
            if not hints.explain_all_of(search, step_rows, bad, remembered):
                return NOTHING
            plan = step_rows.plan_for(bad)
            expects_noise = search.context.memory.get(NoiseMode, True)
            _prove(DropProof(trials, bad, expects_noise), plan, search.context)
        except DropRefused:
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
            return TrialWatch(run, staging)
        if run.trace and self.fidelity in run.context.permissions.anywhere:
            return Births(run)
        return MaskWatch(run) if marks.ROW in run.plan.uses or run.plan[marks.MASKS] else None

    def explain(self) -> str:
        return "some samples are bad and the rest are not, so the step is that of the batch without them"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        root = next(culprit for culprit in culprits if culprit.rule == self.name)
        listed = "; `gradguard report` lists their dataset indices" if root.dataset_indices else ""
        if root.phase == "input":
            return f"clean or filter out the samples in which {root.input or 'the batch'} is not finite{listed}"
        return f"filter out the samples on which `{root.op}` fails, or handle them there{listed}"

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        """The blamed ops. The pass on fewer rows names the inputs itself, without the values that the step handles."""
        named = [culprit for culprit in culprits if culprit.site in used[marks.BLAMED_OP]]
        hidden = used[marks.BLAMED_OP].difference(culprit.site for culprit in named)
        own = [*named, *map(culprit_at, sorted(hidden, key=str))]
        return [replace(culprit, rule=self.name, rows_are_samples=True) for culprit in own]

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        if not search.context.permissions.anywhere or search.symptoms == (LOSS,):
            return None
        if self.fidelity in search.context.permissions.anywhere:  # it is kept from this place on purpose
            return None
        step_rows = suspects_from_trace(search, lambda culprit: True)
        if not step_rows.suspects:
            return None
        verdict = _verdict_for_a_report(Trials(search, step_rows))
        _keep_for_reports(verdict, step_rows, search.context)
        return _DISABLED if verdict is RowVerdict.SAMPLES else None

    def qualify(self, culprits: Sequence[Culprit], search: SearchState) -> list[Culprit]:
        """Tell each culprit whether its rows are samples, where that is known. A collective."""
        lengths = {culprit.shape[0] for culprit in culprits if culprit.shape}
        own = {length for length in lengths if any(is_a_graph(batch, length) for batch in search.batches)}
        nodes = set().union(*search.gather(own))
        memory = search.context.memory
        # The culprits that share a first dimension share its meaning.
        known = {
            culprit.shape[:1]: memory[Samples, culprit.place]
            for culprit in culprits
            if (Samples, culprit.place) in memory
        }
        known |= {(length,): False for length in nodes}
        return [replace(culprit, rows_are_samples=known.get(culprit.shape[:1])) for culprit in culprits]


def _why_no_suspects(search: SearchState, step_rows: StepRows) -> RowVerdict | None:
    """The refusal to give for a step with no suspects, if the rule has one. A collective."""
    if spoils_a_whole_batch(search):
        return RowVerdict.NONE_LEFT
    names_rows = any(culprit.samples for report in search.reports for culprit in report.unmended)
    return RowVerdict.NO_BATCH if names_rows and step_rows.anchor is None else None


def _proven_drop(search: SearchState, step_rows: StepRows) -> Plan:
    """The plan that drops the bad rows, with hints for later steps. Raises `DropRefused` where the proof fails."""
    trials = Trials(search, step_rows)
    try:
        bad = _bad_rows(trials)
        plan = step_rows.plan_for(bad)
        _prove(DropProof(trials, bad), plan, search.context)
    except DropRefused as refusal:
        _keep_for_reports(refusal.verdict, step_rows, search.context)
        raise
    _keep_for_reports(RowVerdict.SAMPLES, step_rows, search.context)
    return plan | hints.hints_from(search, step_rows, bad)


def _prove(proof: DropProof, plan: Plan, context: RunContext) -> None:
    """Make the proof, and note whether the next step had better watch for noise from its first trial on."""
    proof.prove(plan)
    context.memory[NoiseMode] = proof.needed_the_watch


def _bad_rows(trials: Trials) -> frozenset[Row]:
    """The suspected rows that make the step fail. Raises `DropRefused` where rows are not what is at fault."""
    require_no_row_numbers(trials)
    bad = Narrowing(trials).bad_rows()
    if not bad:
        raise DropRefused(RowVerdict.UNCLEAR)
    ops = [suspect for suspect in trials.step_rows.to_blame_for(bad) if suspect.is_an_op]
    spoiled_by_ops = [row for row in bad if any(row in op.rows for op in ops)]
    if trials.step_rows.is_most(len(spoiled_by_ops)):  # then the ops are at fault themselves
        raise DropRefused(RowVerdict.UNCLEAR)
    return bad


def _verdict_for_a_report(trials: Trials) -> RowVerdict:
    """Whether the rows are samples, where the policy lets none go.

    It only decides on a line of advice, so one skip's trials serve the later.
    """
    step_rows = trials.step_rows
    context = trials.search.context
    key = RowVerdict, frozenset(step_rows.layouts[row.batch] for row in step_rows.suspected)
    try:
        require_no_row_numbers(trials)
    except DropRefused as refusal:
        return refusal.verdict
    if context.is_sharded:  # a report is not worth a pass that may raise half way
        return RowVerdict.UNCLEAR
    if context.memory.get(key) in (None, RowVerdict.TOO_FEW, RowVerdict.NONE_LEFT):  # those two took no trial
        try:
            DropProof(trials, frozenset(step_rows.suspected)).prove_for_advice()
            context.memory[key] = RowVerdict.SAMPLES
        except DropRefused as refusal:
            context.memory[key] = refusal.verdict
    return context.memory[key]


def _keep_for_reports(verdict: RowVerdict, step_rows: StepRows, context: RunContext) -> None:
    """Remember the verdict for `qualify`, which tells a skip's report whether to speak of samples."""
    context.memory.update({(Samples, suspect.place): verdict.rows_are_samples for suspect in step_rows.suspects})
