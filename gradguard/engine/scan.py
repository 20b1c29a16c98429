"""Find NaN and infinity on this rank: in a step's results, and in the weights and optimizer state."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard._torch import local_part
from gradguard.incident import GRADIENTS, LOSS, OPTIMIZER_STATE, WEIGHTS, warn_of
from gradguard.ops import all_finite
from gradguard.ops.magnitude import scan_with_sizes
from gradguard.repair.scene import Scene
from gradguard.state.gradients import gradients_of
from gradguard.state.placeholders import Placeholders, is_a_statistic
from gradguard.state.snapshots import SavedBuffer, Snapshot
from gradguard.state.spare_buffers import SpareBuffers
from gradguard.state.window import Loss
from gradguard.tensors import flattened

_GRADIENT = attrgetter("grad")
_LEAST_HUGE = 2.0**64


class Scanner:
    def __init__(self, scene: Scene) -> None:
        self._model, self._grids, self._is_sharded = scene.model, scene.grids, scene.is_sharded
        self._exempt: dict[Hashable, Hashable] = {}  # buffers such as a mask of -inf, while their stamps hold
        self.placeholders = Placeholders(scene.model)
        self.spares = SpareBuffers(self.placeholders)
        self._planted_weights: dict[str, int] | None = None
        self._unused_nans: dict[str, int] = {}  # as `torch.empty` may leave in a weight that nothing reads
        self._weight_norms = deque[float](maxlen=3)  # at the latest audits

    def glance(self, losses: list[Loss], parameters: list[Tensor], start: Snapshot) -> tuple[bool, list[float]]:
        """One scan: whether all is clean, and the norm of each gradient and then of each loss.

        A finite value whose square is not can ruin an optimizer's state, so it is not clean.
        """
        tensors = [*map(_GRADIENT, parameters), *losses]
        if self._is_sharded:
            tensors = [*map(local_part, tensors)]
        if start.buffers:
            tensors += [each.current for each in self._watched(start)]
        try:
            is_modest, norms = scan_with_sizes(tensors)
        except Exception:  # a closer look follows
            return False, []
        return is_modest and not self._grids.alarm, norms[: len(parameters) + len(losses)]

    def measure(
        self, losses: list[Loss], parameters: list[Tensor], start: Snapshot, audited: list[Optimizer]
    ) -> tuple[bool, list[float]]:
        """Like `glance`. It adds the weights and these optimizers' state."""
        tensors = [*(local_part(each.grad) for each in parameters), *losses]
        buffers = self._watched(start)
        try:
            weights, copies = self._weights(), [each.copy for each in buffers]
            tensors += [*weights.values(), *_state_of(audited)]
            is_modest, norms = scan_with_sizes([*tensors, *(each.current for each in buffers), *copies])
        except Exception:
            return False, []
        if copies and not is_modest:  # perhaps only for a mask, which the first audit meets
            now, before = norms[len(tensors) : -len(copies)], norms[-len(copies) :]
            self._exempt_all([each for each, size in zip(buffers, before, strict=True) if not math.isfinite(size)])
            others = (size for each, size in zip(buffers, now, strict=True) if self._exempt.get(each.key) != each.stamp)
            is_modest = all(size < _LEAST_HUGE for size in (*norms[: len(tensors)], *others))
        self._weight_norms.append(_size_of(norms[len(parameters) + len(losses) :][: len(weights)]))
        if is_modest:
            self._planted_weights = self._planted_weights or {}
        return is_modest and not self._grids.alarm, norms[: len(parameters) + len(losses)]

    def _watched(self, start: Snapshot) -> list[SavedBuffer]:
        exempt = self._exempt
        return [
            each for each in start.buffers if each.may_be_finite and not (exempt and exempt.get(each.key) == each.stamp)
        ]

    def _exempt_all(self, masks: list[SavedBuffer]) -> None:
        for each in masks:
            self._exempt[each.key] = each.stamp
            self.placeholders.note(each)

    def symptoms(
        self, losses: list[Loss], parameters: list[Tensor], start: Snapshot, is_as_written: bool = False
    ) -> tuple[str, ...]:
        """The closer look. It may wait for the device many times. `is_as_written` says that no swap has acted."""
        found = [LOSS] * (not _finite(losses))
        found += [GRADIENTS] * (self._grids.alarm or not _finite(gradients_of(parameters)))
        is_healthy = is_as_written and not found
        gained = self._turned_non_finite(start)
        if is_healthy:
            self.spares.keep(each for each in gained if not is_a_statistic(each))
        return (*found, *(f"buffer {each.name_in(self._model)}" for each in self._faults_among(gained, is_healthy)))

    def spoiled_buffers(self, start: Snapshot, step_is_healthy: bool) -> list[SavedBuffer]:
        """Those that have gained a non-finite value since `start`, other than one of the user's own."""
        return self._faults_among(self._turned_non_finite(start), step_is_healthy)

    def _faults_among(self, gained: list[SavedBuffer], step_is_healthy: bool) -> list[SavedBuffer]:
        if step_is_healthy:
            return [*filter(is_a_statistic, gained)]
        return [each for each in gained if not self.placeholders.explain(each)]

    def _turned_non_finite(self, start: Snapshot) -> list[SavedBuffer]:
        if _finite([each.current for each in start.buffers]):
            return []
        suspects = [each for each in start.buffers if not _finite([each.current])]
        masks = [each for each in suspects if not each.was_finite]
        self._exempt = {}
        self._exempt_all(masks)
        return [each for each in suspects if each not in masks]

    def damage(self, optimizers: list[Optimizer]) -> tuple[str, ...]:
        """What was there at the first look is the user's own: a CRF's infinities, or a NaN that does no harm."""
        weights = self._weights()
        spoiled = {} if _finite(weights.values()) else {n: w.cpu() for n, w in weights.items() if not _finite([w])}
        if self._planted_weights is None:
            self._planted_weights = {name: int(weight.isinf().sum()) for name, weight in spoiled.items()}
            if (gradients := gradients_of([*self._model.parameters()])) and _finite(map(local_part, gradients)):
                self._unused_nans = {name: int(weight.isnan().sum()) for name, weight in spoiled.items()}
        planted = self._planted_weights
        planted |= {name: int(w.isinf().sum()) for name, w in spoiled.items() if _is_masked(w, weights[name].grad)}
        bad_weights = any(
            weight.isnan().sum() > self._unused_nans.get(name, 0) or weight.isinf().sum() > planted.get(name, 0)
            for name, weight in spoiled.items()
        )
        return (WEIGHTS,) * bad_weights + (OPTIMIZER_STATE,) * (not _finite(_state_of(optimizers)))

    def growth_of_weights(self) -> float:
        """By what factor their norm exceeds that of the latest audits."""
        now = _size_of(scan_with_sizes([*self._weights().values()])[1])
        return now / min(self._weight_norms, default=now)

    def _weights(self) -> dict[str, Tensor]:
        return {name: local_part(w) for name, w in self._model.named_parameters() if not nn.parameter.is_lazy(w)}


def _is_masked(weight: Tensor, gradient: Tensor | None) -> bool:
    """Whether the user has set some of it to -inf, as to prune a choice. An overflow comes with other huge values."""
    if weight.is_complex() or torch.finfo(weight.dtype).max < _LEAST_HUGE:
        return False
    rest = weight.detach()[~weight.isneginf()]
    return bool(rest.numel()) and scan_with_sizes([rest, gradient])[0]


def _size_of(norms: list[float]) -> float:
    """At least 1, since weights that start near zero grow by any factor."""
    return max(math.hypot(*filter(math.isfinite, norms)), 1.0)


def _state_of(optimizers: list[Optimizer]) -> list[Tensor]:
    states = flattened([dict(state) for optimizer in optimizers for state in optimizer.state.values()])
    return [local_part(each) for each in states if isinstance(each, Tensor)]


def _finite(tensors: Iterable[Tensor | None]) -> bool:
    """A scan that fails must neither let a NaN pass nor cost a healthy step."""
    given = [each for each in tensors if each is not None]
    try:
        return all_finite(given)
    except Exception as error:
        warn_of(f"its scan failed, so a slow one is used: {error!r}")
        return all(each.detach().cpu().to_dense().isfinite().all() for each in given)
