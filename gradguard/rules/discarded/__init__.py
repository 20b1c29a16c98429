"""The rule Discarded."""
