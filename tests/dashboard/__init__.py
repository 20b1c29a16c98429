"""A package, so that the benchmark of the same name cannot shadow these helpers."""
