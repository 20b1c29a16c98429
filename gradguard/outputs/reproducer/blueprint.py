"""A model's layers and their settings as plain data, from which it is rebuilt when its constructor cannot be called."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Container, Mapping
from functools import cache, reduce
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
_MAX_ITEMS, _MAX_DEPTH = 1000, 4  # of a setting; anything larger is data


class _NotPlain(Exception):
    pass


def origin_of(named: Any) -> Origin:
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    name = named.__qualname__ if isinstance(named, type) else named.__name__
    return {"module": named.__module__, "name": name, "file": file and os.path.abspath(file)}


def origins_in(layers: dict[str, Any]) -> list[Origin]:
    return [each for layer in layers.values() for each in (layer["class"], *layer["functions"].values())]


def can_be_imported(named: Any) -> bool:
    """By another process, so not from inside a function or a notebook."""
    if not all(hasattr(named, each) for each in ("__module__", "__name__")):
        return False
    origin = origin_of(named)
    found = reduce(
        lambda owner, part: getattr(owner, part, None), origin["name"].split("."), sys.modules.get(origin["module"])
    )
    return found is named and (is_torchs_own(named) or os.path.isfile(origin["file"] or ""))


def is_torchs_own(named: Any) -> bool:
    return str(named.__module__).partition(".")[0] == "torch"


def describe(modules: Mapping[str, nn.Module], saved_state: Mapping[str, Container[str]]) -> dict[str, Any] | None:
    """None if the model holds anything that would be lost, such as a hook, a lambda or a tokenizer."""
    paths = {id(module): path for path, module in modules.items()}
    names = {id(weight): name for path, each in modules.items() for name, weight in each.named_parameters(path, False)}
    try:
        return {path: _layer(modules[path], saved_state.get(path, ()), paths, names) for path in paths.values()}
    except _NotPlain:
        return None


def _layer(module: nn.Module, saved: Container[str], paths: dict[int, str], names: dict[int, str]) -> dict[str, Any]:
    held, base = vars(module), _base_of(type(module))
    children, buffers = held["_modules"], held["_buffers"]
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
    """The base class makes its own attributes, and a run may have wrapped its methods."""
    return {*vars(base()), *dir(base)} - {"forward"}


def is_a_setting(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Namespace | SimpleNamespace) or (dataclasses.is_dataclass(value) and not callable(value)):
        value = getattr(value, "__dict__", object())
    if not isinstance(value, dict | list | tuple):
        return isinstance(value, _SCALARS)
    if depth == _MAX_DEPTH or len(value) > _MAX_ITEMS:
        return False
    return all(
        is_a_setting(each, depth + 1) for each in ([*value, *value.values()] if isinstance(value, dict) else value)
    )


def build(layers: dict[str, Any], weights: Mapping[str, torch.Tensor], resolve: Callable[[Origin], Any]) -> nn.Module:
    """Runs none of the user's constructors. Buffers are left empty, for the reproducer's state to fill."""
    modules, parameters = {}, {name: nn.Parameter(value, requires_grad=False) for name, value in weights.items()}
    for path, layer in layers.items():
        cls = resolve(layer["class"])
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise ValueError(f"the reproducer names `{layer['class']['name']}`, which is not a torch.nn.Module class")
        modules[path] = object.__new__(cls)
        _base_of(cls).__init__(modules[path])
    for path, layer in layers.items():
        held = vars(modules[path])
        if taken := _inherited(_base_of(type(modules[path]))).intersection([*layer["functions"], *layer["settings"]]):
            raise ValueError(f"the reproducer replaces a layer's {min(taken)!r}, as none that GradGuard wrote does")
        held["_modules"].update({name: modules.get(child) for name, child in layer["children"].items()})
        held["_parameters"].update({name: parameters.get(weight) for name, weight in layer["weights"].items()})
        held["_buffers"].update(dict.fromkeys(layer["buffers"]))
        held.update({name: resolve(origin) for name, origin in layer["functions"].items()})
        held.update({name: plain_data.decode(value) for name, value in layer["settings"].items()})
    return modules[""]


def _base_of(cls: type) -> Any:
    """By name, since a plain loop must not pay for importing Lightning."""
    return next((each for each in reversed(cls.__mro__) if each.__name__ == "LightningModule"), nn.Module)
