"""Act once the script has imported a module, without importing it for the script."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """An entry for `sys.meta_path`. An action waits until none of the modules is half imported: it may need them."""

    def __init__(self, actions: Mapping[str, Callable[[], None]]) -> None:
        self._actions, self._due, self._depth = dict(actions), list[Callable[[], None]](), 0
        self._finding: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in [each for each in self._actions if each in sys.modules]:
            self._actions.pop(name)()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)  # another such finder may ask this one in turn
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = loader
        self._depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._depth -= 1
        if name in self._actions:
            self._due.append(self._actions.pop(name))
        while self._due and not self._depth:
            self._due.pop(0)()


class _Loader:
    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def exec_module(self, module: ModuleType) -> None:
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
