"""A pass in which means over nothing stay NaN until backward, to find out which need a 0 and whether it can matter."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradguard.diagnosis.forward_trace import Origin
from gradguard.diagnosis.graph import Call
from gradguard.ops import all_finite
from gradguard.records.incident import Fidelity
from gradguard.records.reasons import Reason
from gradguard.repair.context import Pass
from gradguard.rules.empty import marks, refusals
from gradguard.rules.empty.attributes import holders_in
from gradguard.rules.empty.dependence import Dependence
from gradguard.rules.empty.marks import ModuleAttribute, Occurrence
from gradguard.rules.empty.means import FollowedMean
from gradguard.rules.empty.zeroing import Zeroing


@dataclass
class MeanVerdict:
    """What one pass did with one mean over nothing. A pass notes a list of these under this class."""

    occurrence: Occurrence
    phrase: str
    """Why it is empty."""
    accepted: frozenset[Fidelity]
    """What the policy accepts at its call."""
    is_needed: bool = False
    """Whether the step cannot be finite while it is NaN."""
    doubt: Reason | None = None
    """How its value can matter."""
    is_handled: bool = False
    """Whether the loss depends on its being NaN, through `nanmean` or the like."""


@dataclass(frozen=True)
class HasOtherNans:
    """The key of a note that a call's result is not finite even without its empty elements."""

    occurrence: Occurrence


class Following(Zeroing):
    """The hooks of such a pass. They note a `MeanVerdict` for each mean that is not 0 from the start."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._verdicts: dict[FollowedMean, MeanVerdict] = {}

    def after_candidate(self, call: Call, occurrence: Occurrence, mean: FollowedMean | None, result: Tensor) -> None:
        if mean and not mean.is_counted:
            self._verdicts[mean] = MeanVerdict(occurrence, mean.emptiness.phrase, call.accepted)
            self.watch.found = mean, result
        if self.run.trace:
            return
        rest = result.detach().masked_fill(mean.emptiness.mask, 0) if mean else result
        if not all_finite(rest):
            self.run.report.notes[HasOtherNans(occurrence)] = True

    def judge(self, roots: list[Tensor]) -> None:
        """Find out which means the loss needs. If zeros make it finite and raise no doubt, backward gets them."""
        found = self.flow.dependence_of_all(roots)
        is_cured = all_finite([self.flow.as_zero(root) for root in roots])
        for mean, verdict in self._verdicts.items():
            verdict.is_handled |= mean in found.handled
            verdict.doubt = verdict.doubt or self._doubt(mean, found, roots, is_cured)
        has_doubts = any(verdict.doubt for verdict in self._verdicts.values())
        for mean, verdict in self._verdicts.items():
            # While another mean is in doubt, the loss may be NaN for that one's sake alone.
            zero_helps = mean in found.linear and (is_cured or has_doubts)
            verdict.is_needed |= bool(verdict.doubt) or zero_helps
        if is_cured and not has_doubts and not self.run.report.errors:
            self._count(found.linear, roots)

    def conclude(self) -> None:
        self._doubt_those_in_buffers()
        for mean, verdict in self._verdicts.items():  # a metric may be updated after backward
            if verdict.is_needed and mean.is_singled_out and not verdict.doubt:
                verdict.doubt = refusals.SINGLED_OUT
        notes = self.run.report.notes
        notes[MeanVerdict] = list(self._verdicts.values())
        if self._verdicts and not self.run.trace:
            notes[ModuleAttribute] = holders_in(self.run.context.model, self.flow)

    def _count(self, means: set[FollowedMean], roots: list[Tensor]) -> None:
        """Count these means as 0 in the roots, if the plan and the policy allow it for all of them."""
        sites = self.run.plan[marks.FOLLOW]
        if not all(mean.call.site in sites and "convention" in mean.call.accepted for mean in means):
            return
        for mean in means:
            mean.count_as_zero()
            self.run.report.note(marks.FOLLOW, mean.call.site, "convention", mean.emptiness.mask)
        self.flow.count_as_zero(only=roots)

    def _doubt(self, mean: FollowedMean, found: Dependence, roots: list[Tensor], is_cured: bool) -> Reason | None:
        """How the mean's value can matter to these roots. None also for a NaN that does not reach them."""
        is_followed = mean in found.linear or mean in found.carried or mean.is_counted
        if is_followed and mean in found.other:
            return found.other[mean]
        if is_followed and mean.decides:
            return refusals.BRANCHED_ON
        if is_cured or mean.is_counted or mean in found.handled:
            return None
        # The loss may have a NaN that came by a way which was not followed.
        if not is_followed and self._is_blamed(mean, roots):
            return refusals.HIDDEN_CODE
        if mean.was_read and not found.carried:
            return refusals.READ_AS_A_NUMBER
        return None

    def _is_blamed(self, mean: FollowedMean, roots: list[Tensor]) -> bool:
        """Whether the trace, if there is one, puts a NaN of the roots down to this mean."""
        trace = self.run.trace
        if trace is None:
            return False
        origin = Origin("computed", mean.call)
        return any(origin in trace.provenance_of(root).nan for root in roots)

    def _doubt_those_in_buffers(self) -> None:
        """Doubt each mean that has reached a buffer or a weight, where later steps would read it."""
        if not self._verdicts:
            return
        model = self.run.context.model
        for tensor in (*model.buffers(), *model.parameters()):
            for mean in self.flow.dependence_of(tensor).means:
                if mean.is_counted or not all_finite(tensor):
                    self._verdicts[mean].is_needed = True
                    self._verdicts[mean].doubt = refusals.IN_A_BUFFER
