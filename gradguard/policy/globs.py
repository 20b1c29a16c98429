"""Globs that are valid, and yet most likely not what was meant. Any text is a glob, so these are warnings."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from gradguard.policy.values import KeyPath, SettingProblem

_QUOTES = "'\"`\u00b4\u00ab\u00bb\u2018\u2019\u201a\u201c\u201d\u201e\u2039\u203a"
_DASHES = "-\u2013\u2014\u2022"
_SEPARATORS = re.compile("[,;|\uff0c\u3001\n]")
_CHARACTER_CLASS = re.compile(r"\[[^][]*\]")


def doubtful_globs(settings: Mapping[str, Any]) -> list[SettingProblem]:
    """A warning for each doubtful glob. `settings` is a valid policy, as a mapping."""
    problems = []
    for path, glob in _globs_in(settings, ()):
        is_key = len(path) == 2  # ("modules", glob)
        if doubt := _doubt(glob, is_key):
            setting = "modules" if is_key else "repair.exclude"
            problems.append(SettingProblem(path, f"`{setting}`: {reprlib.repr(glob)} {doubt}"))
    return problems


def _globs_in(settings: Mapping[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """Each glob of a policy or of a module's override, with its path."""
    for index, glob in enumerate((settings.get("repair") or {}).get("exclude", ())):
        yield (*path, "repair", "exclude", index), glob
    for glob, override in settings.get("modules", {}).items():
        yield ("modules", glob), glob
        yield from _globs_in(override, ("modules", glob))


def _doubt(glob: str, is_key: bool) -> str | None:
    """What looks wrong with this glob, and what to do about it; None if nothing does."""
    words = [word for word in glob.split() if word not in _DASHES]
    # A file's name may hold spaces, but it has a slash or a suffix too.
    is_spaced = len(words) > 1 and "/" not in glob and ".py" not in glob
    has_a_separator = _SEPARATORS.search(_CHARACTER_CLASS.sub("", glob.strip()))
    looks_like_a_list = re.fullmatch(r"\[.*,.*\]", glob)
    if is_spaced or has_a_separator or looks_like_a_list:
        cure = "Give each glob a key of its own" if is_key else "A list goes in brackets, as in [sqrt, log]"
        return f"is read as one glob, and may match nothing. {cure}"
    if glob != glob.strip(_QUOTES):
        return "keeps its quotation marks, and may match nothing. Use one pair of straight quotes, or none"
    if glob != glob.strip() or not glob.isprintable():
        return "keeps its spaces and invisible characters, and may match nothing. Remove them"
    if glob != glob.lstrip(_DASHES):
        return "keeps its dash or bullet, and may match nothing. A list's item starts with a hyphen and a space"
    return None
