"""Save and restore the Python state that a step writes: attributes, variables, containers and plain tensors."""
