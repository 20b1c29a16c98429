import subprocess
import sys

import pytest
import torch

from gradguard.ops import backends

CUDA = backends._built("_cuda")
needs_cuda_module = pytest.mark.skipif(CUDA is None, reason="built without nvcc")


def test_importing_is_light():
    script = """
import sys, torch, gradguard
assert not torch.cuda.is_initialized()
print([name for name in ("torch._dynamo", "sympy", "lightning", "kornia") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@needs_cuda_module
def test_the_cuda_module_serves_only_a_torch_with_a_cuda_as_new(monkeypatch):
    monkeypatch.delenv("GRADGUARD_CUDA", raising=False)
    for version, expected in [(None, None), (f"{CUDA.cuda_major - 1}.8", None), (f"{CUDA.cuda_major}.0", CUDA)]:
        monkeypatch.setattr(torch.version, "cuda", version)
        assert backends._cuda_module() is expected
    monkeypatch.setenv("GRADGUARD_CUDA", "0")
    assert backends._cuda_module() is None


@needs_cuda_module
def test_a_cuda_failure_says_how_to_go_on():
    no_such_device = (1, 10_000, 0, 0)
    with pytest.raises(RuntimeError, match="Set GRADGUARD_CUDA=0"):
        CUDA.all_finite(no_such_device, b"")
