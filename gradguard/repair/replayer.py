"""Run a step's batches again, on this rank."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.diagnosis.bad_data import located
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.reentrant import OpenedBlocks
from gradguard.records.errors import warn_of
from gradguard.records.reasons import Reason
from gradguard.repair.context import RunContext
from gradguard.repair.editing import EditedPass, as_they_will_run, refusal_after
from gradguard.repair.instrumented_pass import InstrumentedPass
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.side_effects import SideEffectAhead, stopped_before_side_effects
from gradguard.state.batches import named_tensors
from gradguard.state.python.source_writes import SourceWrites
from gradguard.state.python.stray_writes import StrayWrites
from gradguard.state.replaying import in_a_replay, replaying
from gradguard.state.step_record import Loss, Rerun, StepRecord, as_loss


class Replayable(Protocol):
    """The part of a `Loop` that replays need."""

    scaler: GradScaler | None = None

    @abstractmethod
    def optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def rerun(self, record: Any, sync: bool) -> Rerun:
        """Ready a batch to run again, from the record that was given to `Step.run`.

        The step's first batch must find the gradients as it first did, or clear them. `sync` is whether the ranks
        should average theirs at the end of this one.
        """

    def why_no_replay(self) -> Reason | None:
        """The loop's own reason against replaying this step, if it has one."""
        return None

    def batches(self) -> list[Any]:
        """The step's batches, as they arrived."""
        return []

    def recount(self, batches: list[Any]) -> None:
        """Renew what the loop derives from all batches, such as the count that its losses are divided by.

        The passes are about to run on these, which a rule may have changed. It is called on all ranks before each
        replay, so it may be a collective. What it renews must not outlast the step.
        """
        return


