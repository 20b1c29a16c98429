"""Run each batch's first pass: untouched until there is a swap, and then with the swaps at hand."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from gradguard.ledger import Ledger
from gradguard.policy import Policy
from gradguard.repair.findings import Findings
from gradguard.repair.permissions import Permissions
from gradguard.repair.registry import Registry
from gradguard.repair.scene import Scene
from gradguard.repair.session import Session
from gradguard.repair.swaps import NOTHING
from gradguard.state.window import Runner
from gradguard.torch_private import local_part


class FirstPasses:
    def __init__(self, policy: Policy, ledger: Ledger, model: nn.Module, has_peers: bool) -> None:
        self._ledger, self._model, self._has_peers = ledger, model, has_peers
        self.permissions, self.registry = Permissions(policy, model), Registry(policy, model)
        self.is_sharded = any(local_part(parameter) is not parameter for parameter in model.parameters())
        self._running: Session | None = None
        self._finished: list[Findings] = []

    def scene(self, parameters: list[Tensor]) -> Scene:
        return Scene(self._model, parameters, self.permissions, self.registry, self._has_peers, self.is_sharded)

    def run(self, runner: Runner, parameters: list[Tensor]) -> Any:
        plan = self._ledger.plan
        if plan is NOTHING or self._ledger.is_compiled:
            return runner()
        session = self._running = Session(plan, self.scene(parameters))
        try:
            return session.run(runner)
        finally:
            self._running = None
            self._finished.append(session.findings)

    def paused(self) -> AbstractContextManager[object]:
        """Under manual optimization the guard does its work in the middle of a pass."""
        return self._running.interceptor.paused() if self._running else nullcontext()

    def take_findings(self) -> list[Findings]:
        """What the swaps have done since the last call."""
        found, self._finished = self._finished, []
        return [*found, self._running.findings.taken()] if self._running else found
