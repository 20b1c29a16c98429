"""After a traced replay: find the smallest functions whose widening can be proven."""

from __future__ import annotations

import torch

from gradguard.records.incident import GRADIENTS, LOSS, Site
from gradguard.repair.plan import MEND, Plan, Sites
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.wider import refusals
from gradguard.rules.wider.evidence import Callers
from gradguard.rules.wider.proof import Proof, blind_spot_in, failed_sites_in, failures_in, name_of, overflows_in
from gradguard.rules.wider.scopes import whole_step
from gradguard.rules.wider.uses import RUN_IN, WATCH

_SCOPES_TO_TRY = 3


def smallest_plan(search: SearchState, suspects: dict[Site, Callers], width: torch.dtype) -> Plan | None:
    """The plan that widens the least and is proven. None if there is none in this width. A collective."""
    chains = {chain for callers in suspects.values() for chain in callers}
    anchor = min((chain[0] for chain in chains if chain), key=str, default=next(iter(suspects)))
    proof = Proof(search, width, whole_step(anchor), Plan.of(WATCH, suspects))

    # If the whole step is not finite in this width, no part of it is worth a trial.
    whole = _try_the_whole_step(search, proof)
    if whole is None or whole.symptoms:
        return None
    if refusal := search.why_too_large():
        search.refusals.append(refusal)
        search.tried.update(RUN_IN.values())  # a wider type yet would give the same
        return None

    proof.besides |= Plan.of(WATCH, failed_sites_in(whole) | {failure.site for failure in failures_in(whole)})
    if reference := proof.reference():
        for scopes in _candidates(chains, overflows_in(reference)):
            if proof.proven(reference, scopes):
                return proof.plan_for(scopes)
        if proof.proven(reference, proof.whole, whole):
            return proof.plan_for(proof.whole)

    blind_spot = blind_spot_in(reference) if reference else None
    refusal = blind_spot or refusals.ROUNDING_DECIDES
    search.refusals.append(refusal.format(width=name_of(width)))
    return None


def _try_the_whole_step(search: SearchState, proof: Proof) -> Trial | None:
    """Replay the whole step wide, but without noise, which would move an operand off a true pole."""
    trial = proof.trial_of(proof.whole)
    if trial and LOSS in search.symptoms and trial.symptoms == (GRADIENTS,):
        # A NaN that is discarded can be mended only under a finite loss, so that has not been tried yet.
        mends = Plan.of(MEND, search.carriers) - search.plan
        proof.besides |= mends
        return proof.trial_of(proof.whole) if mends else None
    return trial


def _candidates(culprits: Callers, overflows: Callers) -> list[Sites]:
    """The scopes to try: the calls' own functions, then their callers. The outermost is as good as the whole step."""
    chains = culprits | overflows
    if not culprits or not all(chains):
        return []
    depth = max(map(len, chains))
    levels = range(max(depth - 1, 1))
    found = dict.fromkeys(_scopes_at(level, chains) for level in levels)
    return list(found)[:_SCOPES_TO_TRY]


def _scopes_at(level: int, chains: Callers) -> Sites:
    """The functions so many levels out from each call. One that runs only inside another is left out."""
    chosen = {chain[min(level, len(chain) - 1)] for chain in chains}
    return frozenset(next(site for site in reversed(chain) if site in chosen) for chain in chains)
