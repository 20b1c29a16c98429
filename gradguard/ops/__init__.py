"""Native ops, each with a pure-torch twin. Nothing here knows of the guard."""

from gradguard.ops.finite import all_finite

__all__ = ["all_finite"]
