"""Find the non-finite value on which a step gave up by itself: it raised, or returned a constant or nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.sites import calling_frame
from gradguard.ops import all_finite
from gradguard.tensors import floats_in

TESTS_FOR_NAN = frozenset({"isnan", "isfinite"})
_TESTS = TESTS_FOR_NAN | {"isinf", "isposinf", "isneginf"}


def callers_nan_test() -> str | None:
    """The test for NaN that the user's calling function names, if any. `math.isnan` itself cannot be heard."""
    return min(TESTS_FOR_NAN.intersection(calling_frame().f_code.co_names), default=None)


class OwnChecks:
    """Keeps the non-finite value that the step is most likely to have refused.

    A mask of -inf, or labels whose NaNs are masked out, must not be blamed for an unrelated exception.
    """

    def __init__(self) -> None:
        self.refused: Tensor | None = None
        """The latest non-finite value that is a loss, or that a test has boiled down to yes or no."""
        self._tested: Tensor | None = None
        """The operand of the latest test that met a bad value."""
        self._verdict: Any = None
        """That test's result, or what has since been made of it, as by `any`."""

    def see(self, invocation: Invocation, result: Any) -> None:
        """Update `refused` by a call that has run."""
        if not isinstance(result, Tensor):
            return
        if invocation.site.op in _TESTS and invocation.bad_inputs:
            self._tested = invocation.bad_inputs[0].tensor.detach()
            self._verdict = result
        elif not result.is_floating_point() and any(argument is self._verdict for argument in invocation.args):
            self._verdict = result
        if result is self._verdict and result.numel() == 1:
            self.refused = self._tested
        elif not floats_in(result):
            return
        elif result.numel() == 1 and result.requires_grad and not all_finite(result):
            self.refused = result.detach()
        elif self._is_cleaned(invocation, result):
            self.refused = None

    def _is_cleaned(self, invocation: Invocation, result: Tensor) -> bool:
        """Whether this call has made a finite result of the refused tensor, so that the step has gone on with it."""
        if self.refused is None or self.refused.numel() == 1:
            return False
        storage = self.refused.untyped_storage()
        return any(bad.tensor.untyped_storage() is storage for bad in invocation.bad_inputs) and all_finite(result)
