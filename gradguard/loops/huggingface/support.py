"""The set-ups of a `Trainer` that the guard cannot protect."""

from __future__ import annotations

import sys
from typing import Any

_NEEDED = ("_tr_loss", "_initial_global_step", "_clip_grad_norm", "_get_grad_norm", "_finalize_training")


def why_unsupported(trainer: Any) -> str | None:
    """Why the guard cannot protect this trainer, or None if it can. Call once the trainer has prepared its model."""
    if missing := [name for name in _NEEDED if not hasattr(trainer, name)]:
        version = sys.modules["transformers"].__version__
        return (
            f"this trainer's loop has no `{missing[0]}`: either transformers {version} is too old (5.27 is known to "
            "work), or a subclass has a training loop of its own"
        )
    if layout := _unsupported_layout(trainer):
        return f"under Hugging Face's Trainer it supports one device, DDP and FSDP2, and not {layout}"
    optimizer = getattr(trainer.args.optim, "value", trainer.args.optim)
    if optimizer.endswith(("lomo", "_layerwise")):
        return f"the optimizer `{optimizer}` moves the weights during the backward pass, before any check"
    return None


def _unsupported_layout(trainer: Any) -> str | None:
    """The name of the way in which the model is spread over devices, if the guard does not support that."""
    kind = trainer.accelerator.distributed_type.value
    ranks_per_batch = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
    layouts = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "XLA": kind == "XLA" or trainer.args.device.type == "xla",
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "Megatron-LM": kind == "MEGATRON_LM",
        "SageMaker's model parallelism": trainer.args.parallel_mode.value == "sagemaker_model_parallel",
        "tensor, context or sequence parallelism": ranks_per_batch > 1,
    }
    return next((name for name, is_used in layouts.items() if is_used), None)
