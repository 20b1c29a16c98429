"""Attribute patches that always come off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_INHERITED = object()


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Set `owner.name` for a while. An attribute that was inherited is inherited again afterwards."""
    getattr(owner, name)  # fail here if the attribute has moved
    previous = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if previous is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)
