"""The scan by our CUDA kernel, on each GPU where that is seen to work."""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch import Tensor

from gradguard._torch import without_dispatch_modes
from gradguard.ops import backends

Spans = dict[int, bytes]
"""For each GPU's index, where its tensors lie. The caller keeps them alive."""


def spans_of(tensors: list[Tensor], modest: bool) -> tuple[Spans, list[Tensor]]:
    """Split the tensors into spans that the kernel can read, and the tensors that it cannot."""
    if backends.cuda is None:
        return {}, tensors
    spans, unread = backends.cpu.cuda_spans_of(tensors, backends.TENSOR_ACCESS, modest)
    return (spans, unread) if all(map(_kernel_works_on, spans)) else ({}, tensors)


def passes(spans: Spans) -> bool:
    """Scan them, with one launch for each GPU."""
    return all(backends.launch("all_finite", torch.device("cuda", index), packed) for index, packed in spans.items())


@cache
def _kernel_works_on(index: int) -> bool:
    """Whether the kernel tells a good row from a bad one on this GPU.

    A module built for other architectures must not let a NaN pass, or stop a run.
    """
    with without_dispatch_modes():
        values = torch.ones(2, 100_003, device=f"cuda:{index}")
        values[1, -1] = torch.nan
        rows = values.unbind()
    try:
        verdicts = [passes(backends.cpu.cuda_spans_of([row], backends.TENSOR_ACCESS, False)[0]) for row in rows]
        fault = "" if verdicts == [True, False] else "It gave a wrong answer"
    except backends.KernelError as error:
        if backends.ran_out_of_memory(error):  # no verdict on the kernel
            raise
        fault = str(error)
    if fault:
        warnings.warn(f"gradguard's CUDA scan does not work on cuda:{index}, so torch's is used. {fault}", stacklevel=1)
    return not fault
