"""The insides of tensors, modules and scalers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

_VERSION = attrgetter("_version")

_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def version(tensor: Tensor) -> int:
    """A count of the tensor's in-place edits."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def versions(tensors: list[Tensor]) -> list[int]:
    """The `version` of each, with no call in Python unless one is an inference tensor."""
    try:
        return [*map(_VERSION, tensors)]
    except RuntimeError:
        return list(map(version, tensors))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers, `None` entries included."""
    return module._buffers


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def own_weights(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The live tables of the hooks that a pass runs on a module."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += module._backward_pre_hooks, module._backward_hooks
    return [table for table in tables if isinstance(table, dict)]


def gradient_hook_tables(weights: Sequence[Tensor]) -> list[dict[int, Any]]:
    """The live tables of the hooks on these weights' gradients. A weight has none until its first hook."""
    return [table for weight in weights for table in _GRADIENT_HOOKS(weight) if table is not None]


def norms_of(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """The norm of each, in one fused call."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def _cloned_in_turn(tensors: list[Tensor]) -> Sequence[Tensor]:
    return [tensor.clone() for tensor in tensors]


clones_of: Callable[[list[Tensor]], Sequence[Tensor]] = getattr(torch, "_foreach_clone", _cloned_in_turn)
"""A copy of each, in one fused call where torch has one. Older releases do not."""


def saved_unscale_records(scaler: GradScaler) -> Callable[[], None]:
    """A function that restores which optimizers the scaler has unscaled since its last update."""
    return partial(setattr, scaler, "_per_optimizer_states", scaler._per_optimizer_states)


def gradient_hooks_in_use(weights: Sequence[Tensor]) -> Iterator[dict[int, Any]]:
    """Those of the tables that hold a hook. Every step asks, so no Python runs for each weight."""
    return filter(None, chain.from_iterable(map(_GRADIENT_HOOKS, weights)))


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether hooks of its own run as its step begins, and so before any closure."""
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))
