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

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_SPREADS = 4
"""The first pass may differ from a replay by this many times what the two replays differ by."""

# The limits of a `Bound`. The texts of `reasons.OUTLIER` and `reasons.BEYOND_THE_WEIGHTS` quote them.
_TIMES_RECENT = 100
_TIMES_THE_WEIGHTS = 1e6


@dataclass(frozen=True)
class FirstPass:
    """What the step gave as written, on this rank."""

    losses: list[Loss]
    gradients: list[Tensor | None]
    is_compiled: bool
    """Compiled code rounds and draws its dropout in its own way, so then it vouches for nothing."""
    is_scaled: bool
    """Whether it ran under a loss scale above 1."""


@dataclass(frozen=True)
class Repeat:
    """Two replays under the repair, at the real loss scale and with the ranks' average."""

    earlier: Replay
    later: Replay
    rules: list[Rule]
    """Those that changed something in either."""
    gradients: list[Tensor | None]
    """As the later one has left them."""
    edited_weights: bool
    gradient_norm: float
    """Of the later one, unscaled."""


@dataclass(frozen=True)
class Bound:
    """The largest gradient norm that a repair may give if it changes the loss. A gross outlier is worse than a skip."""

    limit: float
    is_from_weights: bool = False
    """Before any step has been measured, only the weights' own norm gives a scale."""

    @staticmethod
    def of(recent_norms: Collection[float], weight_norm: Callable[[], float]) -> Bound:
        """A multiple of the recent steps' median norm, or else of the weights' norm, which is found only then."""
        usual = median(recent_norms) if recent_norms else 0.0
        if usual:
            return Bound(_TIMES_RECENT * usual)
        return Bound(_TIMES_THE_WEIGHTS * weight_norm(), is_from_weights=True)

    def refusal(self, gradient_norm: float) -> Reason | None:
        if gradient_norm <= self.limit:
            return None
        return reasons.BEYOND_THE_WEIGHTS if self.is_from_weights else reasons.OUTLIER


def verify(first: FirstPass, repeat: Repeat, accepted: Collection[Fidelity], bound: Bound) -> Reason | None:
    """Why this rank refuses the later replay's gradient; None if it does not. The first test to fail is the reason."""
    earlier = repeat.earlier
    later = repeat.later
    rules = repeat.rules
    epsilon = _epsilon_of(later)
    # An overflow of the loss scale is the scaler's to withhold, and then no gradient is taken.
    overflows = first.is_scaled and earlier.symptoms == later.symptoms == (GRADIENTS,)

    if repeat.edited_weights:
        return reasons.EDITS_WEIGHTS
    if later.used and later.fidelity not in accepted:
        return reasons.NOT_ACCEPTED.format(fidelity=later.fidelity)

    # The two replays must give the same losses, up to two roundings in the narrowest type, and be finite.
    if not _losses_agree(earlier.losses, later.losses, epsilon, 2 * epsilon):
        return reasons.OTHER_LOSS
    if (earlier.symptoms or later.symptoms) and not overflows:
        return reasons.DID_NOT_HOLD

    # No rule has acted, so the fault went away by itself. Only a finite loss can show that the step is the same.
    if not rules and not all_finite(first.losses):
        return reasons.NO_LOSS_TO_MATCH

    # The first pass's losses must come back: to an eighth of a rounding, unless the replays show more noise than that.
    keeps_loss = all(rule.keeps_loss for rule in rules)
    vouches_for_losses = not first.is_compiled and keeps_loss
    loss_spread = max(difference(*pair).share for pair in zip(earlier.losses, later.losses, strict=True))
    loss_share = max(epsilon / 8, _SPREADS * loss_spread)
    if vouches_for_losses and not _losses_agree(first.losses, later.losses, epsilon, loss_share):
        return reasons.OTHER_LOSS

    if overflows:
        return None
    if not keeps_loss and (refusal := bound.refusal(repeat.gradient_norm)):
        return refusal

    # The two replays must give the same gradients. Their spread is what is being tested, and so excuses nothing.
    spreads = [difference(*pair) for pair in zip(earlier.sketches, later.sketches, strict=True)]
    largest = max((spread.size for spread in spreads), default=0)
    if not _is_rounding(spreads, [0.0] * len(spreads), largest, epsilon):
        return reasons.OTHER_GRADIENT

    # The first pass's finite gradient elements must come back.
    vouches_for_gradients = (
        vouches_for_losses and all(rule.keeps_gradient for rule in rules) and all_finite(first.losses)
    )
    if vouches_for_gradients and not _keeps_finite_elements(first.gradients, repeat.gradients, spreads, epsilon):
        return reasons.OTHER_GRADIENT
    return None


