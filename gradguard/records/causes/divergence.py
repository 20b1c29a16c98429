"""Training grew unstable. No single step shows that: `core/divergence.py` finds it in the steps before."""

from __future__ import annotations

from gradguard.records.causes.cause import Cause
from gradguard.records.incident import Growth, Incident

_FIRST_LAYERS = 3


class Divergence(Cause):
    name = "divergence"
    label = "Divergence"
    meaning = "Training grew unstable over the steps before this one."

    def lead(self, incident: Incident) -> str:
        return "the run diverged, which"

    def details(self, incident: Incident) -> list[str]:
        if incident.onset is None:
            return []
        began = f"the growth began at step {incident.onset}"
        return _story(began, incident.onset, incident.growth) if incident.growth else [began]

    def advice(self, incident: Incident) -> str:
        cure = "lower the learning rate, warm it up for longer, or clip the gradients"
        return cure if incident.action == "rolled_back" else f"{cure}; `rollback.lr_factor` can lower it for you"


def _story(began: str, onset: int, growth: Growth) -> list[str]:
    """What the rate was at the onset, and what has grown since."""

    def since_the_onset(values: tuple[float | None, ...]) -> list[float]:
        by_step = zip(growth.steps, values, strict=False)
        return [value for step, value in by_step if step >= onset and value is not None]

    def has_grown(values: list[float]) -> bool:
        return bool(values) and max(values) > values[0]

    rates = since_the_onset(growth.learning_rate)
    lines = [f"{began}, at a learning rate of {rates[0]:.3g}" if rates else began]
    losses = since_the_onset(growth.loss)
    if has_grown(losses):
        lines.append(f"the loss grew from {losses[0]:.3g} to {max(losses):.3g}")
    elif losses and growth.loss[-1] is None:
        lines.append(f"the loss went from {losses[0]:.3g} to a value that is not finite")
    if grown := [name for name, norms in growth.layers if has_grown(since_the_onset(norms))]:
        lines.append(f"gradients grew first in {', '.join(grown[:_FIRST_LAYERS])}")
    return lines
