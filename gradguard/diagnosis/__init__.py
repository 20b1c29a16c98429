"""Trace a replay and name the culprits."""
