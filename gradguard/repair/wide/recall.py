"""A later step that fails where an earlier one did: prove the remembered functions anew, with no traced replay."""

from __future__ import annotations

from gradguard.incident import GRADIENTS, LOSS, Site
from gradguard.repair.plan import NOTHING, Plan, Sites
from gradguard.repair.rule import Inquiry, Trial
from gradguard.repair.wide.passes import RUN_IN, SURVEY, WATCH
from gradguard.repair.wide.proof import Proof, failures_in, overflows_in
from gradguard.repair.wide.scopes import WHOLE_STEP, whole_step


def recalled(inquiry: Inquiry, remembered: Plan) -> Plan:
    """`NOTHING` if the proof fails, or if the step also fails at a site that no incident has reported."""
    reported = remembered[WATCH]
    if not reported or not {LOSS, GRADIENTS}.intersection(inquiry.symptoms):
        return NOTHING
    bad_slopes = _bad_slopes(inquiry, reported)
    if not bad_slopes <= reported:
        return NOTHING
    for width, use in RUN_IN.items():
        if not (known := remembered[use]):
            continue
        wholes = sorted((site for site in known if site.op == WHOLE_STEP), key=str)
        whole = wholes[0] if wholes else whole_step(min(known, key=str))
        proof = Proof(inquiry, width, whole, Plan.of(WATCH, reported))
        if (reference := proof.reference()) is None:
            continue
        culprits = {each.site if each.is_permitted else None for each in failures_in(reference)} | bad_slopes
        if not culprits or not culprits <= reported or inquiry.why_too_large():
            return NOTHING
        candidates = _candidates(reference, known.difference(wholes)) + [proof.whole] * bool(wholes)
        key = use, frozenset(culprits)
        candidates.sort(key=lambda scopes: scopes != inquiry.scene.memory.get(key))
        for scopes in candidates:
            if proof.holds(reference, scopes):
                inquiry.scene.memory[key] = scopes
                return proof.plan_for(scopes)
    return NOTHING


def _bad_slopes(inquiry: Inquiry, reported: Sites) -> set[Site | None]:
    """Where backward fails as written. That takes a replay, which the engine needs for a finite loss in any case."""
    is_one_batch = not inquiry.scene.has_peers and len(inquiry.batches) <= 1
    if is_one_batch and LOSS in inquiry.symptoms:
        return set()
    trial = inquiry.try_out(Plan.of(SURVEY, reported))
    return {site for each in trial.findings for site in each.ranges.bad_slopes}


def _candidates(reference: Trial, functions: Sites) -> list[Sites]:
    """First the innermost around this step's faults, so that a swap is counted only where it is needed."""
    chains = {each.chain for each in failures_in(reference)} | overflows_in(reference)
    around = [[site for site in chain if site in functions] for chain in chains]
    innermost = frozenset(sites[0] for sites in around if sites)
    outermost = frozenset(sites[-1] for sites in around if sites)
    return [each for each in dict.fromkeys([innermost, outermost, functions]) if each]
