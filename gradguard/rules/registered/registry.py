"""Known functions and their safe replacements, named by import path so that nothing is imported before it is needed."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gradguard.policy import Policy
from gradguard.records.incident import FIDELITIES, Culprit, Fidelity, Site
from gradguard.rules.registered.known_targets import ADAPTED, KNOWN_TARGETS

Replacement = Callable[..., Any] | type[torch.autograd.Function] | str

_entries: dict[str, tuple[Replacement, Fidelity]] = {path: (name, "exact") for path, name in KNOWN_TARGETS.items()}
"""What `register` has named, for every guard in the process."""


def register(target: str, replacement: Replacement, fidelity: Fidelity = "exact") -> None:
    """Name a safe stand-in for a function or `autograd.Function`. A later entry for a target replaces the earlier.

    When a culprit lies inside the target, the guard calls the replacement wherever the target's gradient is not
    finite, provided that it reproduces the target's finite outputs on that call.

    Args:
        target: An import path, such as `"my_package.geometry.safe_acos"`. The guard never imports it.
        replacement: A callable or `autograd.Function` that takes the same arguments, or the import path of one.
        fidelity: The label of its repairs, which the policy's `repair.accept` must allow.
    """
    if not isinstance(target, str):
        raise TypeError(f"`target` must be an import path such as 'package.module.function', got {target!r}")
    _check_import_path(target)
    if isinstance(replacement, str):
        _check_import_path(replacement)
    elif not callable(replacement):
        raise TypeError(f"`replacement` must be callable or an import path, got {replacement!r}")
    if fidelity not in FIDELITIES:
        raise ValueError(f"`fidelity` must be one of {', '.join(FIDELITIES)}, got {fidelity!r}")
    _entries[target] = replacement, fidelity


def _check_import_path(path: str) -> None:
    parts = path.replace(":", ".").split(".")
    if len(parts) < 2 or not all(map(str.isidentifier, parts)):
        raise ValueError(f"expected an import path such as 'package.module.function', got {path!r}")


@dataclass(eq=False)
class Target:
    """A registered function or `autograd.Function` that the process has loaded."""

    path: str
    found: Any
    """What the path names."""
    stand_in: Replacement
    """The replacement as it was registered, which may be an import path."""
    fidelity: Fidelity
    model: nn.Module

    @cached_property
    def original(self) -> Callable[..., Any]:
        return _callable_of(self.found)

    @cached_property
    def replacement(self) -> Callable[..., Any]:
        return _callable_of(pkgutil.resolve_name(self.stand_in) if isinstance(self.stand_in, str) else self.stand_in)

    @property
    def replacement_name(self) -> str:
        """What the advice tells the user to call."""
        given: Any = self.stand_in
        if isinstance(given, str):
            return ADAPTED.get(given, given)
        return f"{given.__module__}.{getattr(given, '__qualname__', given)}"

    @cached_property
    def _code(self) -> Any:
        """Its code object, under any decorators. None for a built-in."""
        function = self.found.forward if _is_autograd_function(self.found) else self.found
        return getattr(inspect.unwrap(function), "__code__", None)

    @cached_property
    def site(self) -> Site:
        """How a plan names it: by its import path, and the line where it is defined."""
        code = self._code
        return Site(self.path, code.co_filename, code.co_firstlineno) if code else Site(self.path, "<built-in>", 0)

    def holds(self, culprit: Culprit) -> bool:
        """Whether the culprit is this target, or a call inside it."""
        if _is_autograd_function(self.found):
            return culprit.op == f"{self.found.__name__}.apply"
        if self.path.partition(".")[0] == "torch":  # its calls are single ops, with no frames of their own
            return culprit.op == getattr(self.found, "__name__", None)
        code = self._code
        if code is None:
            return False
        return any((frame.file, frame.function) == (code.co_filename, code.co_name) for frame in culprit.stack)

    @cached_property
    def holders(self) -> list[tuple[Any, str]]:
        """The attributes through which it is called: `from module import function` makes one more each time."""
        if _is_autograd_function(self.found):
            return [(self.found, "apply")]
        parent = self.path.rpartition(".")[0]
        owners = [*list(sys.modules.values()), *self.model.modules(), _loaded(parent)]
        holders = {}  # by `id`, since an owner may be listed twice
        for owner in owners:
            for name, value in _attributes(owner):
                if value is self.found:
                    holders[id(owner), name] = owner, name
        return [
            (owner, name)
            for owner, name in holders.values()
            if not getattr(owner, "__name__", "").startswith("gradguard.")
        ]


class Registry:
    """The entries that one guard sees: those of `register`, then its policy's."""

    def __init__(self, policy: Policy, model: nn.Module) -> None:
        self._model = model
        self._own = {entry.target: (entry.replacement, entry.fidelity) for entry in policy.registry}
        self._targets: dict[str, Target] = {}

    def target(self, path: str) -> Target | None:
        """The target at this import path. None if it is not registered, or not loaded yet."""
        if path not in self._targets:
            entry = self._own.get(path) or _entries.get(path)
            found = _loaded(path)
            if entry is None or not callable(found):
                return None
            self._targets[path] = Target(path, found, *entry, self._model)
        return self._targets[path]

    def around(self, culprits: Iterable[Culprit]) -> list[Target]:
        """The targets that these culprits lie inside. Of two names for one function, the later entry counts."""
        loaded = {id(target.found): target for path in _entries | self._own if (target := self.target(path))}
        return [target for target in loaded.values() if any(map(target.holds, culprits))]


def _loaded(path: str) -> Any:
    """What a path names, if its module is imported already."""
    parts = path.replace(":", ".").split(".")
    for end in range(len(parts), 0, -1):
        if (found := sys.modules.get(".".join(parts[:end]))) is not None:
            for name in parts[end:]:
                found = dict(_attributes(found)).get(name)  # `getattr` can import, or warn of a deprecation
            return found
    return None


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    """An object's own attributes, read without running any `__getattr__` of its own."""
    try:
        return iter(list(object.__getattribute__(owner, "__dict__").items()))
    except AttributeError:
        return iter(())


def _is_autograd_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _callable_of(value: Any) -> Callable[..., Any]:
    return value.apply if _is_autograd_function(value) else value
