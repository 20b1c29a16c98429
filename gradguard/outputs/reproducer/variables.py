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
    """Of an object or a dict only the fields that the code names, since a script's arguments may hold a token."""
    functions = [*functions_behind(modules, code)]
    words = {word for each in functions for word in _words_of(each)}
    values: dict[tuple[str, str], Any] = {}
    fields: dict[tuple[str, str], Any] = {}
    for function in functions:
        for name in _words_of(function) & function.__globals__.keys():
            key, value = (function.__module__, name), function.__globals__[name]
            if (table := _fields_of(value, code)) is not None:
                named = {word: table[word] for word in words & table.keys() if _is_saved(word, table[word])}
                fields[key] = (
                    isinstance(value, Mapping),
                    {word: plain_data.encode_setting(word, each) for word, each in named.items()},
                )
            elif _is_saved(name, value):
                values[key] = plain_data.encode_setting(name, value)
    fields = {key: each for key, each in fields.items() if each[1]}
    return {
        "values": values,
        "fields": fields,
        "top_levels": {file: top_level_of(Path(file)) for file in _own_files()} if values or fields else {},
    }


def _words_of(function: FunctionType) -> set[str]:
    return {word for each in with_inner_code(function.__code__) for word in words_in(each)}


def _fields_of(value: Any, code: UserCode) -> Mapping[Any, Any] | None:
    if type(value) is dict:
        return value
    is_own = code.defines(value if isinstance(value, type | ModuleType) else type(value))
    holds_settings = is_own and not isinstance(value, nn.Module) and not (callable(value) and type(value) is not type)
    return (
        getattr(value, "__dict__", None) if holds_settings or isinstance(value, Namespace | SimpleNamespace) else None
    )


def _is_saved(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.nbytes <= _MOST_BYTES
    return is_a_setting(value) and not is_a_secret(name, value) and not name.startswith("__")


def _own_files() -> list[str]:
    loaded = [(name, getattr(module, "__dict__", {}).get("__file__")) for name, module in [*sys.modules.items()]]
    files = (file for name, file in loaded if isinstance(file, str) and file.endswith(".py") and is_local(name))
    return [str(Path(each).absolute()) for each in files][:_MOST_FILES]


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
    """A hash of its source, or nothing."""
    with suppress(OSError, TypeError):
        return hashlib.sha256(inspect.getsource(cls.__init__).encode()).hexdigest()  # type: ignore[misc]
    return ""
