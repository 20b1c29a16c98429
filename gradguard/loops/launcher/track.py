"""The guard of those optimizers of a script that step with the same ranks, from one model to the next."""

from __future__ import annotations

import atexit
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard.core.boundary import Boundary, survived
from gradguard.core.counters import Counters
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.loops.ending import end_with
from gradguard.loops.launcher.startup import say
from gradguard.loops.launcher.training import Rounds, Training
from gradguard.loops.peers import Peers
from gradguard.loops.plain.listener import this_threads_listener
from gradguard.loops.plain.waiting import Wait
from gradguard.loops.request import claimed
from gradguard.loops.start import Run, start
from gradguard.policy import Policy
from gradguard.state.weights import parameters_of


class Track:
    """A set of optimizers, their current `Training`, and the records that outlast it.

    What all ranks train has a track of its own, since their records must stay the same.
    """

    def __init__(self, policy: Policy, folder: Path, boundary: Boundary, together: bool) -> None:
        self._policy = policy
        self._folder = folder
        self._boundary = boundary
        self._together = together
        self._history = History()
        self._wait = Wait()
        self.rounds = Rounds()
        self._members: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        """A weak set that keeps its order."""
        self._training: Training | None = None
        self._counters: Counters | None = None

    @property
    def has_begun(self) -> bool:
        """Whether a guard has been started on it."""
        return self._counters is not None

    def add(self, optimizer: Optimizer) -> None:
        self._members.setdefault(optimizer)

    def remove(self, optimizer: Optimizer) -> None:
        if optimizer in self._members:
            del self._members[optimizer]
            self.let_go()

    def step(
        self, optimizer: Optimizer, update: Callable[..., Any], scaler: GradScaler | None, closure: Any, peers: Peers
    ) -> Any:
        """Guard a step of one of its optimizers. `update` is the unguarded step."""
        training = self._training
        if training is None or not training.holds(optimizer):
            training = self.find_training()
        if training is None or not training.holds(optimizer):  # its model could not be examined
            return update()
        if closure is None and peers.miss_this_step():
            return training.loop.step_alone(optimizer, update, scaler is not None)
        guard = training.guard or self._start(training)
        if closure is not None:
            number = self.rounds.number_for(optimizer)
            return training.step_by_closure(guard, optimizer, update, closure, number, peers)
        return self.rounds.step(training.loop, guard, optimizer, update, scaler)

    def _optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._members if optimizer not in claimed]

    def find_training(self) -> Training | None:
        """Find the model, unless the known one holds all the optimizers' weights, and save its buffers for a skip."""
        if not self._optimizers():
            return self._training
        if self._training and all(map(self._training.holds, self._optimizers())):
            return self._training

        self.drop_training()
        # Or the ranks might differ in which earlier optimizers they still count. An inner loop's has no model.
        if self._counters is not None and any(map(_has_module_weights, self._optimizers())):
            gc.collect()
        try:
            self._training = Training(self._optimizers, self._boundary, self._wait)
        except Exception as error:
            self._members.clear()
            say(f"this run is not protected: its model could not be examined: {error!r}")
        return self._training

    def _start(self, training: Training) -> Guard:
        """Start a model's guard. A collective. A later model of the script goes on with the same records."""
        run = Run(
            self._policy,
            training.loop.model,
            self._history,
            self._folder,
            together=self._together,
            counters=self._counters,
        )
        guard = training.guard = start(run, self._boundary)
        training.patches.enter_context(guard.preinstalled())
        if self._counters is None:
            self._counters = guard.counters
            end_with(self, guard.counters, self._folder)
            atexit.register(self._conclude, guard.counters, os.getpid())
        return guard

    def _conclude(self, counters: Counters, process: int) -> None:
        """Close the records at exit, but not in a fork."""
        if process == os.getpid():
            with survived():
                this_threads_listener().stop()
                counters.close()

    def let_go(self) -> bool:
        """Drop the training if the script is done with some of it, and may need the memory.

        Returns whether it was dropped with optimizers left, whose model must then be found again.
        """
        training = self._training
        if training is None:
            return False
        if training.guard and training.guard.context.ranks.size > 1:  # ranks would not let go in step
            return False
        has_others = bool(self._optimizers())
        if has_others and not training.has_lost_an_optimizer():
            return False
        self.drop_training()
        return has_others

    def drop_training(self) -> None:
        training = self._training
        self._training = None
        if training is not None:
            training.patches.close()


def _has_module_weights(optimizer: Optimizer) -> bool:
    return any(isinstance(tensor, nn.Parameter) for tensor in parameters_of(optimizer))
