"""Why a step was repaired, or was not. A rule, a check or a loop defines the reasons that only it gives."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reason:
    """A sentence for people, and a code for programs. Only the code is stable from one release to the next."""

    code: str
    text: str
    further_codes: tuple[str, ...] = ()
    """Those of other reasons that the text takes in."""

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.code, *self.further_codes)))

    def format(self, **values: object) -> Reason:
        """The same reason, with the fields of its text filled in."""
        return replace(self, text=self.text.format(**values))


def joined(first: Reason, *others: Reason, by: str = "; ") -> Reason:
    """Several reasons as one."""
    reasons = (first, *others)
    codes = [code for reason in reasons for code in reason.codes]
    return Reason(first.code, by.join(reason.text for reason in reasons), tuple(codes[1:]))


# A replay would not run the step as it first ran.
EDITS_WEIGHTS = Reason(
    "edits_weights", "the step edits weights by itself, and no copy of them was kept; from now on one is"
)
EDITS_GRADIENTS = Reason(
    "edits_gradients", "something changed the gradients between the step's batches, which a replay would not do"
)
TESTS_GRADIENTS = Reason(
    "tests_gradients", "a swap had mended the gradients before a new test of the step's own could see their NaNs"
)
REBUILT = Reason(
    "rebuilt", "something changed the model's layers or hooks between the step's batches, which a replay would not do"
)
LOST_STATE = Reason("lost_state", "the step writes to {state}, which the guard could not put back for a replay")
NOT_RECORDED = Reason("not_recorded", "the step could not be recorded: {error}")
REPLAY_FAILED = Reason("replay_failed", "the replay failed {error}")

# A repair was found, and refused.
OTHER_LOSS = Reason(
    "other_loss", "a replay gave another loss, so the step depends on something that the guard cannot rewind"
)
OTHER_GRADIENT = Reason(
    "other_gradient", "a replay gave another gradient, so the step depends on something that the guard cannot rewind"
)
NO_LOSS_TO_MATCH = Reason("no_loss_to_match", "the first pass left no finite loss to compare a replay with")
OUT_OF_RANGE = Reason(
    "out_of_range", "the repaired step would leave a value in `{state}` that its own type cannot hold"
)
OTHER_DRAWS = Reason("other_draws", "the repaired step would draw other random numbers than the step as written")
OTHER_RATES = Reason(
    "other_rates", "the step has set its optimizer or a scheduler by a value that a repair would change"
)
DID_NOT_HOLD = Reason("did_not_hold", "the repair did not hold on a second replay")
NOT_ACCEPTED = Reason("not_accepted", "the repair would be {fidelity}, which the policy does not accept")
OUTLIER = Reason(
    "outlier", "the repaired gradient would be over 100 times that of recent steps, which is worse than a skip"
)
BEYOND_THE_WEIGHTS = Reason(
    "beyond_the_weights", "the repaired gradient would be over a million times the weights, which is worse than a skip"
)

# There is no repair.
ONLY_THE_LOSS = Reason("only_the_loss", "the loss is not finite, but every gradient is")
REACHES_THE_LOSS = Reason("reaches_the_loss", "the non-finite value reaches the loss: nothing discards it")
REACHES_A_PARAMETER = Reason(
    "reaches_a_parameter", "the non-finite gradient reaches a parameter from elements that no selection discards"
)
REACHES_A_BUFFER = Reason("reaches_a_buffer", "a non-finite value was written to a buffer")
NO_REPAIR_ALLOWED = Reason("no_repair_allowed", "the policy allows no repair")
NO_REPAIR_ALLOWED_THERE = Reason("no_repair_allowed_there", "the policy allows no repair there")
EARLIER_WEIGHTS = Reason("earlier_weights", "an earlier step left weights that are not finite")
GAVE_UP = Reason("gave_up", "the step found the non-finite value itself, and returned a constant or nothing")
RAISED_ITSELF = Reason(
    "raised_itself", "the step found the non-finite value itself, and raised or left no loss to differentiate"
)
UNCHECKED = Reason("unchecked", "the guard could not check the step, so it was not risked")

# There was nothing to repair.
NO_RETURN = Reason("no_return", "the fault did not come back on a replay")
ONLY_BUFFERS = Reason(
    "only_buffers", "a pass since the last step spoiled batch norm's statistics, but every gradient is finite"
)
