"""Finds the op behind a NaN gradient, swaps it, replays the step and keeps training."""
