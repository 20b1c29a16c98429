"""Add to an incident what its own step cannot show: a divergence before it, or a fault in the optimizer."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradguard.checks.bad_weights import BadWeights
from gradguard.core.recent_steps import RecentSteps
from gradguard.diagnosis.growth import growth_of, onset_of
from gradguard.diagnosis.scales import unscaled_input, vanished_eps
from gradguard.ranks import Ranks
from gradguard.records.causes import cause_named
from gradguard.records.causes.divergence import Divergence
from gradguard.records.causes.out_of_range import OutOfRange
from gradguard.records.causes.singularity import Singularity
from gradguard.records.errors import warn_of
from gradguard.records.incident import EXCEPTION, SPIKE, WEIGHTS, Incident
from gradguard.state.weights import parameters_of

Batches = Callable[[], list[Any]]


class DivergenceAnalysis:
    def __init__(self, model: nn.Module, weights: BadWeights, recent_steps: RecentSteps) -> None:
        self._model = model
        self._weights = weights
        self._recent_steps = recent_steps
        self._checkpoints: dict[str, int] = {}

    def note_checkpoint(self, path: str | os.PathLike[str], next_step: int) -> None:
        """Learn of a checkpoint, so that a halt can name the last one from before the onset."""
        self._checkpoints[os.fspath(path)] = next_step

    def forget_checkpoints(self, is_gone: Callable[[str], bool]) -> None:
        self._checkpoints = {path: step for path, step in self._checkpoints.items() if not is_gone(path)}

    def explained(self, incident: Incident, ranks: Ranks, optimizers: list[Optimizer], batches: Batches) -> Incident:
        """The incident with what recent steps show. A collective: all take the word of the first to find a cause."""
        if incident.action == "repaired" or cause_named(incident.cause).befalls_any_weights:
            return incident
        try:
            own = self._additions(incident, optimizers, batches)
        except Exception as error:
            warn_of(repr(error))
            own = {}
        most_telling = max(ranks.gather(own), key=lambda found: ("cause" in found, any(found.values())))
        return replace(incident, **most_telling)

    def _additions(self, incident: Incident, optimizers: list[Optimizer], batches: Batches) -> dict[str, Any]:
        """The fields of the incident that this rank's record fills in."""
        if not {WEIGHTS, EXCEPTION}.isdisjoint(incident.symptoms) and (advice := vanished_eps(optimizers)):
            return {"cause": OutOfRange.name, "advice": advice}
        weights_grew = self._weights.growth()
        for optimizer in optimizers:
            points = self._recent_steps.points(optimizer)
            onset = onset_of(points, weights_grew, at_a_pole=incident.cause == Singularity.name)
            if onset is not None:
                return {
                    "cause": Divergence.name,
                    "onset": onset,
                    "growth": growth_of(points, onset, self._layers_of(optimizer)),
                    "checkpoint": self._last_checkpoint_before(onset),
                    "unscaled_input": unscaled_input(batches()) if onset == points[0].step else "",
                }
        is_too_large = incident.cause == OutOfRange.name or SPIKE in incident.symptoms
        return {"unscaled_input": unscaled_input(batches())} if is_too_large else {}

    def _last_checkpoint_before(self, onset: int) -> str | None:
        earlier = [path for path, step in self._checkpoints.items() if step <= onset]
        return max(earlier, key=self._checkpoints.__getitem__, default=None)

    def _layers_of(self, optimizer: Optimizer) -> list[str]:
        """The name of each parameter's layer."""
        names = {id(weight): name.rpartition(".")[0] or name for name, weight in self._model.named_parameters()}
        return [names.get(id(weight), f"parameter {index}") for index, weight in enumerate(parameters_of(optimizer))]
