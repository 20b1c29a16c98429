"""First passes that have the installed swaps at hand, and when they do."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradguard._torch import BackwardCall
from gradguard.diagnosis.graph import Graph
from gradguard.repair.exposure import Exposure
from gradguard.repair.findings import Findings
from gradguard.repair.open_session import OpenFindings
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.scene import Scene
from gradguard.repair.sentry import Sentry
from gradguard.repair.session import Method, Session
from gradguard.state.window import Loss, Runner

PATIENCE = 64
"""After this many steps that needed no swap, the swaps go idle."""
_MOST_PATIENCE = 256
COST_OF_HEARING_ALL = 8
"""Swaps that must hear every call cost up to this many times more, and so go idle this many times sooner."""
_HUGE_SCALE = 2.0**64
_COMPILED = "CompiledFunction"
_OPAQUE = (_COMPILED, "CheckpointFunction")


class Alertness:
    """Watching for a site costs a little on each step, and a replay a lot once: rare faults get the replay."""

    def __init__(self) -> None:
        self._quiet_steps, self._patience = 0, PATIENCE
        self._spent = 0
        self.needs_whole_passes = False
        """Whether this model's sites have shown that a `Sentry` would miss their faults."""

    @property
    def is_idle(self) -> bool:
        return self._spent >= self._patience

    @property
    def expects_a_fault(self) -> bool:
        return not self._quiet_steps

    def count(self, swaps: Plan, needed_swaps: bool) -> None:
        if needed_swaps and self.is_idle:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._quiet_steps = 0 if needed_swaps else self._quiet_steps + 1
        self._spent = self._quiet_steps * (COST_OF_HEARING_ALL if swaps.heard_ops is None else 1)


class MendedPasses:
    def __init__(self, plan: Plan, scene: Scene, alertness: Alertness) -> None:
        self.plan, self._scene, self._alertness = plan, scene, alertness
        self._running: Session | Sentry | None = None
        self._finished: list[Findings] = []

    def run(self, runner: Runner, parameters: list[Tensor], bystanders: Iterable[Method]) -> Any:
        plan, scene, alertness = self.plan, self._scene, self._alertness
        follows_a_mend = any(each.entries for each in self._finished)
        starts_late = plan.can_start_late and not (
            follows_a_mend or alertness.expects_a_fault or alertness.needs_whole_passes or scene.is_sharded
        )
        running = self._running = (Sentry if starts_late else Session)(plan, scene, parameters)
        if follows_a_mend and isinstance(running, Session):
            running.listen_for_tests()
        try:
            return running.run(runner, bystanders)
        finally:
            self._running = None
            alertness.needs_whole_passes |= running.needs_the_whole_pass
            if running.findings is not None and running.findings.matter:
                self._finished.append(running.findings)

    @property
    def is_listening(self) -> bool:
        return self._running is not None and self._running.interceptor.is_listening()

    def paused(self) -> AbstractContextManager[object]:
        """Under manual optimization the guard does its work in the middle of a pass."""
        return self._running.interceptor.paused() if self._running else nullcontext()

    def take_findings(self) -> list[Findings]:
        """What the swaps have done since the last call."""
        found, self._finished = self._finished, []
        so_far = self._running and self._running.findings
        return [*found, so_far.taken()] if so_far else found


class HeardPasses(MendedPasses):
    """Those that the user's own loop has run since the last step."""

    def __init__(self) -> None:
        self.plan, self._running = NOTHING, None
        self.losses: list[Loss] = []
        self.findings: list[OpenFindings] = []
        self.exposure = Exposure()
        self.last_roots: tuple[Tensor, ...] = ()
        self.are_eager = False
        """Whether the loop is known to train no compiled code, so that a trace leaves its steps as they are."""
        self._marks = 0, 0

    def take_findings(self) -> list[Findings]:
        return [each for each in self.findings if each.matter]

    def mark(self) -> None:
        """The pass that has just been heard, and whose findings are still to come, is the first bad one."""
        self._marks = len(self.losses), len(self.findings) + 1

    def forget_echoes(self) -> None:
        """It has spoiled the weights, so the later ones say nothing of the cause."""
        del self.losses[self._marks[0] :], self.findings[self._marks[1] :]

    def may_overflow(self, scaler: GradScaler) -> bool:
        """A usual loss scale is a danger only to float16, which compiled code and a reentrant checkpoint may hide."""
        if not self.last_roots or scaler.get_scale() >= _HUGE_SCALE:
            return True
        graph = _graph_of(self.last_roots)
        return torch.float16 in graph.dtypes or any(each.name().startswith(_OPAQUE) for each in graph.nodes)


def has_compiled_nodes(roots: tuple[Tensor, ...]) -> bool:
    return any(each.name().startswith(_COMPILED) for each in _graph_of(roots).nodes)


def _graph_of(roots: tuple[Tensor, ...]) -> Graph:
    return Graph(BackwardCall(roots, (), True, False, (), True, False), [])
