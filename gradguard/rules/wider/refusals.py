"""Why Wider leaves a step unrepaired."""

from __future__ import annotations

from gradguard.records.reasons import Reason

# The wider type cannot be tried.
NO_DOUBLE = Reason("no_float64", "float64 might have the range or the precision for it, but this device has no float64")
SHARDED = Reason(
    "not_widened_under_fsdp", "a wider type might have the range or the precision for it, but none is tried under FSDP"
)

# The step is finite in the wider type, and the proof fails.
ROUNDING_DECIDES = Reason("rounding_decides", "the step is finite in {width}, but there rounding decides its gradient")
EDITED_THROUGH_NUMPY = Reason(
    "edited_through_numpy", "the step is finite in {width}, but that could change a tensor that is edited through NumPy"
)
DECIDES_IN_A_TRANSFORM = Reason(
    "decides_in_a_transform",
    "the step is finite in {width}, but that could change a comparison or a cast in a `torch.func` transform",
)
STALE_WEIGHTS = Reason(
    "steps_inside_autocast",
    "no wider type is tried where the optimizer steps inside `autocast`, which may hold copies of older weights",
)
