"""Give the loaded code the global settings that it had in the run, unless the user has edited them since."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from gradguard.outputs.reproducer import plain_data
from gradguard.outputs.reproducer.variables import top_level_of

SCRIPTS = ("__main__", "__mp_main__")
"""The names of a script's module: in its own process, and in one that `multiprocessing` has spawned."""
_MISSING: Any = object()


class RunsSettings:
    """The global variables that a reproducer has saved, and the fields of global objects.

    Args:
        saved: A reproducer's `variables`, which an older one lacks.
        locate: Finds a source file of the run.
    """

    def __init__(self, saved: dict[str, Any], locate: Callable[[str], Path]) -> None:
        self._values = saved.get("values", {})
        self._fields = saved.get("fields", {})
        hashes = ((top_level_of(locate(file)), old) for file, old in saved.get("top_levels", {}).items())
        self.were_edited = any(new and new != old for new, old in hashes)
        """Whether the top level of a source file has changed since the run."""

    def of_the_script(self) -> dict[str, Any]:
        """The script's own variables, which need not be computed again. There are none after an edit."""
        own = {name: value for (module, name), value in self._values.items() if module in SCRIPTS and name[:2] != "__"}
        return {} if self.were_edited else {name: plain_data.decode(value) for name, value in own.items()}

    def restore(self, module_named: Callable[[str], ModuleType | None]) -> None:
        """Put the saved values back, into those modules that `module_named` gives."""
        for (module_name, name), value in self._values.items():
            if module := module_named(module_name):
                self._put(module, name, plain_data.decode(value), name, self.were_edited)
        for (module_name, name), (is_a_dict, fields) in self._fields.items():
            if module := module_named(module_name):
                owner = vars(module).setdefault(name, {} if is_a_dict else SimpleNamespace())
                if isinstance(owner, ModuleType) and module_named(owner.__name__) is None:
                    continue
                may_be_an_edit = self.were_edited and not isinstance(owner, Namespace)  # flags are in no source
                for field, value in fields.items():
                    self._put(owner, field, plain_data.decode(value), f"{name}.{field}", may_be_an_edit)

    def _put(self, owner: Any, name: str, old: Any, title: str, may_be_an_edit: bool) -> None:
        """Give a variable or field its old value, unless the new one may be an edit. If they differ, say which won."""
        new = owner.get(name, _MISSING) if isinstance(owner, dict) else getattr(owner, name, _MISSING)
        # A reproducer may come from anyone, so it gets to replace no code.
        if name.startswith("__") or callable(new) or isinstance(new, ModuleType) or _are_equal(old, new):
            return
        if new is not _MISSING and may_be_an_edit:
            print(f"{title!r} is as your source now has it, and was {old!r:.60} in the run.", file=sys.stderr)
            return
        if new is not _MISSING:
            print(f"{title!r} is {old!r:.60}, as in the run.", file=sys.stderr)
        if isinstance(owner, dict):
            owner[name] = old
        elif isinstance(owner, type):
            setattr(owner, name, old)
        else:
            object.__setattr__(owner, name, old)  # it may be a frozen dataclass


def _are_equal(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.cpu().equal(new.cpu())
    return repr(old) == repr(new)
