"""A model's layers and their settings as plain data, from which it is rebuilt when its constructor cannot be called."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Container, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from gradguard.outputs.reproducer import plain_data

Origin = dict[str, Any]
"""The `module`, `name` and `file` of a class or a function."""

_SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype, enum.Enum, np.number)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Of a setting. Anything larger is data.
_MAX_ITEMS = 1000
_MAX_DEPTH = 4


class _NotPlain(Exception):
    """A layer holds something that plain data cannot describe."""


def origin_of(named: Any) -> Origin:
    """Where another process can find a class or a function."""
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    name = named.__qualname__ if isinstance(named, type) else named.__name__
    return {"module": named.__module__, "name": name, "file": file and os.path.abspath(file)}


def origins_in(layers: dict[str, Any]) -> list[Origin]:
    """Those of all classes and functions that `build` will ask for."""
    return [origin for layer in layers.values() for origin in (layer["class"], *layer["functions"].values())]


def can_be_imported(named: Any) -> bool:
    """Whether another process could import it, as it could not from inside a function or a notebook."""
    if not (hasattr(named, "__module__") and hasattr(named, "__name__")):
        return False
    origin = origin_of(named)
    found = sys.modules.get(origin["module"])
    for part in origin["name"].split("."):
        found = getattr(found, part, None)
    return found is named and (is_torchs_own(named) or os.path.isfile(origin["file"] or ""))


def is_torchs_own(named: Any) -> bool:
    return str(named.__module__).partition(".")[0] == "torch"


def describe(modules: Mapping[str, nn.Module], saved_state: Mapping[str, Container[str]]) -> dict[str, Any] | None:
    """Each module's layer, by path. None if anything would be lost, such as a hook, a lambda or a tokenizer.

    Args:
        saved_state: By path, the names of the buffers and attributes that the reproducer holds elsewhere.
    """
    paths = {id(module): path for path, module in modules.items()}
    names = {
        id(weight): name
        for path, module in modules.items()
        for name, weight in module.named_parameters(path, recurse=False)
    }
    try:
        return {path: _layer(modules[path], saved_state.get(path, ()), paths, names) for path in paths.values()}
    except _NotPlain:
        return None


def _layer(module: nn.Module, saved: Container[str], paths: dict[int, str], names: dict[int, str]) -> dict[str, Any]:
    """One module as plain data. `paths` has each module's path by its id, and `names` each weight's name."""
    held = vars(module)
    base = _base_of(type(module))
    children = held["_modules"]
    buffers = held["_buffers"]
    if (
        not can_be_imported(type(module))
        or any(held[name] for name in _HOOKS)
        or any(child is not None and id(child) not in paths for child in children.values())
        or any(buffer is not None and name not in saved for name, buffer in buffers.items())
    ):
        raise _NotPlain
    own = {name: value for name, value in held.items() if name not in _inherited(base) and name not in saved}
    functions = {name: origin_of(value) for name, value in own.items() if callable(value) and can_be_imported(value)}
    settings = {name: value for name, value in own.items() if name not in functions}
    if not all(map(is_a_setting, settings.values())):
        raise _NotPlain
    return {
        "class": origin_of(type(module)),
        "children": {name: paths.get(id(child)) for name, child in children.items()},
        "weights": {name: names.get(id(weight)) for name, weight in held["_parameters"].items()},
        "buffers": list(buffers),
        "functions": functions,
        "settings": {name: plain_data.encode_setting(name, value) for name, value in settings.items()},
    }


@cache
def _inherited(base: type) -> set[str]:
    """The names that a layer leaves out: the base class makes its attributes, and a run may wrap its methods."""
    return {*vars(base()), *dir(base)} - {"forward"}


def is_a_setting(value: Any, depth: int = 0) -> bool:
    """Whether a value is a scalar, or a small container, namespace or dataclass of settings."""
    if isinstance(value, Namespace | SimpleNamespace) or (dataclasses.is_dataclass(value) and not callable(value)):
        value = getattr(value, "__dict__", object())  # one that has slots is no setting
    if not isinstance(value, dict | list | tuple):
        return isinstance(value, _SCALARS)
    if depth == _MAX_DEPTH or len(value) > _MAX_ITEMS:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return all(is_a_setting(item, depth + 1) for item in items)


def build(layers: dict[str, Any], weights: Mapping[str, torch.Tensor], resolve: Callable[[Origin], Any]) -> nn.Module:
    """Rebuild a model with none of the user's constructors. Buffers stay empty, for the reproducer's state to fill."""
    parameters = {name: nn.Parameter(value, requires_grad=False) for name, value in weights.items()}
    # All are made first, since a layer names its children.
    modules = {path: _empty_module(layer["class"], resolve) for path, layer in layers.items()}
    for path, layer in layers.items():
        held = vars(modules[path])
        inherited = _inherited(_base_of(type(modules[path])))
        if taken := inherited.intersection([*layer["functions"], *layer["settings"]]):
            raise ValueError(f"the reproducer replaces a layer's {min(taken)!r}, as none that GradGuard wrote does")
        held["_modules"].update({name: modules.get(child) for name, child in layer["children"].items()})
        held["_parameters"].update({name: parameters.get(weight) for name, weight in layer["weights"].items()})
        held["_buffers"].update(dict.fromkeys(layer["buffers"]))
        held.update({name: resolve(origin) for name, origin in layer["functions"].items()})
        held.update({name: plain_data.decode(value) for name, value in layer["settings"].items()})
    return modules[""]


def _empty_module(origin: Origin, resolve: Callable[[Origin], Any]) -> nn.Module:
    """A module of that class, on which only the base class's constructor has run."""
    cls = resolve(origin)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ValueError(f"the reproducer names `{origin['name']}`, which is not a torch.nn.Module class")
    module = object.__new__(cls)
    _base_of(cls).__init__(module)
    return module


def _base_of(cls: type) -> Any:
    """`LightningModule` or `nn.Module`. It goes by name, since a plain loop must not pay for importing Lightning."""
    return next((base for base in reversed(cls.__mro__) if base.__name__ == "LightningModule"), nn.Module)
