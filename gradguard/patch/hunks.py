"""A unified diff's hunks, from changes whose place is known. `difflib` would search for them, in quadratic time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_CONTEXT = 3


class Change(NamedTuple):
    """The old lines from `start` up to `stop`, counted from 0, give way to as many and `added` more."""

    start: int
    stop: int
    added: int


class _Block(NamedTuple):
    old: range
    new: range


def hunks(before: Sequence[bytes], after: Sequence[bytes], changes: Iterable[Change]) -> Iterator[bytes]:
    """`changes` are in order, and may share lines."""
    groups: list[list[_Block]] = []
    for block in _blocks(before, after, changes):
        if not groups or block.old.start - groups[-1][-1].old.stop > 2 * _CONTEXT:
            groups.append([])
        earlier = groups[-1].pop() if groups[-1] and groups[-1][-1].old.stop == block.old.start else block
        groups[-1].append(_spanning(earlier, block))
    for group in groups:
        old, new = _spanning(group[0], group[-1])
        above, below = min(old.start, _CONTEXT), min(len(before) - old.stop, _CONTEXT)
        old, new = (range(each.start - above, each.stop + below) for each in (old, new))
        yield b"@@ -%d,%d +%d,%d @@\n" % (old.start + 1, len(old), new.start + 1, len(new))
        position = old.start
        for block in group:
            yield from (b" " + line for line in before[position : block.old.start])
            yield from (b"-" + before[index] for index in block.old)
            yield from (b"+" + after[index] for index in block.new)
            position = block.old.stop
        yield from (b" " + line for line in before[position : old.stop])


def _spanning(first: _Block, last: _Block) -> _Block:
    return _Block(range(first.old.start, last.old.stop), range(first.new.start, last.new.stop))


def _blocks(before: Sequence[bytes], after: Sequence[bytes], changes: Iterable[Change]) -> Iterator[_Block]:
    """Changes that share a line are joined, and lose the lines at their ends that stayed the same."""
    joined: list[Change] = []
    for change in changes:
        earlier = joined.pop() if joined and change.start < joined[-1].stop else change._replace(added=0)
        joined.append(Change(earlier.start, change.stop, earlier.added + change.added))
    shift = 0
    for start, stop, added in joined:
        old, new = range(start, stop), range(start + shift, stop + shift + added)
        shift += added
        while old and new and before[old[-1]] == after[new[-1]]:
            old, new = old[:-1], new[:-1]
        while old and new and before[old[0]] == after[new[0]]:
            old, new = old[1:], new[1:]
        yield _Block(old, new)
