"""Incidents and counts as plain text."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from gradguard.outputs.commands import replay_command
from gradguard.records.causes import advice_for, cause_named
from gradguard.records.incident import DAMAGE, EXCEPTION, LOSS, SPIKE, Culprit, Incident, is_a_non_finite_result
from gradguard.records.progress import OUTCOMES, Counts, ReplayCost

_SHOWN_SAMPLES = 8
_SHOWN_PLACES = 3
_RARE_OUTCOMES = ("rolled_back", "withheld")
"""The summary has a column for one of these only if it happened."""
_VERBS = {"halted": "halted at", "rolled_back": "rolled back at"}
_DID = {
    "repaired": "replayed the step with the op swapped; the swap stays, and proves itself again on each step it mends",
    "skipped": "rolled the step back and skipped it",
    "observed": "took the step as it was",
    "rolled_back": "restored a snapshot of the weights and the optimizer, and went on with the next batches",
    "halted": "rolled the step back and stopped; the weights are those of the last good step",
}
_PHRASE_FOR_SYMPTOMS = {
    (SPIKE,): "a spike",
    (EXCEPTION,): "a NaN that made the forward pass raise",
    (LOSS, EXCEPTION): "a non-finite value that made the step raise",
}

_Row = tuple[str, str]
"""A label, such as `where`, and its text. With an empty label it continues the row above."""


def describe(incident: Incident) -> str:
    """What happened, where, why, what the guard did, and how to fix the source."""
    label = f" ({incident.fidelity})" if incident.fidelity else ""
    verb = _VERBS.get(incident.action, incident.action)
    rank = f", on rank {incident.rank}" if incident.rank else ""
    rows = [*_diagnosis_rows(incident), ("did", _what_the_guard_did(incident)), *_cure(incident)]
    if incident.reproducer:
        rows.append(("again", replay_command(incident.reproducer, cwd=Path.cwd())))
    return f"GradGuard {verb} step {incident.step}{label}: {_what_was_wrong(incident)}{rank}\n{_table(rows)}"


def frequent_replays(cost: ReplayCost) -> str:
    """What repairing this fault again and again costs, and the change to the source that ends that."""
    incident = cost.incident
    price = f"each such step runs {cost.replays} more times to prove its repair, which takes {cost.seconds:.2g} s"
    headline = f"GradGuard repaired {cost.steps} of the last {cost.out_of} steps by replay, for {place_of(incident)}"
    return f"{headline}\n{_table([('cost', price), *_cure(incident)])}"


def _cure(incident: Incident) -> list[_Row]:
    """The advice, and below it the rewritten source if there is any."""
    rewrite = incident.fix.rewrite.splitlines() if incident.fix else []
    return [("fix", advice_for(incident)), *(("", f"  {line}") for line in rewrite)]


def diagnosis(incident: Incident) -> str:
    """Where and why, without what the guard did."""
    return _table(_diagnosis_rows(incident))


def place_of(incident: Incident) -> str:
    """An incident's place, short and fit to print."""
    return printable(_shortened(incident.place))


def _diagnosis_rows(incident: Incident) -> list[_Row]:
    culprits = incident.culprits
    inputs = [("input", _input(culprit)) for culprit in culprits if culprit.phase == "input"][:_SHOWN_PLACES]
    details = [("" if index else "cause", line) for index, line in enumerate(_details(incident))]
    ops = [culprit for culprit in culprits if culprit.phase != "input"]
    has_samples = all(culprit.rows_are_samples is not False for culprit in culprits)
    return [*details, *inputs, *_where(ops), *_what(ops, has_samples), ("why", incident.reason)]


def _details(incident: Incident) -> list[str]:
    """What the cause has to add, or else which mask or selection was empty."""
    emptiness = [culprit.emptiness for culprit in incident.culprits if culprit.emptiness]
    return cause_named(incident.cause).details(incident) or emptiness[:1]


def _table(rows: list[_Row]) -> str:
    return "\n".join(f"  {name:<6}{printable(text)}" for name, text in rows)


def _what_was_wrong(incident: Incident) -> str:
    """The end of the headline: the symptoms, and what gave them if the cause is known."""
    if incident.symptoms == (EXCEPTION,) and not incident.culprits:  # then no NaN is known to be behind it
        return "an exception"
    symptoms = _phrase_for(incident.symptoms)
    lead = cause_named(incident.cause).lead(incident)
    return printable(f"{lead} gave {symptoms}" if lead else symptoms)


def _phrase_for(symptoms: tuple[str, ...]) -> str:
    if symptoms in _PHRASE_FOR_SYMPTOMS:
        return _PHRASE_FOR_SYMPTOMS[symptoms]
    if any(symptom in DAMAGE or is_a_non_finite_result(symptom) for symptom in symptoms):
        return f"non-finite {_listed(symptoms)}"
    return _listed(symptoms)


def _what_the_guard_did(incident: Incident) -> str:
    if incident.action == "repaired":
        return _how_it_was_repaired(incident)
    if incident.renewed_budget:
        return "skipped the step, kept the weights and renewed the skip budget, which counts as one rollback"
    if incident.left_bad_weights:
        return f"stopped; {_how_to_go_on(incident)}"
    if incident.action == "halted":
        if incident.cause == "divergence" or set(DAMAGE) & set(incident.symptoms):
            return "stopped; the weights are those of the snapshot"
        if incident.symptoms == (LOSS, EXCEPTION):
            return "let the exception through"
    return _DID[incident.action]


