"""What the guard may do: the policy's sections, and `load_policy`.

`file` reads the YAML, `values` says how a value may be spelled, and `globs` warns of doubtful globs. The docstrings of
the sections and their fields are shown to users, in the JSON Schema.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import AfterValidator, Field, ValidationError, field_serializer, field_validator

from gradguard.policy.file import read_policy_file
from gradguard.policy.globs import doubtful_globs
from gradguard.policy.values import (
    AnyCase,
    FromText,
    ImportPath,
    KeyPath,
    OneOrMany,
    PolicyError,
    Section,
    Text,
    as_switch,
    problems_in,
)
from gradguard.records.errors import GuardWarning
from gradguard.records.incident import Culprit, Fidelity

__all__ = ["Policy", "PolicyError", "PolicyLike", "load_policy"]

_Action: TypeAlias = Literal["repair", "skip", "rollback", "observe"]
_WHY_NOT_EARLIER = {
    "skip": "a skipped step leaves nothing to repair",
    "rollback": "it would take every bad step, and then halt",
    "observe": "it applies to every step",
}


def _in_a_meaningful_order(actions: tuple[_Action, ...]) -> tuple[_Action, ...]:
    """The actions as given. Raises `ValueError` if one is listed twice, or comes where it could never apply."""
    rank = get_args(_Action).index
    for earlier, later in pairwise(actions):
        if actions.count(later) > 1:
            raise ValueError(f"`{later}` is listed twice")
        if rank(earlier) > rank(later):
            proposal = ", ".join(sorted(set(actions), key=rank))
            raise ValueError(f"`{earlier}` cannot come before `{later}`: {_WHY_NOT_EARLIER[earlier]}. Use [{proposal}]")
    return actions


Actions: TypeAlias = Annotated[
    tuple[Annotated[_Action, AnyCase], ...], OneOrMany, AfterValidator(_in_a_meaningful_order)
]
_LossAction: TypeAlias = Annotated[Literal["observe", "skip"], AnyCase]


class RepairPolicy(Section):
    """Limits on the action `repair`."""

    accept: Annotated[tuple[Annotated[Fidelity, AnyCase], ...], OneOrMany] = ("exact", "convention")
    """The fidelities that a repair may have. `partial` drops bad samples, and `approximate` singular slopes."""
    exclude: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Globs for what is never swapped, matched against the op, the module's path, the file and `file:line`."""
    preinstall: Annotated[tuple[Annotated[Literal["grid_sample"], AnyCase], ...], OneOrMany] = ("grid_sample",)
    """Ops that are watched from the start, because their failure kills the process."""

    def excludes(self, culprit: Culprit) -> bool:
        """Whether a glob in `exclude` matches this culprit."""
        names = [culprit.op, culprit.module]
        if culprit.file:
            for file in (culprit.file, Path(culprit.file).name):
                names += [file, f"{file}:{culprit.line}"]
        return any(name and fnmatchcase(name, glob) for name in names for glob in self.exclude)


class SkipPolicy(Section):
    """The skip budget. Once it is spent the next action applies, or training halts."""

    max_consecutive: Annotated[int, Field(ge=1), FromText] = 10
    """The budget is spent by this many skips in a row."""
    max_share: Annotated[float, Field(ge=0, le=1), FromText] = 0.2
    """The budget is spent when more than this share of `window` steps is skipped."""
    window: Annotated[int, Field(ge=1), FromText] = 100
    """How many recent steps `max_share` is taken over."""


class SamplesPolicy(Section):
    """How many samples may be dropped, where `partial` is accepted."""

    max_share: Annotated[float, Field(ge=0, le=1), FromText] = 0.2
    """Training halts when more than this share of the samples of `window` steps is dropped."""
    window: Annotated[int, Field(ge=1), FromText] = 100
    """How many recent steps `max_share` is taken over."""


class RollbackPolicy(Section):
    """Snapshots of the training state, in host memory."""

    every_n_steps: Annotated[int, Field(ge=1), FromText] = 100
    """How often a snapshot is taken."""
    keep: Annotated[int, Field(ge=1), FromText] = 2
    """How many snapshots are held in host memory."""
    max_rollbacks: Annotated[int, Field(ge=0), FromText] = 3
    """Halt when one more is needed."""
    lr_factor: Annotated[float, Field(gt=0, le=1), FromText] = 1.0
    """Each rollback multiplies the learning rate by this, for the rest of the run."""


class SpikePolicy(Section):
    """What counts as a finite outlier."""

    sigmas: Annotated[float, Field(gt=0), FromText] = 6.0
    """How far above the recent mean a loss or gradient norm must be, in standard deviations."""
    window: Annotated[int, Field(ge=2), FromText] = 128
    """How many recent steps that mean is taken over."""


class ReproducerPolicy(Section):
    """Files from which `gradguard replay` reproduces an incident."""

    keep: Annotated[int, Field(ge=0), FromText] = 3
    """How many sites get a reproducer. They hold training data; 0 turns them off."""


