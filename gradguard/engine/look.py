"""What the ranks see of a step, and their vote on it: one collective, unless some rank has a symptom."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.amp import GradScaler

from gradguard.engine.ranks import Ranks, pooled
from gradguard.incident import FIDELITIES, Fidelity, Site, warn_of, worst_of
from gradguard.repair.findings import Findings, is_mended_and_steered
from gradguard.repair.plan import Plan
from gradguard.state.window import Loss

_FLAGS = ("saw_huge_values", "is_unproven", "is_scaled", "is_unchecked")


@dataclass
class Look:
    """After `vote`, the same on every rank, but for `shares`."""

    symptoms: tuple[str, ...] = ()
    saw_huge_values: bool = False
    is_scaled: bool = False
    """Whether the loss scale is above 1. Known only where there are symptoms."""
    is_unchecked: bool = False
    sites: tuple[Site, ...] = ()
    """The swaps that mended the step."""
    fidelity: Fidelity = "exact"
    shares: dict[Site, float] = field(default_factory=dict)
    is_unproven: bool = False
    """The gradients may be wrong though finite, as when a swap's proof has failed with an error."""
    loss: float = math.nan
    gradient_norm: float = math.nan
    lacks_a_gradient: bool = False
    """Some batch gave none. Known only in a single process."""

    def add(self, passes: Sequence[Findings]) -> None:
        """What the swaps did in this rank's first passes."""
        self.is_unproven |= is_mended_and_steered(passes)
        for findings in passes:
            self.sites = tuple(dict.fromkeys((*self.sites, *findings.used.swapped)))
            self.fidelity = worst_of([self.fidelity, findings.fidelity])
            self.shares = self.shares | findings.shares
            if findings.errors:
                warn_of(findings.errors[0])
                self.is_unproven |= bool(findings.entries)

    def vote(self, ranks: Ranks, installed: Plan, is_sharded: bool) -> None:
        if ranks.size == 1:
            return
        flags = [bool(self.symptoms), *(getattr(self, name) for name in _FLAGS)]
        flags += [*(each == self.fidelity for each in FIDELITIES), *(each in self.sites for each in installed.swapped)]
        loss, squares, troubled, *sums = ranks.total([self.loss, self.gradient_norm * self.gradient_norm, *flags])
        votes = map(bool, sums)
        vars(self).update({name: next(votes) for name in _FLAGS})
        self.fidelity = worst_of([each for each in FIDELITIES if next(votes)])
        self.sites = tuple(each for each in installed.swapped if next(votes))
        self.loss, self.gradient_norm = loss / ranks.size, math.sqrt(squares if is_sharded else squares / ranks.size)
        if troubled:
            self.symptoms = pooled(ranks.gather(self.symptoms))


class Readout:
    """The loss and its scale. On an accelerator they ride with the scan as norms, and so need no wait of their own."""

    def __init__(self, losses: list[Loss], scaler: GradScaler | None) -> None:
        self.loss, self.scale = math.nan, 1.0
        self.riders = list[Tensor]()
        """The loss's part above zero, its part below, and any scale."""
        with suppress(Exception):  # a chart is not worth a step
            means = [each.mean() if each.dim() else each for each in losses if each is not None]
            if all(each.is_cpu for each in means):
                self.loss = sum(each.item() for each in means) if means else math.nan
                self.scale = scaler.get_scale() if scaler and means else 1.0
                return
            total = sum(means[1:], means[0]).float()
            scale = [scaler.scale(torch.ones_like(total))] if scaler else []
            self.riders = [total.clamp(min=0), total.clamp(max=0), *scale]

    def alight(self, norms: list[float]) -> None:
        """Takes norms that end with the riders'."""
        if self.riders and norms:
            above, below, *scale = norms[-len(self.riders) :]
            self.loss, self.scale = above - below, math.prod(scale)
