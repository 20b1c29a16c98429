"""What a script trains at one time, and the order in which its optimizers step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard.core.boundary import Boundary
from gradguard.core.guard import Guard
from gradguard.loops.closures import ClosureLoop
from gradguard.loops.models import Models, model_holding
from gradguard.loops.peers import Peers
from gradguard.loops.plain.listener import this_threads_listener
from gradguard.loops.plain.loop import PlainLoop
from gradguard.loops.plain.waiting import Wait
from gradguard.ops import all_finite
from gradguard.state.gradients import gradients_of
from gradguard.state.weights import parameters_of


class Training:
    """A model that the script trains, with its loops and its guard.

    It keeps no optimizer alive, so that the script can let go of one, and of its model.
    """

    def __init__(self, optimizers: Callable[[], list[Optimizer]], boundary: Boundary, wait: Wait) -> None:
        self._parameters = {id(tensor): tensor for optimizer in optimizers() for tensor in parameters_of(optimizer)}
        """By `id`: all that the optimizers or the model hold."""
        self._weights = {key for key, tensor in self._parameters.items() if isinstance(tensor, nn.Parameter)}
        """The `id` of each `nn.Parameter` that the optimizers had at the start."""
        model = model_holding(list(self._parameters.values()))
        self._parameters |= {id(parameter): parameter for parameter in model.parameters()}
        self.loop = PlainLoop(model, optimizers, boundary, wait)
        self.guard: Guard | None = None
        self.patches = ExitStack()
        self.patches.callback(self.loop.close)
        self._closures: WeakKeyDictionary[Optimizer, _Closures] = WeakKeyDictionary()

    def holds(self, optimizer: Optimizer) -> bool:
        """Whether the model has all of this optimizer's weights.

        A bare tensor, such as an inner loop optimizes, is in no module, and not worth a search.
        """
        return all(
            id(tensor) in self._parameters or not isinstance(tensor, nn.Parameter)
            for tensor in parameters_of(optimizer)
        )

    def has_lost_an_optimizer(self) -> bool:
        """Whether it holds weights that the script has stopped training, and may want to free."""
        return not self._weights.issubset(map(id, self.loop.parameters()))

    def step_by_closure(
        self,
        guard: Guard,
        optimizer: Optimizer,
        update: Callable[..., Any],
        closure: Callable[[], Any],
        number: int,
        peers: Peers,
    ) -> Any:
        """Take a step that can be replayed. Each optimizer has a loop of its own for those."""
        if optimizer not in self._closures:
            self._closures[optimizer] = _Closures(self.loop.model, self.loop.optimizers)
        loop = self._closures[optimizer]
        loop.number = number
        with self.loop.stepping_by_closure():
            step = loop.begin(guard, optimizer, closure)
            try:
                result = step.take(update, loop.checked(step, self.loop, peers))
                return loop.result if step.was_undone else result
            finally:
                loop.end()


class _Closures(ClosureLoop):
    """A closure loop that gives no reproducer for several models, since `replay` takes one module."""

    def recipe(self) -> dict[str, Any] | None:
        return None if isinstance(self._model, Models) else super().recipe()


class Rounds:
    """Optimizers that step on the same backward passes take one step together, and share its verdict.

    Steps are numbered by round. One ends when an optimizer steps again, or a new one joins later.
    """

    def __init__(self) -> None:
        self._number = 0
        self._passes = -1
        """The listener's count of backward passes at the last step."""
        self._this_round: WeakSet[Optimizer] = WeakSet()
        self._followers: WeakKeyDictionary[Optimizer, WeakSet[Optimizer]] = WeakKeyDictionary()
        """For each optimizer, those that stepped after it with no pass in between, when it last led."""
        self._leader: Callable[[], Optimizer | None] = lambda: None
        """The first to step since the latest pass, as a weak reference."""
        self._checked: WeakSet[Optimizer] = WeakSet()
        """The followers whose gradients were checked with the leader's."""
        self._was_skipped = False

    def knows(self, optimizer: Optimizer) -> bool:
        return optimizer in self._followers

    def number_for(self, optimizer: Optimizer) -> int:
        """Count a step of this optimizer, and return the number of its round."""
        is_a_late_start = self._number > 0 and not self.knows(optimizer)
        if optimizer in self._this_round or is_a_late_start:
            self._number += 1
            self._this_round.clear()
        self._this_round.add(optimizer)
        self._followers.setdefault(optimizer, WeakSet())
        self._passes = this_threads_listener().passes
        return self._number

    def step(
        self, loop: PlainLoop, guard: Guard, optimizer: Optimizer, update: Callable[[], Any], scaler: GradScaler | None
    ) -> Any:
        """Take a step with no closure. A leader's is checked for its followers too, which then do as it did."""
        leader = self._leader()
        is_on_the_same_passes = self._passes == this_threads_listener().passes > 0
        follows = is_on_the_same_passes and optimizer not in self._this_round
        loop.number = self.number_for(optimizer)
        if follows and leader is not None:
            self._followers[leader].add(optimizer)
            if self._was_skipped:
                return loop.follow_a_skip(optimizer, scaler)
            # A script may hand it gradients after the check. A scaler looks at those itself.
            if optimizer in self._checked and (scaler is not None or _has_finite_gradients(optimizer, guard)):
                return loop.follow_a_step(guard, optimizer, update)
        followers = [other for other in loop.optimizers() if other in self._followers[optimizer]]
        if not follows:
            self._leader = ref(optimizer)
            self._checked = WeakSet(followers)
            self._followers[optimizer].clear()
        try:
            return loop.step(guard, [optimizer, *followers], update, scaler)
        finally:
            self._was_skipped = loop.skipped


def _has_finite_gradients(optimizer: Optimizer, guard: Guard) -> bool:
    """Whether it has them on all ranks. A collective."""
    (spoiled,) = guard.context.ranks.total([not all_finite(gradients_of(parameters_of(optimizer)))])
    return not spoiled
