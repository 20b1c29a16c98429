"""Run a LightningModule's `training_step` outside `fit`, as a reproducer needs."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import lightning.pytorch
import pytorch_lightning
from torch import Tensor

from gradguard.monkeypatch import patched


@contextmanager
def training_steps(module: Any, recipe: dict[str, Any], step: int, device: str) -> Iterator[Callable[[Any, int], Any]]:
    """Yields a function that runs forward and backward on a batch, given its place in the window."""
    if not hasattr(module, "training_step"):
        raise ValueError(f"this reproducer is of a Lightning run, and {type(module).__name__} has no `training_step`")
    trainer = _trainer_for(module, recipe["precision"], device, recipe["limits"])
    trainer.fit_loop.epoch_progress.current.processed = recipe["epoch"]
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    trainer.training = True
    trainer.accumulate_grad_batches = recipe["accumulate"]

    def run(batch: Any, index: int) -> Tensor | None:
        with trainer.precision_plugin.train_step_context():
            output = module.training_step(batch, *recipe["arguments"][index])
        is_the_loss = output is None or isinstance(output, Tensor)
        loss = output if is_the_loss else output["loss"]
        if loss is not None:
            loss = loss / recipe["accumulate"]
            module.backward(loss)
        return loss

    with ExitStack() as stack:
        stack.enter_context(patched(module, "_trainer", trainer))
        stack.enter_context(patched(module, "log", lambda *args, **kwargs: None))
        module.trainer = trainer  # also for its children
        stack.callback(setattr, module, "trainer", None)
        with suppress(Exception):  # few steps look at their optimizer, and making one may need the data
            trainer.strategy.setup_optimizers(trainer)
            for group, rate in zip(trainer.optimizers[0].param_groups, recipe["learning_rates"], strict=False):
                group["lr"] = rate
        yield run


def build_layers(module: Any) -> None:
    """Run the hooks in which a module may make its layers."""
    if hasattr(module, "configure_model"):
        module.setup("fit")
        module.configure_model()


def _trainer_for(module: Any, precision: str, device: str, limits: dict[str, Any]) -> Any:
    """A silent Trainer of the module's own namespace, for `training_step` to read. It never runs `fit`."""
    package: Any = pytorch_lightning if isinstance(module, pytorch_lightning.LightningModule) else lightning.pytorch
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    # Given as a string, 16-mixed would silently become bf16 on a CPU.
    is_mixed = precision.endswith("-mixed")
    chosen = {"plugins": package.plugins.MixedPrecision(precision, device)} if is_mixed else {"precision": precision}
    lengths = {name: limits[name] for name in ("max_epochs", "max_steps")}  # a file sets nothing else
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            trainer = package.Trainer(accelerator=device, devices=1, **quiet, **chosen, **lengths)
    finally:
        logging.disable(before)
    trainer.strategy.connect(module)
    return trainer
