"""Which compiled module serves a device, and how a kernel in it is launched."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch  # before the modules, so that they share its OpenMP runtime
from torch import Tensor, nn

_DTYPES_BY_CODE = {  # as in csrc/dlpack.h
    0: (torch.int8, torch.int16, torch.int32, torch.int64),
    1: (torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    2: (torch.float16, torch.float32, torch.float64),
    4: (torch.bfloat16,),
    5: (torch.complex32, torch.complex64, torch.complex128),
    6: (torch.bool,),
    10: (torch.float8_e4m3fn,),
    11: (torch.float8_e4m3fnuz,),
    12: (torch.float8_e5m2,),
    13: (torch.float8_e5m2fnuz,),
    14: (torch.float8_e8m0fnu,),
}
TYPE_CODES = {dtype: code for code, dtypes in _DTYPES_BY_CODE.items() for dtype in dtypes}

TENSOR_ACCESS = (Tensor, nn.Parameter, vars(Tensor).get("__dlpack_c_exchange_api__", TYPE_CODES))
"""What csrc/spans.h reads a tensor with. Where torch lacks DLPack's table, it reads attributes, which is slower."""


class KernelError(RuntimeError):
    """One of our CUDA kernels could not run, on a device that is otherwise well."""


def _built(name: str) -> ModuleType | None:
    """The compiled module of this name, if it was built."""
    try:
        return import_module(f"gradguard.ops.{name}")
    except ModuleNotFoundError:
        return None


def _cpu_module() -> ModuleType:
    """The fastest one that this processor can run."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    module = (_built("_cpu_avx2") if has_avx2 else None) or _built("_cpu")
    if module is None:
        raise ImportError(
            "gradguard's native module is missing. Python is probably importing an unbuilt checkout: "
            "run from another folder, or install the checkout with `pip install -e .`"
        )
    return module


def _wants_cuda() -> bool:
    return torch.version.cuda is not None and os.environ.get("GRADGUARD_CUDA") != "0"


def _cuda_module() -> ModuleType | None:
    """The CUDA module, if it is wanted, was built, and can run here."""
    if not _wants_cuda():
        return None
    module = _built("_cuda")
    torchs_major = int(str(torch.version.cuda).partition(".")[0])
    # A driver that runs torch's CUDA runs ours too, unless ours is newer. Asking the driver would initialise it.
    return module if module is not None and module.cuda_major <= torchs_major else None


cpu = _cpu_module()
cuda = _cuda_module()


@cache
def warn_if_cuda_kernels_are_missing() -> None:
    """Say how to get them, once. Not on ROCm or under `GRADGUARD_CUDA=0`, where there is nothing to get."""
    if cuda is not None or not _wants_cuda():
        return
    module = _built("_cuda")
    lack = "was installed without CUDA kernels" if module is None else f"was built for CUDA {module.cuda_major}"
    warnings.warn(
        f"gradguard {lack}, so it uses slower torch ops on this GPU. To get the kernels, put the nvcc of CUDA "
        f"{torch.version.cuda} on PATH and install gradguard again, with pip's `--force-reinstall --no-deps "
        "--no-cache-dir`. Set GRADGUARD_CUDA=0 to go without them and silence this",
        stacklevel=1,
    )


def serves(tensor: Tensor) -> bool:
    """Whether a compiled module serves the tensor's device."""
    return tensor.is_cpu or (cuda is not None and tensor.is_cuda)


def launch(kernel: str, device: torch.device, *arguments: Any) -> Any:
    """Calls a kernel of csrc/module.cpp. It trusts its arguments, and the caller keeps their tensors alive."""
    if device.type == "cpu":
        return getattr(cpu, kernel)((torch.get_num_threads(), 0, 0, 0), *arguments)
    with torch.cuda.device(device):
        flag = torch.empty(1, dtype=torch.int32, device=device)
        place = (1, device.index, torch.cuda.current_stream(device).cuda_stream, flag.data_ptr())
        try:
            return getattr(cuda, kernel)(place, *arguments)
        except RuntimeError as error:
            reason = str(error)
        # An earlier kernel's fault, such as a device assert, fails every later call. Then torch raises its own error.
        torch.cuda.synchronize(device)
    raise KernelError(f"gradguard's CUDA kernel failed: {reason}. Set GRADGUARD_CUDA=0 to use pure-torch ops instead")


def ran_out_of_memory(error: RuntimeError) -> bool:
    """Whether the error says so. MPS and the CUDA runtime tell it only by their words."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def addresses(*tensors: Tensor | None) -> list[int]:
    """Where each tensor's data begins. Zero for an absent or empty one."""
    return [tensor.data_ptr() if tensor is not None and tensor.numel() else 0 for tensor in tensors]
