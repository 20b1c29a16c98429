"""Take a snapshot of a whole model, cheaply enough for every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from weakref import ref

import torch
from torch import Tensor, nn

from gradguard import _torch
from gradguard.state.buffer_file import BufferFile
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.metrics import SavedMetric, is_metric
from gradguard.state.python.finder import Finder
from gradguard.state.snapshots import FiledBuffer, Saved, SavedBuffer, Slot, Snapshot
from gradguard.state.structure import Structure
from gradguard.tensors import all_kept


class _SavedLazyStatistics:
    """Resets the statistics, in place of a copy. A lazy batch norm's buffers do not exist before its first batch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.key = (id(module), "lazy")
        self.stamp = None

    def restore(self) -> None:
        buffers = self._module.buffers(recurse=False)
        reset = getattr(self._module, "reset_running_stats", None)
        if reset and not any(map(nn.parameter.is_lazy, buffers)):
            reset()


class _ModelSnapshot(Snapshot):
    """A whole model's snapshot. Most are never read, so they hold bare copies, and make pieces of them on demand."""

    def __init__(self, parts: list[Iterable[Saved]], buffers: list[SavedBuffer]) -> None:
        self._parts = parts
        self.buffers = buffers

    @cached_property
    def _pieces(self) -> list[Saved]:  # type: ignore[override]
        return [*chain.from_iterable(self._parts), *self.buffers]


class ModuleTree:
    """A model's modules. Walking them takes longer than saving them, so that is done only when they have changed.

    `extra` saves what lives outside the model, such as logged values. What it returns may be read later, or never.
    """

    def __init__(self, model: nn.Module, extra: Callable[[], Iterable[Saved]] = tuple) -> None:
        self.model = model
        self.buffer_file = BufferFile()
        self._extra = extra
        self.edited_weights: dict[Tensor, None] = {}
        """The weights that steps have been seen to edit, as an ordered set. Each snapshot copies them."""
        self.finder = Finder(model)
        self._is_sharded = _torch.any_sharded(model.parameters())
        self._replaced: list[ref[Structure]] = []
        self._walk()

    def keep_structure(self) -> None:
        """Keep earlier snapshots from undoing the submodules, weights and buffers that the latest one found."""
        while self._replaced:
            if structure := self._replaced.pop()():
                structure.is_outdated = True

    def _walk(self) -> None:
        """List what each snapshot has to visit."""
        modules = list(self.model.modules())
        self._metrics = [module for module in modules if is_metric(module)]
        self._buffered = [(module, table) for module in modules if (table := _torch.own_buffers(module))]
        self._structure = Structure(modules, has_own_weights=not self._is_sharded)

    def snapshot(self, reviews_file: bool = False) -> Snapshot:
        """Save all but plain attributes, which are `finder`'s.

        `reviews_shelf` first brings the buffer file up to date, which waits for the device.
        """
        has_other_modules = not self._structure.has_the_same_modules()
        if has_other_modules or not self._structure.has_the_same_weights():
            self._replaced.append(ref(self._structure))
            self._walk()
        if has_other_modules:
            self.finder.inspect_model()
        parts: list[Iterable[Saved]] = [(self._structure,), self._extra()]
        if self._metrics or self.edited_weights:
            metrics = [*map(SavedMetric, self._metrics)]
            weights = [*map(SavedWeight, self.edited_weights)]
            parts += metrics, weights
        buffers = self._save_buffers(parts, reviews_file) if self._buffered else []
        return _ModelSnapshot(parts, buffers)

    def _save_buffers(self, parts: list[Iterable[Saved]], reviews_file: bool) -> list[SavedBuffer]:
        """Save each buffer in the cheapest way. A lazy one has no value yet, and adds to `parts` instead."""
        buffers = list[SavedBuffer]()
        filed = self.buffer_file.entries
        if reviews_file:
            self.buffer_file.review(
                ((id(module), name), tensor)
                for module, table in self._buffered
                for name, tensor in table.items()
                if type(tensor) is Tensor
            )
        alike: dict[torch.dtype, tuple[list[Slot], list[Tensor]]] = {}  # a device copies each such list in one launch
        for module, table in self._buffered:
            for name, tensor in table.items():
                if filed and (entry := filed.get((id(module), name))) and entry.holds(tensor):
                    buffers.append(FiledBuffer((module, table, name), tensor, entry, reviews_file))
                elif type(tensor) is Tensor and not tensor.requires_grad:
                    slots, tensors = alike.get(tensor.dtype) or alike.setdefault(tensor.dtype, ([], []))
                    slots.append((module, table, name))
                    tensors.append(tensor)
                elif type(tensor) is nn.UninitializedBuffer:
                    parts.append([_SavedLazyStatistics(module)])
                else:
                    buffers.append(SavedBuffer.of((module, table, name), tensor))
        for slots, tensors in alike.values():
            buffers += map(SavedBuffer, slots, tensors, all_kept(tensors), _torch.versions(tensors))
        return buffers


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put the model's state back afterwards. For code that the guard runs an extra time within a pass."""
    tree = ModuleTree(model)
    saved = tree.snapshot(), tree.finder.snapshot(())
    try:
        yield
    finally:
        for snapshot in saved:
            snapshot.restore()
