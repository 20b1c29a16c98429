"""The one place that decides whether a replay's gradient may be taken.

The first pass vouches for what it can: its finite losses and its finite gradient elements. It can never vouch for the
elements that were NaN, so two repaired replays must also agree. Tolerances come from the step itself: from its
narrowest type, and from the spread between those two replays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from gradguard.ops import all_finite
from gradguard.records import reasons
from gradguard.records.incident import GRADIENTS, Fidelity
from gradguard.records.reasons import Reason
from gradguard.repair.comparison import Difference, difference, difference_where_known, size_of
from gradguard.repair.replays import Replay
from gradguard.repair.rule import Rule, Trial
from gradguard.state.gradients import is_compacted
from gradguard.state.step_record import Loss

_SINGLE = torch.finfo(torch.float32).eps
_SPREADS = 4
_TIMES_RECENT, _TIMES_THE_WEIGHTS = 100, 1e6


@dataclass(frozen=True)
class FirstPass:
    losses: list[Loss]
    gradients: list[Tensor | None]
    is_compiled: bool
    """Compiled code rounds and draws its dropout in its own way, so then it vouches for nothing."""
    is_scaled: bool


@dataclass(frozen=True)
class Repeat:
    """Two replays under the repair, at the real loss scale and with the ranks' average."""

    earlier: Replay
    later: Replay
    rules: list[Rule]
    """Those that changed something in either."""
    gradients: list[Tensor | None]
    edited_weights: bool
    gradient_norm: float
    """Of the later one, unscaled."""


@dataclass(frozen=True)
class Bound:
    """A repair that changes the loss must not be worse than a skip, so its gradient may not be a gross outlier."""

    limit: float
    is_from_weights: bool = False
    """Before any step has been measured, only the weights' own norm gives a scale."""

    @staticmethod
    def of(recent_norms: Collection[float], weight_norm: Callable[[], float]) -> Bound:
        usual = median(recent_norms) if recent_norms else 0.0
        return Bound(_TIMES_RECENT * usual) if usual else Bound(_TIMES_THE_WEIGHTS * weight_norm(), True)

    def refusal(self, gradient_norm: float) -> Reason | None:
        if gradient_norm <= self.limit:
            return None
        return reasons.BEYOND_THE_WEIGHTS if self.is_from_weights else reasons.OUTLIER


def verify(first: FirstPass, repeat: Repeat, accepted: Collection[Fidelity], bound: Bound) -> Reason | None:
    """Why this rank refuses the later replay's gradient; None if it does not."""
    earlier, later = repeat.earlier, repeat.later
    rules = repeat.rules
    epsilon = _epsilon_of(later)
    # An overflow of the loss scale is the scaler's to withhold, and then no gradient is taken.
    overflows = first.is_scaled and earlier.symptoms == later.symptoms == (GRADIENTS,)
    if repeat.edited_weights:
        return reasons.EDITS_WEIGHTS
    if later.used and later.fidelity not in accepted:
        return reasons.NOT_ACCEPTED.format(fidelity=later.fidelity)
    if not _losses_agree(earlier.losses, later.losses, epsilon, 2 * epsilon):
        return reasons.OTHER_LOSS
    if (earlier.symptoms or later.symptoms) and not overflows:
        return reasons.DID_NOT_HOLD
    if not rules and not all_finite(first.losses):
        return reasons.NO_LOSS_TO_MATCH
    vouches = not first.is_compiled and all(rule.keeps_loss for rule in rules)
    spread = max(difference(*pair).share for pair in zip(earlier.losses, later.losses, strict=True))
    if vouches and not _losses_agree(first.losses, later.losses, epsilon, max(epsilon / 8, _SPREADS * spread)):
        return reasons.OTHER_LOSS
    if overflows:
        return None
    if not all(rule.keeps_loss for rule in rules) and (refusal := bound.refusal(repeat.gradient_norm)):
        return refusal
    spreads = [difference(*pair) for pair in zip(earlier.sketches, later.sketches, strict=True)]
    if not _is_rounding(spreads, [0.0] * len(spreads), max((each.size for each in spreads), default=0), epsilon):
        return reasons.OTHER_GRADIENT
    vouches = vouches and all(rule.keeps_gradient for rule in rules) and all_finite(first.losses)
    if vouches and not _keeps_finite_elements(first.gradients, repeat.gradients, spreads, epsilon):
        return reasons.OTHER_GRADIENT
    return None


def may_count(first: FirstPass, replay: Replay, rules: list[Rule]) -> bool:
    """False for a replay by these rules that `verify` would surely refuse, so that no more are spent on the step."""
    vouches = not first.is_compiled and all(rule.keeps_loss for rule in rules)
    epsilon = _epsilon_of(replay)
    return not vouches or _losses_agree(first.losses, replay.losses, epsilon, 2 * epsilon)


def trials_match(first: Trial, second: Trial, share: float) -> bool:
    """For a rule's own comparisons. The floor is for a gradient that is itself only rounding."""
    losses = [difference(*pair) for pair in zip(first.losses, second.losses, strict=True)]
    gradients = [difference(*pair) for pair in zip(first.sketches, second.sketches, strict=True)]
    floor = share * share * max(map(size_of, first.sketches), default=0.0)
    return all(each.gap <= share * each.size for each in losses) and all(
        each.gap <= share * each.size + floor and math.isfinite(each.gap) for each in gradients
    )


def _epsilon_of(replay: Replay) -> float:
    return max((each.epsilon for each in replay.reports), default=0) or _SINGLE


def _losses_agree(earlier: list[Loss], later: list[Loss], epsilon: float, share: float) -> bool:
    """Whether each finite loss came back."""
    for old, new in zip(earlier, later, strict=True):
        if old is None or all_finite(old):
            found, own = difference(old, new), 0 if old is None else 2 * torch.finfo(old.dtype).eps
            if not found.gap <= max(share, own, min(epsilon, _SINGLE) ** 0.5 / 4) * found.size:
                return False
    return True


def _keeps_finite_elements(
    first: list[Tensor | None], later: list[Tensor | None], spreads: list[Difference], epsilon: float
) -> bool:
    found = []
    for old, new in zip(first, later, strict=True):
        if old is None or new is None:
            found.append(difference(old, new))
        else:
            is_known = old.layout is new.layout is torch.strided and not is_compacted(old)
            found.append(difference_where_known(old, new) if is_known else Difference())
    if not any(each.gap for each in found):
        return True
    # What was NaN has not come back bit for bit either.
    moved = (size_of(new) for old, new in zip(first, later, strict=True) if not all_finite([old]))
    largest = max([*moved, *(each.size for each in found)])
    return _is_rounding(found, [_SPREADS * each.share for each in spreads], largest, epsilon)


def _is_rounding(found: Sequence[Difference], spreads: Sequence[float], largest: float, epsilon: float) -> bool:
    """`largest` excuses a gradient that is itself only rounding, as a bias has before a batch norm."""
    ulps = 4 * epsilon
    of_its_own, floor = max(ulps, min(epsilon**0.5, 1e-3)), epsilon**0.75 * largest
    return all(
        each.gap <= (max(ulps, spread) * each.size if each.is_a_factor else max(of_its_own, spread) * each.size + floor)
        and math.isfinite(each.gap)
        for each, spread in zip(found, spreads, strict=True)
    )
