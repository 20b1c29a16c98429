"""Why a mean over nothing does not count as 0. In a text, `emptiness` is the phrase that says why the mean is empty."""

from __future__ import annotations

from gradguard.records.reasons import Reason


class ZeroRefused(Exception):
    """The proof has failed, on all ranks alike."""

    def __init__(self, reason: Reason | None = None) -> None:
        """With no reason, the rule has nothing to add to the skip's own."""
        super().__init__(reason.text if reason else "")
        self.reason = reason


# No policy would allow the 0.
HANDLED_BY_THE_LOSS = Reason(
    "empty_mean_handled_by_loss", "{emptiness}, and that mean can be no 0, since the loss also tests it for NaN"
)
DIFFERS_BY_BATCH = Reason(
    "empty_mean_differs_by_batch",
    "{emptiness}, and a 0 for that mean is not shown to be right in each batch of the step",
)
AMBIGUOUS_IN_A_CHECKPOINT = Reason(
    "empty_mean_ambiguous_in_checkpoint",
    "a checkpoint repeats a mean that is 0 for one caller and NaN for another, which cannot be told apart",
)
"""Also the key of the note by which a pass tells of it."""
ZERO_RAISES = Reason("empty_mean_zero_raises", "with 0 for a mean over nothing, the step raises {error}")
ZERO_SPLITS_THE_RANKS = Reason(
    "empty_mean_zero_splits_ranks", "with 0 for a mean over nothing, the ranks make different collectives"
)

# The 0 needs a policy that accepts `approximate`.
VALUE_MATTERS = Reason(
    "empty_mean_matters", "{emptiness}, and 0 for that mean would be `approximate`, since its value can matter"
)
"""Always joined with one of the doubts below, which says how."""

# Doubts from an op on the mean's way.
NONLINEAR_OP = Reason("empty_mean_in_nonlinear_op", "it goes through `{op}`")
DIVISOR = Reason("empty_mean_is_divisor", "something is divided by it")
PRODUCT_OF_MEANS = Reason("empty_mean_times_mean", "it is multiplied by itself, or by another such mean")
LEARNED_FACTOR = Reason("empty_mean_scales_learned_factor", "it scales a learned factor")
ROUNDED = Reason("empty_mean_is_rounded", "it is rounded")
THROUGH_ITEM = Reason("empty_mean_returns_through_item", "it leaves the graph through `item` and comes back")

# Doubts from the pass as a whole.
BRANCHED_ON = Reason("empty_mean_decides_branch", "the code branches on it")
HIDDEN_CODE = Reason("empty_mean_in_hidden_code", "it goes through code that the guard cannot see into")
READ_AS_A_NUMBER = Reason("empty_mean_read_as_number", "it is read as a Python number, which may have come back")
SINGLED_OUT = Reason("empty_mean_tested_for_nan", "the code also tests it for NaN, and would take a 0 for a real mean")
IN_A_BUFFER = Reason("empty_mean_in_buffer", "it is written to a buffer")

# Doubts from a comparison of two trials.
STEERS_THE_STEP = Reason(
    "empty_mean_steers_step",
    "the step goes another way when it is 0, by a Python number or by code that the guard cannot see into",
)
IN_AN_ATTRIBUTE = Reason("empty_mean_in_attribute", "it is written to {attributes}, on which later steps depend")
