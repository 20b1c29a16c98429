"""Find a class or a function: one that the command line names, or one that a reproducer may be trusted to name."""

from __future__ import annotations

import ast
import importlib
import os
import sys
import sysconfig
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradguard.cli.loading.definitions import cut_down
from gradguard.cli.loading.fence import fenced
from gradguard.cli.loading.settings import SCRIPTS, RunsSettings
from gradguard.monkeypatch import patched
from gradguard.outputs.reproducer.blueprint import Origin, origins_in

PASS_MODULE = "pass --module FILE.py:MAKE, where MAKE() returns a new model"

_MARKS_OF_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_OF_THE_DEMO = {("gradguard.demo", "ColourCorrection"), ("gradguard.demo", "to_srgb")}


def current_project() -> Path:
    """The checkout that holds the working directory, or else that directory. A home folder is no checkout."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        holds_the_home = Path.home().is_relative_to(folder)
        if not holds_the_home and any((folder / mark).exists() for mark in _MARKS_OF_A_PROJECT):
            return folder
    return here


class Sources:
    """Loads the classes and functions of one replay.

    Args:
        project: The folder of the user's own code.
        references: Each `SOURCE:NAME` of the command line.
        saved: The reproducer.
        folder: Where the reproducer lies now.
    """

    def __init__(self, project: Path, references: Iterable[str], saved: dict[str, Any], folder: Path) -> None:
        self._project = project.resolve()
        self._saved_in = saved.get("folder")
        self._now_in = folder
        origins = [saved["model"], *origins_in(saved.get("layers") or {})]
        names = [reference.rpartition(":")[2] for reference in references]
        names += [origin["name"] for origin in origins]
        self._wanted = {name.partition(".")[0] for name in names}
        """The top-level names that a script is cut down to."""
        self._scripts: dict[Path, ModuleType] = {}
        self._script_of_the_run = saved["model"]["module"] in SCRIPTS and saved["model"]["file"]
        self.settings = RunsSettings(saved.get("variables", {}), self._source_now)

    def restore_settings(self) -> None:
        """Give the project's own modules the settings of the run. Call once the model's code is loaded."""

        def own_module(name: str) -> ModuleType | None:
            if name in SCRIPTS:
                return next((script for file, script in self._scripts.items() if self._was_the_script(file)), None)
            module = sys.modules.get(name)
            return module if self.is_own(getattr(module, "__file__", None)) else None

        self.settings.restore(own_module)

    def named(self, reference: str) -> Any:
        """What the user names, as `SOURCE:NAME`. It may be anywhere."""
        source, _, name = reference.rpartition(":")
        if not source:
            raise ValueError(f"expected SOURCE:NAME, such as train.py:Model, got {reference!r}")
        module = self._script(Path(source)) if source.endswith(".py") else self._imported(source)
        return _attribute(module, name)

    def recorded(self, origin: Origin) -> Any:
        """What the reproducer names.

        A reproducer may come from anyone, so it may name only an op of torch's, the demo's model and curve, a layer of
        a model library, or the project's own code. Anything else raises `ValueError`.
        """
        module = origin["module"]
        name = origin["name"]
        if (operation := _operation_of_torch(module, name)) is not None:
            return operation
        if (module, name) in _OF_THE_DEMO:
            return getattr(importlib.import_module(module), name)
        file = origin["file"] and self._source_now(origin["file"])
        if module in SCRIPTS:
            found = _attribute(self._script(self._require_own(file, name)), name)
        elif _is_of_a_model_library(module) and not self.is_own(_file_of(module)):
            return _layer_of_a_library(module, name)
        else:
            found = _attribute(self._own_module(module, file, name), name)
        # Not what that file has merely imported, such as `os`.
        defining_module = sys.modules.get(getattr(found, "__module__", ""))
        self._require_own(getattr(defining_module, "__file__", None), name)
        return found

    def is_own(self, file: str | Path | None) -> bool:
        """Whether the file is in the project, and not in an environment that lies there."""
        if file is None or not (real := Path(file).resolve()).is_relative_to(self._project):
            return False
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(real.parts)
        return not (is_installed or real.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()))

    def _require_own(self, file: str | Path | None, name: str) -> Path:
        """The file that defines `name`. Raises `ValueError` unless it exists and is the project's own."""
        if file is None or not os.path.isfile(file):
            where = repr(str(file)) if file else "it has no file"
            raise ValueError(f"the reproducer names {name!r}, whose source is not at hand ({where}): {PASS_MODULE}")
        if not self.is_own(file):
            raise ValueError(
                f"the reproducer names {name!r} in {str(file)!r}, which is not this project's code ({self._project}). "
                f"If it is yours, pass its folder as --project. Or else {PASS_MODULE}"
            )
        return Path(file)

    def _own_module(self, module: str, recorded_file: Path | None, name: str) -> ModuleType:
        """Import one of the project's modules. If Python cannot find it, its recorded file tells where to look."""
        package = module.partition(".")[0]
        if package not in sys.modules and find_spec(package) is None:
            file = self._require_own(recorded_file, name)
            depth = module.count(".")
            if file.stem == "__init__":
                depth += 1
            if depth < len(file.parents):
                sys.path.append(str(file.parents[depth]))
        self._require_own(_file_of(module), name)
        return self._imported(module)

    def _source_now(self, file: str) -> Path:
        """Where a file of the run is now. One that is gone may have moved with the reproducer, or into the project."""
        moved_along = [self._now_in / os.path.relpath(file, self._saved_in)] if self._saved_in else []
        by_name = [folder / os.path.basename(file) for folder in (Path.cwd(), self._project)]
        places = [os.path.normpath(place) for place in (Path(file), *moved_along, *by_name)]
        present = [*filter(os.path.exists, places)]
        fallback = present[0] if present else file
        return Path(next(filter(self.is_own, present), fallback))

    def _imported(self, module: str) -> ModuleType:
        with fenced(self._project):
            return importlib.import_module(module)

    def _was_the_script(self, file: Path) -> bool:
        """Whether this may be the run's script. Any file may, unless the model was defined in that script."""
        return not self._script_of_the_run or os.path.basename(self._script_of_the_run) == file.name

    def _script(self, file: Path) -> ModuleType:
        """A script as a module, loaded once. Only the statements that the wanted names need are run."""
        file = file.resolve()
        if file not in self._scripts:
            given = self.settings.of_the_script() if self._was_the_script(file) else {}
            # From the source, since cached bytecode can miss an edit made within the same second.
            tree = cut_down(ast.parse(file.read_bytes(), file), self._wanted, given.keys())
            module = self._scripts[file] = ModuleType(f"_gradguard_replayed_{file.stem}")
            vars(module).update(given, __file__=str(file), __package__=self._package_of(file, tree))
            sys.modules[module.__name__] = module
            sys.path.insert(0, str(file.parent))
            with fenced(self._project), _without_flags(file):
                exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
            sys.modules["__main__"] = module  # where the reproducer's batch classes were defined
        return self._scripts[file]

    def _package_of(self, file: Path, tree: ast.Module) -> str:
        """The package of a script with relative imports, which was run by `python -m`. Its root joins `sys.path`."""
        if not any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)):
            return ""
        root = next(folder for folder in file.parents[1:] if not (folder / "__init__.py").exists())
        sys.path.insert(0, str(root))
        return ".".join(file.parent.relative_to(root).parts)


