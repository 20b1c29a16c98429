"""Start a run's guard. Every entry point does so here."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from torch import nn

from gradguard.diagnosis.deliveries import Deliveries
from gradguard.engine.boundary import Boundary
from gradguard.engine.guard import Guard
from gradguard.engine.history import History
from gradguard.engine.ranks import Ranks
from gradguard.policy import Policy
from gradguard.report.reporter import Reporter
from gradguard.storage.checkpoint import stale_sites


def start(
    policy: Policy,
    history: History,
    model: nn.Module,
    boundary: Boundary,
    *,
    together: bool,
    folder: Path,
    deliveries: Deliveries | None = None,
    install: Callable[[Guard], object] = bool,
) -> Guard:
    """Make the guard and `install` it on all ranks, or raise on all of them."""

    def make(ranks: Ranks) -> Guard:
        history.drop(set().union(*ranks.gather(stale_sites(history))))
        history.log_to(folder)
        guard = Guard(policy, history, model, Reporter(folder, ranks.rank, history.cursor), ranks, deliveries)
        install(guard)
        return guard

    return boundary.join(together, model, make)
