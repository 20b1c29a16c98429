"""The rule Wider: the step is finite in a wider type, and rounding does not decide its answer.

`repair/wide/proof.py` has the proof, which is the same on every step, and the rest of `repair/wide/` has the means.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

import torch

from gradguard.diagnosis.culprits import culprit_at
from gradguard.records.incident import LOSS, Culprit, Site
from gradguard.records.reasons import Reason
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.double import has_double
from gradguard.repair.plan import NOTHING, Plan
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.immaterial.rule import Immaterial
from gradguard.rules.wider.evidence import Callers, Ranges
from gradguard.rules.wider.passes import FAILED, RUN_IN, SURVEY, WATCH, SurveyPass, WidePass
from gradguard.rules.wider.proof import name_of
from gradguard.rules.wider.recall import recalled
from gradguard.rules.wider.scopes import WHOLE_STEP
from gradguard.rules.wider.search import smallest_plan

_STABLE_FORMS = {
    "det": "`slogdet`",
    "sigmoid|expit": "`logsigmoid`",
    "softmax": "`log_softmax`",
    "prod|cumprod": "a sum of logarithms, and `logsumexp` to add such terms",
    "exp": "`logsumexp`, `log_softmax` or `softplus`",
}
_NO_DOUBLE = Reason(
    "no_float64", "float64 might have the range or the precision for it, but this device has no float64"
)
_SHARDED = Reason(
    "not_widened_under_fsdp", "a wider type might have the range or the precision for it, but none is tried under FSDP"
)


class Wider(Rule):
    name = "wider"
    fidelity = "exact"
    uses = (*RUN_IN.values(), WATCH)
    cause = "range"
    keeps_loss = keeps_gradient = False
    exceeds_the_range = True

    def propose(self, search: SearchState) -> Plan:
        suspects = _suspects(search)
        if not suspects:
            return NOTHING
        for width in _widths(search):
            if search.context.is_sharded:
                search.refusals.insert(0, _SHARDED)  # any other rule's refusal says more
                break
            if RUN_IN[width] in search.tried:
                continue
            search.tried.add(RUN_IN[width])
            devices = {each.device for each in search.context.model.parameters()}
            if width is torch.float64 and not all(search.gather(all(map(has_double, devices)))):
                search.refusals.append(_NO_DOUBLE)
            elif (plan := smallest_plan(search, suspects, width)) is not None:
                return plan
        return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        return NOTHING if search.context.is_sharded else recalled(search, remembered)

    def apply(self, run: Pass) -> Hooks | None:
        if run.plan[SURVEY]:
            return SurveyPass(run)
        return WidePass(run, self.name) if run.trace or any(run.plan[use] for use in RUN_IN.values()) else None

    def explain(self) -> str:
        return "only the number type failed: in a wider one the step is finite, and rounding does not decide it"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        own = [each for each in culprits if each.rule == self.name]
        places = " and ".join(dict.fromkeys(str(each.widened) for each in own))
        cast = f"compute {places}" + ", outside any autocast" * places.endswith("float32")
        text = " ".join(f"{each.op} {each.expression}" for each in own)
        forms = (form for ops, form in _STABLE_FORMS.items() if re.search(rf"(?<![a-z])({ops})\b", text))
        is_in_log_space = re.search(r"\blog(1p|2|10)?\b", text) or own[0].op == "exp"
        form = next(forms, None) if is_in_log_space else None
        return f"{cast}; or use a stable form: {form}" if form else cast

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        own = [each for each in culprits if each.phase != "input" and each.site in used[WATCH]]
        unseen = used[FAILED] - {each.site for each in culprits} if own else ()
        own += [culprit_at(site) for site in sorted(unseen, key=astuple)]
        return [replace(each, rule=self.name, widened=_place_to_cast(each, used)) for each in own]


def _suspects(search: SearchState) -> dict[Site, Callers]:
    """The calls that a wider type might cure. None, if the evidence already says that the step would still fail."""
    found: dict[Site, Callers] = {}
    for findings in search.reports:
        ranges, ops = findings.notes_of(Ranges), [each for each in findings.unmended if each.phase != "input"]
        if ranges.nan_inputs.intersection(each.input for each in findings.unmended):
            return {}
        if any(Wider.fidelity not in search.context.permissions.of(each) for each in ops):
            return {}
        sites = [each.site for each in ops if each.site in ranges.suspect or each.site not in ranges.settled]
        own = {site: ranges.suspect.get(site) or ranges.callers.get(site) or {()} for site in sites}
        if ops and not own and ranges.suspect:  # an overflow beside a written infinity is blamed on that
            own = {ops[0].site: set(), **ranges.suspect}
        for site, callers in own.items():
            found[site] = found.get(site, set()) | callers
    return found


def _widths(search: SearchState) -> Iterator[torch.dtype]:
    """Half precision puts operands on poles by itself. In float32, a pole is first taken for a true one."""
    narrowest = min((size for each in search.reports for size in each.notes_of(Ranges).sizes), default=8)
    accepted = search.context.permissions.anywhere
    if narrowest < torch.float32.itemsize:
        yield torch.float32
    # A rule that is only approximate would be tried together with Immaterial, and leave no turn after it.
    can_wait = Immaterial.fidelity in accepted and "approximate" not in accepted and LOSS not in search.symptoms
    if narrowest < torch.float64.itemsize and not (can_wait and Immaterial().propose(search) - search.plan):
        yield torch.float64


def _place_to_cast(culprit: Culprit, used: Plan) -> str:
    """Other scopes may be in use for other faults, so those around the culprit come first."""

    def is_around(site: Site) -> bool:
        lines = (each.line for each in culprit.stack if each.file == site.file)
        return site.op == WHOLE_STEP or any(site.line <= line <= site.end_line for line in lines)

    scopes = [(site, width) for width, use in RUN_IN.items() for site in used[use]]
    site, width = max(
        scopes, key=lambda s: (is_around(s[0]), s[1].itemsize, s[0].op == WHOLE_STEP, s[0].line, str(s[0]))
    )
    name = site.op if site.op == WHOLE_STEP else f"`{site.op.rpartition('<locals>.')[2]}` (line {site.line})"
    return f"{name} in {name_of(width)}"
