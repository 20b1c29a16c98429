"""The rule Wider: whether to try a wider type and which, and what to tell the user of a repair."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

import torch

from gradguard.diagnosis.culprits import culprit_at
from gradguard.records.incident import LOSS, Culprit, Site
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.double import has_double
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.immaterial.rule import Immaterial
from gradguard.rules.wider import refusals
from gradguard.rules.wider.evidence import Callers, Ranges
from gradguard.rules.wider.passes import SurveyPass, WidePass
from gradguard.rules.wider.proof import name_of
from gradguard.rules.wider.recall import recalled
from gradguard.rules.wider.scopes import WHOLE_STEP, Scope
from gradguard.rules.wider.search import smallest_plan
from gradguard.rules.wider.uses import FAILED, RUN_IN, SURVEY, WATCH

_STABLE_FORMS = {
    "det": "`slogdet`",
    "sigmoid|expit": "`logsigmoid`",
    "softmax": "`log_softmax`",
    "prod|cumprod": "a sum of logarithms, and `logsumexp` to add such terms",
    "exp": "`logsumexp`, `log_softmax` or `softplus`",
}
"""What to advise, by a pattern for the ops that failed. The first match counts."""


class Wider(Rule):
    """Replays the step with the functions that left their type's range in float32 or float64."""

    name = "wider"
    fidelity = "exact"
    uses = (*RUN_IN.values(), WATCH)
    cause = "range"
    keeps_loss = False
    keeps_gradient = False
    exceeds_the_range = True

    def propose(self, search: SearchState) -> Plan:
        suspects = _suspects(search)
        if not suspects:
            return NOTHING
        if _may_read_stale_weights(search):
            search.refusals.insert(0, refusals.STALE_WEIGHTS)  # any other rule's refusal says more
            return NOTHING
        for width in _widths(search):
            if search.context.is_sharded:
                search.refusals.insert(0, refusals.SHARDED)  # any other rule's refusal says more
                break
            if RUN_IN[width] in search.tried:
                continue
            search.tried.add(RUN_IN[width])
            if width is torch.float64 and not _all_ranks_have_double(search):
                search.refusals.append(refusals.NO_DOUBLE)
            elif (plan := smallest_plan(search, suspects, width)) is not None:
                return plan
        return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        return NOTHING if search.context.is_sharded or _may_read_stale_weights(search) else recalled(search, remembered)

    def apply(self, run: Pass) -> Hooks | None:
        if run.plan[SURVEY]:
            return SurveyPass(run)
        if run.trace or any(run.plan[use] for use in RUN_IN.values()):
            return WidePass(run, self.name)
        return None

    def explain(self) -> str:
        return "only the number type failed: in a wider one the step is finite, and rounding does not decide it"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        own = [culprit for culprit in culprits if culprit.rule == self.name]
        places = " and ".join(dict.fromkeys(str(culprit.widened) for culprit in own))
        advice = f"compute {places}"
        if places.endswith("float32"):  # which autocast would narrow again
            advice += ", outside any autocast"
        if form := _stable_form_for(own):
            advice += f"; or use a stable form: {form}"
        return advice

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        own = [culprit for culprit in culprits if culprit.phase != "input" and culprit.site in used[WATCH]]
        if own:  # one failure can hide another from the trace, and a fix of the source must cover both
            unseen = used[FAILED] - {culprit.site for culprit in culprits}
            own += [culprit_at(site) for site in sorted(unseen, key=astuple)]
        return [replace(culprit, rule=self.name, widened=_place_to_cast(culprit, used)) for culprit in own]


def _may_read_stale_weights(search: SearchState) -> bool:
    """Whether the optimizer steps inside an autocast block, whose copies of the weights may be from earlier steps.

    A wide pass reads the weights themselves, and would then differentiate another model than the step as written.
    """
    devices = {weight.device.type for weight in search.context.model.parameters()}
    return torch.is_autocast_cache_enabled() and any(
        torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) for device in devices
    )


