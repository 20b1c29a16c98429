"""Notice parameter elements that a repair leaves with no gradient for good."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradguard.tensors import is_dense

STEPS_TO_WARN = 5
_STEPS_TO_WATCH = 200


@dataclass
class Frozen:
    parameter: Tensor
    elements: Tensor
    place: str
    mended_steps: int = 0
    steps: int = 0


class FrozenWatch:
    """`where(angle > 0, rotate(x), x)` gives a rotation that starts at zero an exact gradient: zero, for ever."""

    def __init__(self) -> None:
        self._suspects: dict[int, Frozen] = {}
        self._reported: set[int] = set()

    def suspect(self, spoiled_gradients: Iterable[tuple[Tensor, Tensor | None]], place: str) -> None:
        """Call after a repair, with each parameter's gradient from before it."""
        for parameter, spoiled in spoiled_gradients:
            if spoiled is None or parameter.grad is None or not is_dense(spoiled) or id(parameter) in self._reported:
                continue
            was_bad = ~spoiled.isfinite()
            zeroed = was_bad & (parameter.grad == 0)
            # NaN also covers weights that are idle for their own reasons, as behind a dead ReLU. Those are a few
            # among many that move, and do not sit at zero.
            if not zeroed.equal(was_bad):
                zeroed &= parameter == 0
            if zeroed.any():
                self._suspects.setdefault(id(parameter), Frozen(parameter, zeroed, place))

    def update(self, mended: bool) -> list[Frozen]:
        """Call before each optimizer step. Returns what has just been found frozen."""
        found = []
        for key, suspect in list(self._suspects.items()):
            if (gradient := suspect.parameter.grad) is not None and is_dense(gradient):
                suspect.elements &= gradient == 0
            suspect.steps += 1
            suspect.mended_steps += mended
            if not suspect.elements.any() or suspect.steps > _STEPS_TO_WATCH:
                del self._suspects[key]
            elif suspect.mended_steps >= STEPS_TO_WARN:
                found.append(self._suspects.pop(key))
                self._reported.add(key)
        return found
