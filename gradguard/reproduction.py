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
        return self.incident is not None

    @property
    def culprits(self) -> tuple[Culprit, ...]:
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
    original, recipe = incident_log.from_record(saved["incident"]), plain_data.decode(saved["recipe"])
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
        now = replace(original, culprits=found.culprits, symptoms=found.symptoms, path=found.path)
        now = replace(now, reason=found.reason, reason_codes=found.reason_codes)
        return Reproduction(original, now)
    if not saved["gradients"]:
        return Reproduction(original, None)
    difference = _difference(weights, saved["gradients"], saved["trained"])
    return Reproduction(original, None, difference <= _tolerance(original, recipe, weights), difference)


def _load_model(model: nn.Module, saved: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Tensor]:
    is_lightning = recipe["loop"] == "lightning"
    if (
        is_lightning
        and saved["weights"].keys() - dict(reproducer.weights_of(dict(reproducer.modules_of(model)))).keys()
    ):
        from gradguard.callbacks.standalone import build_layers

        build_layers(model)
    model.to(next((each.device for each in saved["weights"].values()), None))
    modules = dict(reproducer.modules_of(model))
    weights = dict(reproducer.weights_of(modules))
    for name, value in saved["weights"].items():
        if name not in weights:
            raise ValueError(f"the reproducer has a weight `{name}`, which this {type(model).__name__} lacks")
        if nn.parameter.is_lazy(weights[name]):
            weights[name].materialize(value.shape)  # type: ignore[attr-defined]
        if weights[name].shape != value.shape:
            raise ValueError(
                f"`{name}` has shape {tuple(weights[name].shape)}, and the reproducer {tuple(value.shape)}"
            )
    trained = {id(weights[name]) for name in saved["trained"]}
    for name, value in saved["weights"].items():
        weight = weights[name]
        weight.data, weight.grad, weight.requires_grad = value, None, id(weight) in trained
    for path, name, value in recipe.get("settings", ()):  # first, since these are from after the step
        if path in modules:
            setattr(modules[path], name, value)
    for path, each in modules.items():
        each.training = path not in saved["in_eval_mode"]
        for name, value in saved["state"].get(path, {}).items():
            setattr(each, name, plain_data.decode(value))
    return weights


@contextmanager
def _runner(module: nn.Module, recipe: dict[str, Any], step: int, loss: Any) -> Iterator[Callable[[Any, int], Any]]:
    if recipe["loop"] == "lightning":
        from gradguard.callbacks.standalone import training_steps

        device = next((each.device.type for each in module.parameters()), "cpu")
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
    """One step, whose optimizer never moves."""

    def __init__(self, state: ModelState, parameters: list[Tensor], run: Callable[[Any, int], Any]) -> None:
        self.state, self.number, self._run, self._optimizer = state, 0, run, torch.optim.SGD([{"params": parameters}])
        self._batches: list[Any] = []

    def optimizers(self) -> list[Optimizer]:
        return [self._optimizer]

    def rerun(self, record: tuple[int, RecordedBatch], sync: bool) -> Rerun:
        index, batch = record[0], record[1].fresh_copy()
        if index == 0:
            self._optimizer.zero_grad()
        return Rerun(partial(self._run, batch, index), batch, lambda changed: partial(self._run, changed, index))

    def batches(self) -> list[Any]:
        return self._batches

    def incident_in(self, saved: dict[str, Any], fidelity: Fidelity | None) -> Incident | None:
        """`fidelity` is that of the original repair, which the run's policy must have accepted."""
        history, accept = History(), [*dict.fromkeys([*Policy().repair.accept, fidelity or "exact"])]
        history.recent_norms[0].extend(saved.get("recent_norms", ()))  # they bound a repair that changes the loss
        policy = Policy(repair={"accept": accept}, reproducers={"keep": 0})
        guard = start(Run(policy, self.state.model, history), Boundary())
        step = Step(guard, self, self._optimizer)
        with guard.preinstalled():
            for index, (batch, plain) in enumerate(zip(saved["batches"], saved["streams"], strict=True)):
                record, streams = (index, RecordedBatch(plain_data.decode(batch), clone=False)), self.state.streams()
                self._batches.append(record[1].batch)
                streams.load(plain_data.decode(plain))
                streams.restore()
                step.run(self.rerun(record, False).run, record)
            step.take(step.check)
        return next(iter(history.incidents()), None)


def _difference(weights: dict[str, Tensor], repaired: dict[str, Tensor], names: list[str]) -> float:
    def dense(name: str, gradient: Tensor | None) -> Tensor:
        return (torch.zeros_like(weights[name]) if gradient is None else gradient.to_dense()).cpu()

    def norm(values: Tensor) -> float:
        return float(values.abs().double().norm())

    floor = _ROUNDING / _TOLERANCE * sum(norm(each.to_dense()) ** 2 for each in repaired.values()) ** 0.5
    pairs = ((dense(name, repaired.get(name)), dense(name, weights[name].grad)) for name in names)
    return max(norm(new - old) / (norm(old) + floor or 1.0) for old, new in pairs)


def _tolerance(incident: Incident, recipe: dict[str, Any], weights: dict[str, Tensor]) -> float:
    in_half = "16" in recipe.get("precision", "") or any(each.dtype.itemsize == 2 for each in weights.values())
    in_half |= any((each.widened or "").endswith("float32") for each in incident.culprits)
    return 20 * _TOLERANCE if in_half else _TOLERANCE
