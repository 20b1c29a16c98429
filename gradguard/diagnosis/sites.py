"""Where in the user's source an op was called."""

from __future__ import annotations

import hashlib
import itertools
import linecache
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType

from gradguard import _torch
from gradguard.records.incident import Excerpt, Frame, Site

_NEVER_A_SITE = ("torch", "gradguard")
_TRAINING_LOOPS = ("lightning", "pytorch_lightning", "lightning_fabric", "contextlib")
_SCALE_THE_LOSS = ("lightning.", "pytorch_lightning.", "accelerate.", "transformers.trainer", "torch.amp.")
_DEMO = "gradguard.demo"  # user code that ships in the package
_LINES_AROUND = 5


def call_site(op: str) -> Site:
    """The innermost line outside torch. That takes a walk: `**`, `1 / x` and `F.*` add frames."""
    frame = calling_frame()
    if _belongs_to(frame, _NEVER_A_SITE):  # as on autograd's own thread
        return Site(op, "<unknown>", 0)
    return _site_at(op, frame.f_code.co_filename, frame.f_code, frame.f_lasti)


def site_in(frame: FrameType) -> Site:
    """The site of the call that this frame is making."""
    return _site_at("", frame.f_code.co_filename, frame.f_code, frame.f_lasti)


def frames_of_the_step() -> Iterator[FrameType]:
    """The user's frames, from the line that has called torch out to the one that a trainer or the guard has called."""
    for frame in itertools.dropwhile(lambda inner: _belongs_to(inner, _NEVER_A_SITE), _frames()):
        if _belongs_to(frame, ("gradguard", *_TRAINING_LOOPS)):
            return
        if not _belongs_to(frame, _NEVER_A_SITE):
            yield frame


def is_called_by_a_trainer() -> bool:
    """Whether a trainer or a loss scaler has made this call. Both scale the loss once the user's code is done."""
    names = (str(frame.f_globals.get("__name__")) for frame in _frames())
    caller = next((name for name in names if name.startswith(_SCALE_THE_LOSS) or not _is_in(name, _NEVER_A_SITE)), "")
    return caller.startswith(_SCALE_THE_LOSS)


def calling_frame() -> FrameType:
    """The innermost frame outside torch and the guard, or else the outermost."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_in(frame.f_globals.get("__name__"), _NEVER_A_SITE):
        frame = frame.f_back
    return frame


def calling_lines() -> tuple[tuple[str, int], ...]:
    """The files and line numbers of a `CallStack`'s stack, at a fraction of its cost."""
    own = (frame for frame in _frames() if not _belongs_to(frame, _NEVER_A_SITE + _TRAINING_LOOPS))
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in own)


class CallStack:
    """The stack and the running module at one moment. Source lines are read only on demand."""

    def __init__(self, outermost: FrameType | None, module_paths: Mapping[int, str]) -> None:
        self.module: str | None = None
        self.is_compiled = False
        self._lines = []
        for frame in itertools.takewhile(lambda frame: frame is not outermost, _frames()):
            code = frame.f_code
            self.is_compiled |= _torch.enters_compiled_code(frame)
            if self.module is None and code.co_argcount and code.co_varnames[0] == "self":
                self.module = module_paths.get(id(frame.f_locals.get("self")))
            if not _belongs_to(frame, _NEVER_A_SITE + _TRAINING_LOOPS):
                self._lines.append((code.co_filename, frame.f_lineno, code.co_name))

    def stack(self) -> tuple[Frame, ...]:
        return tuple(Frame(file, line, name, linecache.getline(file, line).strip()) for file, line, name in self._lines)


def expression_at(site: Site) -> str | None:
    """The call's source text on one line; None if the code has no source."""
    last = max(site.end_line, site.line)
    lines = [linecache.getline(site.file, number).encode() for number in range(site.line, last + 1)]
    if site.end_column:  # columns count bytes
        lines[-1] = lines[-1][: site.end_column]
        lines[0] = lines[0][site.column :]
    return " ".join(line.decode(errors="replace").strip() for line in lines).strip() or None


def excerpt_at(site: Site) -> Excerpt | None:
    """The site's lines and a few on either side; None if the code has no source."""
    first = max(site.line - _LINES_AROUND, 1)
    last = max(site.end_line, site.line) + _LINES_AROUND
    lines = linecache.getlines(site.file)[first - 1 : last]
    return Excerpt(first, tuple(line.rstrip("\n") for line in lines)) if lines else None


def fingerprint_of(site: Site) -> str:
    """A hash that changes when the site's lines are edited or moved."""
    linecache.checkcache(site.file)
    lines = linecache.getlines(site.file)[site.line - 1 : max(site.end_line, site.line)]
    return hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()[:16]


def _frames() -> Iterator[FrameType]:
    """The stack from the innermost frame out, without the frame that iterates over this."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _belongs_to(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return _is_in(frame.f_globals.get("__name__"), packages)


@lru_cache(maxsize=4096)
def _is_in(module: str | None, packages: tuple[str, ...]) -> bool:
    return module is not None and module.partition(".")[0] in packages and not module.startswith(_DEMO)


@lru_cache(maxsize=256)
def _positions_in(code: CodeType) -> list[tuple[int | None, int | None, int | None, int | None]]:
    return list(code.co_positions())


@lru_cache(maxsize=8192)
def _site_at(op: str, file: str, code: CodeType, offset: int) -> Site:
    # `file` is part of the key because code objects from two files can compare equal.
    line, end_line, column, end_column = _positions_in(code)[offset // 2]  # an instruction takes two bytes
    return Site(op, file, line or code.co_firstlineno, end_line or 0, column or 0, end_column or 0)
