"""The `.ggrepro` file: one step's batches, weights, buffers and random state."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradguard.core.step import Step
from gradguard.outputs import incident_log, log_folder
from gradguard.outputs.reproducer import blueprint, plain_data, replay_needs, variables
from gradguard.outputs.reproducer.replay_needs import ReplayNeeds
from gradguard.outputs.reproducer.whole_files import write_whole
from gradguard.records.incident import Incident
from gradguard.state.batches import named_tensors
from gradguard.state.edited_weights import SavedWeight
from gradguard.state.python.snapshot import holds_tensors
from gradguard.state.step_record import StepRecord

FORMAT = 1
SUFFIX = ".ggrepro"
_MAX_CAPTURED_BYTES = 256 * 2**20  # a closure may read a whole data set


def save(folder: Path, incident: Incident, step: Step, gradients: list[Tensor | None] | None) -> Path | None:
    """Write a step's reproducer, and return its path. Call it before the optimizer steps.

    Returns None for a step that another process could not run.

    Args:
        gradients: The repaired gradient of each of the step's parameters, if there was a repair.
    """
    loop = step.loop
    record = step.record
    recipe = loop.recipe()
    batches = loop.batches()
    if recipe is None or loop.why_no_replay():
        return None
    if recipe["loop"] == "closure" and _size_of(batches) > _MAX_CAPTURED_BYTES:
        return None
    if recipe.get("omits_gradients"):
        gradients = None
    modules = dict(modules_of(record.state.model))
    names = {id(weight): name for name, weight in weights_of(modules)}
    content = {
        "format": FORMAT,
        "incident": incident_log.to_record(incident),
        "recipe": plain_data.encode_setting("recipe", recipe),
        "model": blueprint.origin_of(type(modules[""])),
        "weights": _weights_before(record, modules),
        "trained": [names[id(weight)] for weight in step.parameters if id(weight) in names and weight.requires_grad],
        "state": _state_of(record, modules),
        "in_eval_mode": [path for path, module in modules.items() if not module.training],
        "batches": [plain_data.encode(batch) for batch in batches],
        "streams": [plain_data.encode(microbatch.streams.to_plain()) for microbatch in record.microbatches],
        "gradients": gradients and _gradients_by_name(step.parameters, gradients, names),
        "recent_norms": list(step.recent_norms),
        "variables": variables.describe(modules.values(), record.state.finder.code),
        "constructor": variables.constructor_of(type(modules[""])),
    }
    return _write(folder, content, modules)


def _size_of(batches: Any) -> int:
    """The bytes of all their tensors."""
    return sum(tensor.nbytes for _, tensor in named_tensors(batches))


def _weights_before(record: StepRecord, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Each weight by name. For one that the step's own code edits, it is the copy from before the step."""
    saved = {id(piece.weight): piece.value for piece in record.start.pieces if isinstance(piece, SavedWeight)}
    return {name: saved.get(id(weight), weight.detach()) for name, weight in weights_of(modules)}


def _gradients_by_name(
    parameters: list[Tensor], gradients: list[Tensor | None], names: dict[int, str]
) -> dict[str, Tensor]:
    return {
        names[id(parameter)]: gradient.detach()
        for parameter, gradient in zip(parameters, gradients, strict=False)
        if gradient is not None and id(parameter) in names
    }


def _write(folder: Path, content: dict[str, Any], modules: dict[str, nn.Module]) -> Path:
    """Add the model's layers, and write the file under a name that is free, with its needs beside it."""
    content = content | {"layers": blueprint.describe(modules, content["state"]), "folder": os.path.abspath(folder)}
    log_folder.create(folder.parent)
    folder.mkdir(exist_ok=True)
    stem = f"step_{content['incident']['step']:08d}"
    names = chain([stem], (f"{stem}_{number}" for number in count(1)))  # other runs may share the folder
    path = next(path for name in names if not (path := folder / f"{name}{SUFFIX}").exists())
    write_whole(path, partial(torch.save, content))
    replay_needs.write(path, _needs(content, modules[""]))
    return path


