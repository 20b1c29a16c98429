"""The contract between the guard and a training loop."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from gradguard.repair.replayer import Replayable
from gradguard.state.step_record import ModelState


class Loop(Replayable, Protocol):
    """What a step may ask of the loop that made it. `Replayable` is the part that replays need.

    A loop subclasses this, and needs `state`, `number`, `optimizers` and `rerun`; the rest has defaults. It calls the
    methods of its `Step` and its `Guard`, and writes into neither. A healthy step only reads the attributes.
    """

    state: ModelState
    number: int
    """Of the step that is about to be taken."""
    chart_step: int | None = None
    """The running batch's step on the user's own curves, if that can differ from `number`."""
    roots: Sequence[Any] = ()
    """What a pass runs besides the model, such as a closure or callbacks. The state that they reach is rewound too."""
    hands_over_closure: bool = False
    """Whether the optimizer is given a closure, and so can do things around it."""
    repeats_passes: bool = False
    """Whether the optimizer is known to move the weights and then run another pass, as SAM does."""
    goes_on_after_a_skip: bool = False
    """Whether a pass outlasts its step, and still needs its attributes. The loop then calls `withdraw_state` itself."""
    runs_hooks_between_batches: bool = False
    """Whether code of the user's runs between the batches of one step."""
    is_unscaled: bool = False
    """Whether the loss scale has been taken out of the gradients before the step is checked."""

    def withhold(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Do the loop's part of a skip. The optimizer has not stepped; the step undoes the rest."""
        if self.scaler is not None and any(parameter.grad is not None for parameter in parameters):
            with suppress(RuntimeError):  # the user may have unscaled already
                self.scaler.unscale_(optimizer)  # so that the scaler learns of the step, as it would have
            self.scaler.update()

    def give_nan(self, record: Any, loss: Tensor) -> None:
        """Take the loss that `Step.run` is about to return for a batch whose pass a NaN has made raise."""
        return

    def bystanders(self, record: Any) -> list[tuple[object, str]]:
        """Methods, by owner and name, that a batch's pass calls and whose torch calls reach no gradient."""
        return []

    def recipe(self) -> dict[str, Any] | None:
        """What a new process needs besides the batches and the model to run the step; None if that is not enough."""
        return None

    def companions(self) -> list[Any]:
        """What else has a `state_dict` that a rollback must restore."""
        return []
