"""Steps that follow a repair at the same line, with a closure and without one."""

import pytest
from harness import Guarded, flat_gradient

in_both_loops = pytest.mark.parametrize("has_closure", [True, False], ids=["closure", "plain loop"])


class AfterARepair:
    """A run whose swaps are installed, and have just mended a step within its first pass."""

    def __init__(self, model, repairable, has_closure):
        self.guarded = Guarded(model, {"reproducers": False})
        self.has_closure = has_closure
        for _ in range(2 if has_closure else 4):
            gradient = self.step(repairable)
        assert gradient is not None and self.guarded.optimizer.swaps[0].mended_steps == 2

    def step(self, loss):
        """The gradient, or None for a skip."""
        if self.has_closure:
            return self.guarded.step(loss).gradient
        optimizer = self.guarded.optimizer
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        return None if optimizer.skipped else flat_gradient(self.guarded.model)
