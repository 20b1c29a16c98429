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
"""Their `forward` counts as the model's code, although it is torch's."""
_NOT_FUNCTIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>")

Scope = tuple[Site, torch.dtype]
"""A function, whose name is the site's `op`, and the type that it runs in."""


class _Role(Enum):
    """Whose code a frame runs."""

    MODEL = auto()
    """It can be a scope."""
    PLUMBING = auto()
    """It only passes a call on, so the call belongs to a frame further out."""
    MACHINERY = auto()
    """Its own arithmetic, such as the scaler's or an optimizer's, is never widened."""


def whole_step(anchor: Site) -> Site:
    """The site that stands for the whole step. It has the anchor's lines, so that it is dropped when those change."""
    return replace(anchor, op=WHOLE_STEP)


def enclosing_functions(outermost: FrameType | None) -> tuple[Site, ...]:
    """The model's functions that are running inside the frame `outermost`, the innermost first."""
    codes = (frame.f_code for frame in _frames(outermost) if _role_of(frame) is _Role.MODEL)
    return tuple(_site_of(code.co_filename, code) for code in codes if code.co_name not in _NOT_FUNCTIONS)


class Scopes:
    """The functions that one pass is to widen. The stack tells which of them are running."""

    def __init__(self, widths: Mapping[Site, torch.dtype]) -> None:
        self._functions = {(site.file, site.line, site.op): (site, width) for site, width in widths.items()}
        self._known: dict[int, tuple[CodeType, _Role, Scope | None]] = {}
        """The role and the scope of each code object so far, by its `id`."""
        self.outermost: FrameType | None = None
        """The frame at which a walk up the stack ends."""
        whole_steps = [(site, width) for site, width in widths.items() if site.op == WHOLE_STEP]
        self.around = max(whole_steps, key=_rank, default=None)
        """The scope of all that is inside `outermost`."""

    def current(self, for_an_op: bool = True) -> Scope | None:
        """The widest scope that is running. This is asked for each op of a pass, so it must be quick.

        `for_an_op` gives None if the op is the machinery's own, whatever is around that.
        """
        found = self.around
        frame = sys._getframe(1)
        outermost = self.outermost
        known = self._known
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
        scope = self._functions.get((code.co_filename, code.co_firstlineno, code.co_qualname))
        entry = code, _role_of(frame), scope
        self._known[id(code)] = entry
        return entry


def _rank(scope: Scope) -> tuple[int, str]:
    """Orders scopes by their width, and breaks a tie alike on all ranks."""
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
