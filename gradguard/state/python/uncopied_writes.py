"""Take back what replays write to tensors that no snapshot holds, such as a target network that is seldom updated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from torch import Tensor, UntypedStorage

from gradguard.state.python.copies import TensorCopy
from gradguard.state.python.pieces import Place
from gradguard.tensors import is_dense

_ANYWHERE = Place(None, "", False)


class UncopiedWrites:
    """Copies such a tensor just before a replay first writes to it, so it keeps what the first pass left."""

    def __init__(self, uncopied: Callable[[], Iterable[Tensor]]) -> None:
        self._uncopied = uncopied
        self._copies: dict[UntypedStorage, list[TensorCopy]] = {}
        self._written_in_this_replay: set[UntypedStorage] = set()
        self._read_first: set[UntypedStorage] = set()

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    @cached_property
    def _by_memory(self) -> dict[UntypedStorage, list[Tensor]]:
        found = defaultdict(list)
        for tensor in filter(is_dense, self._uncopied()):
            found[tensor.untyped_storage()].append(tensor)
        return found

    def begin_replay(self) -> None:
        self.restore()
        self._written_in_this_replay.clear()

    def before_write(self, memories: Iterable[UntypedStorage]) -> None:
        """Copy the uncopied tensors in this memory, unless that has been done."""
        for memory in memories:
            if memory not in self._by_memory:
                continue
            self._written_in_this_replay.add(memory)
            if memory not in self._copies:
                self._copies[memory] = [TensorCopy(tensor, _ANYWHERE) for tensor in self._by_memory[memory]]

    def before_new_memory(self, tensor: Tensor) -> None:
        """The same before an assignment to its `data`, which leaves any other tensor in the same memory alone."""
        if not is_dense(tensor):
            return
        memory = tensor.untyped_storage()
        if any(known is tensor for known in self._by_memory.get(memory, ())):
            self.before_write([memory])

    def note_reads(self, memories: Iterable[UntypedStorage]) -> None:
        """Note the memory that an earlier replay wrote, and that this one reads before it writes."""
        self._read_first.update(
            memory for memory in memories if memory in self._copies and memory not in self._written_in_this_replay
        )

    def edited(self) -> list[Tensor]:
        """Those for which the replays would have needed the step's start.

        A write that changes nothing the second time, as `load_state_dict` does, counts if a read came before it.
        """
        return [
            copy.owner
            for memory, copies in self._copies.items()
            for copy in copies
            if memory in self._read_first or copy.again_if_changed() is not copy
        ]

    def restore(self) -> None:
        for copies in self._copies.values():
            for copy in copies:
                copy.restore()
