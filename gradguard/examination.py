"""Look at a step on every rank: one scan and one collective, if it is healthy."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field

from gradguard import vitals
from gradguard.detector import GRADIENTS, Detector
from gradguard.distributed import Ranks
from gradguard.incident import GuardWarning, Site
from gradguard.progress import Sample
from gradguard.repair.findings import Findings
from gradguard.repair.swaps import NOTHING, Plan
from gradguard.replays import pooled
from gradguard.step import Step


@dataclass
class Examination:
    """The same on every rank, but for `shares`."""

    symptoms: tuple[str, ...] = ()
    used: Plan = NOTHING
    shares: dict[Site, float] = field(default_factory=dict)
    sample: Sample | None = None
    saw_huge_values: bool = False
    is_unproven: bool = False
    """A swap changed something, and then its proof failed with an error."""
    needs_all_ranks: bool = False


class Examiner:
    def __init__(self, detector: Detector, ranks: Ranks, is_sharded: bool) -> None:
        self._detector, self._ranks, self._is_sharded = detector, ranks, is_sharded

    def looks_healthy(self, step: Step) -> bool:
        try:
            return self._detector.is_clean(step, step.window.losses)
        except Exception:  # `examine` will meet it too, and warn
            return False

    def examine(self, step: Step, installed: Plan, findings: list[Findings], measure: bool, audit: bool) -> Examination:
        """`audit` adds a scan of the weights and the optimizer state."""
        found, reading = _summed(findings), [math.nan, math.nan]
        try:
            measured = vitals.measure(step) if measure else None
            found.symptoms = self._detector.symptoms(step, step.window.losses) or (GRADIENTS,) * found.is_unproven
            found.saw_huge_values = self._detector.saw_huge_values
            if audit:
                found.symptoms += self._detector.damage(step.model, step.loop.optimizers())
            if measured is not None:
                reading = measured()
        except Exception as error:
            warn_of(repr(error))
        if self._ranks.size > 1:
            reading = self._vote(found, installed, reading)
        if measure:
            found.sample = Sample(step.number, *reading)
        return found

    def sample(self, step: Step) -> Sample:
        """For a step that is no longer as `examine` saw it."""
        try:
            reading = vitals.measure(step, wait=True)()
        except Exception:
            reading = [math.nan, math.nan]
        return Sample(step.number, *self._averaged(*self._ranks.total([reading[0], reading[1] * reading[1]])))

    def damage(self, step: Step) -> tuple[str, ...]:
        try:
            own = self._detector.damage(step.model, step.loop.optimizers())
        except Exception as error:
            warn_of(repr(error))
            own = ()
        return pooled(self._ranks.gather(own))

    def _vote(self, found: Examination, installed: Plan, reading: list[float]) -> list[float]:
        sites, used = installed.swapped, found.used
        flags = [found.symptoms, found.saw_huge_values, found.is_unproven, found.needs_all_ranks, used.immaterial]
        flags += [used.dropped, *(site in used.swapped for site in sites)]
        loss, squares, *votes = self._ranks.total(
            [reading[0], reading[1] * reading[1], *(float(bool(each)) for each in flags)]
        )
        troubled, found.saw_huge_values, found.is_unproven, found.needs_all_ranks, immaterial, dropped = map(
            bool, votes[:6]
        )
        if mended := frozenset(site for site, vote in zip(sites, votes[6:], strict=True) if vote):
            ordinary, nowhere = mended - installed.registered, frozenset[Site]()
            found.used = Plan(
                ordinary,
                ordinary if immaterial else nowhere,
                dropped=ordinary if dropped else nowhere,
                registered=mended - ordinary,
            )
        if troubled:
            found.symptoms = pooled(self._ranks.gather(found.symptoms))
        return self._averaged(loss, squares)

    def _averaged(self, loss: float, squares: float) -> list[float]:
        size = self._ranks.size
        return [loss / size, math.sqrt(squares if self._is_sharded else squares / size)]


def _summed(findings: list[Findings]) -> Examination:
    found = Examination()
    for each in findings:
        if each.used is not NOTHING:
            found.used |= each.used
            found.shares |= each.shares
        found.needs_all_ranks |= each.needs_all_ranks
        if each.errors:
            warn_of(each.errors[0])
            found.is_unproven |= bool(each.used)
    return found


def warn_of(error: str) -> None:
    warnings.warn(f"GradGuard could not examine a step and left it unrepaired: {error}", GuardWarning, stacklevel=1)
