"""PyTorch3D's three ways to blend the points over each pixel."""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.ops import backends, checks
from gradguard.ops.fused import FusedOp

_BLENDS = ("alpha_composite", "norm_weighted_sum", "weighted_sum")  # in the order of `Blend` in csrc/kernels.h
_LEAST_TOTAL = 1e-4  # the divisor of `norm_weighted_sum`


def alpha_composite(indices: Tensor, alphas: Tensor, features: Tensor) -> Tensor:
    """The sum over layers k of `alphas[k] * prod(1 - alphas[:k]) * features[:, indices[k]]`.

    The usual backward divides that product by `1 - alpha`, which fails at an opaque point. This one never divides.

    Args:
        indices: (N, K, H, W), int32 or int64, front to back. A negative one is skipped, whatever its alpha.
        alphas: (N, K, H, W).
        features: (C, P).

    Returns:
        (N, C, H, W).

    Raises:
        IndexError: if an index is P or more. On CUDA, finding that out costs a host sync.
    """
    return _composite(indices, alphas, features, "alpha_composite")


def norm_weighted_sum(indices: Tensor, alphas: Tensor, features: Tensor) -> Tensor:
    """`weighted_sum` over the sum of the alphas. Arguments are as for `alpha_composite`.

    The plain quotient is 0 / 0 at an empty pixel. As in PyTorch3D the divisor is at least 1e-4; the gradient is that
    of this clamped quotient.
    """
    return _composite(indices, alphas, features, "norm_weighted_sum")


def weighted_sum(indices: Tensor, alphas: Tensor, features: Tensor) -> Tensor:
    """The sum over layers k of `alphas[k] * features[:, indices[k]]`. Arguments are as for `alpha_composite`.

    Masking skipped layers by a product lets their NaN alphas into the result and the gradients. Here they are inert.
    """
    return _composite(indices, alphas, features, "weighted_sum")


def composite_in_torch(alphas: Tensor, features: Tensor, indices: Tensor, blend: str) -> Tensor:
    """The pure-torch twin of all three."""
    present = indices >= 0
    weights = alphas = torch.where(present, alphas, 0)
    if blend == "alpha_composite" and alphas.shape[1] > 1:
        # Not cumprod: its backward divides, and loses the gradient once the product underflows.
        light = [torch.ones_like(alphas[:, 0])]
        for alpha in alphas.unbind(1)[:-1]:
            light.append(light[-1] * (1 - alpha))
        weights = alphas * torch.stack(light, 1)
    elif blend == "norm_weighted_sum":
        weights = alphas / alphas.sum(1, keepdim=True).clamp(min=_LEAST_TOTAL)
    # Skipped layers read a spare point of zeros, put first so that an index past the features stays out of range.
    table = torch.cat([features.new_zeros(features.shape[0], 1), features], 1)
    layers = table[:, indices.long().clamp(-1, features.shape[1]) + 1]
    return torch.where(present, weights * layers, 0).sum(2).transpose(0, 1).contiguous()


def _composite(indices: Tensor, alphas: Tensor, features: Tensor, blend: str) -> Tensor:
    checks.require_tensor(blend, "indices", indices)
    checks.require_floats(blend, "alphas", alphas)
    checks.require_floats(blend, "features", features)
    checks.require_one_device(blend, indices=indices, alphas=alphas, features=features)
    _result_shape(alphas, features, indices, blend)  # for its checks, which the twin does not make
    dtype = checks.common_dtype(blend, alphas=alphas, features=features)
    blended = COMPOSITE(checks.widened(alphas, dtype), checks.widened(features, dtype), indices, blend)
    return checks.cast(blended, dtype)


def _result_shape(alphas: Tensor, features: Tensor, indices: Tensor, blend: str) -> tuple[int, ...]:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{blend} expects indices to be int32 or int64, got {indices.dtype}")
    if indices.dim() != 4:
        raise checks.wrong_shape(blend, "indices", "(N, K, H, W)", indices)
    if alphas.shape != indices.shape:
        raise checks.wrong_shape(blend, "alphas", tuple(indices.shape), alphas)
    if features.dim() != 2:
        raise checks.wrong_shape(blend, "features", "(C, P)", features)
    return (indices.shape[0], features.shape[0], *indices.shape[2:])


def _run(
    cotangent: Tensor | None,
    outputs: list[Tensor | None],
    alphas: Tensor,
    features: Tensor,
    indices: Tensor,
    blend: str,
) -> None:
    if cotangent is None:
        written = [*outputs, None, None]
    else:  # the kernels use the alphas' gradient as scratch space
        written = [None, torch.empty_like(alphas) if outputs[0] is None else outputs[0], outputs[1]]
    batch, layers, height, width = indices.shape
    sizes = (batch, layers, height * width, *features.shape)
    arrays = backends.addresses(indices, alphas, features, cotangent, *written)
    options = (alphas.itemsize, _BLENDS.index(blend), indices.itemsize)
    are_in_range = backends.launch("composite", alphas.device, *options, sizes, arrays)
    if not are_in_range and cotangent is None:
        raise IndexError(f"{blend} got the index {int(indices.max())}, but features has {features.shape[1]} points")


COMPOSITE = FusedOp(
    "composite",
    floats=["alphas", "features"],
    integers=["indices"],
    options="str blend",
    shape=_result_shape,
    run=_run,
    twin=composite_in_torch,
)
