"""What the guard may do, and how that is read from a mapping, a YAML file or a preset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypeAlias

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradguard.incident import Fidelity


class PolicyError(ValueError):
    """A policy that cannot be read, or holds a bad setting."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RepairPolicy(_Section):
    accept: tuple[Fidelity, ...] = ("exact", "convention")
    """The fidelities that a repair may have."""


class SkipPolicy(_Section):
    max_consecutive: int = Field(default=10, ge=1)
    """Halt after this many skips in a row."""
    max_share: float = Field(default=0.2, ge=0, le=1)
    """Halt when more than this share of `window` steps is skipped."""
    window: int = Field(default=100, ge=1)


class Policy(_Section):
    """What the guard may do. A bad setting raises `PolicyError` at once."""

    actions: tuple[Literal["repair", "skip", "observe"], ...] = ("repair", "skip")
    """Tried in order. When none applies, training halts."""
    nonfinite_loss: Literal["observe", "skip"] = "observe"
    """What a non-finite loss with finite gradients gets."""
    repair: RepairPolicy = RepairPolicy()
    skip: SkipPolicy = SkipPolicy()

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise PolicyError("; ".join(map(_describe, error.errors()))) from None


PolicyLike: TypeAlias = Policy | Mapping[str, Any] | str | os.PathLike[str] | None


def load_policy(source: PolicyLike) -> Policy:
    """A `Policy` from one, a mapping, a preset's name or a YAML path."""
    if source is None:
        return Policy()
    if isinstance(source, Policy):
        return source
    if isinstance(source, Mapping):
        return Policy(**{str(key): value for key, value in source.items()})
    if not isinstance(source, str | os.PathLike):
        raise PolicyError(f"a policy is a Policy, a mapping, a YAML path or a preset's name, not {source!r}")
    folder = resources.files("gradguard") / "presets"
    presets = {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}
    file = presets[source] if isinstance(source, str) and source in presets else Path(source).expanduser()
    try:
        settings = yaml.load(file.read_bytes(), _UniqueKeyLoader)
        if not isinstance(settings, Mapping | None):
            raise PolicyError(f"expected `key: value` lines, found a {type(settings).__name__}")
        return load_policy(settings)
    except OSError as error:
        raise PolicyError(f"{source}: {error.strerror}. The presets are: {', '.join(sorted(presets))}") from None
    except (yaml.YAMLError, PolicyError) as error:
        raise PolicyError(f"{source}: {error}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise PolicyError(f"line {key.start_mark.line + 1}: the key `{key.value}` is repeated")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key `{key}`"
    rule = "Input should be a list" if problem["type"] == "tuple_type" else problem["msg"]
    value = problem["input"]
    return f"`{key}`: {rule}, got {value!r}" if isinstance(value, str | int | float | None) else f"`{key}`: {rule}"
