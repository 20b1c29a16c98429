"""The rule Registered."""
