"""Ways into a training loop that calls nothing of ours between its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from gradguard._torch.compiling import never_compiled, swap_compiler
from gradguard._torch.distributed import collectives_so_far
from gradguard.monkeypatch import wrap_for_good

_WRAPPED = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod", "_FabricModule": "_forward_module"}


@contextmanager
def function_mode_underneath(mode: TorchFunctionMode) -> Iterator[None]:
    """Put a mode at the bottom of the stack, to outlast the user's `with` blocks, which each pop whatever is on top."""
    with _stack_of_modes() as stack:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        position = 1 if default in stack[:1] else 0  # the mode of `set_default_device` insists on the very bottom
        stack.insert(position, mode)
    try:
        yield
    finally:
        with _stack_of_modes() as stack:
            stack[:] = (other for other in stack if other is not mode)


@contextmanager
def _stack_of_modes() -> Iterator[list[Any]]:
    """The function modes as a list to edit, from the bottom up."""
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    yield stack
    for mode in stack:
        _push_mode(mode)


def tap_backward_passes(after: Callable[[tuple[Any, ...], bool, int], None]) -> None:
    """Call `after` at the end of each backward pass, for good.

    It gets the pass's roots, whether it added to `.grad`, and the count of collectives with all ranks before it.
    """

    def tapped(plain: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            # The compiler is off for the guard's own code, and on for the user's pass.
            compiler = swap_compiler(None)
            collectives = collectives_so_far()[0]
            swap_compiler(compiler)
            result = plain(roots, *args, **kwargs)
            swap_compiler(None)
            try:
                after(roots, kwargs["accumulate_grad"], collectives)
            finally:
                swap_compiler(compiler)
            return result

        return run_backward

    wrap_for_good(torch.autograd, "_engine_run_backward", tapped)


def tap_optimizers(made: Callable[[Optimizer], None], step: Callable[..., Any]) -> None:
    """Tell `made` of each new optimizer, and route its steps to `step`, which gets the plain method first.

    It holds for good. Steps are routed only for a class whose first instance is yet to be made.
    """
    with_hooks = Optimizer.profile_hook_step
    prepare = Optimizer._patch_step_function

    def tapped(method: Any) -> Any:
        plain = with_hooks(method)
        return never_compiled(wraps(plain)(lambda *args, **kwargs: step(plain, *args, **kwargs)))

    def prepared(optimizer: Optimizer) -> None:
        prepare(optimizer)
        made(optimizer)

    Optimizer.profile_hook_step = staticmethod(tapped)  # type: ignore[assignment]
    Optimizer._patch_step_function = prepared  # type: ignore[assignment]


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """The scale as a tensor on its device, so that reading it need not wait."""
    return scaler._scale


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scaler has unscaled this optimizer's gradients since its last update."""
    record = scaler._per_optimizer_states.get(id(optimizer))
    return record is not None and record["stage"] is not OptState.READY


def steps_with_all_ranks(module: torch.nn.Module) -> bool:
    """Whether it is a DDP wrapper over all ranks. Not under `join`, where some run out of steps before the others."""
    if not isinstance(module, DistributedDataParallel):
        return False
    return module.process_group.size() == torch.distributed.get_world_size() and not module._join_config.enable


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The user's own module, inside those of DDP, `torch.compile` and Fabric."""
    name = _WRAPPED.get(type(module).__name__)
    return module if name is None else unwrapped(getattr(module, name))
