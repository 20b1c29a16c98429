"""The global settings that a model's code reads, such as `args.eps`, which its source alone does not give."""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gradguard.outputs.reproducer import plain_data
from gradguard.outputs.reproducer.blueprint import is_a_setting
from gradguard.outputs.reproducer.credentials import is_a_secret
from gradguard.state.python.code import UserCode, is_local
from gradguard.state.python.reach import functions_behind, with_inner_code, words_in
from gradguard.syntax import tree_of

_MOST_BYTES = 2**20
_MOST_FILES = 200


def describe(modules: Iterable[nn.Module], code: UserCode) -> dict[str, Any]:
    """The globals that these modules' code names, by module and name, and hashes of the files that may set them.

    Of an object or a dict it keeps only the fields that the code names, since a script's arguments may hold a token.
    """
    functions = [*functions_behind(modules, code)]
    words = {word for function in functions for word in _words_of(function)}
    values: dict[tuple[str, str], Any] = {}
    fields: dict[tuple[str, str], Any] = {}
    for function in functions:
        for name in _words_of(function) & function.__globals__.keys():
            key = (function.__module__, name)
            value = function.__globals__[name]
            if (table := _fields_of(value, code)) is not None:
                fields[key] = (isinstance(value, Mapping), _named_fields(table, words))
            elif _is_saved(name, value):
                values[key] = plain_data.encode_setting(name, value)
    fields = {key: (is_mapping, named) for key, (is_mapping, named) in fields.items() if named}
    files = _own_files() if values or fields else []
    return {"values": values, "fields": fields, "top_levels": {file: top_level_of(Path(file)) for file in files}}


def _words_of(function: FunctionType) -> set[str]:
    """The words in a function's code, and in the functions that it defines."""
    return {word for code in with_inner_code(function.__code__) for word in words_in(code)}


def _fields_of(value: Any, code: UserCode) -> Mapping[Any, Any] | None:
    """The fields of a value that holds settings: a dict, a namespace, or the user's own class, module or object."""
    if type(value) is dict:
        return value
    if _is_own_holder(value, code) or isinstance(value, Namespace | SimpleNamespace):
        return getattr(value, "__dict__", None)
    return None


def _is_own_holder(value: Any, code: UserCode) -> bool:
    """Whether the user's code defines it or its class, and it is neither a model nor a function."""
    definition = value if isinstance(value, type | ModuleType) else type(value)
    if not code.defines(definition) or isinstance(value, nn.Module):
        return False
    return type(value) is type or not callable(value)


def _named_fields(table: Mapping[Any, Any], words: set[str]) -> dict[str, Any]:
    """Those fields that the code names and that are fit to be saved, encoded."""
    named = [word for word in words & table.keys() if _is_saved(word, table[word])]
    return {word: plain_data.encode_setting(word, table[word]) for word in named}


def _is_saved(name: str, value: Any) -> bool:
    """Whether a value goes into the reproducer: a small plain tensor, or a setting that is no credential."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.nbytes <= _MOST_BYTES
    return is_a_setting(value) and not is_a_secret(name, value) and not name.startswith("__")


def _own_files() -> list[str]:
    """The source files of the user's modules that are imported."""
    loaded = [(name, getattr(module, "__dict__", {}).get("__file__")) for name, module in [*sys.modules.items()]]
    files = (file for name, file in loaded if isinstance(file, str) and file.endswith(".py") and is_local(name))
    return [str(Path(file).absolute()) for file in files][:_MOST_FILES]


def top_level_of(file: Path) -> str:
    """A hash of all in this file but its functions' bodies. If that is as it was, no setting has been edited."""
    try:
        return _hash_of_top_level(file.read_bytes())
    except OSError:
        return ""


@lru_cache(maxsize=2 * _MOST_FILES)  # each reproducer asks for all of the project's files
def _hash_of_top_level(source: bytes) -> str:
    tree = tree_of(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = [ast.Pass()]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()


def constructor_of(cls: type) -> str:
    """A hash of the source of a class's constructor; empty if that cannot be read."""
    with suppress(OSError, TypeError):
        return hashlib.sha256(inspect.getsource(cls.__init__).encode()).hexdigest()  # type: ignore[misc]
    return ""
