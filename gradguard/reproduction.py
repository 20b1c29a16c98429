"""Run a reproducer's step again, in a process that has the model's code but no data loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard.core.boundary import Boundary
from gradguard.core.history import History
from gradguard.core.loop import Loop
from gradguard.core.step import Step
from gradguard.loops.start import Run, start
from gradguard.outputs import incident_log, text
from gradguard.outputs.reproducer import file as reproducer
from gradguard.outputs.reproducer import plain_data
from gradguard.policy import Policy
from gradguard.records.incident import Culprit, Fidelity, Incident
from gradguard.state.batches import RecordedBatch
from gradguard.state.step_record import ModelState, Rerun

_TOLERANCE = 1e-3  # of each parameter's gradient norm
_ROUNDING = 1e-6  # of the whole gradient's


@dataclass(frozen=True)
class Reproduction:
    """What `replay` found. Print it for the verdict in words."""

    original: Incident
    incident: Incident | None
    """The fault that the step has now; None if it is gone."""
    gradient_matches: bool | None = None
    """Once the fault is gone: whether the gradient equals the repaired one. None if that was not saved."""
    difference: float | None = None
    """The largest difference from the repaired gradient, relative to that parameter's gradient norm."""

    @property
    def reproduced(self) -> bool:
        """Whether the step still has a fault."""
        return self.incident is not None

    @property
    def culprits(self) -> tuple[Culprit, ...]:
        """Those of the fault that it has now."""
        return self.incident.culprits if self.incident else ()

    def __str__(self) -> str:
        if self.incident is not None:
            moved = self.incident.place != self.original.place
            was = f" It was at {text.place_of(self.original)}." if moved else ""
            return f"Reproduced: step {self.original.step} still has a fault.{was}\n{text.diagnosis(self.incident)}"
        was_repaired = self.original.action == "repaired"
        unsaved = "The repaired gradient was all ranks' average" if was_repaired else "The step was not repaired"
        verdicts = {
            None: f"{unsaved}, so there is no gradient to compare with.",
            True: "The new gradient equals the repaired one.",
            False: f"The new gradient differs from the repaired one, by up to {self.difference or 0:.2g} of its norm.",
        }
        return f"The fault is gone: step {self.original.step} is finite.\n{verdicts[self.gradient_matches]}"


def replay(
    path: str | os.PathLike[str], module: nn.Module, loss: Callable[[Any, dict[str, Any]], Tensor] | None = None
) -> Reproduction:
    """Run the step saved in a `.ggrepro` file, and say whether its fault is still there.

    Args:
        path: The reproducer. Opening it runs no pickled code.
        module: A new instance of the model that was trained. It is given the saved weights and buffers.
        loss: Only for a run under `GuardedOptimizer`: gets the module and the closure's variables by name, and
            returns the loss. Or for a Hugging Face trainer with a loss of its own: gets the module and the inputs.
    """
    saved = reproducer.load(path)
    original = incident_log.from_record(saved["incident"])
    recipe = plain_data.decode(saved["recipe"])
    weights = _load_model(module, saved, recipe)
    state = ModelState(module)
    streams = state.streams()
    try:
        with _runner(module, recipe, original.step, loss) as run, torch.enable_grad():
            loop = _SavedLoop(state, [weights[name] for name in saved["trained"]], run)
            found = loop.incident_in(saved, original.fidelity)
    finally:
        streams.restore()
    if found is not None:
        now = replace(
            original,
            culprits=found.culprits,
            symptoms=found.symptoms,
            path=found.path,
            reason=found.reason,
            reason_codes=found.reason_codes,
        )
        return Reproduction(original, now)
    if not saved["gradients"]:
        return Reproduction(original, None)
    difference = _difference(weights, saved["gradients"], saved["trained"])
    return Reproduction(original, None, difference <= _tolerance(original, recipe, weights), difference)


def _load_model(model: nn.Module, saved: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Tensor]:
    """Put the model in the state in which the saved step began. Returns its weights by name."""
    if recipe["loop"] == "lightning" and _lacks_weights(model, saved["weights"]):
        from gradguard.callbacks.standalone import build_layers

        build_layers(model)
    model.to(next((value.device for value in saved["weights"].values()), None))
    modules = dict(reproducer.modules_of(model))
    weights = dict(reproducer.weights_of(modules))
    _match_shapes(model, weights, saved["weights"])
    _load_weights(weights, saved)
    _load_attributes(modules, saved, recipe)
    return weights


def _lacks_weights(model: nn.Module, saved_weights: dict[str, Tensor]) -> bool:
    weights = dict(reproducer.weights_of(dict(reproducer.modules_of(model))))
    return bool(saved_weights.keys() - weights.keys())


def _match_shapes(model: nn.Module, weights: dict[str, Tensor], saved_weights: dict[str, Tensor]) -> None:
    """Give lazy weights their saved shapes, and refuse a model that the saved weights do not fit."""
    for name, value in saved_weights.items():
        if name not in weights:
            raise ValueError(f"the reproducer has a weight `{name}`, which this {type(model).__name__} lacks")
        if nn.parameter.is_lazy(weights[name]):
            weights[name].materialize(value.shape)  # type: ignore[attr-defined]
        if weights[name].shape != value.shape:
            raise ValueError(
                f"`{name}` has shape {tuple(weights[name].shape)}, and the reproducer {tuple(value.shape)}"
            )


