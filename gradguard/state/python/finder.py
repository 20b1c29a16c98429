"""Find the Python state that a step can reach, from its modules, its closure and the variables that its code names.

Copying all of it on each step would cost too much, since a script names its whole data set. So an ordinary snapshot
copies what is small and near, and whatever steps have been seen to write. A thorough one looks further, and teaches the
ordinary ones: the first few steps take one, and so does each bad step.
"""

from __future__ import annotations

import argparse
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import islice, repeat
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from gradguard import _torch
from gradguard.state.metrics import is_metric
from gradguard.state.python import pieces
from gradguard.state.python.code import UserCode, framework_attributes, is_a_wrapper
from gradguard.state.python.pieces import Change, Piece, Place
from gradguard.state.python.snapshot import Namespace, PythonState, holds_tensors
from gradguard.tensors import is_dense

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size, object})
_NEVER_REWOUND = (Optimizer, Dataset, DataLoader, threading.Thread, BaseException)
_SHARED_WITH_THREADS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)

_SMALL_BYTES, _THOROUGH_BYTES = 2**18, 2**26
_MOST_BYTES_OUTSIDE = 2**28
"""Anything larger that is on no module is a data set, which a step may edit through a slice. It is never copied."""
_SHORT, _WRITTEN_LENGTH, _THOROUGH_LENGTH = 2**10, 2**16, 2**20
"""A container up to this length is copied: always, if steps write to it, and in a thorough snapshot."""
_FEW, _FEW_ON_A_MODULE = 8, 32
"""The items of a container up to this length are looked into."""
_MOST_OBJECTS = 5000

_OUTSIDE = Place(None, "", False)
_STRAY = Place(None, "a tensor that the step writes", False)


class Depth(Enum):
    ORDINARY = auto()
    THOROUGH = auto()
    LEARNING = auto()
    """Thorough, and with copies of the tensors that a step may yet turn out to write."""


class Finder:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.code = UserCode()
        self.written: set[Place] = set()
        """Where steps have been seen to write, and the places on the way there."""
        self.missed: set[Place] = set()
        """Those of them for want of which a step was skipped. They are worth a copy even if that is slow."""
        self.strays: WeakSet[UntypedStorage] = WeakSet()
        """The memory of tensors that steps write, and that no search finds."""
        self.survey_model()

    def survey_model(self) -> None:
        """Call when the model's modules have changed."""
        modules = dict(self._model.named_modules())
        self._namespaces: list[Namespace] = []
        self._attributes: list[tuple[dict[str, Any], str, Place]] = []
        for path, module in modules.items():
            if is_metric(module) or is_a_wrapper(module):
                continue
            place = Place(None, path or type(module).__name__, True)
            ignored = framework_attributes(module)
            self._namespaces.append((vars(module), place, ignored))
            names = () if _is_stock(module) else vars(module).keys() - ignored - {"training"}
            self._attributes += [(vars(module), name, Place(place, name, True)) for name in sorted(names)]
        self._dicts = [attributes for attributes, _, _ in self._namespaces]
        self._sizes = [*map(len, self._dicts)]
        self._hook_tables = [table for module in modules.values() for table in _torch.hook_tables(module)]
        kinds = dict.fromkeys(kind for module in modules.values() for kind in type(module).__mro__)
        classes = [each for each in kinds if self.code.defines(each) and any(self.code.reach_of(each))]
        self._roots = [*classes, *(hook for table in self._hook_tables for hook in table.values())]
        self._saved_elsewhere = {id(each): each for each in (*modules.values(), *self._model.parameters())}
        weights = (each for each in self._model.parameters() if not nn.parameter.is_lazy(each))
        self.weights_memory = {each.data_ptr() for each in weights if is_dense(each)}

    def snapshot(self, roots: Iterable[Any], depth: Depth = Depth.ORDINARY) -> PythonState:
        """`roots` are what the step runs besides the model, such as its closure."""
        search = self._search_of_modules(depth)  # first, so that what is on a module counts as on it
        for root in (*roots, *self._roots):
            search.pending.append((root, _OUTSIDE))
        search.finish()
        if self.strays:
            search.found += [pieces.TensorCopy(_bytes_of(each), _STRAY) for each in self.strays]
        return self._state_from(search)

    def attributes(self) -> PythonState:
        """An ordinary snapshot of the modules alone."""
        return self._state_from(self._search_of_modules(Depth.ORDINARY))

    def _search_of_modules(self, depth: Depth) -> _Search:
        if depth is not Depth.ORDINARY or [*map(len, self._dicts)] != self._sizes:
            self.survey_model()
        search = _Search(self, self._saved_elsewhere, depth)
        for attributes, name, place in self._attributes:
            if type(value := attributes.get(name)) not in _ATOMS:
                search.pending.append((value, place))
        search.finish()
        return search

    def _state_from(self, search: _Search) -> PythonState:
        state = PythonState(search.found, self._namespaces, [*map(dict.copy, self._dicts)])
        state.uncopied = search.uncopied
        state.schedulers = search.schedulers
        return state

    def hooks(self) -> PythonState:
        place = Place(None, "the model's hooks", False)
        return PythonState([pieces.Hooks(each, place) for each in self._hook_tables], [], [])

    def learn_from(self, changes: Iterable[Change]) -> None:
        for change in changes:
            place = change.before.place
            # What is added to a list can be taken off without a copy, so there only the way to it matters.
            self.learn(place.parent if change.only_appends and place.name is not None else place)

    def learn(self, place: Place | None) -> None:
        """Copy what is at this place in each snapshot from now on."""
        while place is not None:
            self.written.add(place)
            place = place.parent


