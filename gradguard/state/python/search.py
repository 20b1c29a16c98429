"""Follow references from a step to the Python state that it can reach, and save each piece as its kind needs."""

from __future__ import annotations

import argparse
import array
import threading
from bisect import insort
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, repeat
from queue import Queue
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradguard import _torch
from gradguard.state.python import pieces, saving
from gradguard.state.python.allowance import Allowance
from gradguard.state.python.code import framework_attributes, is_a_wrapper
from gradguard.state.python.copies import STREAMS, PackedCopy, Stream
from gradguard.state.python.data_sets import DATA, DataPlace, position_attributes
from gradguard.state.python.library_objects import ATOMS, data_objects_in, is_a_frame, is_all_attributes, slots_of
from gradguard.state.python.pieces import Piece, Place
from gradguard.state.python.snapshot import PythonState
from gradguard.state.python.stamps import Stamp
from gradguard.state.python.surroundings import Placed, place_of_a_root
from gradguard.state.python.threads import is_shared
from gradguard.tensors import flattened

if TYPE_CHECKING:
    from gradguard.state.python.finder import Finder

_CONTAINERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap, threading.local)
_NEVER_REWOUND = (threading.Thread, BaseException)

_FEW = 8
"""The items of a container up to this length are looked into."""
_FEW_ON_A_MODULE = 32
"""The same on a module, and for any dict."""
_MOST_OBJECTS = 5000

OUTSIDE = Place(None, "", False)
"""The place of what no name leads to, such as the closure or a hook."""


