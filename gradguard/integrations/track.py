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

from gradguard.engine.boundary import Boundary, survived
from gradguard.engine.feed import Audience, Feed
from gradguard.engine.guard import Guard
from gradguard.engine.history import History
from gradguard.engine.ranks import Ranks
from gradguard.engine.waiting import Wait
from gradguard.integrations.ending import end_with
from gradguard.integrations.listener import this_threads_listener
from gradguard.integrations.peers import Peers
from gradguard.integrations.request import claimed
from gradguard.integrations.startup import say
from gradguard.integrations.training import Rounds, Training
from gradguard.policy import Policy
from gradguard.report.reporter import Reporter
from gradguard.state.weights import parameters_of


class Track:
    """What all ranks train has a track of its own, since their records must stay the same."""

    def __init__(self, policy: Policy, folder: Path, boundary: Boundary, together: bool) -> None:
        self._policy = policy
        self._folder = folder
        self._boundary = boundary
        self._together = together
        self._history, self._wait, self.rounds = History(), Wait(), Rounds()
        self._members: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._training: Training | None = None
        self._first_guard: tuple[Audience, Feed] | None = None

    @property
    def has_begun(self) -> bool:
        return self._first_guard is not None

    def add(self, optimizer: Optimizer) -> None:
        self._members.setdefault(optimizer)

    def remove(self, optimizer: Optimizer) -> None:
        if optimizer in self._members:
            del self._members[optimizer]
            self.let_go()

    def step(
        self, optimizer: Optimizer, update: Callable[..., Any], scaler: GradScaler | None, closure: Any, peers: Peers
    ) -> Any:
        training = self._training
        if training is None or not training.holds(optimizer):
            training = self.find_training()
        if training is None or not training.holds(optimizer):  # its model could not be examined
            return update()
        if closure is None and peers.miss_this_step():
            return training.loop.step_alone(optimizer, update, scaler is not None)
        guard = training.guard or self._start(training)
        with training.charting(guard):
            if closure is not None:
                number = self.rounds.number_for(optimizer)
                return training.step_by_closure(guard, optimizer, update, closure, number, peers)
            return self.rounds.step(training.loop, guard, optimizer, update, scaler)

    def _optimizers(self) -> list[Optimizer]:
        return [each for each in self._members if each not in claimed]

    def find_training(self) -> Training | None:
        """Find the model, and save its buffers for a skip."""
        if self._optimizers() and not (self._training and all(map(self._training.holds, self._optimizers()))):
            self.drop_training()
            # Or the ranks might differ in which earlier optimizers they still count. An inner loop's has no model.
            if self._first_guard is not None and any(map(_has_module_weights, self._optimizers())):
                gc.collect()
            try:
                self._training = Training(self._optimizers, self._boundary, self._wait)
            except Exception as error:
                self._members.clear()
                say(f"this run is not protected: its model could not be examined: {error!r}")
        return self._training

    def _start(self, training: Training) -> Guard:
        """A collective. A later model of the script goes on with the same records."""
        first = self._first_guard

        def make(ranks: Ranks) -> Guard:
            reporter = first[0] if first else Reporter(self._folder, ranks.rank)
            return Guard(self._policy, self._history, training.loop.model, reporter, ranks)

        guard = training.guard = self._boundary.join(self._together, training.loop.model, make)
        reporter, feed = first or (guard.audience, None)
        training.patches.enter_context(guard.preinstalled())
        if feed is None:
            self._first_guard = reporter, guard.feed
            end_with(self, guard.feed, self._folder)
            atexit.register(self._conclude, reporter, os.getpid())
        guard.feed = feed or guard.feed
        return guard

    def _conclude(self, reporter: Audience, process: int) -> None:
        if process == os.getpid():
            with survived():
                this_threads_listener().stop()
                reporter.conclude(self._history.counts)

    def let_go(self) -> bool:
        """The script may need the memory of a model that it is done with. Returns whether others are left to find."""
        training = self._training
        if training is None or (training.guard and training.guard.ranks.size > 1):  # ranks would not let go in step
            return False
        has_others = bool(self._optimizers())
        if has_others and not training.has_lost_an_optimizer():
            return False
        self.drop_training()
        return has_others

    def drop_training(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.patches.close()


def _has_module_weights(optimizer: Optimizer) -> bool:
    return any(isinstance(each, nn.Parameter) for each in parameters_of(optimizer))
