"""What is around a step and seldom part of it: callbacks, the trainer, its loaders, and attributes of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from gradguard.state.python.code import UserCode, managed_attributes
from gradguard.state.python.pieces import Piece, Place, SomeAttributes
from gradguard.state.python.reach import bodies_behind, words_in

_WRITE_UNSEEN = frozenset({"np", "numpy", "data"})

Placed = tuple[Any, Place]


class Surroundings:
    """Knows those objects, and the names that the step's code uses.

    A thorough snapshot holds all of them, and an ordinary one the parts that steps have been seen to write to.
    """

    def __init__(self, code: UserCode, written: set[Place]) -> None:
        self._code = code
        self._written = written
        self.callbacks: list[Any] = []
        """The user's own objects that the loop holds."""
        self.hosts_for: Callable[[frozenset[str]], Iterable[Any]] = lambda names: ()
        """Gives the framework's objects that code with these names can get at, such as its trainer."""
        self.names = frozenset[str]()
        """Of the variables, attributes and keys that the step's code uses."""
        self.may_write_unseen = False
        """Whether that code uses NumPy or `.data`, whose writes leave a tensor's version as it was."""
        self.has_written_hosts = False
        self._weights: list[Placed] = []
        self._names_on: dict[type, frozenset[str]] = {}

    def read_code(self, starts: Iterable[Any]) -> None:
        """Add to `names` those in the user's code that these objects lead to."""
        bodies = [*bodies_behind(starts, self._code)]
        self.may_write_unseen |= any(not _WRITE_UNSEEN.isdisjoint(body.co_names) for body in bodies)
        self.names = self.names.union(*map(words_in, bodies))
        self._names_on.clear()

    def find_weights_with_attributes(self, weights: Mapping[str, Tensor]) -> None:
        """Note the weights that the user's code has given attributes, and whether steps write to any host."""
        self._weights = [
            (weight, Place(None, name, True))
            for name, weight in weights.items()
            if vars(weight) and not self.users_names_on(type(weight)).isdisjoint(vars(weight))
        ]
        self.has_written_hosts = bool(self.hosts(only_written=True))

    def users_names_on(self, kind: type) -> frozenset[str]:
        """The names under which the step may keep something of its own on an object of a library's class."""
        if kind not in self._names_on:
            self._names_on[kind] = self.names - managed_attributes(kind)
        return self._names_on[kind]

    def names_a_way_to_callbacks(self) -> bool:
        return any("callback" in name or name == "datamodule" for name in self.names)

    def written_callbacks(self) -> list[Any]:
        return [callback for callback in self.callbacks if place_of_a_root(callback) in self._written]

    def hosts(self, only_written: bool) -> list[Placed]:
        """The objects that are not the user's, and may carry the user's state. A loader is new in each epoch."""
        hosts = [*self._weights, *((host, place_of_a_root(host)) for host in self.hosts_for(self.names))]
        return [placed for placed in hosts if placed[1] in self._written or not only_written]

    def settings(self, of_modules: Iterable[Placed]) -> Iterator[Piece]:
        """Shallow copies of what a pass may read and a hook may set for each batch, such as a factor in `hparams`."""
        owners = (*of_modules, *((callback, place_of_a_root(callback)) for callback in self.callbacks))
        distinct = {id(placed[0]): placed for placed in owners}
        for owner, place in distinct.values():
            table = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
            if isinstance(table, dict):
                yield SomeAttributes(table, place, self.names)
        for host, place in self.hosts(only_written=False):
            yield SomeAttributes(vars(host), place, self.users_names_on(type(host)))


def place_of_a_root(value: Any) -> Place:
    """The place of an object that no name leads to. Its class's name stands in."""
    return Place(None, type(value).__name__, False)
