"""Say which rule each mend of a backward pass belongs to."""

from __future__ import annotations

from itertools import chain

from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.culprits import Birth, by_call
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.graph import NodeIndex
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import Discard, Mend, MendingPass
from gradguard.repair.mending.selection import only_takes_a_view
from gradguard.repair.plan import FLOAT_MASKS, MEND
from gradguard.repair.rule import Rules


def note_mends(run: Pass, mending: MendingPass) -> None:
    """Tell the pass's report what a mending pass has changed, and under which rule. Raises its error, if it had one."""
    if mending.error is not None:
        raise mending.error
    for node, mend in mending.mends.items():
        call = run.node_index.calls[node]
        run.report.note(MEND, call.site, "exact", mend.mask)
        run.report.entries.update(*(discard.unmoved.needs.entries for discard in mend.discards if discard.unmoved))
        if mending.took_a_float_mask:
            run.report.entries.add((FLOAT_MASKS, call.site))
        if mend.filled_by:
            rule = run.context.rules.named(mend.filled_by)
            run.report.note(rule.uses[0], call.site, rule.fidelity, mend.mask)
            run.mended[call] = Birth(mend.mask, rule.name)
        elif mend.absorbed_by:
            run.report.rules[call.site].add(mend.absorbed_by)
        elif run.trace and call not in run.mended:
            run.mended[call] = _birth_of(mend, run.node_index, run.trace, run.context.rules)


def note_absorbed(run: Pass, mending: MendingPass, backward_trace: BackwardTrace) -> None:
    """Report a NaN that ended at unmoved elements at the call where it was born."""
    if rule := next((mend.absorbed_by for mend in mending.mends.values() if mend.absorbed_by), None):
        for call, birth in by_call(run.node_index, backward_trace.born).items():
            if call.site in run.plan[MEND]:
                run.mended.setdefault(call, Birth(birth.mask, rule, excuses_constants=True))


def _birth_of(mend: Mend, node_index: NodeIndex, trace: ForwardTrace, rules: Rules) -> Birth:
    """Name what made the mended elements dead."""

    def covers(discard: Discard) -> bool:
        return discard.dead.numel() == mend.mask.numel() and bool(discard.dead.flatten()[mend.mask.flatten()].all())

    def met_a_bad_value(discard: Discard) -> bool:
        return discard.node in node_index.calls and trace.records[node_index.calls[discard.node]].has_bad_input

    # Dead elements stay dead through later selections, so of several that fit, the first is the one that did it.
    # If none covers the mend, guess: one that met a bad value, or else the last that is more than a view.
    ranked = chain(
        filter(covers, mend.discards),
        (discard for discard in mend.discards if met_a_bad_value(discard) and not only_takes_a_view(discard.node)),
        (discard for discard in reversed(mend.discards) if not only_takes_a_view(discard.node)),
        reversed(mend.discards),
    )
    discard = next(ranked, None)
    if discard and discard.unmoved:
        return Birth(mend.mask, discard.unmoved.rule, excuses_constants=True)
    by_selection = next(rule for rule in rules if MEND in rule.uses)
    return Birth(mend.mask, by_selection.name, node_index.site_of(discard.node) if discard else None)
