"""The rule Samples: the step of the batch without its bad samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradguard.incident import LOSS, Culprit
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Edit, Hooks, Inquiry, Rule
from gradguard.repair.samples import marks
from gradguard.repair.samples.births import Births
from gradguard.repair.samples.dropping import CHECKS, edit_for
from gradguard.repair.samples.evidence import Verdict, is_a_graph, verdict_on
from gradguard.repair.samples.suspects import Lineup
from gradguard.repair.samples.trials import Stillness, Trials
from gradguard.repair.scene import Pass, Scene

_NO_BATCH = "no sample was dropped, since the guard sees no batch that has the bad rows"
_NONE_LEFT = "no sample was dropped, since a batch would have none left"
_EXCHANGED = "no sample was dropped, since the ranks exchange tensors that need batches of one size"
_REGRET = "to train on the batch's other samples, add `repair: {accept: [exact, convention, partial]}` to the policy"


class Samples(Rule):
    name, fidelity, uses = marks.NAME, "partial", marks.USES
    keeps_loss = keeps_gradient = False

    def propose(self, inquiry: Inquiry) -> Plan:
        permissions = inquiry.scene.permissions
        lineup = Lineup(inquiry, lambda culprit: self.fidelity in permissions.of(culprit))
        if not lineup.suspects:
            if lineup.spoils_a_whole_batch:
                inquiry.refusals.append(_NONE_LEFT)
            elif lineup.anchor is None and any(c.samples for each in inquiry.findings for c in each.unmended):
                inquiry.refusals.append(_NO_BATCH)
            return NOTHING
        known = len(inquiry.refusals)
        if (verdict := self._verdict(inquiry, lineup, may_retry=True)) is not Verdict.SAMPLES:
            inquiry.refusals.insert(known, verdict.value)  # what a trial ran into says more
            return NOTHING
        trials = Trials(inquiry, lineup)
        suspects, is_new = trials.fewest_suspects(), not inquiry.plan[marks.ROWS].issuperset(lineup.layouts)
        if is_new and inquiry.scene.has_peers and not trials.ranks_may_differ_in_size(suspects):
            inquiry.refusals.append(_EXCHANGED)
            return NOTHING
        return lineup.plan_for(suspects)

    def edit(self, batch: Any, plan: Plan, scene: Scene, microbatch: int) -> Edit | None:
        # A checkpoint may bring checks from a run whose policy accepted them.
        may_edit = plan[marks.ROWS] and (plan[marks.FILL] or self.fidelity in scene.permissions.anywhere)
        return edit_for(batch, plan, scene, microbatch) if may_edit else None

    def apply(self, run: Pass) -> Hooks | None:
        if run.plan[marks.STILL]:
            return Stillness(run)
        return Births(run) if run.trace and self.fidelity in run.scene.permissions.anywhere else None

    def explain(self) -> str:
        return "some samples are bad and the rest are not, so the step is that of the batch without them"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        root = next(each for each in culprits if each.rule == self.name)
        listed = "; `gradguard report` lists their dataset indices" if root.dataset_indices else ""
        if root.phase == "input":
            return f"clean or filter out the samples in which {root.input or 'the batch'} is not finite{listed}"
        return f"filter out the samples on which `{root.op}` fails, or handle them there{listed}"

    def cured(self, culprits: Sequence[Culprit], used: Plan, scene: Scene) -> list[Culprit]:
        paths = {site.op for use in CHECKS for site in used[use]}
        own = (each for each in culprits if each.input in paths or marks.of_culprit(each) in used[marks.BLAMED])
        return [replace(each, rule=self.name, rows_are_samples=True) for each in own]

    def regret(self, inquiry: Inquiry) -> str | None:
        if not inquiry.scene.permissions.anywhere or inquiry.symptoms == (LOSS,):
            return None
        if self.fidelity in inquiry.scene.permissions.anywhere:  # it is kept from this place on purpose
            return None
        lineup = Lineup(inquiry, lambda culprit: True)
        if not lineup.suspects:
            return None
        verdict = self._verdict(replace(inquiry, refusals=[]), lineup, may_retry=False)
        return _REGRET if verdict is Verdict.SAMPLES else None

    def qualify(self, culprits: Sequence[Culprit], inquiry: Inquiry) -> list[Culprit]:
        lengths = {each.shape[0] for each in culprits if each.shape}
        own = {length for length in lengths if any(is_a_graph(batch, length) for batch in inquiry.batches)}
        nodes, memory = set().union(*inquiry.gather(own)), inquiry.scene.memory
        # The culprits that share a first dimension share its meaning.
        known = {each.shape[:1]: memory[Samples, each.place] for each in culprits if (Samples, each.place) in memory}
        known |= {(length,): False for length in nodes}
        return [replace(each, rows_are_samples=known.get(each.shape[:1])) for each in culprits]

    def _verdict(self, inquiry: Inquiry, lineup: Lineup, may_retry: bool) -> Verdict:
        verdict = verdict_on(inquiry, lineup, may_retry)
        inquiry.scene.memory.update({(Samples, each.place): verdict.rows_are_samples for each in lineup.suspects})
        return verdict
