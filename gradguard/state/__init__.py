"""Save and restore what a replay or a skip must leave no trace in."""
