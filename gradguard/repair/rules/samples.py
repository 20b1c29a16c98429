"""The rule Samples: the step of the batch without its bad samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradguard.diagnosis.culprits import culprit_at
from gradguard.incident import EXCEPTION, LOSS, Culprit
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Edit, Hooks, Inquiry, Rule
from gradguard.repair.samples import hints, marks
from gradguard.repair.samples.arranging import Noise, Watching, staging_in
from gradguard.repair.samples.births import Births
from gradguard.repair.samples.dropping import dropping_edit
from gradguard.repair.samples.evidence import Evidence, is_a_graph, require_no_table_of_rows
from gradguard.repair.samples.marks import Row
from gradguard.repair.samples.masks import MaskWatch
from gradguard.repair.samples.narrowing import Narrowing
from gradguard.repair.samples.suspects import Lineup, spoils_a_whole_batch, traced_lineup
from gradguard.repair.samples.trials import Trials
from gradguard.repair.samples.verdict import Refused, Verdict
from gradguard.repair.scene import Pass, Scene

_REGRET = "to train on the batch's other samples, add `repair: {accept: [exact, convention, partial]}` to the policy"


class Samples(Rule):
    """Each step that loses rows shows anew that they are bad, and that they are samples."""

    name = marks.NAME
    fidelity = "partial"
    uses = marks.USES
    keeps_loss = keeps_gradient = False

    def propose(self, inquiry: Inquiry) -> Plan:
        def is_allowed(culprit: Culprit) -> bool:
            return self.fidelity in inquiry.scene.permissions.of(culprit)

        lineup = traced_lineup(inquiry, is_allowed)
        if not lineup.suspects:
            if spoils_a_whole_batch(inquiry):
                inquiry.refusals.append(Verdict.NONE_LEFT.value)
            elif lineup.anchor is None and any(c.samples for each in inquiry.findings for c in each.unmended):
                inquiry.refusals.append(Verdict.NO_BATCH.value)
            return NOTHING
        try:
            return _proven_drop(inquiry, lineup)
        except Refused as refusal:
            inquiry.refusals.extend(refusal.reasons)
            if refusal.verdict is not Verdict.UNCLEAR:
                return NOTHING
        wider = traced_lineup(inquiry, is_allowed, widely=True)
        try:
            return _proven_drop(inquiry, wider) if wider.rows.keys() - lineup.rows.keys() else NOTHING
        except Refused as refusal:
            inquiry.refusals.extend(refusal.reasons)
            return NOTHING

    def recall(self, inquiry: Inquiry, remembered: Plan) -> Plan:
        if {LOSS, EXCEPTION}.isdisjoint(inquiry.symptoms):  # under a finite loss, an exact rule may keep every row
            return NOTHING
        lineup = hints.hinted_lineup(inquiry, remembered)
        if not (lineup.suspects and hints.can_spare_the_trace(inquiry, lineup, remembered)):
            return NOTHING
        trials = Trials(inquiry, lineup)
        try:
            bad = _bad_rows(trials)
            if not hints.explain_all_of(inquiry, lineup, bad, remembered):
                return NOTHING
            plan = lineup.plan_for(bad)
            _prove(Evidence(trials, bad, inquiry.scene.memory.get(Noise, True)), plan, inquiry.scene)
        except Refused:
            return NOTHING
        return plan

    def edit(self, batch: Any, plan: Plan, scene: Scene, microbatch: int) -> Edit | None:
        if staging := staging_in(plan):
            return staging.edit(batch, (scene.rank, microbatch))
        return dropping_edit(batch, plan, scene, microbatch)

    def apply(self, run: Pass) -> Hooks | None:
        if staging := staging_in(run.plan):
            return Watching(run, staging)
        if run.trace and self.fidelity in run.scene.permissions.anywhere:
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

    def cured(self, culprits: Sequence[Culprit], used: Plan, scene: Scene) -> list[Culprit]:
        """Only the ops. The pass on fewer rows names the inputs itself, without the values that the step handles."""
        named = [each for each in culprits if each.site in used[marks.BLAMED_OP]]
        hidden = used[marks.BLAMED_OP].difference(each.site for each in named)
        own = [*named, *map(culprit_at, sorted(hidden, key=str))]
        return [replace(each, rule=self.name, rows_are_samples=True) for each in own]

    def regret(self, inquiry: Inquiry) -> str | None:
        if not inquiry.scene.permissions.anywhere or inquiry.symptoms == (LOSS,):
            return None
        if self.fidelity in inquiry.scene.permissions.anywhere:  # it is kept from this place on purpose
            return None
        lineup = traced_lineup(inquiry, lambda culprit: True)
        if not lineup.suspects:
            return None
        verdict = _verdict_for_a_report(Trials(inquiry, lineup))
        _keep_for_reports(verdict, lineup, inquiry.scene)
        return _REGRET if verdict is Verdict.SAMPLES else None

    def qualify(self, culprits: Sequence[Culprit], inquiry: Inquiry) -> list[Culprit]:
        lengths = {each.shape[0] for each in culprits if each.shape}
        own = {length for length in lengths if any(is_a_graph(batch, length) for batch in inquiry.batches)}
        nodes = set().union(*inquiry.gather(own))
        memory = inquiry.scene.memory
        # The culprits that share a first dimension share its meaning.
        known = {each.shape[:1]: memory[Samples, each.place] for each in culprits if (Samples, each.place) in memory}
        known |= {(length,): False for length in nodes}
        return [replace(each, rows_are_samples=known.get(each.shape[:1])) for each in culprits]


def _proven_drop(inquiry: Inquiry, lineup: Lineup) -> Plan:
    """The plan that drops the bad rows, with hints for later steps. Raises `Refused` where the proof fails."""
    trials = Trials(inquiry, lineup)
    try:
        bad = _bad_rows(trials)
        plan = lineup.plan_for(bad)
        _prove(Evidence(trials, bad), plan, inquiry.scene)
    except Refused as refusal:
        _keep_for_reports(refusal.verdict, lineup, inquiry.scene)
        raise
    _keep_for_reports(Verdict.SAMPLES, lineup, inquiry.scene)
    return plan | hints.hints_from(inquiry, lineup, bad)


def _prove(evidence: Evidence, plan: Plan, scene: Scene) -> None:
    """Also notes whether the next step had better watch for noise from its first trial on."""
    evidence.allows_the_drop(plan)
    scene.memory[Noise] = evidence.needed_the_watch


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
    scene = trials.inquiry.scene
    key = Verdict, frozenset(lineup.layouts[row[:2]] for row in lineup.rows)
    try:
        require_no_table_of_rows(trials)
    except Refused as refusal:
        return refusal.verdict
    if scene.is_sharded:  # a report is not worth a pass that may raise half way
        return Verdict.UNCLEAR
    if scene.memory.get(key) in (None, Verdict.TOO_FEW, Verdict.NONE_LEFT):  # those two took no trial
        try:
            Evidence(trials, frozenset(lineup.rows)).suggests_a_drop()
            scene.memory[key] = Verdict.SAMPLES
        except Refused as refusal:
            scene.memory[key] = refusal.verdict
    return scene.memory[key]


def _keep_for_reports(verdict: Verdict, lineup: Lineup, scene: Scene) -> None:
    """For `qualify`, which tells a skip's report whether to speak of samples."""
    scene.memory.update({(Samples, each.place): verdict.rows_are_samples for each in lineup.suspects})
