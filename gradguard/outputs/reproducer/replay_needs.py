"""What a reproducer cannot supply by itself. It lies in a small file beside it, which is read without torch."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

_SUFFIX = ".needs.json"


class ReplayNeeds(BaseModel):
    """The functions that the user must give `gradguard replay`. With its defaults, none."""

    format: int = 1
    model: str | None = None
    """The model's class, if the user must build it."""
    loss_variables: list[str] | None = None
    """The closure's variables, if the user must compute the loss from them."""


def write(reproducer: Path, needs: ReplayNeeds) -> None:
    """Store the needs beside a reproducer. One that needs nothing has no such file."""
    file = reproducer.with_suffix(_SUFFIX)
    if needs == ReplayNeeds():
        file.unlink(missing_ok=True)
    else:
        file.write_text(needs.model_dump_json(), encoding="utf-8")


def read(reproducer: Path) -> ReplayNeeds:
    """What a reproducer needs; nothing, if that is not known. `gradguard replay` then says what it lacks."""
    try:
        return ReplayNeeds.model_validate_json(reproducer.with_suffix(_SUFFIX).read_bytes())
    except (OSError, ValueError):
        return ReplayNeeds()