@dataclass
class Replayer:
    """Runs the batches of one step's record under a plan, as often as it is asked."""

    record: StepRecord
    loop: Replayable
    context: RunContext
    parameters: list[Tensor]
    scaler: GradScaler | None
    count: int = 0
    """Of the replays so far."""
    stray_writes: StrayWrites = field(default_factory=lambda: StrayWrites(tuple, tuple))
    source_writes: SourceWrites | None = None
    """For the next replay alone, since each runs the same lines."""
    drew_otherwise: bool = False
    """Whether the latest replay drew other random numbers than the first pass."""
    _opens_blocks: bool = False
    """Whether the latest replay ran reentrant checkpoints so that their blocks are part of the graph."""

    @property
    def must_run_again(self) -> bool:
        """Whether the latest replay has shown that it did not run the step as written, and that the next one will."""
        return self.record.python.must_run_again or (self._opens_blocks and self.context.blocks.stay_shut)

    @cached_property
    def batches(self) -> list[Any]:
        """Each pass's batch, as it arrived. Empty if the loop does not know them all."""
        batches = self.loop.batches()
        passes = len(self.record.microbatches)
        self.context.batch_indices.expect(passes)
        return batches[-passes:] if len(batches) >= passes > 0 else []

    def run(self, plan: Plan, traced: bool, real: bool) -> tuple[list[Loss], list[PassReport]]:
        """Replay the step, and return each pass's loss and report. Call it on all ranks.

        Unless `real`, it has no loss scale above 1, and the gradients stay local, so that one rank's exception
        strands no other.
        """
        reports: list[PassReport] = []
        self.loop.recount(as_they_will_run(self.batches, plan, self.context))
        stays_local = self.context.has_peers and not real
        with _torch.ddp_kept_local(together=True) if stays_local else ExitStack():
            losses = self._passes(plan, reports, traced=traced, real=real, together=True)
        if errors := [error for report in reports for error in report.errors]:
            raise RuntimeError(errors[0])
        return losses, reports

    def alone(self, plan: Plan, may_be_healthy: bool) -> tuple[list[PassReport], BaseException | None]:
        """Make a traced replay that no other rank joins. Returns its reports, and what it raised."""
        reports: list[PassReport] = []
        try:
            with ExitStack() as stack:
                if self.context.has_peers:
                    stack.enter_context(_torch.ddp_kept_local(together=False))
                    stack.enter_context(_torch.collectives_refused())
                if may_be_healthy:
                    stack.enter_context(stopped_before_side_effects(self.record.state.finder.code))
                self._passes(plan, reports, traced=True, real=False, together=False)
        except (Exception, SideEffectAhead) as error:
            return reports, error.with_traceback(None)
        return reports, None

    def _passes(self, plan: Plan, reports: list[PassReport], *, traced: bool, real: bool, together: bool) -> list[Loss]:
        """Run each batch, and return the losses. The caller's `reports` are filled in even if it raises."""
        self.context.grids.alarm = False
        self.count += 1
        self.drew_otherwise = False
        self._opens_blocks = not self.context.blocks.stay_shut
        self.stray_writes.begin_replay()
        source_writes = self.source_writes
        self.source_writes = None

        losses = []
        with self._scaled(real), replaying(), _torch.compiled_code_runs_eagerly(in_a_replay):
            for index, rerun in enumerate(self.record.reruns(self.loop.rerun, sync=real)):
                edited = EditedPass(rerun, plan, self.context, index)
                instrumented = self._instrument(edited, plan, index, traced, together)
                report = instrumented.report
                reports.append(report)
                try:
                    with (
                        self.record.python.replaying(index),
                        source_writes.watching() if source_writes else nullcontext(),
                    ):
                        losses.append(as_loss(instrumented.run(partial(self.stray_writes.run, edited.ready.run))))
                except Exception as error:
                    # Other ranks may be waiting in a collective, which only a changed batch has been tried for.
                    is_explained = report.raised_for_a_nan and not self.context.has_peers
                    if not (together and (is_explained or edited.is_changed)):
                        raise
                    if not is_explained:
                        report.refusals.append(refusal_after(error))
                    losses.append(torch.tensor(torch.nan))
                finally:
                    edited.note_in(report)
                    self._locate(report, index)
                if not edited.is_changed:  # a smaller batch draws less
                    self.drew_otherwise |= self.record.microbatches[index].has_drawn_otherwise()
        return losses

    def _instrument(self, edited: EditedPass, plan: Plan, index: int, traced: bool, together: bool) -> InstrumentedPass:
        """Make the pass for the batch at this index."""
        trace = None
        errors = []
        if traced:
            try:
                trace = ForwardTrace(self.context.model, list(named_tensors(edited.ready.batch)), index)
            except Exception as error:  # the pass must still run, since other ranks count on its collectives
                errors.append(repr(error))
        instrumented = InstrumentedPass(plan, self.context, self.parameters, trace, is_replay=together)
        instrumented.interceptor.opened_blocks = OpenedBlocks() if self._opens_blocks else None
        instrumented.report.errors += errors
        return instrumented

    def _locate(self, report: PassReport, index: int) -> None:
        """Tell the report's culprits where in the batch their bad data lies."""
        if (report.unmended or report.gave_up_on) and self.batches:
            try:
                report.unmended = located(report.unmended, self.batches[index], self.context.batch_indices)
                report.gave_up_on = located(report.gave_up_on, self.batches[index], self.context.batch_indices)
            except Exception as error:  # the culprits are good without it
                warn_of(repr(error))

    @contextmanager
    def _scaled(self, real: bool) -> Iterator[None]:
        """Set the replay's loss scale: at most 1 unless `real`, so that a non-finite gradient is no overflow of it."""
        scale = 1.0 if self.scaler is None else self.scaler.get_scale()
        if self.scaler is not None:  # also lets a closure call `unscale_` again, which is allowed once per update
            self.scaler.update(scale if real else min(scale, 1.0))
        try:
            yield
        finally:
            if self.scaler is not None and scale > 1 and not real:
                self.scaler.update(scale)
