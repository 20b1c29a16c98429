"""The parts of the rule Empty."""
