"""Commands that run when they are pasted into a shell. This imports no torch."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from gradguard.outputs.reproducer import replay_needs

_SHOWN_VARIABLES = 6


def replay_command(reproducer: str, log_folder: Path | None = None, cwd: Path | None = None) -> str:
    """One printable line for an incident's `reproducer`, with each flag that it needs and what to put there.

    `log_folder` is where the incident was read, which may have moved since. A path below `cwd` is made relative.
    """
    path = Path(located(reproducer, log_folder))
    needs = replay_needs.read(path)
    shown = str(path.relative_to(cwd) if cwd and path.is_relative_to(cwd) else path)
    words, notes = ["gradguard", "replay", quoted(f"./{shown}" if shown.startswith("-") else shown)], []
    if needs.model is not None:
        words.append("--module FILE.py:MAKE")
        notes.append(f"MAKE() returns a new {quoted(needs.model)}")
    if needs.loss_variables is not None:
        keys = ", ".join(map(quoted, needs.loss_variables[:_SHOWN_VARIABLES]))
        more = ", ..." * (len(needs.loss_variables) > _SHOWN_VARIABLES)
        words.append("--loss FILE.py:LOSS")
        notes.append("LOSS(model, variables) returns the loss" + f", from a dict of {keys}{more}" * bool(keys))
    return " ".join(words) + f"  # your own functions: {'; '.join(notes)}" * bool(notes)


def located(reproducer: str, log_folder: Path | None) -> str:
    """The copy in the log's own folder, if there is one: another run may have taken the recorded path."""
    if log_folder is None:
        return reproducer
    here = log_folder.absolute().joinpath(*Path(reproducer).parts[-2:])
    return str(here) if os.path.isfile(here) else reproducer


def quoted(word: str) -> str:
    """What a terminal would act on, or lose in a copy, is spelled in bytes, as bash and zsh read them."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(each if each.isprintable() and each not in "\\'!" else _escaped(each) for each in word) + "'"


def _escaped(character: str) -> str:
    try:
        encoded = os.fsencode(character)
    except UnicodeError:  # a name from a machine with another encoding
        encoded = character.encode(errors="surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in encoded)
