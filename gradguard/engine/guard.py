"""What lasts for a whole run. One step's state and course are in `step.py`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.diagnosis.deliveries import Deliveries
from gradguard.engine.decision import Decider
from gradguard.engine.explanation import Explainer
from gradguard.engine.feed import Audience, Feed
from gradguard.engine.giving_up import Suspicion
from gradguard.engine.history import History
from gradguard.engine.loop import Loop
from gradguard.engine.lost_samples import SampleBudget
from gradguard.engine.observed import ObservedLosses
from gradguard.engine.passes import Alertness
from gradguard.engine.ranks import Ranks, pooled
from gradguard.engine.scan import Scanner
from gradguard.engine.spikes import SpikeWatch
from gradguard.engine.trend import Trend
from gradguard.incident import Incident, TrainingHalted, warn_of
from gradguard.ops.magnitude import scan_with_sizes
from gradguard.policy import Policy
from gradguard.repair import device_asserts
from gradguard.repair.frozen import FrozenWatch
from gradguard.repair.permissions import Permissions
from gradguard.repair.preinstall import GridCheck
from gradguard.repair.registry import Registry
from gradguard.repair.scene import Scene
from gradguard.replays.verify import Bound
from gradguard.state.replaying import trains_by_itself
from gradguard.state.weights import parameters_of


class Guard:
    """Make it on all ranks together, once the model is on its device."""

    def __init__(
        self,
        policy: Policy,
        history: History,
        model: nn.Module,
        audience: Audience,
        ranks: Ranks,
        deliveries: Deliveries | None = None,
    ) -> None:
        """With `deliveries` that are listening, culprits get their samples' indices in the dataset."""
        trains_by_itself()
        self.policy, self.history, self.audience, self.ranks = policy, history, audience, ranks
        is_sharded = _torch.any_sharded(model.parameters())
        self.scene = Scene(
            model,
            Permissions(policy, model),
            Registry(policy, model),
            GridCheck(),
            ranks.size > 1,
            is_sharded,
            ranks.rank,
            deliveries or Deliveries(),
        )
        self.sample_budget = SampleBudget(policy.samples)
        history.is_compiled = any(ranks.gather(history.is_compiled or _torch.has_compiled_parts(model)))
        self.scanner, self.trend, self.feed = Scanner(self.scene), Trend(), Feed(history, audience)
        self.decider, self.explainer = Decider(policy, history, self.trend), Explainer(model, self.scanner, self.trend)
        self.suspicion = Suspicion()
        self.alertness, self.frozen, self.observed = Alertness(), FrozenWatch(), ObservedLosses()
        self.spikes = defaultdict[Optimizer, SpikeWatch](partial(SpikeWatch, policy.spike)) if policy.spike else None
        self.overflowing: set[Optimizer] = set()
        """Those whose loss scale is on its way down, which needs no more replays to show."""
        self.closures_repeat = False
        self.charted: Optimizer | None = None
        # On an accelerator the scan's time is mostly a wait for the backward pass.
        self.times_the_scan = all(parameter.is_cpu for parameter in model.parameters())
        self._uses_cuda = any(parameter.is_cuda for parameter in model.parameters())

    def preinstalled(self) -> AbstractContextManager[None]:
        """Checks for the ops whose failure would end the process: one is the CPU's, the other CUDA's."""
        grids = self.scene.grids.installed() if self.policy.repair.preinstall else nullcontext()
        return _both(grids, device_asserts.installed()) if self._uses_cuda else grids

    def norm_of(self, tensors: list[Tensor | None]) -> float:
        """A collective. The tensors are sharded as the weights are, or the same on every rank."""
        norms = self.ranks.gather(math.hypot(*scan_with_sizes([*map(_torch.local_part, tensors)])[1]))
        return math.hypot(*norms) if self.scene.is_sharded else max(norms)

    def bound_for(self, loop: Loop, optimizer: Optimizer) -> Bound:
        """May be a collective."""
        recent = self.history.recent_norms[loop.optimizers().index(optimizer)]
        return Bound.of(recent, lambda: self.norm_of([*parameters_of(optimizer)]))

    def damage(self, optimizers: list[Optimizer]) -> tuple[str, ...]:
        """On any rank, to the weights or these optimizers' state."""
        try:
            own = self.scanner.damage(optimizers)
        except Exception as error:
            warn_of(repr(error))
            own = ()
        return pooled(self.ranks.gather(own))

    def audit(
        self, number: int, optimizers: list[Optimizer], batches: Callable[[], list[Any]] = list
    ) -> Incident | None:
        """Look for damage that steps have left, and act on it. The caller reports what this returns."""
        incident = self.decider.incident_for(number, self.damage(optimizers))
        incident = incident and self.explainer.explained(incident, self.ranks, optimizers, batches)
        return incident and self.decider.carried_out(incident, optimizers)

    def conclude(self, number: int, optimizers: list[Optimizer]) -> None:
        """No step will follow to reveal what the last ones did. May raise `TrainingHalted`."""
        if incident := self.audit(number, optimizers):
            self.stop_if_halted(self.feed.record(incident))

    def stop_if_halted(self, incident: Incident | None) -> None:
        if incident and incident.action == "halted":
            raise TrainingHalted(self.audience.halt_message(incident), incident)


@contextmanager
def _both(first: AbstractContextManager[None], second: AbstractContextManager[None]) -> Iterator[None]:
    with first, second:
        yield
