"""Commands that run when they are pasted into a shell. This imports no torch."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from gradguard.outputs.reproducer import replay_needs
from gradguard.outputs.reproducer.replay_needs import ReplayNeeds

_SHOWN_VARIABLES = 6


def replay_command(reproducer: str, log_folder: Path | None = None, cwd: Path | None = None) -> str:
    """One printable line for an incident's `reproducer`, with each flag that it needs and what to put there.

    `log_folder` is where the incident was read, which may have moved since. A path below `cwd` is made relative.
    """
    path = Path(located(reproducer, log_folder))
    flags = _flags_for(replay_needs.read(path))
    shown = str(path.relative_to(cwd) if cwd and path.is_relative_to(cwd) else path)
    if shown.startswith("-"):  # it would pass for a flag
        shown = f"./{shown}"
    command = " ".join(["gradguard", "replay", quoted(shown), *flags])
    if not flags:
        return command
    return f"{command}  # your own functions: {'; '.join(flags.values())}"


def _flags_for(needs: ReplayNeeds) -> dict[str, str]:
    """Each flag that the replay needs, with a note on the function that the user must name there."""
    flags = {}
    if needs.model is not None:
        flags["--module FILE.py:MAKE"] = f"MAKE() returns a new {quoted(needs.model)}"
    if needs.loss_variables is not None:
        note = "LOSS(model, variables) returns the loss"
        if needs.loss_variables:
            note += ", from a dict of " + ", ".join(map(quoted, needs.loss_variables[:_SHOWN_VARIABLES]))
        if len(needs.loss_variables) > _SHOWN_VARIABLES:
            note += ", ..."
        flags["--loss FILE.py:LOSS"] = note
    return flags


def located(reproducer: str, log_folder: Path | None) -> str:
    """Where a reproducer is now. A copy in the log's own folder comes first: another run may have taken its path."""
    if log_folder is None:
        return reproducer
    here = log_folder.absolute().joinpath(*Path(reproducer).parts[-2:])
    return str(here) if os.path.isfile(here) else reproducer


def quoted(word: str) -> str:
    """One word for a shell. What a terminal would act on, or lose in a copy, is in bytes, as bash and zsh read them."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_spelled, word)) + "'"


def _spelled(character: str) -> str:
    """A character as it stands between `$'` and `'`: itself if that is safe, or else its bytes."""
    if character.isprintable() and character not in "\\'!":
        return character
    try:
        encoded = os.fsencode(character)
    except UnicodeError:  # a name from a machine with another encoding
        encoded = character.encode(errors="surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in encoded)
