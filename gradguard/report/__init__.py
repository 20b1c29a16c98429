"""What the user sees: the console, the incident log and TensorBoard."""
