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
"""Modules that may share all their parameters with the one from which they were made."""
_UNSUPPORTED = {"deepspeed": "DeepSpeed", "torch_xla": "XLA"}


class Models(nn.ModuleDict):
    """All that a script trains, where that is not one module."""


def model_holding(parameters: list[Tensor]) -> nn.Module:
    """The one module that holds these parameters, or else a `Models` of all that do and of any loose tensors."""
    roots = {id(root): root for root in map(_torch.unwrapped, _outermost(modules_holding(parameters)))}
    held = {id(parameter) for root in roots.values() for parameter in root.parameters()}
    loose = [parameter for parameter in parameters if id(parameter) not in held]
    models = _largest(list(roots.values()))
    if len(models) == 1 and not loose:
        return models[0]

    # In the parameters' order, so that all ranks give the same names.
    place = {id(parameter): index for index, parameter in enumerate(parameters)}
    models.sort(key=lambda model: min(place.get(id(parameter), len(place)) for parameter in model.parameters()))
    if loose:
        models.append(nn.ParameterList(loose))
    return _named_by_class(models)


def _named_by_class(models: list[nn.Module]) -> Models:
    named = Models()
    seen = Counter[str]()
    for model in models:
        name = type(model).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = model
    return named


def unsupported_part_of(optimizer: Optimizer) -> str | None:
    """The name of what rules this optimizer out, such as "DeepSpeed". Call within its step: it looks at the stack."""
    parameters = parameters_of(optimizer)
    # DeepSpeed's engine steps a torch optimizer on weights of its own, once the ranks have shared their gradients.
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    engines = [caller for caller in callers if caller.startswith("deepspeed.runtime.")]
    for module in (type(optimizer).__module__, *engines):
        if name := _UNSUPPORTED.get(module.partition(".")[0]):
            return name
    if any(parameter.device.type == "xla" for parameter in parameters):
        return "XLA"
    if any(map(_is_flattened_by_fsdp1, parameters)):
        return "FSDP1"
    return None


def _is_flattened_by_fsdp1(parameter: Tensor) -> bool:
    return type(parameter).__name__ == "FlatParameter" or bool(vars(parameter).get("_fsdp_flattened"))


def modules_holding(parameters: list[Tensor]) -> list[nn.Module]:
    """All modules that hold any of these. A parameter does not know its module, so this looks through all objects."""
    wanted = {id(parameter) for parameter in parameters if isinstance(parameter, nn.Parameter)}
    if not wanted:
        return []
    modules = (value for value in gc.get_objects() if issubclass(type(value), nn.Module) and type(value) is not Models)
    initialized = (module for module in modules if "_modules" in vars(module))
    return [module for module in initialized if not wanted.isdisjoint(map(id, module.parameters()))]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if id(module) not in inner]


def _largest(models: list[nn.Module]) -> list[nn.Module]:
    """These without any that adds no parameter, as a slice of a `Sequential` and a traced copy do not."""

    def largest_and_original_first(model: nn.Module) -> tuple[int, bool]:
        return -len([*model.parameters()]), isinstance(model, _COPIES)

    found = []
    held: set[int] = set()
    for model in sorted(_outermost(models), key=largest_and_original_first):
        own = set(map(id, model.parameters()))
        if not held.issuperset(own):
            found.append(model)
            held |= own
    return found
