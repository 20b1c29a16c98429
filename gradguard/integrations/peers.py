"""Find out which ranks take an optimizer's steps together.

Ranks that share their gradients must all skip or all step, and so they vote. But a vote hangs if a rank stays away,
as the others do from a probe that rank 0 trains. So they vote only where they are known to meet on each step anyway.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.incident import GuardWarning
from gradguard.integrations.listener import this_threads_listener
from gradguard.integrations.models import modules_holding
from gradguard.ops import all_finite
from gradguard.state.between_steps import zero_gradients
from gradguard.state.gradients import gradients_of
from gradguard.state.weights import SavedWeights, may_act_around_its_closure, parameters_of

WITH_SOME_RANKS = "its step waits for some ranks and not for all, so they cannot vote on a skip"

_BAD_TRIAL = (
    "GradGuard: the first step's gradient was not finite, and was set to zero. "
    "It was not yet known whether other ranks wait for this optimizer."
)


class Peers(Enum):
    NONE = auto()
    SOME = auto()
    ALL = auto()


def peers_by_wrapper(optimizer: Optimizer) -> Peers | None:
    """What the process group, DDP and FSDP tell. None if the script may share gradients by itself."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Peers.NONE
    if _torch.any_sharded(parameters := parameters_of(optimizer)):
        return Peers.ALL
    wrappers = [each for each in modules_holding(parameters) if isinstance(each, DistributedDataParallel)]
    if not wrappers:
        return None
    return Peers.ALL if any(map(_torch.steps_with_all_ranks, wrappers)) else Peers.NONE


def peers_before_first_step(optimizer: Optimizer, has_closure: bool, has_scaler: bool) -> Peers | None:
    """None if only a `TrialStep` can tell."""
    if (peers := peers_by_wrapper(optimizer)) is not None:
        return peers
    if has_closure:
        return None
    if _met_since(this_threads_listener().collectives_at_last_pass) is Peers.ALL:
        return Peers.ALL
    # A scaler withholds steps rank by rank, so no optimizer under one can count on the others.
    return None if may_act_around_its_closure(optimizer) and not has_scaler else Peers.NONE


def _met_since(earlier: tuple[int, int]) -> Peers:
    with_all, with_some = _torch.collectives_so_far()
    if with_all > earlier[0]:
        return Peers.ALL
    return Peers.SOME if with_some > earlier[1] else Peers.NONE


class TrialStep:
    """A first step that shows whether an optimizer or its closure waits for other ranks, and so is never withheld.

    A bad gradient is set to zero. The step is then taken back, unless other ranks have taken it too.
    """

    def __init__(self, optimizer: Optimizer, has_scaler: bool) -> None:
        self._optimizer = optimizer
        self._has_scaler = has_scaler
        self._weights: SavedWeights | None = None
        self._collectives_at_the_fault = 0, 0
        self.peers = Peers.NONE
        self.was_taken_back = False

    @property
    def was_bad(self) -> bool:
        return self._weights is not None

    def take(self, update: Callable[..., Any], closure: Callable[..., Any] | None) -> Any:
        """`update` takes the closure, if there is one."""
        collectives = _torch.collectives_so_far()

        def cleaned(*args: Any, **kwargs: Any) -> Any:
            assert closure is not None
            loss = closure(*args, **kwargs)
            self._zero_a_bad_gradient()
            return loss

        if closure is None:
            self._zero_a_bad_gradient()
        result = update() if closure is None else update(cleaned)
        self.peers = _met_since(collectives)
        if self._weights is not None:
            if _met_since(self._collectives_at_the_fault) is Peers.NONE:
                self._weights.restore()
                self.was_taken_back = True
            warnings.warn(_BAD_TRIAL, GuardWarning, stacklevel=1)
        return result

    def _zero_a_bad_gradient(self) -> None:
        parameters = parameters_of(self._optimizer)
        if not (self._has_scaler or all_finite(gradients_of(parameters))):
            zero_gradients(parameters, [each.grad for each in parameters])
            self._weights = self._weights or SavedWeights(self._optimizer)
            self._collectives_at_the_fault = _torch.collectives_so_far()
