"""How much one snapshot copies. What is small is always worth a copy, and what is large once steps write to it."""

from __future__ import annotations

from gradguard.state.python.pieces import Place

_SMALL_BYTES = 2**18
_GENEROUS_BYTES = 2**26
_SPARE_BYTES = 2**27
"""What it copies in all, outside modules, in case a step writes to it. A list may hold a whole data set."""
_MOST_BYTES_OUTSIDE = 2**28
"""Anything larger that is on no module is a data set, which a step may edit through a slice. It is never copied."""
_SHORT, _WRITTEN_LENGTH, _GENEROUS_LENGTH = 2**10, 2**16, 2**20
"""A container up to this length is copied: always, if steps write to it, and by a generous snapshot."""


class Allowance:
    __slots__ = ("_missed", "_spare_bytes", "_written", "is_generous")

    def __init__(self, written: set[Place], missed: set[Place], is_generous: bool) -> None:
        self._written = written
        self._missed = missed
        self._spare_bytes = _SPARE_BYTES
        self.is_generous = is_generous
        """Whether it copies what is large, and looks into what is long."""

    def always_copies_tensor(self, size: int, place: Place, is_near: bool) -> bool:
        return (is_near and size <= _SMALL_BYTES) or self._is_written(size, place)

    def copies_tensor_to_learn(self, size: int, is_near: bool) -> bool:
        return size <= _GENEROUS_BYTES if is_near else self._affords(size, _SMALL_BYTES)

    def copies_gradient(self, size: int, place: Place) -> bool:
        return size <= _SMALL_BYTES or place in self._missed

    def copies_array(self, size: int, place: Place) -> bool:
        if self._is_written(size, place):
            return True
        limit = _GENEROUS_BYTES if self.is_generous else _SMALL_BYTES
        return size <= limit if place.is_on_module else self._affords(size, limit)

    def copies_container(self, length: int, place: Place) -> bool:
        limit = _GENEROUS_LENGTH if self.is_generous else _WRITTEN_LENGTH if place in self._written else _SHORT
        return length <= limit or place in self._missed

    def looks_into_a_long_container(self, place: Place) -> bool:
        return self.is_generous or Place(place, None, place.is_on_module) in self._written

    def _is_written(self, size: int, place: Place) -> bool:
        return place in self._written and (place.is_on_module or size <= _MOST_BYTES_OUTSIDE)

    def _affords(self, size: int, limit: int) -> bool:
        if size > min(limit, self._spare_bytes):
            return False
        self._spare_bytes -= size
        return True
