"""How much one snapshot copies. What is small is always worth a copy, and what is large once steps write to it."""

from __future__ import annotations

from gradguard.state.python.pieces import Place

_SMALL_BYTES = 2**18
_GENEROUS_BYTES = 2**26
_SPARE_BYTES = 2**27
"""What it copies in all, unasked, since a list may hold a data set. Only modules' own attributes may go beyond it."""
_SPARE_BYTES_IN_THE_DATA = 2**23
_MOST_BYTES_OUTSIDE = 2**28
"""Anything larger that is on no module is a data set, which a step may edit through a slice. It is never copied."""

# The longest container that is copied.
_SHORT = 2**10  # always
_WRITTEN_LENGTH = 2**16  # if steps write to it
_GENEROUS_LENGTH = 2**20  # by a generous snapshot


class Allowance:
    """Decides what one snapshot copies, and counts the bytes. `written` and `missed` are those of the `Finder`."""

    __slots__ = ("_is_generous", "_largest_array", "_missed", "_spare_bytes", "written")

    def __init__(self, written: set[Place], missed: set[Place], is_generous: bool) -> None:
        self.written = written
        self._missed = missed
        self._spare_bytes = _SPARE_BYTES
        self._largest_array = _GENEROUS_BYTES if is_generous else _SMALL_BYTES
        self._is_generous = is_generous
        """Whether it copies what is large, and looks into what is long."""

    def for_the_data(self, is_learning: bool) -> Allowance:
        """The allowance within data sets: enough for a number for each sample, and not for the samples."""
        allowance = Allowance(self.written, self._missed, is_generous=False)
        if is_learning:
            allowance._spare_bytes = allowance._largest_array = _SPARE_BYTES_IN_THE_DATA
        return allowance

    def always_copies_tensor(self, size: int, place: Place, is_near: bool) -> bool:
        """Whether an ordinary snapshot copies it. `is_near` is for a plain tensor on a module."""
        return self._is_written(size, place) or (is_near and self._affords(size, _SMALL_BYTES, place))

    def copies_tensor_to_learn(self, size: int, place: Place, is_near: bool) -> bool:
        """Whether a learning snapshot copies it, in case that the step turns out to write it."""
        return self._affords(size, _GENEROUS_BYTES if is_near else _SMALL_BYTES, place)

    def copies_gradient(self, size: int, place: Place) -> bool:
        return size <= _SMALL_BYTES or place in self._missed

    def copies_array(self, size: int, place: Place) -> bool:
        return self._is_written(size, place) or self._affords(size, self._largest_array, place)

    def copies_container(self, length: int, place: Place) -> bool:
        if self._is_generous:
            limit = _GENEROUS_LENGTH
        elif place in self.written:
            limit = _WRITTEN_LENGTH
        else:
            limit = _SHORT
        return length <= limit or place in self._missed

    def looks_into_a_long_container(self, place: Place) -> bool:
        return self._is_generous or Place(place, None, place.is_on_module) in self.written

    def _is_written(self, size: int, place: Place) -> bool:
        return place in self.written and (place.is_on_module or size <= _MOST_BYTES_OUTSIDE)

    def _affords(self, size: int, limit: int, place: Place) -> bool:
        """Whether a copy of this size is allowed. If the spare bytes cover it, it is charged to them."""
        if size > limit:
            return False
        if size > self._spare_bytes:
            return place.is_on_module and all(ancestor.name is not None for ancestor in place.lineage())
        self._spare_bytes -= size
        return True