class Registration(Section):
    """A replacement for a function that the guard cannot mend by itself."""

    target: ImportPath
    """The import path of a function or `autograd.Function`."""
    replacement: ImportPath
    """The import path of what stands in for it. It is imported only when a culprit lies inside the target."""
    fidelity: Annotated[Fidelity, AnyCase] = "exact"
    """How the replacement's repairs are labelled. It must be in `repair.accept`."""


class ModuleOverride(Section):
    """Settings for some modules. What is left out is inherited."""

    actions: Actions | None = None
    """In place of the policy's `actions`."""
    nonfinite_loss: _LossAction | None = None
    """In place of the policy's `nonfinite_loss`."""
    repair: RepairPolicy | None = None
    """In place of the policy's `repair.accept` or `repair.exclude`."""

    @field_validator("repair")
    @classmethod
    def _without_preinstall(cls, repair: RepairPolicy | None) -> RepairPolicy | None:
        if repair is not None and repair.preinstall != RepairPolicy().preinstall:
            raise ValueError("`preinstall` holds for the whole model: set it under the top-level `repair`")
        return repair

    @field_serializer("repair")
    def _without_inherited_keys(self, repair: RepairPolicy | None) -> dict[str, Any] | None:
        """Write only the keys that were set. Defaults would override the policy's own settings when read back."""
        return repair.model_dump(mode="json", exclude_unset=True) if repair else None


class Policy(Section):
    """What the guard may do. A bad setting raises `PolicyError` at once."""

    actions: Actions = ("repair", "skip")
    """Any of repair, skip, rollback and observe, tried in that order. When none applies, training halts."""
    nonfinite_loss: _LossAction = "observe"
    """What a non-finite loss with finite gradients gets."""
    repair: RepairPolicy = RepairPolicy()
    """Which repairs are allowed."""
    skip: SkipPolicy = SkipPolicy()
    """How many steps may be skipped."""
    samples: SamplesPolicy = SamplesPolicy()
    """How many samples may be dropped."""
    rollback: RollbackPolicy = RollbackPolicy()
    """Used when `rollback` is among the actions."""
    spike: SpikePolicy | None = None
    """If set, a finite outlier in the loss or gradient norm is an incident too."""
    reproducers: ReproducerPolicy = ReproducerPolicy()
    """How many incidents are saved for `gradguard replay`."""
    modules: dict[Text, ModuleOverride] = Field(default_factory=dict)
    """Settings for culprits in the modules whose path matches a glob, and in their children. Later globs win."""
    registry: Annotated[tuple[Registration, ...], OneOrMany] = ()
    """Replacements for known functions, by import path."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise PolicyError.listing(problems_in(error, Policy)) from None

    @field_validator("spike", mode="before")
    @classmethod
    def _spike_on_or_off(cls, value: Any) -> Any:
        return as_switch(value, on={}, off=None)

    @field_validator("reproducers", mode="before")
    @classmethod
    def _reproducers_on_or_off(cls, value: Any) -> Any:
        return as_switch(value, on={}, off={"keep": 0})

    @property
    def only_observes(self) -> bool:
        """Whether the run must be the unguarded one, bad steps included."""
        own = (override.actions for override in self.modules.values() if override.actions is not None)
        return all(actions == ("observe",) for actions in (self.actions, *own))

    def for_module(self, path: str | None) -> Policy:
        """The policy in effect for a culprit in this module."""
        if path is None:
            return self
        parts = path.split(".")
        lineage = [".".join(parts[: end + 1]) for end in range(len(parts))]  # `a`, `a.b`, `a.b.c`
        policy = self
        for glob, override in self.modules.items():
            if any(fnmatchcase(module, glob) for module in lineage):
                changes = {key: value for key, value in override if value is not None}
                if override.repair is not None:
                    changes["repair"] = policy.repair.model_copy(update=override.repair.model_dump(exclude_unset=True))
                policy = policy.model_copy(update=changes)
        return policy


# LightningCLI tries these in order. With `Policy` first it would fill in each override's defaults, which then win.
PolicyLike: TypeAlias = str | Mapping[str, Any] | os.PathLike[str] | Policy | None


def load_policy(source: PolicyLike) -> Policy:
    """A `Policy` from one, a mapping, a preset's name or a YAML path."""
    if source is None:
        return Policy()
    if isinstance(source, Policy):
        return _with_warnings(source)
    if isinstance(source, Mapping):
        return _with_warnings(Policy(**{str(key): value for key, value in source.items()}))
    if not isinstance(source, str | os.PathLike):
        raise PolicyError(f"a policy is a Policy, a mapping, a YAML path or a preset's name, not {source!r}")
    file = read_policy_file(source)
    try:
        return _with_warnings(Policy(**file.settings), file.place_of)
    except PolicyError as error:
        raise PolicyError.listing(error.problems, file.place_of) from None


def _with_warnings(policy: Policy, place_of: Callable[[KeyPath], str] | None = None) -> Policy:
    """The policy, after a warning about any of its globs that are doubtful."""
    if doubts := doubtful_globs(policy.model_dump()):
        warnings.warn(str(PolicyError.listing(doubts, place_of)), GuardWarning, stacklevel=3)
    return policy