def _suspects(search: SearchState) -> dict[Site, Callers]:
    """The calls that a wider type might cure. Empty if the evidence already says that the step would still fail."""
    found: dict[Site, Callers] = {}
    for report in search.reports:
        ranges = report.notes_of(Ranges)
        ops = [culprit for culprit in report.unmended if culprit.phase != "input"]
        if ranges.nan_inputs.intersection(culprit.input for culprit in report.unmended):
            return {}
        if any(Wider.fidelity not in search.context.permissions.of(op) for op in ops):
            return {}
        for site, callers in _suspects_among(ops, ranges).items():
            found[site] = found.get(site, set()) | callers
    return found


def _suspects_among(ops: list[Culprit], ranges: Ranges) -> dict[Site, Callers]:
    """The suspects of one pass, each with the ways in which it was reached."""
    sites = [op.site for op in ops if op.site in ranges.suspect or op.site not in ranges.settled]
    if ops and not sites and ranges.suspect:  # an overflow beside a written infinity is blamed on that
        return {ops[0].site: set(), **ranges.suspect}
    return {site: ranges.suspect.get(site) or ranges.callers.get(site) or {()} for site in sites}


def _widths(search: SearchState) -> Iterator[torch.dtype]:
    """The types to try, the narrower first.

    Half precision puts operands on poles by itself. In float32, a pole is first taken for a true one, so float64 waits
    until Immaterial has had its turn.
    """
    narrowest = min((size for report in search.reports for size in report.notes_of(Ranges).sizes), default=8)
    accepted = search.context.permissions.anywhere
    if narrowest < torch.float32.itemsize:
        yield torch.float32
    # A rule that is only approximate would be tried together with Immaterial, and leave no turn after it.
    can_wait = Immaterial.fidelity in accepted and "approximate" not in accepted and LOSS not in search.symptoms
    if narrowest < torch.float64.itemsize:
        waits_for_immaterial = can_wait and bool(Immaterial().propose(search) - search.plan)
        if not waits_for_immaterial:
            yield torch.float64


def _all_ranks_have_double(search: SearchState) -> bool:
    """Whether each device that holds a weight has float64. A collective."""
    devices = {parameter.device for parameter in search.context.model.parameters()}
    return all(search.gather(all(map(has_double, devices))))


def _stable_form_for(culprits: list[Culprit]) -> str | None:
    """A function that stays in range, for a formula that takes a logarithm or begins with `exp`."""
    text = " ".join(f"{culprit.op} {culprit.expression}" for culprit in culprits)
    is_in_log_space = re.search(r"\blog(1p|2|10)?\b", text) or culprits[0].op == "exp"
    if not is_in_log_space:
        return None
    forms = (form for ops, form in _STABLE_FORMS.items() if re.search(rf"(?<![a-z])({ops})\b", text))
    return next(forms, None)


def _place_to_cast(culprit: Culprit, used: Plan) -> str:
    """Name the function that was widened for a culprit, and its type.

    Other scopes may be in use for other faults, so those around the culprit come first.
    """

    def is_around(site: Site) -> bool:
        lines = (frame.line for frame in culprit.stack if frame.file == site.file)
        return site.op == WHOLE_STEP or any(site.line <= line <= site.end_line for line in lines)

    def preference(scope: Scope) -> tuple[bool, int, bool, int, str]:
        site, width = scope
        return is_around(site), width.itemsize, site.op == WHOLE_STEP, site.line, str(site)

    scopes = [(site, width) for width, use in RUN_IN.items() for site in used[use]]
    site, width = max(scopes, key=preference)
    if site.op == WHOLE_STEP:
        return f"{WHOLE_STEP} in {name_of(width)}"
    function = site.op.rpartition("<locals>.")[2]
    return f"`{function}` (line {site.line}) in {name_of(width)}"
