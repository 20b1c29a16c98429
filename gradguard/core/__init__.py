"""The guard itself, for any loop. Start with `step.py`."""
