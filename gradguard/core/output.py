"""How a run's news leaves the core: to outputs, which only listen."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from gradguard.records.errors import GuardWarning
from gradguard.records.incident import Fix, Incident
from gradguard.records.progress import Counts, Progress

if TYPE_CHECKING:
    from gradguard.core.step import Step


class Output(Protocol):
    """Somewhere that a run's news goes, such as the console. Only rank 0 has any."""

    def incident(self, incident: Incident, chart_step: int) -> None:
        """Take an incident. `chart_step` is its place on the user's own curves."""
        return

    def progress(self, progress: Progress) -> None:
        """Take the run's counts and new chart points: every few seconds, after an incident, and at the end."""
        return

    def close(self, counts: Counts) -> None:
        """The run is over. A `GuardedOptimizer` has no such moment."""
        return


@dataclass
class Reporter:
    """Tells each output, and asks the parts that know how to write. One that fails costs a warning and no more."""

    suggest_fix: Callable[[Incident], Fix | None] | None = None
    save_reproducer: Callable[[Incident, Step, list[Tensor | None] | None], Path | None] | None = None
    halt_message: Callable[[Incident], str] = attrgetter("reason")
    outputs: list[Output] = field(default_factory=list)
    _warned_of: set[Hashable] = field(default_factory=set)

    def open(self, kind: Callable[..., Output], *args: object) -> None:
        """Make an output, and tell it from now on."""
        with self._harmless(kind.__name__):
            self.outputs.append(kind(*args))

    def incident(self, incident: Incident, chart_step: int) -> None:
        for output in self.outputs:
            with self._harmless(type(output).__name__):
                output.incident(incident, chart_step)

    def progress(self, progress: Progress) -> None:
        for output in self.outputs:
            with self._harmless(type(output).__name__):
                output.progress(progress)

    def close(self, counts: Counts) -> None:
        for output in self.outputs:
            with self._harmless(type(output).__name__):
                output.close(counts)

    def with_fix(self, incident: Incident) -> Incident:
        if self.suggest_fix is not None:
            with self._harmless("the suggested fix"):
                return replace(incident, fix=self.suggest_fix(incident))
        return incident

    def reproducer(self, incident: Incident, step: Step, repaired: list[Tensor | None] | None) -> str | None:
        """Save one, with the repaired gradients if there are any. Returns its path."""
        if self.save_reproducer is not None:
            with self._harmless("the reproducer"):
                path = self.save_reproducer(incident, step, repaired)
                return None if path is None else str(path)
        return None

    @contextmanager
    def _harmless(self, part: str) -> Iterator[None]:
        """Warn of each part's first failure. A full disk or a read-only folder fails them all, and is told once."""
        try:
            yield
        except Exception as error:
            key = "the disk" if isinstance(error, OSError) and error.errno else part
            if key not in self._warned_of:
                self._warned_of.add(key)
                warnings.warn(f"GradGuard could not write a report ({part}): {error!r}", GuardWarning, stacklevel=1)
