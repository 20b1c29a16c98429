"""What a skip can put back in a loop that shows the guard nothing until its optimizer steps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.state.placeholders import Placeholders
from gradguard.state.python.snapshot import PythonState, undo
from gradguard.state.python.withdrawal import poisoned
from gradguard.state.snapshots import Saved, SavedBuffer, Snapshot


class EarlierBuffers(Snapshot):
    """The buffers that a skip goes back to.

    As the step before left them. A checkpoint may have been loaded since, which a skip must not undo.
    """

    def __init__(self, buffers: list[SavedBuffer], attributes: PythonState, parameters: list[Tensor]) -> None:
        self._pieces = [*buffers]
        self.buffers = buffers
        self.attributes: PythonState = attributes
        self._witness = parameters[:1]  # loading a checkpoint writes all weights, so one is enough to show it
        self._version = _torch.versions(self._witness)
        self._weights_were_written = False
        self.is_stale = False
        """Then only the buffers that are not finite go back."""
        self.comm_hooks: Sequence[Saved] = ()
        self.placeholders: Placeholders | None = None

    def note_first_pass(self) -> None:
        """See whether the weights have been written since the step before, as loading a checkpoint does."""
        self._weights_were_written = _torch.versions(self._witness) != self._version

    def restore(self) -> None:
        Snapshot(self.comm_hooks).restore()
        # The loop's own lines write attributes too, and those writes must stay.
        undo(poisoned(self.attributes.changes()))
        is_stale = self.is_stale or (self._weights_were_written and any(map(_was_written, self.buffers)))
        for saved in self._to_restore(is_stale):
            now = saved.current
            saved.restore()
            back = saved.current
            if now is None or back is None:
                continue
            if (back.device, back.dtype) != (now.device, now.dtype):
                back.data = back.to(now)  # the model has been moved

    def _to_restore(self, is_stale: bool) -> list[SavedBuffer]:
        """The buffers that go back.

        Not a placeholder, which the loop may have set, nor a grown cache, whose length an attribute may hold.
        """
        non_finite = [saved for saved in self.buffers if not all_finite([_torch.local_part(saved.current)])]
        spoiled = [saved for saved in non_finite if not (self.placeholders and self.placeholders.explain(saved))]
        if is_stale:
            return spoiled
        spoiled_modules = [saved.module for saved in spoiled]
        finite = (saved for saved in self.buffers if saved not in non_finite)
        others = [saved for saved in finite if saved.module in spoiled_modules or not _was_resized(saved)]
        return [*spoiled, *others]


def _was_resized(saved: SavedBuffer) -> bool:
    now = saved.current
    before = saved.copy
    return now is not None and before is not None and now.shape != before.shape


def _was_written(saved: SavedBuffer) -> bool:
    """Whether a float buffer has been replaced or has a new version.

    Batch norm's own updates of its statistics leave their version alone.
    """
    now = saved.current
    return now is not None and now.is_floating_point() and saved.stamp != (id(now), _torch.version(now))


class SpareWeights:
    """A copy of the weights on the host, taken once a gradient is not finite.

    SAM adds its first gradient to the weights before any optimizer steps.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        parts = (_torch.local_part(weight.data) for weight in parameters)
        self._values = [(weight, part.to("cpu", copy=True)) for weight, part in zip(parameters, parts, strict=True)]

    def restore_spoiled(self) -> bool:
        """Put back the weights that were finite and no longer are. Returns whether there were any."""
        parts = [(_torch.local_part(parameter.data), value) for parameter, value in self._values]
        spoiled = [(part, value) for part, value in parts if part.shape == value.shape and not all_finite([part])]
        spoiled = [(part, value) for part, value in spoiled if all_finite([value])]
        for part, value in spoiled:
            part.copy_(value)
        return bool(spoiled)


@torch.no_grad()
def zero_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Give the parameters these gradients, zeroed.

    The user's loop goes on to read or clear them, and may not expect None.
    """
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient if gradient is None else gradient.zero_()
