"""Notice that a batch gave no gradient, and decide whether asking why is worth a replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import TypeVar

from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis.own_tests import may_test_for_nan
from gradguard.engine.loop import Loop
from gradguard.engine.observed import signature_of
from gradguard.replays.side_effects import can_stop_before_side_effects
from gradguard.state.gradients import gradients_of
from gradguard.state.window import Loss, Window

_LONGEST_PAUSE = 128

T = TypeVar("T")
Stamp = list[int]


def stamp_of(parameters: list[Tensor]) -> Stamp:
    """Changes when a gradient is replaced or edited, as by a backward pass. It does not wait for the device."""
    gradients = gradients_of(parameters)
    return [*map(id, gradients), *_torch.versions(gradients)]


def lacks_a_gradient(losses: list[Loss], parameters: list[Tensor], norms: list[float], stamps: Sequence[Stamp]) -> bool:
    """A closure need not return its loss, and a hinge's gradient may be zero, so neither is enough alone."""
    returned = [each is not None for each in losses]
    if not returned:
        return False
    if not all(returned) and (any(returned) or not any(norms)):
        return True
    return not gradients_of(parameters) or any(before == after for before, after in pairwise([[], *stamps]))


class Suspicion:
    """A step that may have given up on a NaN is replayed the first, second, fourth, eighth time, and so on."""

    def __init__(self) -> None:
        self._times = Counter[Hashable]()

    def ask(self, way: Hashable, loop: Loop, window: Window, replay: Callable[[], T | None]) -> T | None:
        """`replay` gives None if no NaN was to blame. That on finite inputs none was says little about others."""
        if window.error or loop.obstacle() or not can_stop_before_side_effects():
            return None
        signature = signature_of([], loop.batches())
        has_bad_input = signature is not None and bool(signature[1])
        if not (has_bad_input or _may_have_found_a_nan(window)):
            return None
        kind = way, signature
        self._times[kind] += 1
        is_due = self._times[kind].bit_count() == 1 or self._times[kind] % _LONGEST_PAUSE == 0
        if found := replay() if is_due else None:
            del self._times[kind]
        return found


def _may_have_found_a_nan(window: Window) -> bool:
    """A healthy step must not run twice, as one would that only fills a replay buffer or meets an empty batch."""
    has_computed = _torch.next_node_number() != window.first_node
    return has_computed and may_test_for_nan(window.state.model, window.roots, window.state.finder.code)
