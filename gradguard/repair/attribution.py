"""Say which rule each mend of a backward pass belongs to."""

from __future__ import annotations

from itertools import chain

from gradguard.diagnosis.culprits import Birth, by_call
from gradguard.diagnosis.graph import Tape
from gradguard.diagnosis.survey import Survey
from gradguard.diagnosis.trace import Trace
from gradguard.repair.mending import Cause, Mend, MendingPass
from gradguard.repair.plan import MEND
from gradguard.repair.rules import RULES, rule_named
from gradguard.repair.rules.discarded import FLOAT_MASKS
from gradguard.repair.scene import Pass
from gradguard.repair.selection import only_takes_a_view


def note_mends(run: Pass, mending: MendingPass) -> None:
    if mending.error is not None:
        raise mending.error
    for node, mend in mending.mends.items():
        call = run.tape.calls[node]
        run.findings.note(MEND, call.site, "exact", mend.mask)
        run.findings.entries.update(*(cause.unmoved.needs.entries for cause in mend.causes if cause.unmoved))
        if mending.took_a_float_mask:
            run.findings.entries.add((FLOAT_MASKS, call.site))
        if mend.filled_by:
            rule = rule_named(mend.filled_by)
            run.findings.note(rule.uses[0], call.site, rule.fidelity, mend.mask)
            run.mended[call] = Birth(mend.mask, rule.name)
        elif mend.absorbed_by:
            run.findings.rules[call.site].add(mend.absorbed_by)
        elif run.trace and call not in run.mended:
            run.mended[call] = _birth_of(mend, run.tape, run.trace)


def note_absorbed(run: Pass, mending: MendingPass, survey: Survey) -> None:
    """A NaN that ended at unmoved elements is reported where it was born."""
    if rule := next((mend.absorbed_by for mend in mending.mends.values() if mend.absorbed_by), None):
        for call, birth in by_call(run.tape, survey.born).items():
            if call.site in run.plan[MEND]:
                run.mended.setdefault(call, Birth(birth.mask, rule, excuses_constants=True))


def _birth_of(mend: Mend, tape: Tape, trace: Trace) -> Birth:
    """Name what made the mended elements dead."""

    def covers(cause: Cause) -> bool:
        return cause.dead.numel() == mend.mask.numel() and bool(cause.dead.flatten()[mend.mask.flatten()].all())

    def met_a_bad_value(cause: Cause) -> bool:
        return cause.node in tape.calls and trace.records[tape.calls[cause.node]].has_bad_input

    # Dead elements stay dead through later selections, so of several that fit, the first is the one that did it.
    ranked = chain(
        filter(covers, mend.causes),
        (cause for cause in mend.causes if met_a_bad_value(cause) and not only_takes_a_view(cause.node)),
        (cause for cause in reversed(mend.causes) if not only_takes_a_view(cause.node)),
        reversed(mend.causes),
    )
    cause = next(ranked, None)
    if cause and cause.unmoved:
        return Birth(mend.mask, cause.unmoved.rule, excuses_constants=True)
    by_selection = next(rule for rule in RULES if MEND in rule.uses)
    return Birth(mend.mask, by_selection.name, tape.site_of(cause.node) if cause else None)
