"""Under manual optimization, keep replays from disturbing the first pass, which waits inside an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Container
from enum import Enum, auto
from typing import Any

from torch import Tensor

from gradguard._torch import local_part
from gradguard.callbacks.manual_records import ManualPass, load_weights
from gradguard.callbacks.paused_frames import loops_over_data
from gradguard.ops import all_finite


class FromReplay(Enum):
    """Which of the other optimizers' gradients stay as the last replay left them."""

    NONE = auto()
    """The step was not repaired, and that replay may have been a rule's trial."""
    MENDED = auto()
    """Those that the first pass left non-finite."""
    ALL = auto()
    """The repair changed the loss, so the first pass's finite gradients are of another."""


class Pause:
    """The weights, gradients and counters that the first pass needs to go on. Make it before the first replay."""

    def __init__(
        self, first: ManualPass | None, trainer: Any, module: Any, parameters: list[Tensor], edited: Container[Tensor]
    ) -> None:
        """`parameters` are those of all optimizers. `edited` are the weights that the step's own snapshots hold."""
        self.is_in_a_data_loop = first is not None and any(map(loops_over_data, first.frames))
        """If so, no rule may change the batch: the rest of that loop would go on with the old one."""
        weights = list(dict.fromkeys([*module.parameters(), *parameters]))
        self._unsaved = [weight for weight in weights if weight not in edited]
        self._copies = {id(weight): local_part(weight.detach()).clone() for weight in weights}
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        self._restore_position = save_position(trainer, module, parameters)

    def load_weights(self, weights: list[Tensor]) -> None:
        """Give these the values that they had when the pass was paused."""
        load_weights((weight, self._copies[id(weight)]) for weight in weights)

    def resume(self, checked: list[Tensor], from_replay: FromReplay) -> None:
        """Put all back, but for the gradients of `checked`, which the check has settled, and those of `from_replay`."""
        self._restore_position()
        self.load_weights(self._unsaved)
        self._copies = {}

        settled = set(map(id, checked))
        for parameter, first in self._gradients:
            if from_replay is FromReplay.MENDED:
                is_stale = not all_finite([local_part(first)])
            else:
                is_stale = from_replay is FromReplay.ALL
            was_mended = is_stale and all_finite([local_part(parameter.grad)]) and parameter.grad is not None
            if id(parameter) not in settled and not was_mended:
                parameter.grad = first


def save_position(trainer: Any, module: Any, parameters: list[Tensor]) -> Callable[[], None]:
    """A function that puts `global_step` and `toggle_optimizer`'s work back as they are now."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    counts = [(tracker, tracker.ready, tracker.completed) for tracker in (progress.total, progress.current)]
    flags = [parameter.requires_grad for parameter in parameters]
    toggled = dict(module._param_requires_grad_state)

    def restore() -> None:
        for tracker, ready, completed in counts:
            tracker.ready = ready
            tracker.completed = completed
        module._param_requires_grad_state = dict(toggled)
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad = flag

    return restore
