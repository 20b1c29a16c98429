"""Ask the rules what the next replay should try, and say why when they have nothing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from gradguard.records import reasons
from gradguard.records.incident import GRADIENTS, LOSS, Culprit
from gradguard.records.reasons import Reason, joined
from gradguard.repair.permissions import Accepted
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Rule, SearchState


def on_any_rank(search: SearchState, own: Plan) -> Plan:
    """All ranks' plans as one. A collective."""
    return reduce(or_, search.gather(own))


def proposal(search: SearchState, accepted: Accepted, spent: set[Rule]) -> Plan:
    """What to add to the plan. A rule that changes the loss gets one turn, alone, and is then added to `spent`."""
    may_cure_loss = any(report.forward_took_a_bad_gradient for report in search.reports)

    def is_worth_a_replay(new: Plan) -> bool:
        return bool(new) and (may_cure_loss or new.changes_values or LOSS not in search.symptoms)

    together = NOTHING
    for rule in search.context.rules:
        # Exact rules are always asked, since the others build on them.
        if rule in spent or rule.fidelity not in accepted | {"exact"}:
            continue
        if not rule.keeps_loss and is_worth_a_replay(together):
            break
        new = on_any_rank(search, rule.propose(search)) - search.plan
        if new and not rule.keeps_loss:
            spent.add(rule)
            return new
        together |= new
    return together if is_worth_a_replay(together) else NOTHING


class NoRuleApplies:
    """Why a step has no repair, and which settings might have given it one. Making it is a collective."""

    def __init__(self, search: SearchState, culprits: Sequence[Culprit]) -> None:
        self._permissions = permissions = search.context.permissions
        ops = (culprit for culprit in culprits if culprit.phase != "input")
        self._accepted = permissions.anywhere.intersection(*map(permissions.of, ops))
        self._last_refusal = search.refusals[-1:]

        disabled = (rule for rule in search.context.rules if rule.fidelity not in self._accepted)
        self._hints = {rule: hint for rule in disabled if (hint := rule.hint_if_disabled(search))}
        self._offers = [hint for rule, hint in self._hints.items() if not rule.keeps_loss]
        """The hints that hold whatever the main reason is."""

    @property
    def remarks(self) -> list[Reason]:
        """What the rules had to say, for a step whose main reason is already known."""
        return [*self._last_refusal, *self._offers]

    def reason(self, symptoms: tuple[str, ...]) -> Reason:
        if symptoms == (LOSS,):
            return reasons.ONLY_THE_LOSS
        if LOSS in symptoms:
            return joined(reasons.REACHES_THE_LOSS, *self._last_refusal, *self._hints.values())
        if GRADIENTS not in symptoms:
            return reasons.REACHES_A_BUFFER
        if not self._accepted:
            return reasons.NO_REPAIR_ALLOWED_THERE if self._permissions.anywhere else reasons.NO_REPAIR_ALLOWED
        other_hints = (hint for hint in self._hints.values() if hint not in self._offers)
        most_telling, *_ = [*self._last_refusal, *other_hints, reasons.REACHES_A_PARAMETER]
        return joined(most_telling, *self._offers)
