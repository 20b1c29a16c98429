"""`grid_sample`, safe on any grid."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from gradguard.ops import backends, checks
from gradguard.ops.fused import FusedOp

# In the order of torch's numbers for them, and of the enums in csrc/kernels.h.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_FAR = 1024
"""Beyond this a coordinate is huge. Reflection first takes whole periods off it; otherwise it lies outside."""


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`F.grid_sample`, which gives NaN or crashes in backward when a coordinate is NaN, infinite or huge.

    Here a NaN coordinate counts as -1, and no non-finite coordinate gets a gradient. Infinite and huge ones sample
    zero under zero padding and the edge under border padding; under reflection, infinity samples the centre.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W).
        grid: (N, H_out, W_out, 2) or (N, D_out, H_out, W_out, 3), as x, y and z from -1 to 1.
        mode: "bilinear", "nearest", or in 2D "bicubic".
        padding_mode: "zeros", "border" or "reflection".
        align_corners: whether -1 and 1 are the centres of the corner pixels. None means False.
    """
    checks.require_floats("grid_sample", "input", input)
    checks.require_floats("grid_sample", "grid", grid)
    checks.require_one_device("grid_sample", input=input, grid=grid)
    dtype = checks.common_dtype("grid_sample", input=input, grid=grid)
    if input.is_cpu and checks.under_autocast(input):  # as torch does
        dtype = torch.promote_types(dtype, torch.float32)
    arguments = (checks.widened(input, dtype), checks.widened(grid, dtype), mode, padding_mode, bool(align_corners))
    _result_shape(*arguments)  # for its checks, which the twin does not make
    return checks.cast(SAMPLE(*arguments), dtype)


