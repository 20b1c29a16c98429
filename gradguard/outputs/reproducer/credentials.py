"""Keep credentials out of a reproducer, which may be attached to a bug report. A script's settings often hold one."""

from __future__ import annotations

import re
from typing import Any

_SURE_NAME = re.compile(
    r"secret|passw|credential|(^|[_-])(api|access|private|wandb)[_-]?key$|^token$|(hf|hub|auth|access|api)[_-]?token$",
    re.IGNORECASE,
)
_POSSIBLE_NAME = re.compile("token|key|auth", re.IGNORECASE)
"""Also fits `eos_token` and `image_key`, which a replay needs."""
_LOOKS_GENERATED = re.compile(r"(Bearer )?(?=.*[0-9A-Z])[\w./+=-]{20,}")
_URL_WITH_A_PASSWORD = re.compile(r"\w+://[^/\s:]*:[^/\s]+@")


def is_a_secret(name: str, value: Any) -> bool:
    """Whether a setting looks like a credential, by its name, by its value or by both."""
    if isinstance(value, bytes):
        return bool(_SURE_NAME.search(name))
    if not isinstance(value, str):
        return False
    if _SURE_NAME.search(name) or _URL_WITH_A_PASSWORD.match(value):
        return True
    return bool(_POSSIBLE_NAME.search(name) and _LOOKS_GENERATED.fullmatch(value))
