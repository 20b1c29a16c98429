"""What `gradguard run` asked for. It lives in the environment, which the processes that a script starts inherit."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:  # the script may have to set variables before torch is imported
    from torch.optim import Optimizer

_VARIABLE = "GRADGUARD_RUN"

claimed: WeakSet[Optimizer] = WeakSet()
"""Optimizers that have a guard already, and which `gradguard run` must not take for those of a plain loop."""


def claim(*optimizers: Any) -> None:
    """Mark these as guarded, with all that they wrap, as Accelerate's, DeepSpeed's and Lookahead do.

    A wrapper need not be an `Optimizer`.
    """
    from torch.optim import Optimizer

    seen: set[int] = set()
    pending = list(optimizers)
    while pending:
        optimizer = pending.pop()
        seen.add(id(optimizer))
        if isinstance(optimizer, Optimizer):
            claimed.add(optimizer)
        held = vars(optimizer).values()
        pending += [inner for inner in held if isinstance(inner, Optimizer) and id(inner) not in seen]


@dataclass(frozen=True)
class Request:
    """The settings that `gradguard run` was given."""

    policy: dict[str, Any]
    log_dir: str | None
    """Absolute. None leaves it to the training loop."""

    def publish(self) -> None:
        """Put it in the environment, for this process and those that it starts."""
        os.environ[_VARIABLE] = json.dumps(vars(self))


def requested() -> Request | None:
    """The request, if this process runs under `gradguard run`."""
    return Request(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
