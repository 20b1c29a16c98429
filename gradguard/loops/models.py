"""Find the model that a script trains, knowing only its optimizers' parameters."""

from __future__ import annotations

import gc
import traceback
from collections import Counter

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.state.weights import parameters_of

_COPIES = (torch.jit.ScriptModule, torch.fx.GraphModule)
_UNSUPPORTED = {"deepspeed": "DeepSpeed", "torch_xla": "XLA"}


class Models(nn.ModuleDict):
    """All that a script trains, where that is not one module."""


def model_holding(parameters: list[Tensor]) -> nn.Module:
    roots = {id(each): each for each in map(_torch.unwrapped, _outermost(modules_holding(parameters)))}
    held = {id(parameter) for root in roots.values() for parameter in root.parameters()}
    loose = [each for each in parameters if id(each) not in held]
    models = _largest(list(roots.values()))
    if len(models) == 1 and not loose:
        return models[0]
    # In the parameters' order, so that all ranks give the same names.
    place = {id(each): index for index, each in enumerate(parameters)}
    models.sort(key=lambda model: min(place.get(id(each), len(place)) for each in model.parameters()))
    named, seen = Models(), Counter[str]()
    for model in [*models, *([nn.ParameterList(loose)] if loose else [])]:
        seen[name := type(model).__name__] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = model
    return named


def unsupported_part_of(optimizer: Optimizer) -> str | None:
    parameters = parameters_of(optimizer)
    # DeepSpeed's engine steps a torch optimizer on weights of its own, once the ranks have shared their gradients.
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    for module in (type(optimizer).__module__, *(each for each in callers if each.startswith("deepspeed.runtime."))):
        if name := _UNSUPPORTED.get(module.partition(".")[0]):
            return name
    if any(each.device.type == "xla" for each in parameters):
        return "XLA"
    if any(type(each).__name__ == "FlatParameter" or vars(each).get("_fsdp_flattened") for each in parameters):
        return "FSDP1"
    return None


def modules_holding(parameters: list[Tensor]) -> list[nn.Module]:
    """A parameter does not know its module, so this looks through all objects."""
    if not (wanted := {id(each) for each in parameters if isinstance(each, nn.Parameter)}):
        return []
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module) and type(each) is not Models)
    made = (each for each in modules if "_modules" in vars(each))
    return [each for each in made if not wanted.isdisjoint(map(id, each.parameters()))]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    return [each for each in modules if id(each) not in inner]


def _largest(models: list[nn.Module]) -> list[nn.Module]:
    """Without those that add no parameter, as a slice of a `Sequential` and a traced copy do not."""
    found, held = [], set[int]()
    for model in sorted(_outermost(models), key=lambda each: (-len([*each.parameters()]), isinstance(each, _COPIES))):
        if not held.issuperset(own := set(map(id, model.parameters()))):
            found.append(model)
            held |= own
    return found
