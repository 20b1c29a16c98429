"""A pass in which means over nothing stay NaN until backward, to find out which need a 0 and whether it can matter."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gradguard.diagnosis.forward_trace import Origin
from gradguard.diagnosis.graph import Call
from gradguard.ops import all_finite
from gradguard.records.incident import Fidelity
from gradguard.repair.context import Pass
from gradguard.rules.empty import marks
from gradguard.rules.empty.attributes import holders_in
from gradguard.rules.empty.flow import Dependence
from gradguard.rules.empty.marks import Attribute, Occurrence
from gradguard.rules.empty.means import EmptyMean
from gradguard.rules.empty.zeroing import Zeroing

_SINGLED_OUT = "the code also tests it for NaN, and would take a 0 for a real mean"


@dataclass
class Verdict:
    """What one pass did with one mean over nothing. A pass notes a list of these under this class."""

    occurrence: Occurrence
    phrase: str
    accepted: frozenset[Fidelity]
    is_needed: bool = False
    """Whether the step cannot be finite while it is NaN."""
    doubt: str | None = None
    """How its value can matter."""
    is_handled: bool = False
    """Whether the loss depends on its being NaN, through `nanmean` or the like."""


@dataclass(frozen=True)
class HasOtherNans:
    """The key of a note that a call's result is not finite even without its empty elements."""

    occurrence: Occurrence


class Following(Zeroing):
    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._verdicts: dict[EmptyMean, Verdict] = {}

    def see(self, call: Call, occurrence: Occurrence, mean: EmptyMean | None, result: Tensor) -> None:
        if mean and not mean.is_counted:
            self._verdicts[mean] = Verdict(occurrence, mean.emptiness.phrase, call.accepted)
            self.watch.found = mean, result
        if not self.run.trace and not all_finite(
            result.detach().masked_fill(mean.emptiness.mask, 0) if mean else result
        ):
            self.run.report.notes[HasOtherNans(occurrence)] = True

    def judge(self, roots: list[Tensor]) -> None:
        found = self.flow.dependence_of_all(roots)
        is_cured = all_finite([self.flow.as_zero(root) for root in roots])
        for mean, verdict in self._verdicts.items():
            verdict.is_handled |= mean in found.handled
            verdict.doubt = verdict.doubt or self._doubt(mean, found, roots, is_cured)
        has_doubts = any(each.doubt for each in self._verdicts.values())
        for mean, verdict in self._verdicts.items():
            verdict.is_needed |= bool(verdict.doubt) or (mean in found.linear and (is_cured or has_doubts))
        if is_cured and not has_doubts and not self.run.report.errors:
            self._count(found.linear, roots)

    def conclude(self) -> None:
        self._doubt_those_in_buffers()
        for mean, verdict in self._verdicts.items():  # a metric may be updated after backward
            verdict.doubt = verdict.doubt or (_SINGLED_OUT if verdict.is_needed and mean.is_singled_out else None)
        findings = self.run.report
        findings.notes[Verdict] = list(self._verdicts.values())
        if self._verdicts and not self.run.trace:
            findings.notes[Attribute] = holders_in(self.run.context.model, self.flow)

    def _count(self, means: set[EmptyMean], roots: list[Tensor]) -> None:
        sites = self.run.plan[marks.FOLLOW]
        if not all(each.call.site in sites and "convention" in each.call.accepted for each in means):
            return
        for mean in means:
            mean.count_as_zero()
            self.run.report.note(marks.FOLLOW, mean.call.site, "convention", mean.emptiness.mask)
        self.flow.count_as_zero(only=roots)

    def _doubt(self, mean: EmptyMean, found: Dependence, roots: list[Tensor], is_cured: bool) -> str | None:
        """None also for a NaN that does not reach the loss."""
        is_followed = mean in found.linear or mean in found.carried or mean.is_counted
        if is_followed and mean in found.other:
            return found.other[mean]
        if is_followed and mean.decides:
            return "the code branches on it"
        if is_cured or mean.is_counted or mean in found.handled:
            return None
        # The loss may have a NaN that came by a way which was not followed.
        if not is_followed and self._is_blamed(mean, roots):
            return "it goes through code that the guard cannot see into"
        if mean.was_read and not found.carried:
            return "it is read as a Python number, which may have come back"
        return None

    def _is_blamed(self, mean: EmptyMean, roots: list[Tensor]) -> bool:
        trace = self.run.trace
        return trace is not None and any(Origin("computed", mean.call) in trace.provenance_of(r).nan for r in roots)

    def _doubt_those_in_buffers(self) -> None:
        model = self.run.context.model
        state = (*model.buffers(), *model.parameters()) if self._verdicts else ()
        for tensor in state:
            for mean in self.flow.dependence_of(tensor).means:
                if mean.is_counted or not all_finite(tensor):
                    self._verdicts[mean].is_needed = True
                    self._verdicts[mean].doubt = "it is written to a buffer"
