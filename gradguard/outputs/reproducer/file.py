"""The `.ggrepro` file: one step's batches, weights, buffers and random state."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Iterator
from functools import partial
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
    """Call before the optimizer steps. Returns None for a step that another process could not run."""
    loop = step.loop
    window = step.record
    parameters = step.parameters
    recipe = loop.recipe()
    batches = loop.batches()
    if recipe is None or loop.why_no_replay():
        return None
    if recipe["loop"] == "closure" and sum(each.nbytes for _, each in named_tensors(batches)) > _MAX_CAPTURED_BYTES:
        return None
    modules = dict(modules_of(window.state.model))
    names = {id(weight): name for name, weight in weights_of(modules)}
    gradients = None if recipe.get("omits_gradients") else gradients
    repaired = zip(parameters, gradients or (), strict=False)
    before = {id(each.weight): each.value for each in window.start.pieces if isinstance(each, SavedWeight)}
    content = {
        "format": FORMAT,
        "incident": incident_log.to_record(incident),
        "recipe": plain_data.encode_setting("recipe", recipe),
        "model": blueprint.origin_of(type(modules[""])),
        "weights": {name: before.get(id(weight), weight.detach()) for name, weight in weights_of(modules)},
        "trained": [names[id(each)] for each in parameters if id(each) in names and each.requires_grad],
        "state": _state_of(window, modules),
        "in_eval_mode": [path for path, module in modules.items() if not module.training],
        "batches": [plain_data.encode(batch) for batch in batches],
        "streams": [plain_data.encode(each.streams.to_plain()) for each in window.microbatches],
        "gradients": gradients and {names[id(p)]: g.detach() for p, g in repaired if g is not None and id(p) in names},
        "recent_norms": list(step.recent_norms),
        "variables": variables.describe(modules.values(), window.state.finder.code),
        "constructor": variables.constructor_of(type(modules[""])),
    }
    return _write(folder, content, modules)


def _write(folder: Path, content: dict[str, Any], modules: dict[str, nn.Module]) -> Path:
    content = content | {"layers": blueprint.describe(modules, content["state"]), "folder": os.path.abspath(folder)}
    log_folder.create(folder.parent)
    folder.mkdir(exist_ok=True)
    stem = f"step_{content['incident']['step']:08d}"
    path = folder / f"{stem}{SUFFIX}"
    if path.exists():  # from another run in the same folder
        path = folder / f"{stem}_{len(list(folder.glob(f'{stem}*{SUFFIX}')))}{SUFFIX}"
    write_whole(path, partial(torch.save, content))
    replay_needs.write(path, _needs(content, modules[""]))
    return path


def _needs(content: dict[str, Any], model: nn.Module) -> ReplayNeeds:
    recipe = plain_data.decode(content["recipe"])
    is_plain = recipe.get("needs_loss", recipe["loop"] != "lightning")
    return ReplayNeeds(
        model=None if content["layers"] is not None or _can_be_constructed(model, recipe) else type(model).__name__,
        loss_variables=list(map(str, plain_data.decode(content["batches"][0]))) if is_plain else None,
    )


def _can_be_constructed(model: nn.Module, recipe: dict[str, Any]) -> bool:
    """`Sequential()` is a valid call, but not this model; and a hyperparameter that is code is not saved."""
    cls = type(model)
    given = arguments_for(cls, getattr(model, "hparams_initial", recipe.get("hyperparameters", {})))
    is_known = blueprint.can_be_imported(cls) and not blueprint.is_torchs_own(cls)
    return is_known and given is not None and not any(map(callable, given.values()))


def arguments_for(make: Any, hyperparameters: dict[str, Any]) -> dict[str, Any] | None:
    """Those that a class or function takes; None if it needs others."""
    signature = inspect.signature(make)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    given = {key: value for key, value in hyperparameters.items() if takes_any or key in signature.parameters}
    try:
        signature.bind(**given)
    except TypeError:
        return None
    return given


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises `ValueError` for a file that is no reproducer, or has a newer format."""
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
    return torch.serialization.default_restore_location(storage, device_here(location))


def device_here(recorded: str) -> str:
    """The recorded device if this machine has it, else the first of its kind, else the CPU."""
    kind, _, index = recorded.partition(":")
    backend: Any = getattr(torch, kind, None)
    if kind == "cpu" or not (hasattr(backend, "is_available") and backend.is_available()):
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
    for path, module in modules.items():
        yield from module.named_parameters(path, recurse=False)


def _state_of(window: StepRecord, modules: dict[str, nn.Module]) -> dict[str, dict[str, Any]]:
    """By module: its buffers, its tensor attributes and the numbers that the step changes, as they were before it."""
    paths, state = {id(module): path for path, module in modules.items()}, dict[str, dict[str, Any]]()
    for path, module in modules.items():
        for name, value in window.python.start.attributes_of(module).items():
            is_a_counter = type(value) in (bool, int, float) and vars(module).get(name) != value
            if is_a_counter or (holds_tensors(value) and name[0] != "_"):
                state.setdefault(path, {})[name] = plain_data.encode_setting(name, value)
    for buffer in window.start.buffers:
        owner, name = buffer.key
        if owner in paths:
            state.setdefault(paths[owner], {})[name] = plain_data.encode(buffer.value)
    return state
