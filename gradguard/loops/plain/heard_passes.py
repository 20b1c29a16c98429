"""The passes that a plain loop has run since its last step."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradguard._torch import BackwardCall
from gradguard.core.first_passes import MendedPasses
from gradguard.diagnosis.graph import Graph
from gradguard.repair.exposure import Exposure
from gradguard.repair.open_pass import OpenReport
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING
from gradguard.state.step_record import Loss

_HUGE_SCALE = 2.0**64
_COMPILED = "CompiledFunction"
_OPAQUE = (_COMPILED, "CheckpointFunction")


class HeardPasses(MendedPasses):
    """Those that the user's own loop has run since the last step."""

    def __init__(self) -> None:
        self.plan, self._running = NOTHING, None
        self.losses: list[Loss] = []
        self.reports: list[OpenReport] = []
        self.exposure = Exposure()
        self.last_roots: tuple[Tensor, ...] = ()
        self.are_eager = False
        """Whether the loop is known to train no compiled code, so that a trace leaves its steps as they are."""
        self._marks = 0, 0

    def take_reports(self) -> list[PassReport]:
        return [each for each in self.reports if each.matters]

    def mark(self) -> None:
        """The pass that has just been heard, and whose findings are still to come, is the first bad one."""
        self._marks = len(self.losses), len(self.reports) + 1

    def forget_echoes(self) -> None:
        """It has spoiled the weights, so the later ones say nothing of the cause."""
        del self.losses[self._marks[0] :], self.reports[self._marks[1] :]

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
