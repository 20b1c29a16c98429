"""Why a repair is right, or why none applied, in the words of an incident."""

from __future__ import annotations

from gradguard.detector import GRADIENTS, LOSS
from gradguard.incident import Culprit
from gradguard.repair.permissions import Permissions
from gradguard.replays import Replay

UNFAITHFUL = "a replay gave another loss, so the step depends on something that the guard cannot rewind"
EDITS_WEIGHTS = "the step edits weights by itself, and no copy of them was kept; from now on one is"
OTHER_GRADIENT = "a replay gave another gradient, so the step depends on something that the guard cannot rewind"
NO_RETURN = "the fault did not come back on a replay"

_RIGHT_BECAUSE = {
    "discarded": "the bad elements are discarded by a selection, but backward multiplied their zero by NaN or inf",
    "planted": "the bad elements are infinities from the batch, a buffer or a literal, so no parameter moves them",
    "immaterial": "the slope there is infinite or undefined, but no value in its place changes the gradient",
    "registered": "a registered replacement has a finite gradient there, and reproduces the finite outputs",
    "dropped": "the slope there is not finite, and the policy allows dropping it although it matters",
}


def why_it_is_right(culprits: tuple[Culprit, ...]) -> str:
    return "; ".join(dict.fromkeys(_RIGHT_BECAUSE[culprit.rule] for culprit in culprits if culprit.rule))


def why_no_rule_applies(replay: Replay, culprits: tuple[Culprit, ...], permissions: Permissions) -> str:
    refusals = [refusal for each in replay.findings for refusal in each.refusals]
    accepted = permissions.anywhere.intersection(*(permissions.of(each) for each in culprits if each.phase != "input"))
    if replay.symptoms == (LOSS,):
        return "the loss is not finite, but every gradient is"
    if LOSS in replay.symptoms:
        return "; ".join(["the non-finite value reaches the loss: nothing discards it", *refusals[-1:]])
    if GRADIENTS not in replay.symptoms:
        return "a non-finite value was written to a buffer"
    if not accepted:
        return "the policy allows no repair" + (" there" if permissions.anywhere else "")
    if refusals:
        return refusals[-1]
    if replay.worth_trying.immaterial and "convention" not in accepted:
        return "the slope is infinite or undefined, and the policy accepts exact repairs only"
    return "the non-finite gradient reaches a parameter from elements that no selection discards"
