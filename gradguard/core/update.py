"""What the guard does around an optimizer's update: keep the means to undo it, and lower its learning rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradguard._torch import has_step_pre_hooks
from gradguard.core.boundary import StepSkipped, warn_unprotected
from gradguard.state.gradients import gradients_of
from gradguard.state.optimizer_settings import EarlySettings
from gradguard.state.rates import LoweredRates, factor_of
from gradguard.state.weights import SavedWeights, may_act_around_its_closure

if TYPE_CHECKING:
    from gradguard.core.guard import Guard
    from gradguard.core.loop import Loop

_BACKWARD_IN_THE_OPTIMIZER = "its optimizer calls `backward` itself, after the closure, where the gradients are checked"


class Update:
    """Most optimizers do nothing before the step is checked, so most updates need none of this."""

    may_act_around_its_closure = False
    """Whether the optimizer is the user's own, and is given the closure to call when it likes."""
    ran_hooks_first = False
    """Whether hooks of the optimizer's run before the closure. A replay does not run them again."""
    lr_factor = 1.0
    """By which rollbacks have lowered its rate. Known once the step is being checked."""
    _weights: SavedWeights | None = None
    _early_settings: EarlySettings | None = None
    _lowered: LoweredRates | None = None
    _was_checked_too_early = False

    def __init__(self, optimizer: Optimizer, guard: Guard) -> None:
        self._optimizer = optimizer
        self._guard = guard

    def run(self, loop: Loop, parameters: list[Tensor], update: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Call the optimizer's step. Returns its result, or None if the step was skipped."""
        self.ran_hooks_first = loop.hands_over_closure and has_step_pre_hooks(self._optimizer)
        is_untried = False
        if loop.hands_over_closure and may_act_around_its_closure(self._optimizer):
            self.may_act_around_its_closure = True
            self._early_settings = EarlySettings(self._optimizer)
            is_untried = loop.state.is_new
        loop.state.is_new = False

        # LBFGS has moved the weights by its second closure call, so only a copy can undo its step. So may any other.
        if is_untried or loop.repeats_passes or self._guard.closures_repeat or isinstance(self._optimizer, LBFGS):
            self._weights = SavedWeights(self._optimizer)
            self._lower_rates()  # it reads them before it calls the closure
        try:
            returned = update(*args)
        except StepSkipped:
            returned = None
        finally:
            if self._lowered:
                self._lowered.restore()
        if is_untried and self._was_checked_too_early and gradients_of(parameters):
            warn_unprotected(_BACKWARD_IN_THE_OPTIMIZER)
        return returned

    def note_closure_call(self) -> None:
        """Note what the optimizer has done to its own settings before the first pass."""
        if self._early_settings:
            self._early_settings.note_changes()

    def before_check(self, parameters: list[Tensor], is_first: bool) -> None:
        if not is_first:
            self._guard.closures_repeat = True
        elif self.may_act_around_its_closure:
            self._was_checked_too_early = not gradients_of(parameters)
        self.lr_factor = factor_of(self._optimizer, self._guard.history.lr_factor)
        if self._lowered:  # snapshots and reproducers hold the scheduler's own rates
            self._lowered.restore()

    def after_check(self) -> None:
        if self.lr_factor != 1:
            self._lower_rates()

    @property
    def undo(self) -> list[Callable[[], None]]:
        """What takes back the optimizer's own doings so far."""
        return [saved.restore for saved in (self._weights, self._early_settings) if saved]

    def _lower_rates(self) -> None:
        if self._lowered:  # a loop may check before it takes the update
            self._lowered.restore()
        factor = factor_of(self._optimizer, self._guard.history.lr_factor)
        if factor != 1:
            self._lowered = LoweredRates(self._optimizer, factor)
