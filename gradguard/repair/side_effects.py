"""Stop a replay before it repeats what cannot be put back, such as a tracker's call or an environment's step.

It is for a step that may be healthy, and is replayed only to ask why it gave up.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

from gradguard.monkeypatch import collector_paused
from gradguard.state.python.code import UserCode, is_a_frameworks

_ONLY_COMPUTE = frozenset(
    {"builtins", "abc", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "typing", "warnings"}
    | {"itertools", "math", "operator", "random", "re", "time", "numpy", "scipy", "einops", "kornia", "timm"}
    | {"weakref", "weakrefset", "torchaudio", "torchmetrics", "torchvision", "transformers", "diffusers"}
)
_REACHES_OUTSIDE = re.compile(r"logg(er|ing)|tensorboard|loaders?\.|\.(save\w*|push_\w+|open|print|input)$")
"""Within those and the frameworks, by the function's full name."""
_ITERATES_OVER_A_MODULE = frozenset({"parameters", "buffers", "children", "modules"})


class SideEffectAhead(BaseException):
    """Ends the replay. It is no `Exception`, which the step might catch."""


def can_stop_before_side_effects() -> bool:
    """Whether Python's one hook for calls is free. A profiler may be using it."""
    return sys.getprofile() is None


@contextmanager
def stopped_before_side_effects(code: UserCode) -> Iterator[None]:
    """Raises `SideEffectAhead` where the user's code calls a library that is not known only to compute."""

    def check(frame: FrameType, event: str, builtin: Any) -> None:
        is_a_call = event == "call" and frame.f_code.co_name != "__del__"
        if is_a_call and frame.f_back and code.is_running(frame.f_back):
            may_run = code.is_running(frame) or _only_computes(_name_of_function(frame)) or _is_a_layers_method(frame)
        elif event == "c_call" and code.is_running(frame):
            may_run = _only_computes(_name_of_builtin(builtin)) and not _takes_an_item(builtin, frame)
        else:
            return
        if not may_run:
            raise SideEffectAhead

    with collector_paused:  # a finalizer would seem to be called by whatever is running, and be cut short
        sys.setprofile(check)
        try:
            yield
        finally:
            sys.setprofile(None)


def _only_computes(name: str) -> bool:
    package = name.partition(".")[0].lstrip("_")
    return (package in _ONLY_COMPUTE or is_a_frameworks(package)) and not _REACHES_OUTSIDE.search(name)


def _name_of_function(frame: FrameType) -> str:
    """Its full name. Code with no file is Python's own, or was generated, as a dataclass's constructor is."""
    is_generated = frame.f_code.co_filename.startswith("<")
    return f"{'builtins' if is_generated else frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _name_of_builtin(builtin: Any) -> str:
    """Its full name. A method belongs to the class that defines it, which for a subclass of `dict` is `dict`."""
    classes = type(getattr(builtin, "__self__", None)).__mro__
    owners = (cls for cls in classes if builtin.__name__ in vars(cls))
    return f"{builtin.__module__ or next(owners, object).__module__}.{builtin.__name__}"


def _is_a_layers_method(frame: FrameType) -> bool:
    """Whether it is a method of a module, with a name that suggests no side effect."""
    is_a_method = isinstance(frame.f_locals.get("self"), nn.Module)
    return is_a_method and not _REACHES_OUTSIDE.search(f".{frame.f_code.co_name}")


def _takes_an_item(builtin: Any, frame: FrameType) -> bool:
    """Whether this is a `next` that may use up an item, as of a loader.

    The hook is not shown the arguments, so the harmless `next(self.parameters())` is known by its names.
    """
    return builtin is next and _ITERATES_OVER_A_MODULE.isdisjoint(frame.f_code.co_names)
