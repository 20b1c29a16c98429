"""Plain data about a run and its incidents. Nothing here imports torch."""