class Search:
    """One snapshot's walk from object to object.

    It goes breadth first, and takes the items of long containers last, so that a limit cuts off only a data set's
    samples.
    """

    def __init__(self, finder: Finder, state: PythonState, is_thorough: bool, is_learning: bool) -> None:
        """What it finds is added to `state`."""
        self._surroundings = finder.surroundings
        self._code = finder.code
        self._written = finder.written
        self.allowance = Allowance(finder.written, finder.missed, is_thorough)
        self._weights_memory = finder.weights_memory
        self._passed_over = finder.passed_over
        self._optimized = finder.optimized
        self._is_thorough = is_thorough
        self._is_learning = is_learning
        self._seen: dict[Any, Any] = {}
        self._plain_data: dict[int, Any] = {}
        self._pending = deque[Placed]()
        self._put_off: list[Placed] = []
        """Data sets, which would use up the limit, and libraries' objects, which need the names in the step's code."""
        self._long: list[Placed] = []
        self._waiting: list[tuple[list[Any], Place]] = []
        """The items of long containers that are yet to be visited. Both lists are taken from their ends."""
        self._state = state

    def all_but_data(self) -> list[Any]:
        """The objects that it has come upon so far."""
        return [value for value in self._seen.values() if not issubclass(type(value), DATA)]

    def run(self, starts: Iterable[Placed], is_late: bool = False) -> None:
        """Visit these values and what they lead to, up to a limit. `is_late` also visits what has been put off."""
        pending = self._pending
        seen = self._seen
        pending += starts
        limit = len(seen) + _MOST_OBJECTS
        while len(seen) < limit:
            if pending:
                value, place = pending.popleft()
            elif is_late and self._put_off:
                self._visit_late(*self._put_off.pop())
                continue
            elif self._waiting:
                value, place = self._next_item()
            else:
                return
            if id(value) not in seen and id(value) not in self._passed_over and id(value) not in self._optimized:
                seen[id(value)] = value
                self._visit(value, place)
        pending.clear()
        self._waiting.clear()

    def _next_item(self) -> Placed:
        items, place = self._waiting[-1]
        if len(items) == 1:
            self._waiting.pop()
        return items.pop(), place

    def run_late(self, hosts: Iterable[Placed]) -> None:
        """Visit what has been put off so far, and the objects of a framework that the step can get at."""
        for host, place in hosts:
            is_the_users = self._code.defines(type(host)) and not isinstance(host, Optimizer | Tensor)
            (self._pending if is_the_users else self._put_off).append((host, place))
        if self._pending or self._put_off:
            usual = self.allowance
            self.allowance = usual.for_the_data(self._is_learning)
            self.run((), is_late=True)
            self.allowance = usual
        if self._long:
            self._state.unsearched = [
                (container, place) for container, place in self._long if not self._has_reached_the_end_of(container)
            ]

    def _visit_late(self, value: Any, place: Place) -> None:
        """Save a data set, or the attributes that the user's code keeps on a library's object."""
        if issubclass(type(value), DATA):
            self._data(value, place)
        elif type(value).__dictoffset__ and type(attributes := vars(value)) is dict:
            self._some_attributes(attributes, place, self._surroundings.users_names_on(type(value)))

    def _has_reached_the_end_of(self, container: Any) -> bool:
        """Whether the search has come as far as a long container's last item."""
        if isinstance(container, set):  # whose items do not change
            return True
        last = next(reversed(dict.values(container) if isinstance(container, dict) else container), None)
        is_known = id(last) in self._seen or id(last) in self._passed_over or id(last) in self._optimized
        return is_known or type(last) in ATOMS

    def _visit(self, value: Any, place: Place) -> None:
        """Save one value as its kind needs, and queue what it leads to. The first kind that fits counts."""
        kind = type(value)  # not `isinstance`, which a proxy can answer by running code
        if kind is FunctionType:
            self._function(value)
        elif issubclass(kind, Tensor):
            saving.save_tensor(self._state, self.allowance, value, place, self._weights_memory, self._is_learning)
        elif issubclass(kind, dict | list | tuple | deque | set):
            self._container(value, place)
        elif issubclass(kind, type):
            self._variables_of(value)
        elif issubclass(kind, nn.Module):
            self._module(value, place)
        elif kind is MethodType:
            self._pending += (value.__self__, place), (value.__func__, place)
        elif kind is partial:
            self._follow({"func": value.func, "args": value.args, **value.keywords}.items(), place)
        elif issubclass(kind, np.memmap):  # others may write to its file
            self._state.stores.append((value, place))
        elif issubclass(kind, np.ndarray):
            self._array(value, place)
        elif kind in (array.array, bytearray):
            if self.allowance.copies_array(memoryview(value).nbytes, place):
                self._state.found.append(PackedCopy(value, place))
        elif kind in STREAMS:
            self._state.found.append(Stream(value, place))
        elif issubclass(kind, Optimizer):
            self._optimizer(value, place)
        elif issubclass(kind, Queue):
            first = flattened([*value.queue][:1])
            if any(getattr(leaf, "ndim", 0) for leaf in first):  # a queue of batches, not one of lines for a log
                self._state.found.append(Stamp(value, place))
        elif issubclass(kind, LRScheduler):
            self._scheduler(value, place)
        elif issubclass(kind, DATA):
            place = _place_of_data(value, place)
            if self._is_thorough or place in self._written:
                self._put_off.append((value, place))
        elif self._code.defines(kind) or issubclass(kind, _CONTAINERS):
            self._object(value, place)
        elif issubclass(kind, Iterator):
            self._state.found.append(Stamp(value, place))
        elif self._is_thorough or _named(value, place) in self._written:
            self._library_object(value, _named(value, place))

    def _follow(self, named: Iterable[tuple[Any, Any]], place: Place) -> None:
        """Queue these values, each under its name within `place`."""
        for name, value in named:
            if type(value) not in ATOMS:
                self._pending.append((value, Place(place, name if type(name) is str else None, place.is_on_module)))

    def _function(self, function: FunctionType) -> None:
        """Save a function's globals, cells, defaults and attributes. Of a library's, follow only what it wraps."""
        if not self._code.defines(function):
            self._follow([(None, vars(function).get("__wrapped__"))], OUTSIDE)
            return
        self._variables_of(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._variable(pieces.AttributeItem(cell, Place(None, name, False), "cell_contents"))
        if function.__defaults__:
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            self._follow(zip(reversed(names), reversed(function.__defaults__), strict=False), OUTSIDE)
        if function.__kwdefaults__:
            self._follow(function.__kwdefaults__.items(), OUTSIDE)
        if vars(function):
            self._attributes(vars(function), Place(None, function.__name__, False), frozenset())

    def _variables_of(self, code: FunctionType | type) -> None:
        """Save the globals and class attributes that this code names, through all that it calls."""
        variables, functions = self._code.reach_of(code)
        for owner, name in variables:
            kind = pieces.Item if type(owner) is dict else pieces.AttributeItem
            self._variable(kind(owner, Place(None, name, False), name))
        for function in functions:
            self._pending.append((function, OUTSIDE))

    def _variable(self, piece: Piece) -> None:
        """Save a variable once, and queue its value."""
        if (key := piece.key) not in self._seen:
            self._seen[key] = piece
            self._state.found.append(piece)
            if type(piece.value) not in ATOMS:
                self._pending.append((piece.value, piece.place))

    def _optimizer(self, optimizer: Optimizer, place: Place) -> None:
        """Save the state of one that the pass steps by itself, as for a Lagrange multiplier."""
        if self._is_the_steps_own(optimizer):
            self._pending.append((optimizer.state, Place(place, "state", False)))
            groups = Place(place, "param_groups", place.is_on_module)
            self._state.found += [pieces.Table(group, groups) for group in optimizer.param_groups]

    def _scheduler(self, scheduler: LRScheduler, place: Place) -> None:
        if self._is_the_steps_own(getattr(scheduler, "optimizer", None)):
            self._attributes(vars(scheduler), place, frozenset())
        else:
            self._state.schedulers.append(scheduler)

    def _is_the_steps_own(self, optimizer: Any) -> bool:
        """Whether an optimizer trains other weights than those that the loop looks after."""
        weights = optimizer.param_groups[0]["params"] if getattr(optimizer, "param_groups", None) else []
        return bool(weights and self._optimized) and id(weights[0]) not in self._optimized

    def _array(self, values: np.ndarray, place: Place) -> None:
        if values.flags.writeable:
            saving.save_array(self._state, self.allowance, values, place)
        if values.dtype == object and values.size <= _FEW:
            self._follow(zip(repeat(None), values.flat), place)
        elif values.dtype == object:
            self._follow_later(values.flat, place)

    def _container(self, container: Any, place: Place) -> None:
        length = len(container)
        is_a_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            saving.save_container(self._state, self.allowance, container, place)
        few = _FEW_ON_A_MODULE if place.is_on_module or is_a_dict else _FEW
        items = dict.values(container) if is_a_dict else container
        if length <= few:
            names = container if is_a_dict else repeat(None)
            self._follow(zip(names, [*items], strict=False), place)
            return
        if self._is_thorough:
            self._long.append((container, place))
        self._follow_later(items, place)

    def _follow_later(self, items: Iterable[Any], place: Place) -> None:
        """Queue a long container's items behind all else. Those of the shortest container come first."""
        if not self.allowance.looks_into_a_long_container(place):
            return
        found = [item for item in islice(items, _MOST_OBJECTS) if type(item) not in ATOMS]
        if found:
            entry = found[::-1], Place(place, None, place.is_on_module)
            insort(self._waiting, entry, key=lambda waiting: -len(waiting[0]))

    def _module(self, module: nn.Module, place: Place) -> None:
        """Save a module that is no part of the model, such as a teacher or a loss with a running centre."""
        place = Place(place.parent, place.name, True)
        self._follow(module.named_children(), place)
        self._follow(module.named_parameters(recurse=False), place)
        if type(buffers := _torch.own_buffers(module)) is dict and buffers:  # TorchScript has a table of its own
            self._attributes(buffers, place, frozenset())
        if not is_a_wrapper(module):
            self._attributes(vars(module), place, framework_attributes(module))
            self._pending.append((type(module), OUTSIDE))

    def _data(self, data: Any, place: Place) -> None:
        """Save a data set or a loader. Like a library's object, it counts once a step has been seen to write to it."""
        kind = type(data)
        place = _place_of_data(data, place)
        if self._code.defines(kind):
            self._object(data, place, position_attributes(kind))
        else:
            self._some_attributes(vars(data), place, self._surroundings.names - position_attributes(kind))

    def _object(self, value: Any, place: Place, ignored: frozenset[str] | None = None) -> None:
        """Save the attributes and slots of an object of the user's, or of a plain holder such as a namespace."""
        kind: Any = type(value)
        attributes = getattr(value, "__dict__", {})
        if issubclass(kind, _NEVER_REWOUND):
            return
        place = _named(value, place)
        if is_shared(attributes, self._code):
            self._state.shared.append((value, place))
            named = attributes.copy().items()  # another thread may be adding to them
            self._follow(((name, part) for name, part in named if issubclass(type(part), nn.Module)), place)
            return
        if type(attributes) is dict and hasattr(value, "__dict__"):
            if ignored is None:
                ignored = frozenset() if issubclass(kind, _CONTAINERS) else self._code.foreign_attributes(kind)
            self._attributes(attributes, place, ignored)
        self._slots(value, place)
        self._pending.append((kind, OUTSIDE))

    def _library_object(self, value: Any, place: Place) -> None:
        """Save a library's object if it is only data, and otherwise put it off.

        Most are settings, which steps only read. So one counts once a step has been seen to write to it.
        """
        kind: Any = type(value)
        if is_a_frame(kind):
            return saving.save_frame(self._state, self.allowance, value, place)
        if is_all_attributes(kind) and id(value) not in self._plain_data:
            self._plain_data |= data_objects_in(value)
        if id(value) in self._plain_data and is_all_attributes(kind):
            if kind.__dictoffset__:
                self._attributes(vars(value), place, frozenset())
            self._slots(value, place)
            return
        if hasattr(kind, "__setitem__"):
            self._state.stores.append((value, place))
        if not issubclass(kind, ModuleType):
            self._put_off.append((value, place))

    def _slots(self, value: Any, place: Place) -> None:
        kind: Any = type(value)
        for name in slots_of(kind):
            self._variable(pieces.AttributeItem(value, Place(place, name, place.is_on_module), name))

    def _attributes(self, attributes: dict[str, Any], place: Place, ignored: frozenset[str]) -> None:
        self._state.found.append(pieces.Attributes(attributes, place, ignored))
        self._follow(((name, attributes[name]) for name in attributes if name not in ignored), place)

    def _some_attributes(self, attributes: dict[str, Any], place: Place, names: frozenset[str]) -> None:
        piece = pieces.SomeAttributes(attributes, place, names)
        self._state.found.append(piece)
        self._follow(piece.value.items(), place)


def _named(value: Any, place: Place) -> Place:
    """Its place. One that no name leads to is called after its class."""
    return place_of_a_root(value) if place is OUTSIDE else place


def _place_of_data(data: Any, place: Place) -> Place:
    parent, name, _ = _named(data, place)
    return DataPlace(parent, name, False)
