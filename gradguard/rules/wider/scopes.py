"""Whole functions as places to widen: which are running now, and which of them a plan names."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType

import torch

from gradguard.records.incident import Site

WHOLE_STEP = "the whole step"
_MACHINERY = (
    *("torch.distributed.", "torch.optim.", "torch.amp.", "torch.nn.parallel."),
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "accelerate."),
)
_PLUMBING = ("torch.", "gradguard.", "contextlib.")
_TORCHS_BLOCKS = ("torch.nn.modules.transformer.", "torch.nn.modules.loss.")
_NO_WHOLE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>")

Scope = tuple[Site, torch.dtype]
"""A function, whose name is the site's `op`, and the type that it runs in."""


class _Role(Enum):
    MODEL = auto()
    PLUMBING = auto()
    MACHINERY = auto()
    """Its own arithmetic, such as the scaler's or an optimizer's, is never widened."""


def whole_step(anchor: Site) -> Site:
    """It has the anchor's lines, so that it is dropped when those change."""
    return replace(anchor, op=WHOLE_STEP)


def running_functions(outermost: FrameType | None) -> tuple[Site, ...]:
    """The innermost first."""
    frames = (each for each in _frames(outermost) if _role_of(each) is _Role.MODEL)
    return tuple(_site_of(f.f_code.co_filename, f.f_code) for f in frames if f.f_code.co_name not in _NO_WHOLE)


class Scopes:
    def __init__(self, widths: Mapping[Site, torch.dtype]) -> None:
        self._functions = {(site.file, site.line, site.op): (site, width) for site, width in widths.items()}
        self._known: dict[int, tuple[CodeType, _Role, Scope | None]] = {}
        self.outermost: FrameType | None = None
        self.around = max(((s, w) for s, w in widths.items() if s.op == WHOLE_STEP), key=_rank, default=None)
        """The scope of all that is inside `outermost`."""

    def current(self, for_an_op: bool = True) -> Scope | None:
        """The widest that is running. This is asked for each op of a pass."""
        found, frame, outermost, known = self.around, sys._getframe(1), self.outermost, self._known
        while frame is not outermost and frame is not None:
            _, role, scope = known.get(id(frame.f_code)) or self._learn(frame)
            if for_an_op and role is not _Role.PLUMBING:
                if role is _Role.MACHINERY:
                    return None
                for_an_op = False
            if scope and (found is None or scope[1].itemsize > found[1].itemsize):
                found = scope
            frame = frame.f_back  # type: ignore[assignment]
        return found

    def _learn(self, frame: FrameType) -> tuple[CodeType, _Role, Scope | None]:
        code = frame.f_code  # kept, so that its `id` is not reused
        entry = code, _role_of(frame), self._functions.get((code.co_filename, code.co_firstlineno, code.co_qualname))
        self._known[id(code)] = entry
        return entry


def _rank(scope: Scope) -> tuple[int, str]:
    return scope[1].itemsize, str(scope[0])


def _frames(outermost: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def _role_of(frame: FrameType) -> _Role:
    return _role_in(f"{frame.f_globals.get('__name__')}.", frame.f_code.co_name)


@lru_cache(maxsize=4096)
def _role_in(module: str, function: str) -> _Role:
    if module.startswith(_MACHINERY):
        return _Role.MACHINERY
    is_a_block = function == "forward" and module.startswith(_TORCHS_BLOCKS)
    return _Role.PLUMBING if module.startswith(_PLUMBING) and not is_a_block else _Role.MODEL


@lru_cache(maxsize=4096)
def _site_of(file: str, code: CodeType) -> Site:
    # `file` is part of the key because code objects from two files can compare equal.
    last = max((end for _, end, _, _ in code.co_positions() if end), default=code.co_firstlineno)
    return Site(code.co_qualname, file, code.co_firstlineno, last)
