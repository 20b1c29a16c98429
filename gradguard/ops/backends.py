"""Which compiled module serves a device, and how a kernel in it is launched."""

from __future__ import annotations

import os
from importlib import import_module
from types import ModuleType
from typing import Any

import torch  # before the modules, so that they share its OpenMP runtime
from torch import Tensor


def _built(name: str) -> ModuleType | None:
    try:
        return import_module(f"gradguard.ops.{name}")
    except ModuleNotFoundError:
        return None


def _cpu_module() -> ModuleType:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    module = (_built("_cpu_avx2") if has_avx2 else None) or _built("_cpu")
    if module is None:
        raise ImportError(
            "gradguard's native module is missing. Python is probably importing an unbuilt checkout: "
            "run from another folder, or install the checkout with `pip install -e .`"
        )
    return module


def _cuda_module() -> ModuleType | None:
    if torch.version.cuda is None or os.environ.get("GRADGUARD_CUDA") == "0":
        return None
    module = _built("_cuda")
    # A driver that runs torch's CUDA runs ours too, unless ours is newer. Asking the driver would initialise it.
    return module if module is not None and module.cuda_major <= int(torch.version.cuda.partition(".")[0]) else None


cpu = _cpu_module()
cuda = _cuda_module()


def serves(tensor: Tensor) -> bool:
    return tensor.is_cpu or (cuda is not None and tensor.is_cuda)


def launch(kernel: str, device: torch.device, *arguments: Any) -> Any:
    """Calls a kernel of csrc/module.cpp. It trusts its arguments, and the caller keeps their tensors alive."""
    if device.type == "cpu":
        return getattr(cpu, kernel)((torch.get_num_threads(), 0, 0, 0), *arguments)
    with torch.cuda.device(device):
        flag = torch.empty(1, dtype=torch.int32, device=device)
        place = (1, device.index, torch.cuda.current_stream(device).cuda_stream, flag.data_ptr())
        return getattr(cuda, kernel)(place, *arguments)


def addresses(*tensors: Tensor | None) -> list[int]:
    """Zero for an absent or empty tensor."""
    return [tensor.data_ptr() if tensor is not None and tensor.numel() else 0 for tensor in tensors]
