"""The Python state that a step can reach, at one moment, and what has changed between two moments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from gradguard.state.python.code import set_by_signal_handlers
from gradguard.state.python.copies import ArrayCopy, FrameCopy, TensorCopy
from gradguard.state.python.pieces import Attributes, Change, Contents, Item, Piece, Place
from gradguard.tensors import is_dense

_DATA_SET_BYTES = 2**26

Namespace = tuple[dict[str, Any], Place, frozenset[str]]
"""A module's attributes, its place, and the names among them that are not the user's."""


class PythonState:
    """One snapshot of it.

    Most are never read, so modules' attributes are held as bare copies, and become pieces on demand.
    """

    def __init__(self, pieces: list[Piece], namespaces: list[Namespace], copies: list[dict[str, Any]]) -> None:
        self.found = pieces
        """All but the attributes of the model's modules."""
        self._namespaces = namespaces
        self._copies = copies
        self.uncopied: list[Piece] = []
        """Stamps of what ordinary snapshots hold no copy of, so that a write to it is noticed."""
        self.arrays: list[tuple[Any, Place]] = []
        """NumPy's arrays and pandas' tables, copied or not."""
        self.stores: list[tuple[Any, Place]] = []
        """Objects whose items can be set and never put back, such as a file's."""
        self.unsearched: list[tuple[Any, Place]] = []
        """Long containers, with items that it has not looked into."""
        self.shared: list[tuple[Any, Place]] = []
        """Objects that other threads may be writing to, and that are never rewound."""
        self.schedulers: list[Any] = []
        """Those of the loop's optimizers. They are no part of this state, since their optimizers are not."""

    @cached_property
    def pieces(self) -> list[Piece]:
        pairs = zip(self._namespaces, self._copies, strict=True)
        return [*(Attributes(*namespace, copy) for namespace, copy in pairs), *self.found]

    def again(self, may_wait: bool = True) -> PythonState:
        """The same objects as they are now, whether or not the step can still reach them."""
        copies = [attributes.copy() for attributes, _, _ in self._namespaces]
        pieces = [piece.again_if_changed() if may_wait else piece.again() for piece in self.found]
        return PythonState(pieces, self._namespaces, copies)

    def on_modules(self) -> PythonState:
        """The part of it that is reached through a module."""
        return PythonState([piece for piece in self.found if piece.place.is_on_module], self._namespaces, self._copies)

    def changes(self, later: PythonState | None = None) -> list[Change]:
        """What has changed until now, or until a state that `again` gave. A signal handler's flags are left out."""
        pairs = zip(self.pieces, (later or self.again()).pieces, strict=True)
        found = [change for before, after in pairs for change in before.changes_until(after)]
        signalled = set_by_signal_handlers() if found else ()
        return [
            change
            for change in found
            if not (isinstance(change.before, Item) and change.before.place.name in signalled)
        ]

    def changes_on_the_host(self, later: PythonState | None) -> Iterator[Change]:
        """The changes in `found`, but for tensors' values, which it would take a wait for their device to compare."""
        for index, before in enumerate(self.found):
            if not isinstance(before, TensorCopy):
                yield from before.changes_until(later.found[index] if later else before.again())

    def restore(self) -> None:
        undo(self.changes())

    def can_undo(self, change: Change) -> bool:
        """Whether `restore` takes back this change, which any snapshot may have seen."""
        piece = self._by_key.get(change.before.key) or self._by_key.get(id(change.before.owner))
        return piece is not None and piece.can_undo(change)

    def copied_tensors(self) -> Iterator[Tensor]:
        return (piece.owner for piece in self.found if isinstance(piece, TensorCopy))

    def has_a_copy_of(self, values: Any) -> bool:
        return id(values) in self._copied

    def holds(self, value: Any) -> bool:
        """Whether the search came upon this container, tensor or object."""
        return id(value) in self._by_key or id(getattr(value, "__dict__", value)) in self._by_key

    @cached_property
    def _copied(self) -> set[int]:
        return {id(piece.owner) for piece in self.found if isinstance(piece, TensorCopy | ArrayCopy | FrameCopy)}

    def memories(self) -> list[tuple[Any, Place]]:
        """The arrays, and the tensors that ordinary snapshots hold no copy of."""
        tensors = [(stamp.owner, stamp.place) for stamp in self.uncopied if isinstance(stamp.owner, Tensor)]
        return [*self.arrays, *tensors]

    def uncopied_containers(self) -> list[tuple[Any, Place]]:
        return [(stamp.owner, stamp.place) for stamp in self.uncopied if not isinstance(stamp.owner, Tensor)]

    def tensors_to_check(self) -> dict[Tensor, Place]:
        """Those in which an edit through `.data` would leave no trace. A huge one outside a module is a data set."""
        stamps = (stamp for stamp in self.uncopied if is_dense(stamp.owner))
        return {
            stamp.owner: stamp.place
            for stamp in stamps
            if stamp.place.is_on_module or stamp.owner.nbytes <= _DATA_SET_BYTES
        }

    def attributes_of(self, owner: object) -> dict[str, Any]:
        """The user's attributes of a module, with the tensors and lists that they held."""
        table = self._by_key.get(id(vars(owner)))
        if not isinstance(table, Attributes):
            return {}
        return {name: self._as_it_was(value) for name, value in table.value.items() if name not in table.ignored}

    def _as_it_was(self, value: Any) -> Any:
        """A value with its tensors and lists replaced by their saved copies."""
        piece = self._by_key.get(id(value))
        if piece is not None and type(piece.value) is type(value) and type(piece) in _WHOLE_COPIES:
            value = piece.value
        return type(value)(map(self._as_it_was, value)) if type(value) in (list, tuple) else value

    @cached_property
    def _by_key(self) -> dict[Any, Piece]:
        return {piece.key: piece for piece in self.pieces}


_WHOLE_COPIES = (TensorCopy, Contents)
NO_STATE = PythonState([], [], [])


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.before.restore()


def redo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.after.restore()


def holds_tensors(value: Any) -> bool:
    """Whether it is a tensor, or a list or tuple that begins with one."""
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Tensor)
