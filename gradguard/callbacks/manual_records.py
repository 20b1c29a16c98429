"""What is kept of a batch under manual optimization, so that its steps can be played back or taken back."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradguard._torch import local_part, without_function_modes
from gradguard.callbacks.paused_frames import Stale, Variables, users_frames
from gradguard.checks.non_finite import NonFinite
from gradguard.ops import all_finite
from gradguard.state.edited_weights import Checksums
from gradguard.state.gradients import stamp_of
from gradguard.state.random_streams import RandomStreams
from gradguard.state.snapshots import Snapshot


@dataclass
class TakenStep:
    """An optimizer step of this batch that is over."""

    weights_before: list[tuple[Tensor, Tensor]] | None
    """Each of its weights, with a copy. None if this was expected to be the batch's last step."""
    state_after: Snapshot
    was_undone: bool
    optimizer: Optimizer
    acted_around_closure: Callable[[], bool] = bool
    """Whether the optimizer called its closure again, or changed something for it. Then it cannot be played back."""
    before_closure: Callable[[], object] = bool
    """Repeats what its hooks did before it called its closure."""
    after_closure: Callable[[], object] = bool
    """Repeats the rest of what it did, but for moving its weights."""
    streams: RandomStreams | None = None
    """Where it left the random streams."""
    kept_a_bad_value: bool = False
    """Whether its repair, which no later replay would make, came with state that is not finite."""


@dataclass
class ManualPass:
    """One run of `training_step`."""

    outermost: FrameType | None
    """The frame that runs it."""
    innermost: FrameType | None = None
    """While a first pass is inside an optimizer's step."""
    variables: Variables = field(default_factory=dict)
    """With which a replay has arrived at the step in question."""
    stale: list[Stale] = field(default_factory=list)
    """Those with which a first pass has gone on from a repair."""
    hand_over_failed: bool = False
    """Then `stale` does not list them all."""
    steps: int = 0
    """How many optimizer steps a replay has played back."""
    losses: list[Tensor] = field(default_factory=list)
    """Since the last optimizer step; but two optimizers can share a backward pass."""
    losses_are_used: bool = False
    """Whether a step has been checked on `losses`, so that the next backward pass begins a new list."""

    @property
    def has_failed_values(self) -> bool:
        """Whether some of its variables may still hold what the pass computed before a repair."""
        return bool(self.stale) or self.hand_over_failed

    @property
    def frames(self) -> list[FrameType]:
        """Those of the user's functions that a first pass is paused in."""
        return users_frames(self.innermost, self.outermost)

    @property
    def loss(self) -> Tensor | None:
        """The mean of each of `losses`, as one tensor."""
        return torch.stack([loss.float().mean() for loss in self.losses]) if self.losses else None


class Arrival:
    """The weights and gradients with which an optimizer's step was entered."""

    def __init__(self, parameters: list[Tensor], edited: Container[Tensor]) -> None:
        self._parameters = parameters
        self._stamp = stamp_of(parameters)
        self._checksums = Checksums(parameter for parameter in parameters if parameter in edited)

    def changes_so_far(self) -> Callable[[], bool]:
        """A function that says whether any has changed by now. Only calling it waits for the device."""
        gradients_changed = stamp_of(self._parameters) != self._stamp
        self._checksums.take_again()
        return lambda: gradients_changed or bool(self._checksums.changed())


def take_back(
    start: Snapshot, weights: list[tuple[Tensor, Tensor]], taken: list[TakenStep], non_finite: NonFinite
) -> None:
    """Undo what `training_step` wrote after a skipped step. If another was taken, undo only what it has spoiled."""
    if all(step.was_undone for step in taken):
        load_weights(weights)
        start.restore()
    else:
        spoiled = (
            (weight, old) for weight, old in weights if not all_finite([local_part(weight)]) and all_finite([old])
        )
        load_weights(spoiled)
        Snapshot(non_finite.spoiled_buffers(start, step_is_healthy=False)).restore()


def load_weights(values: Any) -> None:
    """Copy the value of each pair into its weight. Through `.data`, so that the paused pass's graphs stay valid."""
    with without_function_modes():  # or a replay would take it for an edit of the user's
        for parameter, value in values:
            local_part(parameter.data).copy_(value)
