"""The proof that widening some functions gives a step's true gradient.

The reference is the whole step in the wider type, with each result moved by noise the size of its rounding. A plan is
proven if it holds every overflow that the reference met, and gives the reference's loss and gradient. Then neither the
wider type's rounding nor what stays as written decides the answer.
"""

from __future__ import annotations

import torch

from gradguard.records.incident import Site
from gradguard.records.reasons import Reason
from gradguard.repair.plan import Plan, Sites
from gradguard.repair.rule import SearchState, Trial
from gradguard.rules.wider.evidence import Callers, Failure, Ranges
from gradguard.rules.wider.scopes import WHOLE_STEP
from gradguard.rules.wider.uses import REFERENCE, RUN_IN, SPARE_TWINS

_LEAST_SHARE = 5e-4
"""A trial may always differ from the reference by this share."""
_MOST_SHARE_FOR_NOISE = 1e-2
"""And by no more than this one if the whole step is wide."""


class Proof:
    """Runs and compares the trials for one step and one width. They are collectives."""

    def __init__(self, search: SearchState, width: torch.dtype, whole: Site, besides: Plan) -> None:
        """Prepare the trials. None runs yet.

        Args:
            whole: The scope that stands for the whole step.
            besides: What each trial's plan has beside its scopes.
        """
        self._search_state = search
        self._width = width
        self.whole = frozenset({whole})
        self.besides = besides

    def plan_for(self, scopes: Sites) -> Plan:
        return Plan.of(RUN_IN[self._width], scopes) | self.besides

    def trial_of(self, scopes: Sites) -> Trial | None:
        """Replay the step with these scopes wide. None if it raised."""
        return self._try(self.plan_for(scopes))

    def reference(self, spares_twins: bool = False) -> Trial | None:
        """Replay the whole step wide and with noise. None unless it is finite."""
        marks = Plan.of(REFERENCE, self.whole) | Plan.of(SPARE_TWINS, self.whole if spares_twins else ())
        trial = self._try(self.plan_for(self.whole) | marks)
        return None if trial is None or trial.symptoms else trial

    def proven(self, reference: Trial, scopes: Sites, trial: Trial | None = None) -> Trial | None:
        """Hold these scopes to the reference. Returns their trial, which is run unless it is given, or None."""
        if blind_spot_in(reference):
            return None
        is_whole = any(site.op == WHOLE_STEP for site in scopes)
        # Outside the scopes, a `tanh` or a clamp could swallow an overflow, and spoil too little to show in a match.
        if not is_whole and any(scopes.isdisjoint(chain) for chain in overflows_in(reference)):
            return None
        trial = trial or self.trial_of(scopes)
        if trial is None or trial.symptoms:
            return None
        # What stays narrow rounds as it always has, and may differ from the reference by that much.
        epsilon = max(report.epsilon for report in trial.reports)
        share = max(epsilon**0.5, _LEAST_SHARE)
        tolerance = min(share, _MOST_SHARE_FOR_NOISE) if is_whole else share
        return trial if self._search_state.match(reference, trial, tolerance) else None

    def _try(self, plan: Plan) -> Trial | None:
        try:
            return self._search_state.try_out(plan)
        except (RuntimeError, TypeError, ValueError):
            # Memory ran out, or code that the guard cannot see into met two types. Other rules still get their turn.
            if self._search_state.context.has_peers:
                raise
            return None


# A trial's evidence, from all batches and ranks. `Ranges` says what each part means.


def blind_spot_in(reference: Trial) -> Reason | None:
    return next(filter(None, (report.notes_of(Ranges).blind_spot for report in reference.reports)), None)


def overflows_in(reference: Trial) -> Callers:
    return {chain for report in reference.reports for chain in report.notes_of(Ranges).overflows}


def failures_in(trial: Trial) -> set[Failure]:
    return {failure for report in trial.reports for failure in report.notes_of(Ranges).failures}


def failed_sites_in(trial: Trial) -> set[Site]:
    return {site for report in trial.reports for site in report.notes_of(Ranges).failed_sites}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
