"""After a traced replay: find the smallest functions whose widening can be proven."""

from __future__ import annotations

import torch

from gradguard.records.incident import GRADIENTS, LOSS, Site
from gradguard.records.reasons import Reason
from gradguard.repair.plan import MEND, Plan, Sites
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.wider.evidence import Callers
from gradguard.rules.wider.passes import RUN_IN, WATCH
from gradguard.rules.wider.proof import Proof, blind_spot_in, failed_sites_in, failures_in, name_of, overflows_in
from gradguard.rules.wider.scopes import whole_step

_SCOPES_TO_TRY = 3


def smallest_plan(search: SearchState, suspects: dict[Site, Callers], width: torch.dtype) -> Plan | None:
    chains = {chain for callers in suspects.values() for chain in callers}
    anchor = min((chain[0] for chain in chains if chain), key=str, default=next(iter(suspects)))
    proof = Proof(search, width, whole_step(anchor), Plan.of(WATCH, suspects))
    whole = _whole_step(search, proof)
    if whole is None or whole.symptoms:
        return None
    if refusal := search.why_too_large():
        search.refusals.append(refusal)
        search.tried.update(RUN_IN.values())  # a wider type yet would give the same
        return None
    proof.besides |= Plan.of(WATCH, failed_sites_in(whole) | {each.site for each in failures_in(whole)})
    if reference := proof.reference():
        for scopes in _candidates(chains, overflows_in(reference)):
            if proof.proven(reference, scopes):
                return proof.plan_for(scopes)
        if proof.proven(reference, proof.whole, whole):
            return proof.plan_for(proof.whole)
    blind_spot = blind_spot_in(reference) if reference else None
    objection = f"that could change {blind_spot}" if blind_spot else "there rounding decides its gradient"
    search.refusals.append(
        Reason(
            "blind_spot" if blind_spot else "rounding_decides",
            f"the step is finite in {name_of(width)}, but {objection}",
        )
    )
    return None


def _whole_step(search: SearchState, proof: Proof) -> Trial | None:
    """Without noise, which would move an operand off a true pole."""
    trial = proof.trial_of(proof.whole)
    if trial and LOSS in search.symptoms and trial.symptoms == (GRADIENTS,):
        # A NaN that is discarded can be mended only under a finite loss, so that has not been tried yet.
        mends = Plan.of(MEND, search.carriers) - search.plan
        proof.besides |= mends
        return proof.trial_of(proof.whole) if mends else None
    return trial


def _candidates(culprits: Callers, overflows: Callers) -> list[Sites]:
    """The calls' own functions, then their callers. The outermost is as good as the whole step."""
    chains = culprits | overflows
    if not culprits or not all(chains):
        return []
    levels = range(max(max(map(len, chains)) - 1, 1))
    found = dict.fromkeys(_scopes_at(level, chains) for level in levels)
    return list(found)[:_SCOPES_TO_TRY]


def _scopes_at(level: int, chains: Callers) -> Sites:
    """One that runs only inside another is left out."""
    chosen = {chain[min(level, len(chain) - 1)] for chain in chains}
    return frozenset(next(site for site in reversed(chain) if site in chosen) for chain in chains)
