"""Stand in for one of torch's kernels in its dispatcher."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey


@contextmanager
def kernel_wrapped(op: Any, dispatch_key: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route an op's calls on one backend to `wrapper`, below autograd. It gets the kernel, then the op's arguments."""
    backend = getattr(DispatchKey, dispatch_key)

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys.remove(DispatchKey.BackendSelect)
        kernel = partial(op.redispatch, below)
        if below.highestPriorityTypeId() == backend:
            return wrapper(kernel, *args, **kwargs)
        return kernel(*args, **kwargs)

    with torch.library._scoped_library(op.namespace, "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            # The last stop before the backends. Torch 2.8 could not hand us a backend's kernel that we had replaced.
            library.impl(op, run, "BackendSelect", with_keyset=True, allow_override=True)
        yield
