"""Why a step was not repaired."""

from __future__ import annotations

from enum import StrEnum


class Reason(StrEnum):
    """The value is the wording, which no code reads."""

    OTHER_LOSS = "a replay gave another loss, so the step depends on something that the guard cannot rewind"
    OTHER_GRADIENT = "a replay gave another gradient, so the step depends on something that the guard cannot rewind"
    NO_LOSS_TO_MATCH = "the first pass left no finite loss to compare a replay with"
    EDITS_WEIGHTS = "the step edits weights by itself, and no copy of them was kept; from now on one is"
    EDITS_GRADIENTS = "something changed the gradients between the step's batches, which a replay would not do"
    TESTS_GRADIENTS = "a swap had mended the gradients before a new test of the step's own could see their NaNs"
    REBUILT = "something changed the model's layers or hooks between the step's batches, which a replay would not do"
    LOST_STATE = "the step writes to {state}, which the guard could not put back for a replay"
    OUT_OF_RANGE = "the repaired step would leave a value in `{state}` that its own type cannot hold"
    OTHER_DRAWS = "the repaired step would draw other random numbers than the step as written"
    OTHER_RATES = "the step has set its optimizer or a scheduler by a value that a repair would change"
    DID_NOT_HOLD = "the repair did not hold on a second replay"
    NOT_ACCEPTED = "the repair would be {fidelity}, which the policy does not accept"
    OUTLIER = "the repaired gradient would be over 100 times that of recent steps, which is worse than a skip"
    BEYOND_THE_WEIGHTS = "the repaired gradient would be over a million times the weights, which is worse than a skip"
    NO_RETURN = "the fault did not come back on a replay"
    ONLY_THE_LOSS = "the loss is not finite, but every gradient is"
    REACHES_THE_LOSS = "the non-finite value reaches the loss: nothing discards it"
    REACHES_A_PARAMETER = "the non-finite gradient reaches a parameter from elements that no selection discards"
    REACHES_A_BUFFER = "a non-finite value was written to a buffer"
    ONLY_BUFFERS = "a pass since the last step spoiled batch norm's statistics, but every gradient is finite"
    NO_REPAIR_ALLOWED = "the policy allows no repair"
    NO_REPAIR_ALLOWED_THERE = "the policy allows no repair there"
    EARLIER_WEIGHTS = "an earlier step left weights that are not finite"
    GAVE_UP = "the step found the non-finite value itself, and returned a constant or nothing"
    RAISED_ITSELF = "the step found the non-finite value itself, and raised or left no loss to differentiate"
    UNCHECKED = "the guard could not check the step, so it was not risked"
