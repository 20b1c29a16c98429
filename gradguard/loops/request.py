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
    """With all that they wrap, as Accelerate's, DeepSpeed's and Lookahead do. A wrapper need not be an `Optimizer`."""
    from torch.optim import Optimizer

    found, pending = set[int](), list(optimizers)
    while pending:
        found.add(id(each := pending.pop()))
        if isinstance(each, Optimizer):
            claimed.add(each)
        pending += [inner for inner in vars(each).values() if isinstance(inner, Optimizer) and id(inner) not in found]


@dataclass(frozen=True)
class Request:
    policy: dict[str, Any]
    log_dir: str | None
    """Absolute. None leaves it to the training loop."""

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps(vars(self))


def requested() -> Request | None:
    return Request(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