def _load_weights(weights: dict[str, Tensor], saved: dict[str, Any]) -> None:
    trained = {id(weights[name]) for name in saved["trained"]}
    for name, value in saved["weights"].items():
        weight = weights[name]
        weight.data = value
        weight.grad = None
        weight.requires_grad = id(weight) in trained


def _load_attributes(modules: dict[str, nn.Module], saved: dict[str, Any], recipe: dict[str, Any]) -> None:
    """Set the modules' settings, their modes and the rest of their saved state."""
    for path, name, value in recipe.get("settings", ()):  # first, since these are from after the step
        if path in modules:
            setattr(modules[path], name, value)
    for path, module in modules.items():
        module.training = path not in saved["in_eval_mode"]
        for name, value in saved["state"].get(path, {}).items():
            setattr(module, name, plain_data.decode(value))


@contextmanager
def _runner(module: nn.Module, recipe: dict[str, Any], step: int, loss: Any) -> Iterator[Callable[[Any, int], Any]]:
    """Yields a function that runs forward and backward on a batch as the saved loop did, given the batch's place."""
    if recipe["loop"] == "lightning":
        from gradguard.callbacks.standalone import training_steps

        device = next((parameter.device.type for parameter in module.parameters()), "cpu")
        with training_steps(module, recipe, step, device) as run:
            yield run
        return
    if recipe["loop"] == "huggingface":
        from gradguard.loops.huggingface import recipes

        with recipes.training_steps(module, recipe, loss) as run:
            yield run
        return
    if loss is None:
        raise ValueError("this reproducer is of a plain loop: pass `loss`, a function of the model and its variables")

    def run_closure(variables: dict[str, Any], index: int) -> Tensor:
        value = loss(module, variables)
        value.backward()
        return value

    yield run_closure


class _SavedLoop(Loop):
    """A loop of the one saved step. Its optimizer only holds the parameters, and never moves them."""

    def __init__(self, state: ModelState, parameters: list[Tensor], run: Callable[[Any, int], Any]) -> None:
        self.state = state
        self.number = 0
        self._run = run
        self._optimizer = torch.optim.SGD([{"params": parameters}])
        self._batches: list[Any] = []

    def optimizers(self) -> list[Optimizer]:
        return [self._optimizer]

    def rerun(self, record: tuple[int, RecordedBatch], sync: bool) -> Rerun:
        index, recorded = record
        batch = recorded.fresh_copy()
        if index == 0:
            self._optimizer.zero_grad()
        return Rerun(partial(self._run, batch, index), batch, lambda changed: partial(self._run, changed, index))

    def batches(self) -> list[Any]:
        return self._batches

    def incident_in(self, saved: dict[str, Any], fidelity: Fidelity | None) -> Incident | None:
        """Run the saved batches under a new guard, and return its incident if it has one.

        `fidelity` is that of the original repair, which the run's policy must have accepted.
        """
        history = History()
        history.recent_norms[0].extend(saved.get("recent_norms", ()))  # they bound a repair that changes the loss
        accept = [*dict.fromkeys([*Policy().repair.accept, fidelity or "exact"])]
        policy = Policy(repair={"accept": accept}, reproducers={"keep": 0})
        guard = start(Run(policy, self.state.model, history), Boundary())
        step = Step(guard, self, self._optimizer)
        with guard.preinstalled():
            for index, (batch, saved_streams) in enumerate(zip(saved["batches"], saved["streams"], strict=True)):
                recorded = RecordedBatch(plain_data.decode(batch), clone=False)
                self._batches.append(recorded.batch)
                streams = self.state.streams()
                streams.load(plain_data.decode(saved_streams))
                streams.restore()
                record = index, recorded
                step.run(self.rerun(record, False).run, record)
            step.take(step.check)
        return next(iter(history.incidents()), None)


def _difference(weights: dict[str, Tensor], repaired: dict[str, Tensor], names: list[str]) -> float:
    """The largest distance of a weight's gradient from its repaired one, relative to the norm of that."""

    def dense(name: str, gradient: Tensor | None) -> Tensor:
        return (torch.zeros_like(weights[name]) if gradient is None else gradient.to_dense()).cpu()

    def norm(values: Tensor) -> float:
        return float(values.abs().double().norm())

    whole_norm = sum(norm(gradient.to_dense()) ** 2 for gradient in repaired.values()) ** 0.5
    floor = _ROUNDING / _TOLERANCE * whole_norm  # so that a gradient which is mere rounding cannot fail the test
    pairs = ((dense(name, repaired.get(name)), dense(name, weights[name].grad)) for name in names)
    return max(norm(new - old) / (norm(old) + floor or 1.0) for old, new in pairs)


def _tolerance(incident: Incident, recipe: dict[str, Any], weights: dict[str, Tensor]) -> float:
    """The largest difference that counts as none. A step with 16-bit values is allowed more."""
    has_half_precision = "16" in recipe.get("precision", "")
    has_half_weights = any(weight.dtype.itemsize == 2 for weight in weights.values())
    was_widened_from_half = any((culprit.widened or "").endswith("float32") for culprit in incident.culprits)
    return 20 * _TOLERANCE if has_half_precision or has_half_weights or was_widened_from_half else _TOLERANCE
