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
from gradguard.state.snapshots import Saved, SavedBuffer, ShelvedBuffer, Slot, Snapshot
from gradguard.state.structure import Structure
from gradguard.tensors import all_kept


class _SavedLazyStatistics:
    """A lazy batch norm's buffers do not exist before its first batch."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.key, self.stamp = module, (id(module), "lazy"), None

    def restore(self) -> None:
        buffers = self._module.buffers(recurse=False)
        if (reset := getattr(self._module, "reset_running_stats", None)) and not any(
            map(nn.parameter.is_lazy, buffers)
        ):
            reset()


class _ModelSnapshot(Snapshot):
    """Most are never read, so they hold bare copies, and make pieces of them on demand."""

    def __init__(self, parts: list[Iterable[Saved]], buffers: list[SavedBuffer]) -> None:
        self._parts, self.buffers = parts, buffers

    @cached_property
    def _pieces(self) -> list[Saved]:  # type: ignore[override]
        return [*chain.from_iterable(self._parts), *self.buffers]


class ModuleTree:
    """A model's modules. Walking them takes longer than saving them, so that is done only when they have changed.

    `extra` saves what lives outside the model, such as logged values. What it returns may be read later, or never.
    """

    def __init__(self, model: nn.Module, extra: Callable[[], Iterable[Saved]] = tuple) -> None:
        self.model, self.shelf, self._extra = model, BufferFile(), extra
        self.edited_weights: dict[Tensor, None] = {}
        self.finder = Finder(model)
        self._is_sharded = _torch.any_sharded(model.parameters())
        self._replaced: list[ref[Structure]] = []
        self._walk()

    def keep_structure(self) -> None:
        """No earlier snapshot is to undo the submodules, weights and buffers that the latest one found."""
        while self._replaced:
            if structure := self._replaced.pop()():
                structure.is_outdated = True

    def _walk(self) -> None:
        modules = list(self.model.modules())
        self._metrics = [each for each in modules if is_metric(each)]
        self._buffered = [(module, table) for module in modules if (table := _torch.own_buffers(module))]
        self._structure = Structure(modules, has_own_weights=not self._is_sharded)

    def snapshot(self, reviews_shelf: bool = False) -> Snapshot:
        """All but plain attributes, which are `finder`'s."""
        has_other_modules = not self._structure.has_the_same_modules()
        if has_other_modules or not self._structure.has_the_same_weights():
            self._replaced.append(ref(self._structure))
            self._walk()
        if has_other_modules:
            self.finder.survey_model()
        parts: list[Iterable[Saved]] = [(self._structure,), self._extra()]
        if self._metrics or self.edited_weights:
            parts += [*map(SavedMetric, self._metrics)], [*map(SavedWeight, self.edited_weights)]
        buffers = self._save_buffers(parts, reviews_shelf) if self._buffered else []
        return _ModelSnapshot(parts, buffers)

    def _save_buffers(self, parts: list[Iterable[Saved]], reviews_shelf: bool) -> list[SavedBuffer]:
        buffers, shelved = list[SavedBuffer](), self.shelf.entries
        if reviews_shelf:
            tables = (((id(module), name), each) for module, table in self._buffered for name, each in table.items())
            self.shelf.review((key, each) for key, each in tables if type(each) is Tensor)
        alike: dict[torch.dtype, tuple[list[Slot], list[Tensor]]] = {}  # a device copies each such list in one launch
        for module, table in self._buffered:
            for name, tensor in table.items():
                if shelved and (entry := shelved.get((id(module), name))) and entry.holds(tensor):
                    buffers.append(ShelvedBuffer((module, table, name), tensor, entry, reviews_shelf))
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
    """For code that the guard runs an extra time within a pass."""
    tree = ModuleTree(model)
    saved = tree.snapshot(), tree.finder.snapshot(())
    try:
        yield
    finally:
        for each in saved:
            each.restore()