def _how_it_was_repaired(incident: Incident) -> str:
    if incident.dropped_samples:
        count = len(incident.dropped_samples)
        return f"took the step of the batch without {count:,} bad {_plural('sample', count)}"
    if not incident.culprits and not incident.replays:
        return "put those buffers back as the last step left them, and took the step"
    if not incident.culprits:
        return "took the step with the replay's gradient; nothing was swapped"
    if any(culprit.widened for culprit in incident.culprits):
        return "replayed the step in a wider type; later steps run as written, and are replayed if they fail too"
    if any(culprit.rule == "empty" for culprit in incident.culprits):
        return "replayed the step with 0 for that mean; later steps run as written, and are replayed if they fail too"
    if not incident.replays:
        return "mended it inside the backward pass; the swap stays, and proves itself again on each step it mends"
    return _DID["repaired"]


def _how_to_go_on(incident: Incident) -> str:
    """What the user can do after a halt that has left bad weights."""
    if incident.cause != "divergence":
        return "no skip can undo this, so resume from a checkpoint, or add `rollback` to the policy's `actions`"
    if incident.checkpoint:
        path = _shortened(incident.checkpoint)
        return f"the weights have diverged, so resume from {path}, the last checkpoint from before the onset"
    return f"the weights have diverged, so start again, or resume from a checkpoint from before step {incident.onset}"


def halt_message(incident: Incident) -> str:
    """The text of `TrainingHalted`: the report, and where in the policy to change when training halts."""
    if incident.symptoms == (LOSS, EXCEPTION):  # the step's own doing
        return describe(incident)
    more = "the policy's `actions` and `skip` keys say when training halts"
    return f"{describe(incident)}\n{_table([('note', more)])}"


def summary(counts: Counts) -> str:
    """The table of steps by site."""
    outcomes = [name for name in OUTCOMES if name not in _RARE_OUTCOMES or counts.totals[name]]
    rows = [["site", *(name.replace("_", " ") for name in outcomes)]]
    for place, steps in sorted(counts.by_place.items(), key=lambda item: -item[1].total()):
        # The first outcome is `clean`, and a clean step has no site.
        rows.append([printable(_shortened(place)), "", *(str(steps[name]) for name in outcomes[1:])])
    rows.append(["all steps", *(str(counts.totals[name]) for name in outcomes)])
    width = max(len(row[0]) for row in rows)
    lines = [f"  {row[0]:<{width}}" + "".join(f" {cell:>9}" for cell in row[1:]) for row in rows]
    return "\n".join([f"GradGuard: {counts.totals.total():,} steps", *lines])


def _where(ops: list[Culprit]) -> list[_Row]:
    """The first op's place, source and outermost caller, and the places of the others."""
    if not ops:
        return []
    root = ops[0]
    module = f" in {root.module}" if root.module else ""
    rows = [("where", f"{_shortened(root.place)}{module}, {root.phase} pass")]
    if root.expression:
        rows.append(("", f"  {root.expression}"))
    if len(root.stack) > 1:
        outer = root.stack[-1]
        rows.append(("", f"called from {_shortened(outer.file)}:{outer.line}: {outer.source}"))
    others = list(dict.fromkeys(_shortened(op.place) for op in ops if op.place != root.place))
    if others:
        rows.append(("also", _listed(others)))
    return rows


def _what(ops: list[Culprit], has_samples: bool) -> list[_Row]:
    """The first op's bad elements and operands, and what discarded or replaced its result."""
    if not ops:
        return []
    root = ops[0]
    facts = [_spread(root, has_samples)] if root.count else []
    if root.operands:
        facts.append(f"operands {', '.join(root.operands)}")
    if discarder := next((op.discarded_by for op in ops if op.discarded_by), None):
        facts.append(f"discarded by {_shortened(str(discarder))}")
    if root.replacement:
        facts.append(f"replaced by {root.replacement}")
    return [("what", "; ".join(facts))] if facts else []


def _input(culprit: Culprit) -> str:
    """Which input was bad, and where in it and in the dataset."""
    text = f"{culprit.input or 'the batch'}: {_spread(culprit, culprit.rows_are_samples is not False)}"
    if culprit.bad_column is not None:
        text += f", all in column {culprit.bad_column}"
    if indices := culprit.dataset_indices:
        text += f"; dataset {'indices' if len(indices) > 1 else 'index'} {_numbers(indices)}"
    return text


def _spread(culprit: Culprit, has_samples: bool) -> str:
    """How many elements are bad, and in which samples or rows."""
    text = f"{culprit.count:,} of {math.prod(culprit.shape):,} elements"
    if culprit.samples:
        noun = _plural("sample" if has_samples else "row", len(culprit.samples))
        text += f", in {noun} {_numbers(culprit.samples)}"
    if culprit.microbatch:
        text += f" of microbatch {culprit.microbatch}"
    return text


def _plural(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun


def _numbers(numbers: tuple[int, ...]) -> str:
    """The first few, and an ellipsis for the rest."""
    shown = ", ".join(map(str, numbers[:_SHOWN_SAMPLES]))
    return f"{shown}, ..." if len(numbers) > _SHOWN_SAMPLES else shown


def _listed(items: tuple[str, ...] | list[str]) -> str:
    """The first few, and how many more there are."""
    shown = ", ".join(items[:_SHOWN_PLACES])
    rest = len(items) - _SHOWN_PLACES
    return f"{shown} and {rest} more" if rest > 0 else shown


def _shortened(text: str) -> str:
    """The text with its paths made relative to the working directory, or to site-packages."""
    text = re.sub(r"(?<!\S)\S*[/\\]site-packages[/\\]", "", text)
    return re.sub(rf"(?<!\S){re.escape(os.path.join(os.getcwd(), ''))}", "", text)


def printable(text: str) -> str:
    """Escape what could move the cursor or start a line. Source lines and batch keys are the user's text."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