@contextmanager
def _without_flags(script: Path) -> Iterator[None]:
    """Hide the command line. A script that parses its arguments gets the defaults, and None for required ones."""
    plain = ArgumentParser.parse_known_args

    def parse(parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        for action in parser._actions:
            action.required = False
        return plain(parser, *args, **kwargs)

    with patched(sys, "argv", [str(script)]), patched(ArgumentParser, "parse_known_args", parse):
        yield


def _attribute(module: ModuleType, name: str) -> Any:
    """What a dotted name means in the module. Raises `ValueError` if there is no such thing."""
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        source = getattr(module, "__file__", module.__name__)
        raise ValueError(f"{source} has no `{name}` at its top level: {PASS_MODULE}") from None


def _file_of(module: str) -> Path | None:
    """The file in which an import would find this module. Nothing is imported."""
    package, *rest = module.split(".")
    if not all(map(str.isidentifier, [package, *rest])) or rest[-1:] == ["__main__"]:
        return None
    try:
        spec = find_spec(package)  # of the package alone, since a dotted name would import its parents
    except ValueError:  # it is loaded, and came from no file
        return None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    for folder in spec.submodule_search_locations or ():
        stem = Path(folder, *rest)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.exists():
                return file
    return None


def _operation_of_torch(module: str, name: str) -> Any:
    """The op on tensors of this name, such as `torch.tanh`; None for any other, such as one that reads a file."""
    if module.partition(".")[0] != "torch":
        return None
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    operations = torch.overrides.get_overridable_functions().values()
    return found if any(found is operation for family in operations for operation in family) else None


@cache
def _is_of_a_model_library(module: str) -> bool:
    """Whether the module is part of torch, or of an installed package that builds on it."""
    package = module.partition(".")[0]
    if package == "torch":
        return True
    for distribution in metadata.packages_distributions().get(package, ()):
        requirements = metadata.requires(distribution) or ()
        if any(requirement.startswith("torch") for requirement in requirements):
            return True
    return False


def _layer_of_a_library(module: str, name: str) -> type:
    """A library's subclass of `nn.Module`. A module that defines no such name is not imported: it may be a script."""
    file = _file_of(module)
    tree = ast.parse(file.read_bytes()) if file and file.suffix == ".py" else ast.Module([], [])
    if any(isinstance(node, ast.ClassDef) and node.name == name for node in ast.walk(tree)):
        found = getattr(importlib.import_module(module), name, None)
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
    raise ValueError(f"the reproducer names {f'{module}.{name}'!r}, which is no layer of that library: {PASS_MODULE}")
