"""Read a policy's YAML, from a path or a preset, keeping the line of each key."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from gradguard.policy.values import KeyPath, PolicyError, nearest

MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_BYTES_PER_VALUE = 20  # what a value is charged beyond its text, so that aliases of empty lists count too
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")


@dataclass
class PolicyFile:
    """The settings in a file, not yet validated, and the line of each key."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Scalars stay text until their key's type is known: YAML would read `010` as 8, and a module `1.10` as 1.1."""
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def place_of(self, path: KeyPath) -> str:
        """`file:line` of the key, or of the closest one above it."""
        prefixes = (_folded(path[:end]) for end in range(len(path), 0, -1))
        line = next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), 1)
        return f"{self.name}:{line}"


def presets() -> dict[str, Traversable]:
    """The policy files that come with the package, by name."""
    files = sorted((resources.files("gradguard") / "presets").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def read_policy_file(source: str | os.PathLike[str]) -> PolicyFile:
    """Read a path or a preset. Raises `PolicyError` unless it is YAML that is empty or holds `key: value` lines."""
    file = PolicyFile(os.fspath(source))
    content = _bytes_of(source)
    try:
        _refuse_deep_nesting(content, file.name)
        root = yaml.compose(content, _LOADER)
    except yaml.MarkedYAMLError as error:
        raise PolicyError(_syntax_message(file.name, content, error)) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise PolicyError(f"{file.name}:{line}: not readable as text ({error.reason}). Save it as UTF-8") from None
    if root is None:
        return file
    settings = _Converter(file).convert(root, ())
    if not isinstance(settings, dict | None):
        found = "a list" if isinstance(settings, list) else "plain text"
        raise PolicyError(f"{file.name}:{_line_of(root.start_mark)}: expected `key: value` lines, found {found}")
    file.settings = settings or {}
    return file


def _bytes_of(source: str | os.PathLike[str]) -> bytes:
    """The content of the preset that a string names, or else of the file."""
    name = os.fspath(source)
    known = presets()
    preset = known.get(name.lower()) if isinstance(source, str) else None
    try:
        with (preset or Path(os.path.expanduser(name))).open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        hint = nearest(name, known) or "."
        cause = getattr(error, "strerror", error)
        raise PolicyError(f"{name}: {cause}{hint} The presets are: {', '.join(known)}") from None
    if len(content) > MAX_BYTES:
        raise PolicyError(f"{name}: over 1 MB, which is too large for a policy")
    return content


def _refuse_deep_nesting(content: bytes, name: str) -> None:
    """Check the depth before libyaml composes, by recursion in C, where running out of stack kills the process."""
    depth = 0
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_DEPTH:
            raise PolicyError(f"{name}:{_line_of(event.start_mark)}: nested too deeply for a policy")


def _syntax_message(name: str, content: bytes, error: yaml.MarkedYAMLError) -> str:
    """YAML's complaint with its line, and a hint for the usual slips."""
    mark = error.problem_mark or error.context_mark
    context = f" {error.context} from line {_line_of(error.context_mark)}" if error.context_mark else ""
    hint = ""
    if "alias" in f"{error.context} {error.problem}":
        hint = ". A glob that starts with * needs quotes"
    elif "\N{NO-BREAK SPACE}".encode() in content:
        hint = ". The file has non-breaking spaces, which YAML does not count as spaces"
    elif "cannot start any token" in str(error.problem):
        hint = ". Indent with spaces, not tabs, and quote text that starts with a symbol"
    return f"{name}:{_line_of(mark)}: not valid YAML: {error.problem}{context}{hint}"


class _Converter:
    """Turns nodes into lists, dicts and text. It constructs nothing else, so no tag can run code."""

    def __init__(self, file: PolicyFile) -> None:
        self._file = file
        self._size = 0
        """The bytes converted so far. An alias counts each time, so a small file cannot expand without end."""

    def convert(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._size += _BYTES_PER_VALUE
        if isinstance(node, yaml.ScalarNode):
            self._size += len(node.value)
        if self._size > MAX_BYTES or depth > _MAX_DEPTH:
            raise self._error(node, "too many values for a policy, once its aliases are expanded")
        if node.tag.removeprefix(_STANDARD) not in _PLAIN_TAGS:
            raise self._error(node, f"the tag `{node.tag.replace(_STANDARD, '!!')}` is not allowed in a policy")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._child(item, item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        return None if node.tag == f"{_STANDARD}null" else node.value

    def _child(self, label: yaml.Node, value: yaml.Node, path: KeyPath, depth: int) -> Any:
        """Convert a key's value or a list's item, and note the line of `label` as its place."""
        self._size += len(str(path[-1]))
        self._file.lines[_folded(path)] = _line_of(label.start_mark)
        return self.convert(value, path, depth)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        """Convert a mapping. Its own keys win over those that `<<` merges in, and of those the earlier win."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.tag == f"{_STANDARD}merge":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error(key, "`<<` takes `key: value` pairs")
                    merged = self.convert(base, path, depth) | merged
            elif key.value in own:
                raise self._error(key, f"the key `{key.value}` is repeated")
            else:
                own[key.value] = self._child(key, value, (*path, key.value), depth)
        return merged | own

    def _error(self, node: yaml.Node, message: str) -> PolicyError:
        return PolicyError(f"{self._file.name}:{_line_of(node.start_mark)}: {message}")


def _line_of(mark: Any) -> int:
    """The line of one of YAML's marks, counted from 1."""
    return mark.line + 1 if mark else 1


def _folded(path: KeyPath) -> KeyPath:
    """The path with its keys as a `Section` reads them, whatever their letter case."""
    return tuple(step.strip().lower() if isinstance(step, str) else step for step in path)
