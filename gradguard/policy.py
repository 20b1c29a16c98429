"""What the guard may do, and how that is read from a mapping, a YAML file or a preset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypeAlias

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradguard.incident import Culprit, Fidelity


class PolicyError(ValueError):
    """A policy that cannot be read, or holds a bad setting."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RepairPolicy(_Section):
    accept: tuple[Fidelity, ...] = ("exact", "convention")
    """The fidelities that a repair may have."""
    exclude: tuple[str, ...] = ()
    """Globs for what is never swapped, matched against the op, the module's path, the file and `file:line`."""
    preinstall: tuple[Literal["grid_sample"], ...] = ("grid_sample",)
    """Ops that are watched from the start, because their failure kills the process."""

    def excludes(self, culprit: Culprit) -> bool:
        names = [culprit.op, culprit.module]
        if culprit.file:
            names += [
                each for file in (culprit.file, Path(culprit.file).name) for each in (file, f"{file}:{culprit.line}")
            ]
        return any(name and fnmatchcase(name, glob) for name in names for glob in self.exclude)


class SkipPolicy(_Section):
    max_consecutive: int = Field(default=10, ge=1)
    """Halt after this many skips in a row."""
    max_share: float = Field(default=0.2, ge=0, le=1)
    """Halt when more than this share of `window` steps is skipped."""
    window: int = Field(default=100, ge=1)


class RollbackPolicy(_Section):
    every_n_steps: int = Field(default=100, ge=1)
    """How often a snapshot is taken."""
    keep: int = Field(default=2, ge=1)
    """How many snapshots are held in host memory."""
    max_rollbacks: int = Field(default=3, ge=0)
    """Halt when one more is needed."""


class SpikePolicy(_Section):
    sigmas: float = Field(default=6, gt=0)
    """How far above the recent mean a loss or gradient norm must be, in standard deviations."""
    window: int = Field(default=128, ge=2)
    """How many recent steps that mean is taken over."""


class ReproducerPolicy(_Section):
    keep: int = Field(default=3, ge=0)
    """How many sites get a reproducer. They hold training data; 0 turns them off."""


class Registration(_Section):
    target: str
    """The import path of a function or `autograd.Function`."""
    replacement: str
    """The import path of what stands in for it. It is imported only when a culprit lies inside the target."""
    fidelity: Fidelity = "exact"


Actions: TypeAlias = tuple[Literal["repair", "skip", "rollback", "observe"], ...]


class ModuleOverride(_Section):
    actions: Actions | None = None
    nonfinite_loss: Literal["observe", "skip"] | None = None
    repair: RepairPolicy | None = None


class Policy(_Section):
    """What the guard may do. A bad setting raises `PolicyError` at once."""

    actions: Actions = ("repair", "skip")
    """Tried in order. When none applies, training halts."""
    nonfinite_loss: Literal["observe", "skip"] = "observe"
    """What a non-finite loss with finite gradients gets."""
    repair: RepairPolicy = RepairPolicy()
    skip: SkipPolicy = SkipPolicy()
    rollback: RollbackPolicy = RollbackPolicy()
    """Used when `rollback` is among the actions."""
    spike: SpikePolicy | None = None
    """If set, a finite outlier in the loss or gradient norm is an incident too."""
    reproducers: ReproducerPolicy = ReproducerPolicy()
    modules: dict[str, ModuleOverride] = {}
    """Settings for culprits in the modules whose path matches a glob, and in their children. Later globs win."""
    registry: tuple[Registration, ...] = ()

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise PolicyError("; ".join(map(_describe, error.errors()))) from None

    def for_module(self, path: str | None) -> Policy:
        """The policy in effect for a culprit in this module."""
        parts, policy = (path or "").split("."), self
        lineage = [".".join(parts[: end + 1]) for end in range(len(parts))] if path is not None else []
        for glob, override in self.modules.items():
            if any(fnmatchcase(each, glob) for each in lineage):
                changes = {key: value for key, value in override if value is not None}
                if override.repair is not None:
                    changes["repair"] = policy.repair.model_copy(update=override.repair.model_dump(exclude_unset=True))
                policy = policy.model_copy(update=changes)
        return policy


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
