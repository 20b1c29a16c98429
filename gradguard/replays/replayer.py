"""Run a step's batches again, on this rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradguard import _torch
from gradguard.diagnosis.bad_data import located
from gradguard.diagnosis.reentrant import OpenedBlocks
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Fidelity, warn_of, worst_of
from gradguard.repair.editing import EditedPass, as_they_will_run, refusal_after
from gradguard.repair.findings import Findings
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.scene import Scene
from gradguard.repair.session import Session
from gradguard.replays.side_effects import SideEffectAhead, stopped_before_side_effects
from gradguard.state.batches import named_tensors
from gradguard.state.python.source_writes import SourceWrites
from gradguard.state.python.stray_writes import StrayWrites
from gradguard.state.replaying import in_a_replay, replaying
from gradguard.state.window import Loss, Rerun, Window, as_loss


@dataclass
class Replay:
    """All but `losses` and `sketches` is pooled, and so the same on every rank."""

    losses: list[Loss]
    by_rank: list[list[Findings]]
    symptoms: tuple[str, ...]
    is_real: bool
    """Whether it ran at the real loss scale and with the ranks' average, so that its gradient could be taken."""
    plan: Plan = NOTHING
    sketches: list[Tensor | None] = field(default_factory=list)
    """Of this rank's gradients."""
    changes_of_rates: tuple[list[str], ...] = ()
    """By rank."""

    @cached_property
    def findings(self) -> list[Findings]:
        return [each for findings in self.by_rank for each in findings]

    @cached_property
    def used(self) -> Plan:
        return Plan(frozenset().union(*(each.entries for each in self.findings)))

    @property
    def may_be_steered(self) -> bool:
        return any(each.may_be_steered for each in self.findings)

    @property
    def fidelity(self) -> Fidelity:
        return worst_of(each.fidelity for each in self.findings)


class Source(Protocol):
    """The part of a `Loop` that replays need."""

    def rerun(self, record: Any, sync: bool) -> Rerun: ...

    def batches(self) -> list[Any]: ...

    def recount(self, batches: list[Any]) -> None: ...


@dataclass
class Replayer:
    window: Window
    loop: Source
    scene: Scene
    parameters: list[Tensor]
    scaler: GradScaler | None
    count: int = 0
    stray_writes: StrayWrites = field(default_factory=lambda: StrayWrites(tuple, tuple))
    source_writes: SourceWrites | None = None
    """For the next replay alone, since each runs the same lines."""
    drew_otherwise: bool = False
    """Whether the latest replay drew other random numbers than the first pass."""
    _opens_blocks: bool = False

    @property
    def must_run_again(self) -> bool:
        """Whether the latest replay has shown that it did not run the step as written, and that the next one will."""
        return self.window.python.must_run_again or (self._opens_blocks and self.scene.blocks.stay_shut)

    @cached_property
    def batches(self) -> list[Any]:
        """One for each pass, as it arrived, or none."""
        batches, passes = self.loop.batches(), len(self.window.microbatches)
        self.scene.deliveries.expect(passes)
        return batches[-passes:] if len(batches) >= passes > 0 else []

    def run(self, plan: Plan, traced: bool, real: bool) -> tuple[list[Loss], list[Findings]]:
        """Call on all ranks. Unless `real`, the gradients stay local, so that one rank's exception strands no other."""
        findings: list[Findings] = []
        self.loop.recount(as_they_will_run(self.batches, plan, self.scene))
        with _torch.ddp_kept_local(together=True) if self.scene.has_peers and not real else ExitStack():
            losses = self._passes(plan, traced, real, True, findings)
        if errors := [error for each in findings for error in each.errors]:
            raise RuntimeError(errors[0])
        return losses, findings

    def alone(self, plan: Plan, may_be_healthy: bool) -> tuple[list[Findings], BaseException | None]:
        """A traced replay that no other rank joins, and what it raised."""
        findings: list[Findings] = []
        try:
            with ExitStack() as stack:
                if self.scene.has_peers:
                    stack.enter_context(_torch.ddp_kept_local(together=False))
                    stack.enter_context(_torch.collectives_refused())
                if may_be_healthy:
                    stack.enter_context(stopped_before_side_effects(self.window.state.finder.code))
                self._passes(plan, True, False, False, findings)
        except (Exception, SideEffectAhead) as error:
            return findings, error.with_traceback(None)
        return findings, None

    def _passes(self, plan: Plan, traced: bool, real: bool, together: bool, findings: list[Findings]) -> list[Loss]:
        losses, self.scene.grids.alarm = [], False
        self.count += 1
        self.drew_otherwise = False
        self._opens_blocks = not self.scene.blocks.stay_shut
        self.stray_writes.begin_replay()
        watch, self.source_writes = self.source_writes, None
        with self._scaled(real), replaying(), _torch.compiled_code_runs_eagerly(in_a_replay):
            for index, rerun in enumerate(self.window.reruns(self.loop.rerun, sync=real)):
                edited, trace, errors = EditedPass(rerun, plan, self.scene, index), None, []
                try:
                    trace = Trace(self.scene.model, list(named_tensors(edited.ready.batch)), index) if traced else None
                except Exception as error:  # the pass must still run, since other ranks count on its collectives
                    errors.append(repr(error))
                session = Session(plan, self.scene, self.parameters, trace, together)
                session.interceptor.opened_blocks = OpenedBlocks() if self._opens_blocks else None
                session.findings.errors += errors
                findings.append(session.findings)
                try:
                    with self.window.python.replaying(index), watch.watching() if watch else nullcontext():
                        losses.append(as_loss(session.run(partial(self.stray_writes.run, edited.ready.run))))
                except Exception as error:
                    # Other ranks may be waiting in a collective, which only a changed batch has been tried for.
                    is_explained = session.findings.raised_for_a_nan and not self.scene.has_peers
                    if not (together and (is_explained or edited.is_changed)):
                        raise
                    session.findings.refusals += [] if is_explained else [refusal_after(error)]
                    losses.append(torch.tensor(torch.nan))
                finally:
                    self._locate(edited.noted_in(session.findings), index)
                if not edited.is_changed:  # a smaller batch draws less
                    self.drew_otherwise |= self.window.microbatches[index].has_drawn_otherwise()
        return losses

    def _locate(self, findings: Findings, index: int) -> None:
        if (findings.unmended or findings.gave_up_on) and self.batches:
            try:
                findings.unmended = located(findings.unmended, self.batches[index], self.scene.deliveries)
                findings.gave_up_on = located(findings.gave_up_on, self.batches[index], self.scene.deliveries)
            except Exception as error:  # the culprits are good without it
                warn_of(repr(error))

    @contextmanager
    def _scaled(self, real: bool) -> Iterator[None]:
        """At scale 1, a gradient that is still not finite is no matter for the scaler."""
        scale = 1.0 if self.scaler is None else self.scaler.get_scale()
        if self.scaler is not None:  # also lets a closure call `unscale_` again, which is allowed once per update
            self.scaler.update(scale if real else min(scale, 1.0))
        try:
            yield
        finally:
            if self.scaler is not None and scale > 1 and not real:
                self.scaler.update(scale)