def may_count(first: FirstPass, replay: Replay, rules: list[Rule]) -> bool:
    """False for a replay by these rules that `verify` would surely refuse, so that no more are spent on the step."""
    vouches = not first.is_compiled and all(rule.keeps_loss for rule in rules)
    epsilon = _epsilon_of(replay)
    return not vouches or _losses_agree(first.losses, replay.losses, epsilon, 2 * epsilon)


def trials_match(first: Trial, second: Trial, share: float) -> bool:
    """Whether two trials have the same losses and gradients, to this share of each one's size. For a rule's own use."""
    losses = [difference(*pair) for pair in zip(first.losses, second.losses, strict=True)]
    gradients = [difference(*pair) for pair in zip(first.sketches, second.sketches, strict=True)]
    # A gradient that is itself only rounding may differ by its whole size, so the largest one lends it a little.
    floor = share * share * max(map(size_of, first.sketches), default=0.0)
    if not all(loss.gap <= share * loss.size for loss in losses):
        return False
    return all(gradient.gap <= share * gradient.size + floor and math.isfinite(gradient.gap) for gradient in gradients)


def _epsilon_of(replay: Replay) -> float:
    """The relative size of one rounding in the narrowest type that it used, or in float32 if it had no gradient."""
    return max((report.epsilon for report in replay.reports), default=0) or _FLOAT32_EPSILON


def _losses_agree(earlier: list[Loss], later: list[Loss], epsilon: float, share: float) -> bool:
    """Whether each finite loss came back, to this share of its size, or to one of two floors if that is more."""
    # A long sum gathers many roundings. This is about 0.009% in float32 and in narrower types, and 4e-9 in float64.
    of_a_long_sum = min(epsilon, _FLOAT32_EPSILON) ** 0.5 / 4
    for old, new in zip(earlier, later, strict=True):
        if old is None or all_finite(old):
            found = difference(old, new)
            of_its_own_type = 0 if old is None else 2 * torch.finfo(old.dtype).eps  # two roundings of the loss itself
            if not found.gap <= max(share, of_its_own_type, of_a_long_sum) * found.size:  # so that a NaN fails
                return False
    return True


def _keeps_finite_elements(
    first: list[Tensor | None], later: list[Tensor | None], spreads: list[Difference], epsilon: float
) -> bool:
    """Whether the first pass's finite gradient elements came back. `spreads` are how far the two replays are apart."""
    differences = []
    for old, new in zip(first, later, strict=True):
        if old is None or new is None:
            differences.append(difference(old, new))
        else:
            is_known = old.layout is new.layout is torch.strided and not is_compacted(old)
            differences.append(difference_where_known(old, new) if is_known else Difference())
    if not any(found.gap for found in differences):
        return True

    # What was NaN has not come back bit for bit either, so its size counts as well.
    repaired_sizes = (size_of(new) for old, new in zip(first, later, strict=True) if not all_finite([old]))
    largest = max([*repaired_sizes, *(found.size for found in differences)])
    return _is_rounding(differences, [_SPREADS * spread.share for spread in spreads], largest, epsilon)


def _is_rounding(differences: Sequence[Difference], spreads: Sequence[float], largest: float, epsilon: float) -> bool:
    """Whether rounding explains the difference in each gradient.

    Args:
        spreads: For each gradient, a share of its size that is allowed in any case.
        largest: The largest value among all elements that differ, in any gradient.
    """
    # For a gradient that has changed by a common factor, which is what a schedule does and rounding does not.
    few_roundings = 4 * epsilon
    # For any other: half of the type's digits, but at most 0.1% unless a few roundings are more than that.
    # That makes 0.03% in float32, 0.4% in float16 and 3% in bfloat16.
    many_roundings = max(few_roundings, min(epsilon**0.5, 1e-3))
    # For a gradient that is itself only rounding, as a bias has before a batch norm. Its own size is no measure.
    floor = epsilon**0.75 * largest

    for found, spread in zip(differences, spreads, strict=True):
        if found.is_a_factor:
            allowed = max(few_roundings, spread) * found.size
        else:
            allowed = max(many_roundings, spread) * found.size + floor
        if not (found.gap <= allowed and math.isfinite(found.gap)):
            return False
    return True
