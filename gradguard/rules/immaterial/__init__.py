"""The rule Immaterial."""
