"""Sharded tensors, and keeping DDP from communicating."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradguard._torch.dispatch import TorchDispatchMode
from gradguard._torch.threads import wrapped_for_this_thread


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(local_part(tensor) is not tensor for tensor in tensors)


def collective_device(weights_device: torch.device | None) -> torch.device:
    """Where the default process group wants its tensors: the host if it can take them there, or else with the weights.

    Torch names only the kind of device, which would mean GPU 0 on each rank of a script that never sets another.
    """
    wanted = torch.device(torch.distributed.distributed_c10d._get_object_coll_device())
    return weights_device if weights_device is not None and weights_device.type == wanted.type else wanted


def comm_hook_states(wrapper: DistributedDataParallel) -> list[Any]:
    """The state that was registered with each of the wrapper's communication hooks."""
    return [state for _, state in getattr(wrapper, "_comm_hooks", ())]


def store_of_all_ranks() -> Any:
    """The default process group's key-value store."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> tuple[int, int]:
    """How many collectives this process has begun with all ranks, and with some. A backend with no count adds none."""
    dist: Any = torch.distributed
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 0
    with_all = with_some = 0
    for group in [*dist.distributed_c10d._world.pg_map]:
        count = 0
        for device in group._device_types:
            with suppress(RuntimeError, AttributeError):
                count += group._get_backend(device)._get_sequence_number_for_group()
        if group.size() == dist.get_world_size():
            with_all += count
        elif group.size() > 1:
            with_some += count
    return with_all, with_some


@contextmanager
def ddp_kept_local(together: bool) -> Iterator[None]:
    """Like `no_sync` on every DDP wrapper that runs, which the guard may never have been shown.

    `together` says that all ranks do this, so that buffers can be broadcast as usual.
    """
    wrappers = {}  # each with the flag to give back to it

    def forward(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        # DDP would remember the parameters as used, and fail on the next step that gives one no gradient.
        if self.find_unused_parameters and together:
            return plain(self, *args, **kwargs)
        if self not in wrappers:
            wrappers[self] = self.require_forward_param_sync
            self.require_forward_param_sync = together
        with self.no_sync():
            return plain(self, *args, **kwargs)

    try:
        with wrapped_for_this_thread(DistributedDataParallel, "forward", forward):
            yield
    finally:
        for wrapper, flag in wrappers.items():
            wrapper.require_forward_param_sync = flag


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise InterruptedError("code that one rank runs again by itself must not wait for the others")
        return op(*args, **(kwargs or {}))


def collectives_refused() -> AbstractContextManager[Any]:
    """Make each collective raise, which turns what would be a hang into an error."""
    return _NoCollectives() if torch.distributed.is_available() and torch.distributed.is_initialized() else ExitStack()
