"""The set-ups of a Lightning `Trainer` that the guard cannot protect."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

from torch.amp import GradScaler

from gradguard.callbacks.loop import callbacks_of_kind
from gradguard.callbacks.manual import OWN_SCALER

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_EPOCH_LOOP = "fit_loop.epoch_loop"
_NEEDED = (
    "_logger_connector.on_batch_start",
    "_logger_connector.on_batch_end",
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "lightning_module._param_requires_grad_state",
    "fit_loop._combined_loader",
    "fit_loop._should_accumulate",
    f"{_EPOCH_LOOP}._batches_that_stepped",
    f"{_EPOCH_LOOP}._results",
    f"{_EPOCH_LOOP}.batch_progress",
    f"{_EPOCH_LOOP}.update_lr_schedulers",
    f"{_EPOCH_LOOP}.val_loop.run",
    f"{_EPOCH_LOOP}.automatic_optimization._make_closure",
    f"{_EPOCH_LOOP}.automatic_optimization._optimizer_step",
    f"{_EPOCH_LOOP}.automatic_optimization._skip_backward",
    f"{_EPOCH_LOOP}.automatic_optimization.optim_progress",
    f"{_EPOCH_LOOP}.manual_optimization._output",
    f"{_EPOCH_LOOP}.manual_optimization.advance",
    f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress",
)
"""Lightning's private names that the adapters use, from the trainer."""


def why_unsupported(trainer: Any) -> str | None:
    """Why the guard cannot protect this trainer, in words for the user. None if it can."""
    if missing := _missing_name(trainer):
        lightnings_own = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer")
        package = lightnings_own.__module__.partition(".")[0]
        version = sys.modules[package].__version__
        return f"{package} {version} has no `{missing}`. Versions 2.4 to 2.6 are known to work"

    strategy = trainer.strategy
    lineage = {kind.__name__ for kind in type(strategy).__mro__}
    is_xla = any("XLA" in name for name in lineage)
    if lineage.isdisjoint(_STRATEGIES) or strategy.handles_gradient_accumulation or is_xla:
        return f"it supports one device, DDP and FSDP2, and not {type(strategy).__name__}"

    module = trainer.lightning_module
    has_scaler = any(isinstance(value, GradScaler) and value.is_enabled() for value in vars(module).values())
    return OWN_SCALER if has_scaler and not module.automatic_optimization else None


def _missing_name(trainer: Any) -> str | None:
    """The first private name that the adapters need and this Lightning lacks."""
    wanted = [(trainer, path) for path in _NEEDED]
    wanted += [(callback, "_link_checkpoint") for callback in callbacks_of_kind(trainer, "ModelCheckpoint")]
    for owner, path in wanted:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return f"{type(owner).__name__}.{path}"
    return None
