"""A pass in which the calls that its plan names give 0 over nothing from the start, as a fix by hand would."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.backward_trace import Gradients
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.means import Candidate, Emptiness, may_be_a_mean
from gradguard.diagnosis.sites import calling_lines
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.plan import Use
from gradguard.repair.rule import Hooks
from gradguard.rules.empty import marks, refusals
from gradguard.rules.empty.attributes import disturbed
from gradguard.rules.empty.marks import CallingLines, ModuleAttribute, Occurrence
from gradguard.rules.empty.means import FollowedMean
from gradguard.rules.empty.watch import Watch
from gradguard.tensors import is_dense_float

RULE = "empty"


class Zeroing(Hooks):
    """The hooks of such a pass. Every other mean stays as written, and subclasses look at what becomes of those."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self.watch = Watch(run, self.judge)
        self.flow = self.watch.flow
        self._sites = run.plan[marks.KEPT] | run.plan[marks.ASSUMED] | run.plan[marks.FOLLOW]
        is_plain = not (run.trace or run.plan[marks.FOLLOW] or run.plan[marks.ASSUME_CALL])
        self._keeps_terms = not (is_plain and run.plan[marks.COUNT_CALL] <= run.plan[marks.ALL_EMPTY])
        """Whether every op is watched, to tell which NaNs are over nothing. If not, a trial has shown that all are."""
        self._calls = Counter[tuple[Site, CallingLines]]()
        """How many calls have come to each site from each stack."""
        self._outer_frames = len(calling_lines())
        """How many frames are around the pass. They differ between replays, so an occurrence leaves them out."""
        self._emptiness_of: Callable[[Tensor], Emptiness | None] | None = None
        """Set during a call that may be a mean."""
        self._zeroed = defaultdict[Site, list[tuple[Tensor, Tensor]]](list)
        """For a checkpoint to repeat: each result's NaNs, and those of them that became 0."""
        self._spared = defaultdict[Site, list[Tensor]](list)
        """The NaNs of the results that a checkpoint must repeat as they are."""

    def after_candidate(self, call: Call, occurrence: Occurrence, mean: FollowedMean | None, result: Tensor) -> None:
        """Gets each call that could have been a mean over nothing, with the mean if it was."""

    def judge(self, roots: list[Tensor]) -> None:
        """Gets the roots of each backward pass, once something is followed."""

    def conclude(self) -> None:
        """Called after a pass that did not raise."""

    @contextmanager
    def around(self) -> Iterator[None]:
        try:
            watch = self.watch if self._keeps_terms else nullcontext()
            attributes = self.run.plan.subjects(marks.DISTURB, ModuleAttribute)
            with disturbed(self.run.context.model, attributes), watch:
                yield
            with self.run.interceptor.paused():
                self.conclude()
        finally:
            self.flow.close()
            del self.watch  # the two refer to each other

    def before_call(self, invocation: Invocation) -> None:
        run = self.run
        is_wanted = (run.trace or invocation.site in self._sites) and may_be_a_mean(invocation)
        if not is_wanted or run.interceptor.recomputing:
            self._emptiness_of = None
        elif self._keeps_terms:
            self._emptiness_of = Candidate(invocation, self.watch.ledger).emptiness_of
        else:
            self._emptiness_of = _all_nans_of

    @_torch.without_dispatch_modes()  # selective checkpointing counts the ops that it sees
    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        emptiness_of = self._emptiness_of
        self._emptiness_of = None
        if self.run.interceptor.recomputing:
            return self._repeat(call.site, result)
        if emptiness_of is None or not is_dense_float(result):
            return
        occurrence = self._occurrence_at(call.site)
        emptiness = emptiness_of(result)
        mean = FollowedMean.made_by(call, invocation, result, emptiness) if emptiness else None
        if mean and self.run.trace:
            self.run.trace.note_emptiness(call, invocation, mean.emptiness.phrase)
        if mean and (use := self._granted(occurrence, call)):
            self._zero(use, occurrence, mean, result)
        elif call.under_checkpoint and not all_finite(result):
            self._spared[call.site].append(result.isnan())
        self.after_candidate(call, occurrence, mean, result)

    def before_backward(self, backward: Backward) -> None:
        if self.run.plan[marks.SILENCE]:
            for node in backward.graph.nodes:
                _silence(node)

    def _occurrence_at(self, site: Site) -> Occurrence:
        """Name the running call, and count it."""
        callers = calling_lines()[: -self._outer_frames or None]
        number = self._calls[site, callers]
        self._calls[site, callers] += 1
        return Occurrence(**vars(site), callers=callers, number=number)

    def _granted(self, occurrence: Occurrence, call: Call) -> Use | None:
        """The use by which the plan zeroes this call, if the policy accepts that there."""
        for use in (marks.ASSUME_CALL, marks.COUNT_CALL):
            if occurrence in self.run.plan[use] and marks.FIDELITIES[use] in call.accepted:
                return use
        return None

    def _zero(self, use: Use, occurrence: Occurrence, mean: FollowedMean, result: Tensor) -> None:
        """Put 0 in the result's empty elements, cut their gradient, and report it."""
        report = self.run.report
        site = mean.call.site
        empty = mean.emptiness.mask
        self._zeroed[site].append((result.isnan(), empty))
        result.data.masked_fill_(empty, 0)
        mean.count_as_zero()
        report.note(marks.LASTING[use], site, marks.FIDELITIES[use], empty)
        report.entries.add((use, occurrence))  # the verifier replays what was used
        report.rules[site].add(RULE)

    def _repeat(self, site: Site, result: Tensor) -> None:
        """Zero a result that a checkpoint has recomputed. Such a call is known only by where its NaNs are."""
        for nans, empty in self._zeroed.get(site, ()):
            if result.isnan().equal(nans):
                if any(nans.equal(spared) for spared in self._spared[site]):
                    self.run.report.notes[refusals.AMBIGUOUS_IN_A_CHECKPOINT] = True
                result.data.masked_fill_(empty, 0)


def _all_nans_of(result: Tensor) -> Emptiness | None:
    """Take each NaN to be over nothing, for a call at which a trial has shown that."""
    return None if all_finite(result) else Emptiness("", result.isnan())


def _silence(node: Node) -> None:
    """Have the node pass on 0 in the place of each non-finite gradient element."""

    def finite_part(gradients: Gradients, _: Gradients) -> Gradients:
        return tuple(
            gradient.nan_to_num(0, 0, 0) if gradient is not None and is_dense_float(gradient) else gradient
            for gradient in gradients
        )

    node.register_hook(finite_part)
