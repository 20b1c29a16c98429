"""Notice a tensor that replays write and read, and that no snapshot holds, however the step gets at it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard.state.python.code import is_a_frameworks
from gradguard.state.python.uncopied_writes import UncopiedWrites
from gradguard.tensors import flattened, is_dense

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod", "iand", "ior")
)
_LEAVE_VALUES_ALONE = frozenset({"requires_grad_", "detach_", "share_memory_"})
_PASS_CALLS_ON = ("gradguard.", "torch.overrides", "torch._tensor", "torch.nn.functional", "torch.nn.init")
_READ_NO_VALUE = frozenset({"__get__", "__len__", "size", "dim", "numel"})
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class StrayWrites(TorchFunctionMode):
    """Watches the torch calls of replays for such tensors.

    Memory that two replays both write to was not made by either, so each starts from what the last one left.
    """

    def __init__(self, saved: Callable[[], Iterable[Tensor | None]], uncopied: Callable[[], Iterable[Tensor]]) -> None:
        """`saved` gives the tensors that need no watching, and `uncopied` those known to be in no snapshot."""
        super().__init__()
        self._saved = saved
        self.uncopied = UncopiedWrites(uncopied)
        self._written: WeakSet[UntypedStorage] = WeakSet()
        self._from_earlier: WeakSet[UntypedStorage] = WeakSet()
        self._has_suspects = False
        self._written_again: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()
        self._read: WeakSet[UntypedStorage] = WeakSet()

    def begin_replay(self) -> None:
        """Undo the writes to uncopied tensors, and suspect the unsaved memory that earlier replays wrote to."""
        self.uncopied.begin_replay()
        if self._written:
            saved = (_torch.local_part(tensor) for tensor in self._saved())
            self._from_earlier = self._written - {*_memory_of(saved)}
            self._has_suspects = bool(self._from_earlier) or self.uncopied.has_copies

    def run(self, runner: Callable[[], Any]) -> Any:
        with self:
            return runner()

    def found(self) -> dict[UntypedStorage, str]:
        """Each such tensor's memory, with the line that writes it."""
        return {memory: line for memory, line in self._written_again.items() if memory in self._read}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READ_NO_VALUE:
            return function(*args, **kwargs) if kwargs else function(*args)
        kwargs = kwargs or {}
        if name == "__set__" and function == _SET_DATA:  # which gives a tensor other memory, and writes to none
            with _torch.without_function_modes():
                self.uncopied.before_new_memory(args[0])
        is_in_place = args and (_writes_in_place(name) or kwargs.get("inplace"))
        target = args[0] if is_in_place else kwargs.get("out")
        if target is not None or self._has_suspects:
            with _torch.without_function_modes():
                self._note(target, args, kwargs)
        return function(*args, **kwargs)

    def _note(self, target: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Record the memory that one call is about to write, and the suspect memory that it reads."""
        written = _memory_of(flattened(target))
        self._written.update(written)
        self.uncopied.before_write(written)
        if not self._has_suspects:
            return
        for memory in written:
            if memory in self._from_earlier and (line := _writing_line()):
                self._written_again.setdefault(memory, line)
        operands = _memory_of(flattened((args, kwargs)))
        self._read.update(memory for memory in operands if memory in self._from_earlier and memory not in written)
        self.uncopied.note_reads(operands)


@lru_cache(maxsize=4096)
def _writes_in_place(name: str) -> bool:
    is_a_method = name.endswith("_") and not name.endswith("__") and name not in _LEAVE_VALUES_ALONE
    return is_a_method or name in _IN_PLACE_OPERATORS


def _memory_of(values: Iterable[Any]) -> list[UntypedStorage]:
    if _torch.inside_func_transform():  # whose tensors have none
        return []
    return [value.untyped_storage() for value in values if is_dense(value)]


def _writing_line() -> str | None:
    """The line that made the running torch call.

    None for a framework's own bookkeeping, such as FSDP's gathering of weights.
    """
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PASS_CALLS_ON):
        frame = frame.f_back
    if is_a_frameworks(frame.f_globals.get("__name__")):
        return None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
