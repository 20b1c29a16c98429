"""Why Immaterial leaves a singular slope as it is, in the order of its tests."""

from __future__ import annotations

from gradguard.records.reasons import Reason

# The tests cannot be made.
DIFFERENTIATED = Reason(
    "slope_differentiated", "the singular gradient is itself differentiated, so its slope may matter"
)
SELECTIVE_CHECKPOINT = Reason(
    "slope_in_selective_checkpoint", "selective checkpointing allows no second backward pass to test the slope"
)
NEEDS_OTHER_RANKS = Reason("slope_needs_other_ranks", "the slope cannot be tested on one rank alone")

# The slope is not singular.
OVERFLOWED = Reason(
    "slope_overflowed", "the slope is finite in float64, so it overflowed, and the true gradient is not zero"
)

# At the point.
MATTERS = Reason(
    "slope_matters", "the slope is infinite or undefined, and the gradient depends on the value put in its place"
)
IS_READ = Reason(
    "slope_reaches_a_hook",
    f"{MATTERS.text}, at a tensor whose gradient a hook or `retain_grad` reads",
    further_codes=(MATTERS.code,),
)
NOT_FOLLOWED = Reason(
    "slope_not_followed", "the slope is infinite or undefined, and its effect cannot be followed through `{node}`"
)

# Beside the point.
UNDERFLOWED = Reason(
    "operand_underflowed",
    "the operand is on the singular point only because it has underflowed, as it does in float64 too",
)
ONE_SIDED = Reason(
    "slope_one_sided", "a zero slope hides an infinite one, and the loss is not defined on both sides of the point"
)
UNBOUNDED = Reason(
    "slope_unbounded", "a zero slope hides an infinite one: the gradient grows without bound towards the point"
)
NONZERO_LIMIT = Reason(
    "slope_has_nonzero_limit",
    "the slope is undefined at the point, but the gradients on both sides of it agree on a value other than zero",
)
NOT_REPEATABLE = Reason(
    "slope_not_tested_nearby",
    "the slope cannot be tested beside its point, since some code on the way cannot be run again",
)
