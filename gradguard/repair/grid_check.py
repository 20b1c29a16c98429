"""`grid_sample` cannot wait for an incident: on a CPU, torch's backward can segfault on a grid that is not finite."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch, ops
from gradguard.monkeypatch import patched
from gradguard.tensors import is_dense

# Torch's numbers for the mode and the paddings under which it can crash.
_BILINEAR = 0
_PADDINGS = {1: "border", 2: "reflection"}
_torch_grid_sampler = torch.grid_sampler


class GridCheck:
    """Stands in for torch's sampler, and is torch's own, bit for bit, for every call that cannot crash it."""

    def __init__(self) -> None:
        self.alarm = False
        """Whether a bad coordinate has had a live sample, even if no parameter's gradient shows it."""

        def grid_sampler(
            input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
        ) -> Tensor:
            padding = _PADDINGS.get(padding_mode) if interpolation_mode == _BILINEAR else None
            if padding and _can_be_scanned(input, grid) and not ops.all_finite(grid):
                bad = grid.isnan() if padding == "border" else ~grid.isfinite()
                if bad.any():
                    sampled = ops.grid_sample(input, grid, "bilinear", padding, align_corners)
                    return _UndefinedSlope.apply(sampled, grid, bad.any(-1)[:, None], self)
            return _torch_grid_sampler(input, grid, interpolation_mode, padding_mode, align_corners)

        self._grid_sampler = grid_sampler
        _torch.script_as(grid_sampler, "aten::grid_sampler")

    def installed(self) -> AbstractContextManager[None]:
        return patched(torch, "grid_sampler", self._grid_sampler)

    def muted(self) -> AbstractContextManager[None]:
        """A context that puts `alarm` back afterwards. For a trial, whose alarm does not count."""
        return patched(self, "alarm", self.alarm)


def raises_alarm(node: Node) -> bool:
    """Whether this is the node that `GridCheck` adds, whose bad gradient counts even if it reaches no parameter."""
    return node.name() == f"{_UndefinedSlope.__name__}Backward"


def _can_be_scanned(input: Tensor, grid: Tensor) -> bool:
    """Whether the call can crash in backward, and its grid's values can be read here."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _torch.inside_func_transform():
        return False
    if not (torch.is_grad_enabled() and is_dense(input) and is_dense(grid)):
        return False
    has_backward = input.requires_grad or grid.requires_grad
    return has_backward and grid.is_cpu and grid.dim() == 4


class _UndefinedSlope(torch.autograd.Function):
    """Gives the samples at bad coordinates a NaN slope, so that the usual rules decide whether they may stay."""

    @staticmethod
    def forward(ctx: Any, sampled: Tensor, grid: Tensor, bad: Tensor, check: GridCheck) -> Tensor:
        ctx.slope = torch.ones_like(bad, dtype=sampled.dtype).masked_fill_(bad, torch.nan)
        ctx.at_bad = ctx.slope - 1  # NaN there, and 0 elsewhere
        ctx.grid_dtype = grid.dtype
        ctx.check = check
        return sampled.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        gradient = cotangent * ctx.slope
        if ops.all_finite(gradient):
            return gradient, None, None, None
        ctx.check.alarm = True
        spoiled = (cotangent * ctx.at_bad).sum(1).unsqueeze(-1).expand(-1, -1, -1, 2)
        return gradient, spoiled.to(ctx.grid_dtype), None, None
