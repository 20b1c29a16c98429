"""Start a run's guard. Every entry point does so here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from gradguard.core.boundary import Boundary
from gradguard.core.counters import Counters
from gradguard.core.guard import Guard
from gradguard.core.history import History
from gradguard.core.output import Output, Reporter
from gradguard.diagnosis.batch_indices import BatchIndices
from gradguard.outputs import text
from gradguard.outputs.checkpoint import stale_sites
from gradguard.outputs.console import Console
from gradguard.outputs.log_output import IncidentLog
from gradguard.outputs.reproducer import file as reproducer
from gradguard.outputs.tensorboard import TensorBoard
from gradguard.patch import suggest
from gradguard.policy import Policy
from gradguard.ranks import Ranks
from gradguard.repair.context import RunContext
from gradguard.repair.rule import Rules
from gradguard.rules import RULES

OUTPUTS: list[Callable[[Path, History], Output]] = [
    Console,
    IncidentLog,
    TensorBoard,
]
"""Each is made with the run's log folder and its history, on rank 0. The folder may not exist yet."""


@dataclass(frozen=True)
class Run:
    """What an entry point knows of the run that it wants guarded."""

    policy: Policy
    model: nn.Module
    history: History
    """Empty, or as a checkpoint or an earlier run of the same guard left it."""
    folder: Path | None = None
    """For the logs. With None, nothing is printed or stored."""
    outputs: Sequence[Output] = ()
    """Besides the usual ones."""
    together: bool = False
    """Whether all ranks are known to take its steps, and so can vote."""
    first_step: int = 0
    """On the user's own curves."""
    batch_indices: BatchIndices | None = None
    """If they are listening, culprits get their samples' indices in the dataset."""
    counters: Counters | None = None
    """Those of a guard for an earlier model, whose records this one goes on with."""


def start(run: Run, boundary: Boundary, install: Callable[[Guard], object] = bool) -> Guard:
    """Make the guard and `install` it on all ranks, or raise on all of them."""

    def make(ranks: Ranks) -> Guard:
        counters = run.counters or _counters_for(run, ranks)
        context = RunContext(run.policy, run.model, Rules(RULES), ranks, run.batch_indices or BatchIndices())
        guard = Guard(context, counters)
        install(guard)
        return guard

    return boundary.join(run.together, run.model, make)


def _counters_for(run: Run, ranks: Ranks) -> Counters:
    history = run.history
    history.drop(set().union(*ranks.gather(stale_sites(history))))
    reporter = Reporter()
    if run.folder is not None:
        history.log_to(run.folder)
        reporter = Reporter(suggest, partial(reproducer.save, run.folder / "reproducers"), text.halt_message)
        if ranks.rank == 0:
            for kind in OUTPUTS:
                reporter.open(kind, run.folder, history)
    reporter.outputs += run.outputs
    return Counters(history, reporter, run.first_step)