class _Search:
    """Breadth first, so that a limit cuts off what is furthest from the step."""

    def __init__(self, finder: Finder, saved_elsewhere: dict[int, Any], depth: Depth) -> None:
        self._code = finder.code
        self._written = finder.written
        self._missed = finder.missed
        self._weights_memory = finder.weights_memory
        self._saved_elsewhere = saved_elsewhere
        self._is_thorough = depth is not Depth.ORDINARY
        self._is_learning = depth is Depth.LEARNING
        self._seen: dict[Any, Any] = {}
        self.pending = deque[tuple[Any, Place]]()
        self.found: list[Piece] = []
        self.uncopied: list[Piece] = []
        self.schedulers: list[LRScheduler] = []

    def finish(self) -> None:
        pending, seen = self.pending, self._seen
        limit = len(seen) + _MOST_OBJECTS
        while pending and len(seen) < limit:
            value, place = pending.popleft()
            if id(value) not in seen and id(value) not in self._saved_elsewhere:
                seen[id(value)] = value
                self._visit(value, place)
        pending.clear()

    def _visit(self, value: Any, place: Place) -> None:
        kind = type(value)  # not `isinstance`, which a proxy can answer by running code
        if kind is FunctionType:
            self._function(value)
        elif issubclass(kind, Tensor):
            self._tensor(value, place)
        elif issubclass(kind, dict | list | tuple | deque | set):
            self._container(value, place)
        elif issubclass(kind, type):
            self._variables_of(value)
        elif issubclass(kind, nn.Module):
            self._module(value, place)
        elif kind is MethodType:
            self.pending += (value.__self__, place), (value.__func__, place)
        elif kind is partial:
            self._follow({"func": value.func, "args": value.args, **value.keywords}.items(), place)
        elif kind is np.ndarray:
            self._array(value, place)
        elif kind in pieces.STREAMS:
            self.found.append(pieces.Stream(value, place))
        elif issubclass(kind, LRScheduler):
            self.schedulers.append(value)
        elif kind in (SimpleNamespace, argparse.Namespace) or self._code.defines(kind):
            self._object(value, place)
        elif issubclass(kind, Iterator):
            self.found.append(pieces.Stamp(value, place))

    def _follow(self, named: Iterable[tuple[Any, Any]], place: Place) -> None:
        for name, value in named:
            if type(value) not in _ATOMS:
                self.pending.append((value, Place(place, name if type(name) is str else None, place.is_on_module)))

    def _function(self, function: FunctionType) -> None:
        if not self._code.defines(function):
            self._follow([(None, vars(function).get("__wrapped__"))], _OUTSIDE)
            return
        self._variables_of(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(pieces.Attribute(cell, Place(None, name, False), "cell_contents"))
        if function.__defaults__:
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            self._follow(zip(reversed(names), reversed(function.__defaults__), strict=False), _OUTSIDE)
        if function.__kwdefaults__:
            self._follow(function.__kwdefaults__.items(), _OUTSIDE)
        if vars(function):
            self._attributes(vars(function), Place(None, function.__name__, False), frozenset())

    def _variables_of(self, code: FunctionType | type) -> None:
        variables, functions = self._code.reach_of(code)
        for owner, name in variables:
            kind = pieces.Item if type(owner) is dict else pieces.Attribute
            self._variable(kind(owner, Place(None, name, False), name))
        for function in functions:
            self.pending.append((function, _OUTSIDE))

    def _variable(self, piece: Piece) -> None:
        if (key := piece.key) not in self._seen:
            self._seen[key] = piece
            self.found.append(piece)
            if type(piece.value) not in _ATOMS:
                self.pending.append((piece.value, piece.place))

    def _tensor(self, tensor: Tensor, place: Place) -> None:
        if tensor.requires_grad or not is_dense(tensor) or tensor.is_quantized or tensor.is_inference():
            return
        if tensor.data_ptr() in self._weights_memory:  # another name for a weight, which an optimizer may move
            return
        is_near = place.is_on_module and type(tensor) is Tensor  # a frozen weight is rarely written
        if self._is_worth_a_copy(tensor.nbytes, place) or (is_near and tensor.nbytes <= _SMALL_BYTES):
            self.found.append(pieces.TensorCopy(tensor, place))
            return
        self.uncopied.append(stamp := pieces.Stamp(tensor, place))
        is_copied = self._is_learning and tensor.nbytes <= (_THOROUGH_BYTES if is_near else _SMALL_BYTES)
        self.found.append(pieces.TensorCopy(tensor, place) if is_copied else stamp)

    def _array(self, array: np.ndarray, place: Place) -> None:
        fits = array.nbytes <= (_THOROUGH_BYTES if self._is_thorough else _SMALL_BYTES)
        if array.flags.writeable and not array.dtype.hasobject and (fits or self._is_worth_a_copy(array.nbytes, place)):
            self.found.append(pieces.ArrayCopy(array, place))

    def _is_worth_a_copy(self, size: int, place: Place) -> bool:
        return place in self._written and (place.is_on_module or size <= _MOST_BYTES_OUTSIDE)

    def _container(self, container: Any, place: Place) -> None:
        length = len(container)
        is_a_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self.found.append(self._copy_of(container, place))
        is_few = length <= (_FEW_ON_A_MODULE if place.is_on_module or is_a_dict else _FEW)
        if is_few or self._is_thorough or Place(place, None, place.is_on_module) in self._written:
            items = [*islice(dict.values(container) if is_a_dict else container, _MOST_OBJECTS)]
            self._follow(zip(container if is_a_dict and is_few else repeat(None), items, strict=False), place)

    def _copy_of(self, container: Any, place: Place) -> Piece:
        limit = _THOROUGH_LENGTH if self._is_thorough else _WRITTEN_LENGTH if place in self._written else _SHORT
        if len(container) <= limit or place in self._missed:
            return (pieces.Table if isinstance(container, dict) else pieces.Contents)(container, place)
        self.uncopied.append(stamp := (pieces.Tail if isinstance(container, list) else pieces.Stamp)(container, place))
        return stamp

    def _module(self, module: nn.Module, place: Place) -> None:
        """One that is no part of the model, such as a teacher or a loss with a running centre."""
        place = Place(place.parent, place.name, True)
        self._follow(module.named_children(), place)
        self._follow(module.named_parameters(recurse=False), place)
        if type(buffers := _torch.own_buffers(module)) is dict and buffers:  # TorchScript has a table of its own
            self._attributes(buffers, place, frozenset())
        if not is_a_wrapper(module):
            self._attributes(vars(module), place, framework_attributes(module))
            self.pending.append((type(module), _OUTSIDE))

    def _object(self, value: Any, place: Place) -> None:
        kind: Any = type(value)
        attributes = getattr(value, "__dict__", {})
        if issubclass(kind, _NEVER_REWOUND) or any(type(each) in _SHARED_WITH_THREADS for each in attributes.values()):
            return
        if place is _OUTSIDE:
            place = Place(None, kind.__name__, False)
        if type(attributes) is dict and hasattr(value, "__dict__"):
            self._attributes(attributes, place, self._code.foreign_attributes(kind))
        for name in _slots_of(kind):
            self._variable(pieces.Attribute(value, Place(place, name, place.is_on_module), name))
        self.pending.append((kind, _OUTSIDE))

    def _attributes(self, attributes: dict[str, Any], place: Place, ignored: frozenset[str]) -> None:
        self.found.append(pieces.Attributes(attributes, place, ignored))
        self._follow(((name, attributes[name]) for name in attributes if name not in ignored), place)


@lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> list[str]:
    """None for a frozen dataclass, or any class that has its own say in how they are set."""
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    is_plain = kind.__setattr__ is object.__setattr__
    return [name for name, member in members if is_plain and type(member) is MemberDescriptorType]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_stock(module: nn.Module) -> bool:
    """One of torch's own layers, with only the settings that its class declares."""
    kinds = type(module).__mro__
    declared = {
        name for kind in kinds for key in ("__constants__", "__annotations__") for name in vars(kind).get(key, ())
    }
    return kinds[0].__module__.startswith("torch.nn.modules.") and all(
        (name[0] == "_" or name in declared) and not holds_tensors(value) for name, value in vars(module).items()
    )
