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
    """As the step before left them. A checkpoint may have been loaded since, which a skip must not undo."""

    def __init__(self, buffers: list[SavedBuffer], attributes: PythonState, parameters: list[Tensor]) -> None:
        self._pieces, self.buffers = [*buffers], buffers
        self.attributes: PythonState = attributes
        self._witness = parameters[:1]
        self._version = _torch.versions(self._witness)
        self._weights_were_written = False
        self.is_stale = False
        """Then only the buffers that are not finite go back."""
        self.comm_hooks: Sequence[Saved] = ()
        self.placeholders: Placeholders | None = None

    def note_first_pass(self) -> None:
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
            if now is not None and back is not None and (back.device, back.dtype) != (now.device, now.dtype):
                back.data = back.to(now)  # the model has been moved

    def _to_restore(self, is_stale: bool) -> list[SavedBuffer]:
        """Not a placeholder, which the loop may have set, nor a grown cache, whose length an attribute may hold."""
        non_finite = [each for each in self.buffers if not all_finite([_torch.local_part(each.current)])]
        spoiled = [each for each in non_finite if not (self.placeholders and self.placeholders.explain(each))]
        if is_stale:
            return spoiled
        finite = (each for each in self.buffers if each not in non_finite)
        spoiled_modules = [each.module for each in spoiled]
        return [*spoiled, *(each for each in finite if each.module in spoiled_modules or not _was_resized(each))]


def _was_resized(saved: SavedBuffer) -> bool:
    now, before = saved.current, saved.copy
    return now is not None and before is not None and now.shape != before.shape


def _was_written(saved: SavedBuffer) -> bool:
    """Batch norm's own updates of its statistics leave their version alone."""
    now = saved.current
    return now is not None and now.is_floating_point() and saved.stamp != (id(now), _torch.version(now))


class SpareWeights:
    """Taken once a gradient is not finite. SAM adds its first gradient to the weights before any optimizer steps."""

    def __init__(self, parameters: list[Tensor]) -> None:
        parts = (_torch.local_part(each.data) for each in parameters)
        self._values = [(each, part.to("cpu", copy=True)) for each, part in zip(parameters, parts, strict=True)]

    def restore_spoiled(self) -> bool:
        """Returns whether any was."""
        parts = [(_torch.local_part(parameter.data), value) for parameter, value in self._values]
        spoiled = [(part, value) for part, value in parts if part.shape == value.shape and not all_finite([part])]
        spoiled = [(part, value) for part, value in spoiled if all_finite([value])]
        for part, value in spoiled:
            part.copy_(value)
        return bool(spoiled)


@torch.no_grad()
def zero_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    """The user's loop goes on to read or clear them, and may not expect None."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient if gradient is None else gradient.zero_()
