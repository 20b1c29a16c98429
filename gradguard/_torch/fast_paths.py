"""Keep torch's transformer layers on their fast path for inference, which any function mode would switch off.

The two paths round otherwise, and give other values at padded positions.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard._torch.dispatch import script_as

_LAYERS = ("torch.nn.modules.transformer", "torch.nn.modules.activation")


@cache
def hide_modes_from_fast_paths() -> None:
    """Keep those layers from seeing the guard's modes, for good. It changes nothing while none of them is on."""
    plain = torch.overrides.has_torch_function

    def has_torch_function(args: Any) -> bool:
        if torch.compiler.is_dynamo_compiling() or sys._getframe(1).f_globals.get("__name__") not in _LAYERS:
            return plain(args)
        modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
        if not all(type(mode).__module__.startswith("gradguard.") for mode in modes):
            return plain(args)
        return plain(args) and any(map(_overrides_functions, args))

    script_as(has_torch_function, "aten::has_torch_function")
    torch.overrides.has_torch_function = has_torch_function


def _overrides_functions(value: Any) -> bool:
    """Whether it has a `__torch_function__` of its own, which would switch the fast path off without any mode."""
    method = getattr(type(value), "__torch_function__", None)
    return type(value) is not Tensor and method not in (None, torch._C._disabled_torch_function_impl)
