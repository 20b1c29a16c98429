"""Act once the script has imported a module, without importing it for the script."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """An entry for `sys.meta_path` that runs an action after the import of the module that it is named for.

    An action waits until none of the modules is half imported: it may need them.
    """

    def __init__(self, actions: Mapping[str, Callable[[], None]]) -> None:
        self._actions = dict(actions)
        self._due: list[Callable[[], None]] = []
        self._depth = 0
        """How many of the modules are being imported."""
        self._finding: set[str] = set()

    def install(self) -> None:
        """Begin to watch imports, and act at once for the modules that are loaded already."""
        sys.meta_path.insert(0, self)
        for name in [module for module in self._actions if module in sys.modules]:
            self._actions.pop(name)()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The spec that the other finders give, with a loader that tells when the module has run."""
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)  # another such finder may ask this one in turn
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        """Give the module its own loader back and run it, and then the actions that are due."""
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
    """Stands in for a module's loader until the module is run."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def exec_module(self, module: ModuleType) -> None:
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
