"""The shape of the guard's state in a checkpoint. `checkpoint.py` turns a `History` into it and back."""

from __future__ import annotations

import json
from typing import Any, NoReturn

from pydantic import BaseModel, ValidationError

from gradguard.outputs.incident_log import first_problem
from gradguard.records.incident import Site
from gradguard.records.progress import Cursor

FORMAT = 1


class StoredSwap(BaseModel):
    """A `Swap` without its site."""

    rules: list[str]
    mended_steps: int
    place: str
    """The input or the line whose bad value it mends."""


class StoredSite(BaseModel):
    """A site that is swapped, or that the plan has some other use for."""

    site: Site
    source: str
    """A hash of its source lines, which shows a resume whether they have been edited."""
    uses: list[str]
    """The name of each `Use` that the plan has for it."""
    swap: StoredSwap | None


class _Numbered(BaseModel):
    """The one field that a state of any format can be asked for."""

    format: int = 0


class CheckpointState(_Numbered):
    """What a resume needs of a `History`, which explains most fields. One that has its default is not written."""

    sites: list[StoredSite]
    is_compiled: bool
    totals: dict[str, int]
    repaired: dict[str, int]
    by_place: dict[str, dict[str, int]]
    seconds: tuple[float, float]
    """The guard's, and those of the training steps in all."""
    reproducers: int
    cursor: Cursor | None = None
    incidents: list[dict[str, Any]]
    """Records as in the incident log, each with a format number of its own."""
    log_folders: list[str] = []
    tests_gradients: bool = False
    recent_norms: list[tuple[int, list[float]]] = []
    """Pairs and no dict, since `trainer_state.json` would turn an optimizer's index into text."""
    lr_factor: float = 1.0


def to_primitives(state: CheckpointState) -> dict[str, Any]:
    """The state as JSON's types alone, so that it is the same from a `torch.save` file and from a JSON file."""
    # Not `exclude_defaults`, which would also drop a site's column of 0.
    fields = CheckpointState.model_fields
    at_default = {name for name, field in fields.items() if getattr(state, name) == field.default}
    return json.loads(json.dumps(state.model_dump(exclude=at_default)))


def from_primitives(primitives: dict[str, Any]) -> CheckpointState:
    """Validate a stored state. Raises `ValueError` if it is damaged or has a newer format."""
    try:
        # The format comes first, since a newer state may have any shape.
        number = _Numbered.model_validate(primitives).format
        if number > FORMAT:
            raise ValueError(
                f"this checkpoint's GradGuard state has format {number}, and this release reads up to {FORMAT}: "
                "upgrade gradguard, or resume without the callback"
            )
        return CheckpointState.model_validate(primitives)
    except ValidationError as error:
        refuse_as_damaged(first_problem(error))


def refuse_as_damaged(problem: str) -> NoReturn:
    """Raise the `ValueError` for a damaged state. `problem` begins with the path of the field."""
    raise ValueError(f"this checkpoint's GradGuard state is damaged: {problem}") from None
