"""Keep a checkpoint of non-finite weights from taking a good one's place."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from gradguard.core.guard import Guard
from gradguard.records.errors import GuardWarning


class CheckpointProtection:
    """Wrappers for the methods by which Lightning saves, removes and links checkpoints."""

    def __init__(self, guard: Guard, trainer: Any, shielded: Callable[[], AbstractContextManager[None]]) -> None:
        self._guard = guard
        self._trainer = trainer
        self._shielded = shielded
        self._spoiled: set[str] = set()
        """The paths of those that were saved with non-finite weights."""
        self._last_was_spoiled = False
        if trainer.ckpt_path:
            guard.divergence.note_checkpoint(trainer.ckpt_path, trainer.global_step)

    def save(self, plain: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint, under another name if it is spoiled and would overwrite a good one. A collective."""
        path = os.fspath(filepath)
        self._last_was_spoiled = bool(self._guard.bad_weights.damage([]))
        if not self._last_was_spoiled:
            self._spoiled.discard(path)
        else:
            replaces_a_good_one = path not in self._spoiled and get_filesystem(path).exists(path)
            if self._guard.context.ranks.gather(replaces_a_good_one)[0]:  # all ranks go by rank 0's answer
                stem, suffix = os.path.splitext(path)
                filepath = path = f"{stem}-nonfinite{suffix}"
            self._spoiled.add(path)
            message = f"GradGuard: {path} holds non-finite weights. Earlier checkpoints are kept."
            warnings.warn(message, GuardWarning, stacklevel=1)
        with self._shielded():
            plain(filepath, *args, **kwargs)
        self._guard.divergence.note_checkpoint(path, self._trainer.global_step)

    def remove(self, plain: Callable[[Any], None], filepath: Any) -> None:
        """Remove the file that `ModelCheckpoint`'s newest one replaces, unless that would trade good for spoiled."""
        if not self._last_was_spoiled or os.fspath(filepath) in self._spoiled:
            plain(filepath)
            self._guard.divergence.forget_checkpoints(lambda path: path == os.fspath(filepath))

    def link(self, plain: Callable[..., None], trainer: Any, filepath: Any, linkpath: Any) -> None:
        """Move the link of `save_last="link"`, unless that would take `last.ckpt` to a spoiled checkpoint."""
        is_spoiled = os.fspath(filepath) in self._spoiled
        if not is_spoiled or not self._guard.context.ranks.gather(os.path.exists(linkpath))[0]:
            plain(trainer, filepath, linkpath)
