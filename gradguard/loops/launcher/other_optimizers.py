"""Tell a script under `gradguard run` that it trains with no `torch.optim` optimizer, which the guard would need."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from gradguard.diagnosis.graph import leaves_behind
from gradguard.loops.unguarded import UnguardedUpdates
from gradguard.tensors import is_dense

_HINTS = {
    "fastai": "Give fastai a torch optimizer, as in `opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)`",
    "keras": "Keras has optimizers of its own. Train its model in a loop of yours, with one of torch's",
    "deepspeed": "DeepSpeed is not supported",
}

_updates = UnguardedUpdates()


def why_unprotected(roots: tuple[Any, ...], has_an_optimizer: bool) -> str | None:
    """Words for the user, at most once, if weights change by other means than a torch optimizer.

    Call after each backward pass, until an optimizer steps.
    """

    def weights() -> list[Tensor]:
        leaves = [*filter(is_dense, leaves_behind(roots))]
        parameters: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        return parameters if parameters or has_an_optimizer else leaves  # before its step, a leaf may be an attack's

    if not _updates.show_now(weights):
        return None
    hints = (hint for package, hint in _HINTS.items() if package in sys.modules)
    return ". ".join(["its weights change, and no torch.optim optimizer has stepped", *hints])
