"""Random training programs, and an oracle that says what the guard may make of each of their steps."""