def grid_sample_in_torch(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    """The pure-torch twin of `grid_sample`."""
    batch, channels, *sizes = input.shape
    pixels = input.flatten(2)
    coordinates = grid.flatten(1, -2).unsqueeze(1).unbind(-1)
    axes = [
        _Axis(size, padding_mode, align_corners, fused=len(sizes) == 2).taps(coordinate, mode)
        for size, coordinate in zip(sizes, reversed(coordinates), strict=True)  # a grid has x first, an image last
    ]

    total = pixels.new_zeros(())
    reaches = pixels.new_zeros((), dtype=torch.bool)  # whether a sample reads any pixel at all
    for corner in product(*axes):
        offset = reaches.new_zeros((), dtype=torch.long)
        inside = reaches.new_ones(())
        weight = total.new_ones(())
        for size, (index, share) in zip(sizes, corner, strict=True):
            offset = offset * size + index
            inside = inside & (index >= 0) & (index < size)
            weight = weight * share
        values = pixels.gather(2, torch.where(inside, offset, 0).expand(-1, channels, -1))
        total = total + torch.where(inside, values, 0) * weight
        reaches = reaches | inside
    return torch.where(reaches, total, 0).reshape(batch, channels, *grid.shape[1:-1])


class _Axis:
    """Turns one axis's coordinates into pixels and weights. It mirrors `Axis` and `Taps` in csrc/maths/sampling.h."""

    def __init__(self, size: int, padding: str, align_corners: bool, fused: bool) -> None:
        self._size = size
        self._padding = padding
        self._fused = fused
        # In pixels: how far -1 is from 1, and where -1 lies.
        self._span = size - 1 if align_corners else size
        self._shift = 0.0 if align_corners else -0.5

    def taps(self, coordinate: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
        """The index and the weight of each pixel that is read."""
        position = self._position(coordinate)
        if mode != "bicubic":
            position = self._padded(position)
        if mode == "nearest":  # the weight keeps the grid in the graph, so that its gradient is zero and not None
            return [(position.round().long(), torch.where(position.isnan(), position, 1))]
        first = position.detach().floor()
        t = position - first
        s = 1 - t
        if mode == "bilinear":
            return [(first.long(), s), (first.long() + 1, t)]
        weights = (  # of cubic convolution with a = -0.75, as in torch
            -0.75 * t * s * s,
            (1.25 * t - 2.25) * t * t + 1,
            (1.25 * s - 2.25) * s * s + 1,
            -0.75 * s * t * t,
        )
        return [(self._padded(first + step).long(), weight) for step, weight in enumerate(weights, -1)]

    def _position(self, coordinate: Tensor) -> Tensor:
        """Any coordinate as a finite position in pixels, before padding."""
        coordinate = torch.where(coordinate.isnan(), -1, coordinate)
        far = coordinate.abs() > _FAR
        if self._padding == "reflection":
            coordinate = torch.where(coordinate.isinf(), 0, coordinate)
            coordinate = torch.where(far, coordinate - 4 * (coordinate.detach() / 4).floor(), coordinate)
            return self._unnormalised(coordinate)
        position = torch.where(far, coordinate.detach() * (self._size + 1), self._unnormalised(coordinate))
        return _held(position, -3, self._size + 2)

    def _unnormalised(self, coordinate: Tensor) -> Tensor:
        if self._fused or coordinate.is_cuda:  # `alpha` makes this round once, as the kernel does
            return torch.add(torch.full_like(coordinate, self._shift), coordinate + 1, alpha=self._span / 2)
        return (coordinate + 1) * (self._span / 2) + self._shift

    def _padded(self, position: Tensor) -> Tensor:
        """The position moved into the image, unless the padding is zeros."""
        if self._padding == "zeros":
            return position
        if self._padding == "reflection":
            period = max(2 * self._span, 1)
            distance = (position - self._shift).abs()
            ahead = distance - (distance.detach() / period).floor() * period
            position = torch.where(ahead > period - ahead, period - ahead, ahead) + self._shift
        return _held(position, 0, self._size - 1)


def _held(position: Tensor, low: int, high: int) -> Tensor:
    """A clamp that passes no gradient at its limits."""
    return torch.where((position > low) & (position < high), position, position.detach().clamp(low, high))


def _result_shape(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> tuple[int, ...]:
    if mode not in _MODES:
        raise ValueError(f"grid_sample expects a mode in {_MODES}, got {mode!r}")
    if padding_mode not in _PADDINGS:
        raise ValueError(f"grid_sample expects a padding_mode in {_PADDINGS}, got {padding_mode!r}")
    dims = input.dim() - 2
    if dims not in (2, 3) or any(size == 0 for size in input.shape[2:]):
        raise checks.wrong_shape("grid_sample", "input", "(N, C, H, W) or (N, C, D, H, W), with pixels", input)
    if mode == "bicubic" and dims == 3:
        raise checks.wrong_shape("grid_sample", "bicubic input", "(N, C, H, W)", input)
    if grid.dim() != input.dim() or grid.shape[0] != input.shape[0] or grid.shape[-1] != dims:
        sizes = "H_out, W_out" if dims == 2 else "D_out, H_out, W_out"
        raise checks.wrong_shape("grid_sample", "grid", f"({input.shape[0]}, {sizes}, {dims})", grid)
    return (*input.shape[:2], *grid.shape[1:-1])


def _run(
    cotangent: Tensor | None,
    outputs: list[Tensor | None],
    input: Tensor,
    grid: Tensor,
    mode: str,
    padding_mode: str,
    align_corners: bool,
) -> None:
    written = [*outputs, None, None] if cotangent is None else [None, *outputs]
    options = (_MODES.index(mode), _PADDINGS.index(padding_mode), align_corners)
    arrays = backends.addresses(input, grid, cotangent, *written)
    samples = math.prod(grid.shape[1:-1])
    backends.launch("grid_sample", input.device, input.itemsize, *options, tuple(input.shape), samples, arrays)


SAMPLE = FusedOp(
    "grid_sample",
    floats=["input", "grid"],
    options="str mode, str padding_mode, bool align_corners",
    shape=_result_shape,
    run=_run,
    twin=grid_sample_in_torch,
)
