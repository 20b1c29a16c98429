"""A trainer's step in a reproducer: what is saved of it, and how a process with no trainer runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradguard.loops.huggingface.microbatches import TrainerBatch, generates_its_batches
from gradguard.monkeypatch import patched

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def recipe_for(trainer: Any, microbatches: list[TrainerBatch]) -> dict[str, Any] | None:
    """What a reproducer needs to give each batch's loss the weight that the trainer gave it.

    None where the batches and the random streams do not tell what the model was given.
    """
    if generates_its_batches(trainer) or trainer.neftune_noise_alpha is not None:
        return None
    config = getattr(trainer.model, "config", None)
    needs_loss = _has_own_loss(trainer)
    counts_items = microbatches[0].items is not None
    is_normalized = trainer.loss_is_scaled_for_ga
    if is_normalized is None:
        is_normalized = (trainer.model_accepts_loss_kwargs and counts_items) or trainer.compute_loss_func is not None
    # DDP averages the ranks' gradients, which the trainer undoes for a loss that is divided by all ranks' items.
    ranks = trainer.args.world_size if counts_items and trainer.args.average_tokens_across_devices else 1
    return {
        "loop": "huggingface",
        "needs_loss": needs_loss,
        # Such a DDP cannot be kept from averaging in a replay, and one rank's batches do not give the average.
        "omits_gradients": getattr(trainer.model_wrapped, "find_unused_parameters", False),
        "items": [microbatch.items for microbatch in microbatches],
        "factors": [
            ranks / (1 if is_normalized else microbatch.position["current_gradient_accumulation_steps"])
            for microbatch in microbatches
        ],
        "precision": trainer.accelerator.mixed_precision if trainer.accelerator.native_amp else "no",
        "hyperparameters": {} if config is None else {"config": config},
    }


def _has_own_loss(trainer: Any) -> bool:
    """Whether the loss may be other than what the model returns for the batch."""
    stock = sys.modules["transformers.trainer"].Trainer
    methods = ("training_step", "compute_loss", "_prepare_inputs")
    if any(getattr(type(trainer), name) is not getattr(stock, name) for name in methods):
        return True
    return "compute_loss" in vars(trainer) or bool(trainer.compute_loss_func or trainer.label_smoother)


@contextmanager
def training_steps(
    model: nn.Module, recipe: dict[str, Any], loss: Callable[[Any, dict[str, Any]], Tensor] | None
) -> Iterator[Callable[[Any, int], Tensor]]:
    """Yields a function that runs forward and backward on a batch, given its place in the window."""
    if loss is None and recipe["needs_loss"]:
        raise ValueError("this reproducer's trainer had a loss of its own: pass `loss`, a function of model and inputs")

    def run(batch: Any, index: int) -> Tensor:
        items = recipe["items"][index]
        inputs = dict(batch)
        if items is not None:
            inputs["num_items_in_batch"] = items
        value = (loss or _models_own_loss)(model, inputs) * recipe["factors"][index]
        value.backward()
        return value

    with _autocast(model, recipe["precision"]):
        yield run


def _models_own_loss(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    outputs = model(**inputs)
    return outputs["loss"] if isinstance(outputs, dict) else outputs[0]


def _autocast(model: nn.Module, precision: str) -> AbstractContextManager[None]:
    """Use mixed precision around the model's forward pass only, as Accelerate does."""
    if precision not in _HALF_TYPES:
        return nullcontext()
    from accelerate.utils import convert_outputs_to_fp32

    autocast = torch.autocast(next(model.parameters()).device.type, _HALF_TYPES[precision])
    return patched(model, "forward", convert_outputs_to_fp32(autocast(model.forward)))
