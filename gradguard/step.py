"""One optimizer step as the guard sees it, whichever loop it runs in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn
from torch.amp import GradScaler

from gradguard.ops import all_finite
from gradguard.state.snapshots import SavedBuffer
from gradguard.state.window import Loss, Window

LOSS, GRADIENTS = "loss", "gradients"


@dataclass
class Step:
    number: int
    window: Window
    parameters: list[Tensor]
    scaler: GradScaler | None = None
    obstacle: Callable[[], str | None] = lambda: None
    """Why the step cannot be replayed, if it cannot."""
    inputs: Callable[[], Iterable[tuple[str, Tensor]]] = tuple
    """The tensors of all its batches, by path."""

    @property
    def model(self) -> nn.Module:
        return self.window.state.model

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    @contextmanager
    def unscaled(self) -> Iterator[None]:
        """At scale 1 a gradient that is still not finite is no matter for the scaler."""
        scale = self.loss_scale
        if self.scaler is None or scale <= 1:
            yield
            return
        self.scaler.update(1.0)
        try:
            yield
        finally:
            self.scaler.update(scale)


class Detector:
    """Finds NaN and infinity in the losses, the gradients and the buffers that were finite."""

    def __init__(self) -> None:
        self._exempt: set[Hashable] = set()  # such as an attention mask of -inf

    def symptoms(self, step: Step, losses: list[Loss]) -> tuple[str, ...]:
        """Empty on a healthy step, which takes one scan."""
        gradients = [parameter.grad for parameter in step.parameters]
        buffers = step.window.start.buffers
        watched = [buffer.current for buffer in buffers if not self._is_exempt(buffer)]
        if all_finite([*losses, *gradients, *watched]):
            return ()
        self._exempt = {buffer.key for buffer in buffers if not all_finite([buffer.value])}
        spoiled = [each for each in buffers if each.key not in self._exempt and not all_finite([each.current])]
        found = [name for name, tensors in ((LOSS, losses), (GRADIENTS, gradients)) if not all_finite(tensors)]
        return (*found, *(f"buffer {buffer.name_in(step.model)}" for buffer in spoiled))

    def _is_exempt(self, buffer: SavedBuffer) -> bool:
        return buffer.key in self._exempt and not all_finite([buffer.value])
