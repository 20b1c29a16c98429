"""The contract between the driver and a training loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard.state.window import ModelState, Rerun


class Loop(ABC):
    """For each step, a loop makes a `GuardedStep`, has it `run` each batch, and then has it `take` the update.

    A healthy step reads `state` and `number` and calls nothing here.
    """

    state: ModelState
    number: int
    """Of the step that is about to be taken."""
    scaler: GradScaler | None = None
    roots: Sequence[Any] = ()
    """What a pass runs besides the model, such as a closure or callbacks. The state that they reach is rewound too."""
    hands_over_closure = False
    """Whether the optimizer is given a closure, and so can do things around it."""
    goes_on_after_a_skip = False
    """Whether a pass outlasts its step, and still needs its attributes. The loop then calls `withdraw_state` itself."""
    is_unscaled = False
    """Whether the scale has been taken out of the gradients before the step is checked."""

    @abstractmethod
    def rerun(self, record: Any, sync: bool) -> Rerun:
        """Ready a batch to run again, from the record that was given to `GuardedStep.run`.

        The window's first batch must find the gradients as it first did, or clear them. `sync` is whether the ranks
        should average theirs at the end of this one.
        """

    @abstractmethod
    def optimizers(self) -> list[Optimizer]: ...

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """The optimizer has been kept from stepping. The driver undoes the rest, and clears the gradients."""
        if self.scaler is not None and any(parameter.grad is not None for parameter in parameters):
            with suppress(RuntimeError):  # the user may have unscaled already
                self.scaler.unscale_(optimizer)  # so that the scaler learns of the step, as it would have
            self.scaler.update()

    def give_nan(self, record: Any, loss: Tensor) -> None:
        """A NaN has made this batch's first pass raise, and `GuardedStep.run` is about to return `loss` for it."""
        return

    def bystanders(self, record: Any) -> list[tuple[object, str]]:
        """Methods, by owner and name, that a batch's pass calls and whose torch calls reach no gradient."""
        return []

    def obstacle(self) -> str | None:
        """Why the step cannot be replayed, if it cannot."""
        return None

    def batches(self) -> list[Any]:
        """The step's batches, as they arrived."""
        return []

    def recount(self, batches: list[Any]) -> None:
        """The window's passes are about to run on these, which a rule may have changed.

        Here a loop renews what it derives from all of them, such as the count that its losses are divided by. Called
        on all ranks, before each replay, so it may be a collective. What it renews must not outlast the step.
        """
        return

    def recipe(self) -> dict[str, Any] | None:
        """What a new process needs besides the batches and the model to run the step; None if that is not enough."""
        return None

    def companions(self) -> list[Any]:
        """What else has a `state_dict` that a rollback must restore."""
        return []
