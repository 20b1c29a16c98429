"""A unified diff's hunks, from changes whose place is known. `difflib` would search for them, in quadratic time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_CONTEXT = 3


class LineChange(NamedTuple):
    """The old lines from `start` up to `stop`, counted from 0, give way to as many and `added` more."""

    start: int
    stop: int
    added: int


class _Replacement(NamedTuple):
    """Lines of the old file, and the lines of the new file that take their place."""

    old: range
    new: range


def hunks(before: Sequence[bytes], after: Sequence[bytes], changes: Iterable[LineChange]) -> Iterator[bytes]:
    """The lines of one file's hunks. `changes` are in order, and may share lines."""
    for group in _grouped(_replacements(before, after, changes)):
        yield from _hunk(before, after, group)


def _grouped(replacements: Iterable[_Replacement]) -> list[list[_Replacement]]:
    """A group for each hunk: those whose context would touch or overlap. Adjacent replacements become one."""
    groups: list[list[_Replacement]] = []
    for replacement in replacements:
        if not groups or replacement.old.start - groups[-1][-1].old.stop > 2 * _CONTEXT:
            groups.append([])
        group = groups[-1]
        if group and group[-1].old.stop == replacement.old.start:
            group[-1] = _spanning(group[-1], replacement)
        else:
            group.append(replacement)
    return groups


def _hunk(before: Sequence[bytes], after: Sequence[bytes], group: list[_Replacement]) -> Iterator[bytes]:
    """The header, and then the replacements among their context."""
    old, new = _spanning(group[0], group[-1])
    above = min(old.start, _CONTEXT)
    below = min(len(before) - old.stop, _CONTEXT)
    old = range(old.start - above, old.stop + below)
    new = range(new.start - above, new.stop + below)
    yield b"@@ -%d,%d +%d,%d @@\n" % (old.start + 1, len(old), new.start + 1, len(new))
    position = old.start
    for replacement in group:
        yield from (b" " + line for line in before[position : replacement.old.start])
        yield from (b"-" + before[index] for index in replacement.old)
        yield from (b"+" + after[index] for index in replacement.new)
        position = replacement.old.stop
    yield from (b" " + line for line in before[position : old.stop])


def _spanning(first: _Replacement, last: _Replacement) -> _Replacement:
    return _Replacement(range(first.old.start, last.old.stop), range(first.new.start, last.new.stop))


def _replacements(
    before: Sequence[bytes], after: Sequence[bytes], changes: Iterable[LineChange]
) -> Iterator[_Replacement]:
    """Each change's lines in both files, without those at its ends that stayed the same."""
    shift = 0
    for start, stop, added in _joined(changes):
        old = range(start, stop)
        new = range(start + shift, stop + shift + added)
        shift += added
        while old and new and before[old[-1]] == after[new[-1]]:
            old = old[:-1]
            new = new[:-1]
        while old and new and before[old[0]] == after[new[0]]:
            old = old[1:]
            new = new[1:]
        yield _Replacement(old, new)


def _joined(changes: Iterable[LineChange]) -> list[LineChange]:
    """The changes, with those that share a line made into one."""
    joined: list[LineChange] = []
    for change in changes:
        if joined and change.start < joined[-1].stop:
            earlier = joined[-1]
            joined[-1] = LineChange(earlier.start, change.stop, earlier.added + change.added)
        else:
            joined.append(change)
    return joined
