"""Rewrites of the user's source that do what the guard's repair did. Where that is not certain, there is none."""

from gradguard.patch.build import Patch, build_patch, suggest

__all__ = ["Patch", "build_patch", "suggest"]