def _needs(content: dict[str, Any], model: nn.Module) -> ReplayNeeds:
    """What the user will have to give `gradguard replay` besides this content."""
    recipe = plain_data.decode(content["recipe"])
    needs = ReplayNeeds()
    if content["layers"] is None and not _can_be_constructed(model, recipe):
        needs.model = type(model).__name__
    if recipe.get("needs_loss", recipe["loop"] != "lightning"):
        needs.loss_variables = list(map(str, plain_data.decode(content["batches"][0])))
    return needs


def _can_be_constructed(model: nn.Module, recipe: dict[str, Any]) -> bool:
    """Whether a replay can make the model by calling its class with the saved hyperparameters.

    Torch's own classes do not count: `Sequential()` is a valid call, but not this model. Nor is a hyperparameter saved
    if it is code.
    """
    cls = type(model)
    given = arguments_for(cls, getattr(model, "hparams_initial", recipe.get("hyperparameters", {})))
    is_known = blueprint.can_be_imported(cls) and not blueprint.is_torchs_own(cls)
    return is_known and given is not None and not any(map(callable, given.values()))


def arguments_for(make: Any, hyperparameters: dict[str, Any]) -> dict[str, Any] | None:
    """The hyperparameters that a class or function takes; None if it needs others."""
    signature = inspect.signature(make)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    given = {key: value for key, value in hyperparameters.items() if takes_any or key in signature.parameters}
    try:
        signature.bind(**given)
    except TypeError:
        return None
    return given


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a reproducer's content. Raises `ValueError` for a file that is no reproducer, or has a newer format."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, weights_only=True, map_location=_restored)
        except torch.OutOfMemoryError:
            raise ValueError(f"{path} does not fit in the GPU's free memory") from None
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError):
            content = None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path} is not a GradGuard reproducer, or is damaged")
    if content["format"] > FORMAT:
        raise ValueError(f"{path} has format {content['format']}, and this GradGuard reads up to {FORMAT}: upgrade it")
    return content


def _restored(storage: Any, location: str) -> Any:
    """Put a loaded storage on a device that this machine has."""
    return torch.serialization.default_restore_location(storage, device_here(location))


def device_here(recorded: str) -> str:
    """The recorded device if this machine has it, else the first of its kind, else the CPU."""
    kind, _, index = recorded.partition(":")
    backend: Any = getattr(torch, kind, None)
    if kind == "cpu" or not hasattr(backend, "is_available") or not backend.is_available():
        return "cpu"
    return recorded if int(index or 0) < backend.device_count() else f"{kind}:0"


def modules_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, through the wrappers of DDP, Fabric and `torch.compile`."""
    inner = ["module"] if isinstance(module, DistributedDataParallel) else ["_orig_mod", "_forward_module"]
    children = dict(module.named_children())
    if wrapped := next((name for name in inner if name in children), None):
        yield from modules_of(children[wrapped], path)
        return
    yield path, module
    for name, child in children.items():
        yield from modules_of(child, f"{path}.{name}".lstrip("."))


def weights_of(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Each parameter with its full name. One that modules share comes once for each of them."""
    for path, module in modules.items():
        yield from module.named_parameters(path, recurse=False)


def _state_of(record: StepRecord, modules: dict[str, nn.Module]) -> dict[str, dict[str, Any]]:
    """By module: its buffers, its tensor attributes and the numbers that the step changes, as they were before it."""
    paths = {id(module): path for path, module in modules.items()}
    state: dict[str, dict[str, Any]] = {}
    for path, module in modules.items():
        for name, value in record.python.start.attributes_of(module).items():
            is_a_counter = type(value) in (bool, int, float) and vars(module).get(name) != value
            if is_a_counter or (holds_tensors(value) and name[0] != "_"):
                state.setdefault(path, {})[name] = plain_data.encode_setting(name, value)
    for buffer in record.start.buffers:
        owner, name = buffer.key
        if owner in paths:
            state.setdefault(paths[owner], {})[name] = plain_data.encode(buffer.value)
    return state
