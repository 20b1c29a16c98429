"""Guard the sweep of Lightning's learning rate finder, which runs with the callbacks taken away.

Lightning undoes the sweep afterwards, so it has a record of its own, which is printed and then forgotten.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from gradguard.callbacks.loop import LightningLoop
from gradguard.core.boundary import Boundary
from gradguard.core.history import History
from gradguard.core.output import Output
from gradguard.loops.start import Run, start
from gradguard.outputs import checkpoint, text
from gradguard.outputs.console import say
from gradguard.patch import suggest
from gradguard.policy import Policy, ReproducerPolicy, SamplesPolicy, SkipPolicy
from gradguard.records.incident import Incident

# Times the first loss. By default Lightning stops the sweep between the two.
_GOOD = 4
_DIVERGED = 1000
_FEWEST_POINTS = 10  # Lightning suggests nothing from so few, so a sweep that ends there did not run its course


def recorder_in(trainer: Any) -> Any:
    """The callback that takes down a running sweep's rates and losses, if there is one."""
    return next((callback for callback in trainer.callbacks if type(callback).__name__ == "_LRCallback"), None)


class Sweep(Output):
    """The guard of one sweep. As that guard's output it collects the incidents, and prints them at the end."""

    def __init__(self, trainer: Any, policy: Policy, history: History, boundary: Boundary) -> None:
        self._recorder = recorder_in(trainer)
        own = checkpoint.from_state(checkpoint.to_state(history))  # it starts with the run's swaps
        run = Run(
            _never_halting(policy), trainer.lightning_module, own, outputs=[self], together=trainer.world_size > 1
        )
        self.guard = start(run, boundary)
        self._ranks = self.guard.context.ranks
        self._totals = own.counts.totals
        self._skips = own.counts.totals["skipped"]
        self._incidents: dict[tuple[str, str], Incident] = {}
        """The first of each place and action."""
        self._patches = ExitStack()
        self._first_loss = 0.0
        self._has_diverged = False
        self._left_out = 0
        """How many steps the curve lacks."""
        self._good_until = 0
        """The step after the last one with a good loss."""

    @contextmanager
    def running(self, loop: LightningLoop, boundary: Boundary) -> Iterator[None]:
        """Guard the sweep that runs inside, and then print its incidents on rank 0."""
        with self._patches:
            self._patches.enter_context(loop.installed())
            with boundary.wrapped_on_all_ranks(self._recorder, "on_train_batch_end", self._record):
                yield
        # Bad steps that no good one followed are the divergence that a sweep is meant to end in.
        has_a_curve = len(self._recorder.losses) > _FEWEST_POINTS
        if self._ranks.rank == 0:
            for incident in self._incidents.values():
                if incident.step < self._good_until or not has_a_curve:
                    _print(incident)

    def incident(self, incident: Incident, chart_step: int) -> None:
        self._incidents.setdefault((incident.place, incident.action), incident)

    def _record(self, plain: Callable[..., None], trainer: Any, module: Any, outputs: Any, *args: Any) -> None:
        """Pass a batch's loss to the recorder, unless its step was bad: one NaN would stay in the running mean."""
        recorder = self._recorder
        if len(recorder.lrs) > len(recorder.losses) and not self._has_diverged:
            loss = float(outputs["loss"]) if outputs and "loss" in outputs else 0.0
            was_skipped = self._totals["skipped"] > self._skips
            self._skips = self._totals["skipped"]
            losses = self._ranks.gather(loss)
            if was_skipped or not all(map(math.isfinite, losses)):
                recorder.lrs.pop()
                self._left_out += 1
                return
            self._first_loss = self._first_loss or max(map(abs, losses))
            self._has_diverged = max(losses) > _DIVERGED * self._first_loss
            if self._has_diverged:
                self._patches.close()  # what is left of the sweep runs as it would without a guard
            elif max(losses) <= _GOOD * self._first_loss:
                self._good_until = trainer.global_step
        plain(_Rewound(trainer, self._left_out), module, outputs, *args)


class _Rewound:
    """A trainer that has taken fewer steps. The recorder corrects its running mean by their number."""

    def __init__(self, trainer: Any, steps: int) -> None:
        vars(self).update(_trainer=trainer, global_step=trainer.global_step - steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)


def _never_halting(policy: Policy) -> Policy:
    """The same repairs, and a skip wherever the run would roll back or halt."""

    def softened(section: Any) -> Any:
        if section.actions is None:
            return section
        actions = tuple(action for action in section.actions if action != "rollback")
        if "skip" not in actions and "observe" not in actions:
            actions += ("skip",)
        return section.model_copy(update={"actions": actions})

    changes = {
        "modules": {glob: softened(override) for glob, override in policy.modules.items()},
        "skip": SkipPolicy(max_consecutive=sys.maxsize, max_share=1),
        "samples": SamplesPolicy(max_share=1),
        "spike": None,
        "reproducers": ReproducerPolicy(keep=0),
    }
    return softened(policy).model_copy(update=changes)


def _print(incident: Incident) -> None:
    with suppress(Exception):  # a report can do without its fix
        incident = replace(incident, fix=suggest(incident))
    say(f"In the learning rate finder's sweep:\n{text.describe(incident)}")
