"""Find out which ranks take an optimizer's steps together.

Ranks that share their gradients must all skip or all step, and so they vote. But a vote hangs if a rank stays away,
as the others do from a probe that rank 0 trains. So they vote only on a step at which they are known to meet anyway.
Where they do not vote, a shared NaN still has each of them skip.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from enum import Enum, auto
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.loops.models import modules_holding
from gradguard.loops.plain.listener import this_threads_listener
from gradguard.ops import all_finite
from gradguard.ranks import all_ranks_arrive
from gradguard.records.errors import GuardWarning
from gradguard.state.between_steps import zero_gradients
from gradguard.state.gradients import gradients_of
from gradguard.state.weights import SavedWeights, may_act_around_its_closure, parameters_of

WITH_SOME_RANKS = "its step waits for some ranks and not for all, so they cannot vote on a skip"

_BAD_TRIAL = (
    "GradGuard: the first step's gradient was not finite, and was set to zero. "
    "It was not yet known whether other ranks wait for this optimizer."
)
_BAD_LONE_STEP = "GradGuard skipped a step with non-finite gradients. It was not diagnosed, since other ranks had left."


class Company(Enum):
    """The other ranks that meet at a step."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class Peers:
    """The ranks that step together with one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        """The DDP modules that hold its parameters."""
        self._has_met = False
        self._meet_in_the_optimizer = False
        """Whether the optimizer's own `step` waits for all ranks, so that none can miss a step."""
        self._shared_passes = 0
        """The listener's count at its last step."""
        self.company = self._by_wrapper(optimizer)
        """None until a `TrialStep` has shown it."""

    def _by_wrapper(self, optimizer: Optimizer) -> Company | None:
        """The company that FSDP or DDP implies. None if only the optimizer's own code could wait for other ranks."""
        is_distributed = dist.is_available() and dist.is_initialized()
        if not is_distributed or dist.get_world_size() == 1:
            return Company.NONE
        parameters = parameters_of(optimizer)
        if _torch.any_sharded(parameters):
            return Company.ALL
        modules = modules_holding(parameters)
        self._wrappers.update(module for module in modules if isinstance(module, DistributedDataParallel))
        if self._wrappers:
            return Company.ALL if any(map(_torch.steps_with_all_ranks, self._wrappers)) else Company.NONE
        return None if may_act_around_its_closure(optimizer) else Company.NONE

    def meet(self, has_closure: bool) -> None:
        """See whether DDP's other ranks take this optimizer's steps too. Call at the first one.

        Rank 0 may have made this optimizer for the bare module, or may step alone and then broadcast the weights.
        """
        is_under_ddp = self.company is Company.ALL and self._wrappers
        if not is_under_ddp or self._has_met or not _backend_counts():
            return
        listener = this_threads_listener()
        were_shared = listener.last_pass_was_shared or listener.shared_passes > listener.shared_passes_at_last_vote
        others_may_come = has_closure or were_shared or not listener.passes
        self._has_met = others_may_come and all_ranks_arrive()
        if not self._has_met:  # before a closure the others may only be late, with their first batch
            self.company = None if has_closure else Company.NONE

    def need_a_trial(self, has_scaler: bool) -> bool:
        """Whether the company is unknown, so that the next step must be a `TrialStep`.

        A scaler withholds steps rank by rank, so no optimizer under one can count on the others.
        """
        if self.company is None and has_scaler:
            self.company = Company.NONE
        return self.company is None

    def learn(self, trial: TrialStep) -> None:
        """Settle the company by what a trial has shown."""
        if self._wrappers:
            self._has_met = trial.shared_a_pass and all_ranks_arrive()
            self.company = Company.ALL if self._has_met else Company.NONE
        else:
            self.company = trial.company
            self._meet_in_the_optimizer = trial.company is Company.ALL

    def miss_this_step(self, shared_a_pass: bool | None = None) -> bool:
        """Whether ranks that vote on other steps may be elsewhere now. Ask once, when its passes are over.

        DDP's `join` may have begun, or rank 0 may go on with the bare module. `shared_a_pass` says whether the passes
        had a collective, where the listener has not heard them.
        """
        if self.company is not Company.ALL or self._meet_in_the_optimizer:
            return False
        listener = this_threads_listener()
        if shared_a_pass is None:
            shared_a_pass = listener.shared_passes > self._shared_passes
        self._shared_passes = listener.shared_passes_at_last_vote = listener.shared_passes
        if self._wrappers and not any(map(_torch.steps_with_all_ranks, self._wrappers)):
            return True
        return not shared_a_pass and _backend_counts()


def _backend_counts() -> bool:
    """Whether the backend counts collectives. DDP and FSDP begin with some, so a count of 0 says that it does not."""
    return _torch.collectives_so_far()[0] > 0


def refuses_lone_step(optimizer: Optimizer) -> bool:
    """Whether a step that the other ranks miss must be skipped. If so, zero its gradients and warn.

    It makes no incident, since the guard's records must stay the same as the other ranks'.
    """
    parameters = parameters_of(optimizer)
    if all_finite(gradients_of(parameters)):
        return False
    zero_gradients(parameters, [parameter.grad for parameter in parameters])
    warnings.warn(_BAD_LONE_STEP, GuardWarning, stacklevel=1)
    return True


def _met_between(earlier: tuple[int, int], later: tuple[int, int]) -> Company:
    """With whom this rank has had collectives between two results of `collectives_so_far`."""
    if later[0] > earlier[0]:
        return Company.ALL
    return Company.SOME if later[1] > earlier[1] else Company.NONE


class TrialStep:
    """A first step that shows whether an optimizer waits for other ranks, and so is never withheld.

    A bad gradient is set to zero. The step is then taken back, unless other ranks have taken it too.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights: SavedWeights | None = None
        """Saved only once a gradient has been bad."""
        self.company = Company.NONE
        """Those that the optimizer itself has waited for."""
        self.shared_a_pass = False
        self.was_taken_back = False

    @property
    def was_bad(self) -> bool:
        return self._weights is not None

    def take(self, update: Callable[..., Any], closure: Callable[..., Any] | None) -> Any:
        """Take the step, and count its collectives. `update` takes the closure, if there is one."""
        collectives = _torch.collectives_so_far()

        def cleaned(*args: Any, **kwargs: Any) -> Any:
            nonlocal collectives
            assert closure is not None
            loss = closure(*args, **kwargs)
            self._zero_a_bad_gradient()
            # The closure's own collectives prove less: a rank can match them without stepping.
            before = collectives
            collectives = _torch.collectives_so_far()
            self.shared_a_pass |= _met_between(before, collectives) is Company.ALL
            return loss

        if closure is None:
            self._zero_a_bad_gradient()
            result = update()
        else:
            result = update(cleaned)
        self.company = _met_between(collectives, _torch.collectives_so_far())
        if self._weights is not None:
            if self.company is Company.NONE:
                self._weights.restore()
                self.was_taken_back = True
            warnings.warn(_BAD_TRIAL, GuardWarning, stacklevel=1)
        return result

    def _zero_a_bad_gradient(self) -> None:
        parameters = parameters_of(self._optimizer)
        if not all_finite(gradients_of(parameters)):
            zero_gradients(parameters, [parameter.grad for parameter in parameters])
            self._weights = self._weights or SavedWeights(self._optimizer)
