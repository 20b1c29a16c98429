"""A call's site and context at a price that every call can pay. Most are never read."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FrameType

from gradguard import _torch
from gradguard.diagnosis import sites
from gradguard.diagnosis.sites import CallStack
from gradguard.records.incident import Site

_MOST_CODES = 8192

Function = tuple[str, str]
"""Its file and its name."""
Lines = tuple[tuple[str, int, str], ...]
"""A stack from the innermost frame out: each frame's file, line and function."""


class _Code:
    """What does not change from one frame of some code to the next."""

    __slots__ = ("code", "enters_compiled_code", "is_method", "is_shown", "is_site", "sites")

    def __init__(self, frame: FrameType) -> None:
        code = self.code = frame.f_code
        self.is_method = code.co_varnames[: code.co_argcount][:1] == ("self",)
        self.is_method &= not sites._belongs_to(frame, ("gradguard",))
        self.is_site = not sites._belongs_to(frame, sites._NEVER_A_SITE)
        self.is_shown = self.is_site and not sites._belongs_to(frame, sites._TRAINING_LOOPS)
        self.enters_compiled_code = _torch.enters_compiled_code(frame)
        self.sites: dict[tuple[str, int], Site] = {}

    def site(self, op: str, offset: int) -> Site:
        if (site := self.sites.get((op, offset))) is None:
            site = self.sites[op, offset] = sites._site_at(op, self.code.co_filename, self.code, offset)
        return site


_codes: dict[int, _Code] = {}  # by `id`, since a code object's hash reads all of it


class QuickCallStack(CallStack):
    """A `CallStack` that also knows its site. It notes each frame's code and offset, and finds lines on demand."""

    def __init__(self, op: str, module_paths: Mapping[int, str]) -> None:
        frame: FrameType | None = sys._getframe(1)
        module = None
        site = None
        is_compiled = False
        self._frames: list[tuple[_Code, int]] = []
        if len(_codes) > _MOST_CODES:
            _codes.clear()
        while frame is not None:
            if (code := _codes.get(id(frame.f_code))) is None:
                code = _codes[id(frame.f_code)] = _Code(frame)
            if module is None and code.is_method:
                module = module_paths.get(id(frame.f_locals.get("self")))
            if code.is_site:
                site = site or code.site(op, frame.f_lasti)
                self._frames.append((code, frame.f_lasti))
            elif code.enters_compiled_code:
                is_compiled = True
            frame = frame.f_back
        self.module = module
        self.is_compiled = is_compiled
        self.site = site or Site(op, "<unknown>", 0)

    @cached_property
    def _lines(self) -> list[tuple[str, int, str]]:  # type: ignore[override]
        shown = ((known, offset) for known, offset in self._frames if known.is_shown)
        return [(known.code.co_filename, known.site("", offset).line, known.code.co_name) for known, offset in shown]


@dataclass(slots=True)
class Callers:
    """How a loop has come to a call."""

    context: QuickCallStack
    is_training: bool
    """The model's mode."""

    def within(self, functions: Container[Function]) -> Lines:
        """The stack from the call out to the innermost of these functions."""
        lines = self.context._lines
        last = next((depth for depth, (file, _, name) in enumerate(lines) if (file, name) in functions), len(lines))
        return tuple(lines[: last + 1])


def running_functions() -> set[Function]:
    """The user's functions that are on the stack now."""
    return {(file, name) for file, _, name in QuickCallStack("", {})._lines}
