"""A later step that fails where an earlier one did: prove the remembered functions anew, with no traced replay."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradguard.records.incident import GRADIENTS, LOSS, Site
from gradguard.repair.plan import NOTHING, Plan, Sites
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.wider.evidence import Ranges
from gradguard.rules.wider.proof import Proof, failed_sites_in, failures_in, overflows_in
from gradguard.rules.wider.scopes import WHOLE_STEP, whole_step
from gradguard.rules.wider.uses import RUN_IN, SURVEY, WATCH


def recalled(search: SearchState, remembered: Plan) -> Plan:
    """The plan of those remembered functions that are proven on this step. A collective.

    `NOTHING` if the proof fails, or if the step also fails at a site that no incident has reported.
    """
    reported = remembered[WATCH]
    if not reported or not {LOSS, GRADIENTS}.intersection(search.symptoms):
        return NOTHING
    bad_slopes = _bad_slopes(search, reported)
    if not bad_slopes <= reported:
        return NOTHING

    for width, use in RUN_IN.items():
        known = remembered[use]
        if not known:
            continue
        wholes = [site for site in known if site.op == WHOLE_STEP]
        whole = min(wholes, key=str, default=whole_step(min(known, key=str)))
        proof = Proof(search, width, whole, Plan.of(WATCH, reported))
        experience = search.context.memory.setdefault(use, _Experience())
        if found := _proven(search, proof, known, experience):
            scopes, trial = found
            return proof.plan_for(scopes) if _fails_only_at(reported, trial, bad_slopes) else NOTHING
    return NOTHING


def _fails_only_at(reported: Sites, trial: Trial, bad_slopes: set[Site | None]) -> bool:
    """Whether the step as written has a culprit, and none that is new or that the policy keeps from a repair."""
    culprits = {failure.site if failure.is_permitted else None for failure in failures_in(trial)} | bad_slopes
    return bool(culprits) and (culprits | failed_sites_in(trial)) <= reported


@dataclass
class _Experience:
    """What to try first in one width."""

    needs_twins: bool = False
    """Whether a reference without them has been tried in vain."""
    scopes: dict[frozenset[Site], Sites] = field(default_factory=dict)
    """Those that were last proven, by the sites that failed."""


def _proven(search: SearchState, proof: Proof, known: Sites, experience: _Experience) -> tuple[Sites, Trial] | None:
    """The first known scopes that are proven, and their trial.

    That trial is the latest, so the engine holds it to the bound.
    """
    if len(known) == 1 and not experience.needs_twins:  # with one candidate, the reference need not say what failed
        reference = proof.reference(spares_twins=True)
        if reference is None:
            return None
        if trial := proof.proven(reference, known):
            return known, trial
        experience.needs_twins = True

    reference = proof.reference()
    if reference is None:
        return None
    failed = frozenset(failure.site for failure in failures_in(reference))
    functions = frozenset(site for site in known if site.op != WHOLE_STEP)
    candidates = [
        experience.scopes.get(failed),
        *_around_the_faults(reference, functions),
        functions,
        known & proof.whole,
    ]
    for scopes in dict.fromkeys(filter(None, candidates)):
        if trial := proof.proven(reference, scopes):
            experience.scopes[failed] = scopes
            return scopes, trial
    return None


def _bad_slopes(search: SearchState, reported: Sites) -> set[Site | None]:
    """Where backward fails as written. That takes a replay, which the engine needs for a finite loss in any case."""
    is_one_batch = not search.context.has_peers and len(search.batches) <= 1
    if is_one_batch and LOSS in search.symptoms:
        return set()
    trial = search.try_out(Plan.of(SURVEY, reported))
    return {site for report in trial.reports for site in report.notes_of(Ranges).bad_slopes}


def _around_the_faults(reference: Trial, functions: Sites) -> list[Sites]:
    """Of these functions, the innermost around each fault, then the outermost. A swap then counts only where needed."""
    chains = {failure.chain for failure in failures_in(reference)} | overflows_in(reference)
    around = [[site for site in chain if site in functions] for chain in chains]
    innermost = frozenset(sites[0] for sites in around if sites)
    outermost = frozenset(sites[-1] for sites in around if sites)
    return [innermost, outermost]
