"""What a rule is. Each has a file in `rules/`, and a place in the list there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.incident import Cause, Culprit, Fidelity
from gradguard.repair.backward import Backward
from gradguard.repair.findings import Findings
from gradguard.repair.mending import Fill
from gradguard.repair.plan import NOTHING, Plan, Sites, Use
from gradguard.repair.scene import Pass, Scene
from gradguard.state.window import Loss


@dataclass(frozen=True)
class Trial:
    """An untraced replay that a rule asked for. `losses` and `sketches` are this rank's, and the rest is pooled."""

    symptoms: tuple[str, ...]
    findings: Sequence[Findings]
    losses: list[Loss]
    sketches: list[Tensor | None]
    """A few weighted sums of each gradient, for `Inquiry.match`."""


@dataclass(frozen=True)
class Inquiry:
    """The latest traced replay of a bad step, which is still not finite. The same on every rank.

    The three functions are collectives: whether a rule calls one may depend only on what all ranks know.
    """

    scene: Scene
    plan: Plan
    symptoms: tuple[str, ...]
    findings: Sequence[Findings]
    """Of each batch on each rank."""
    try_out: Callable[[Plan], Trial]
    """Replays the step with these entries added to the plan, locally and without a loss scale."""
    match: Callable[[Trial, Trial, float], bool]
    """Whether two trials' losses and gradients are the same on all ranks, to this share of each one's own size."""
    gather: Callable[[Any], list[Any]]
    refusals: list[str]
    """Why rules have declined. The last is a skip's reason, so all ranks must add the same."""
    why_too_large: Callable[[], str | None]
    """A collective too. The verifier's refusal, if the latest trial's gradient is far beyond the bound."""
    tried: set[Hashable]
    """For rules to note what they need not try again in a later round."""
    batches: Sequence[Any] = ()
    """This rank's, as they arrived. Empty if the loop cannot tell."""

    @property
    def carriers(self) -> Sites:
        return frozenset().union(*(each.carriers for each in self.findings))

    @property
    def singular(self) -> Sites:
        """The carriers, where one of them has a singular slope."""
        return frozenset().union(*(each.carriers for each in self.findings if each.met_a_singular_slope))


@dataclass(frozen=True)
class Edit:
    """A batch for a pass to run on, in place of the one that arrived."""

    batch: Any
    note: Callable[[Findings], None]
    """Tells the pass's findings of the change."""


class Hooks:
    """A rule at work in one pass. Each change needs a proof from that pass, and is told to `run.findings.note`."""

    def __init__(self, run: Pass) -> None:
        self.run = run

    def around(self) -> AbstractContextManager[object] | None:
        """A context for the whole pass."""
        return None

    def overhear(self, heard: Heard) -> Callable[[Any], None] | None:
        """Gets every call before it runs, if the pass is traced or some use `hears_all`. May ask for the result."""
        return None

    def before_call(self, invocation: Invocation) -> None:
        """Gets the calls at the plan's sites, and in a traced pass every call."""

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        """Also called when a checkpoint recomputes its block, which must then give the same values."""

    def before_backward(self, backward: Backward) -> Fill | None:
        """What to put in place of singular slopes. An earlier rule's fill is asked first."""
        return None


class Rule(ABC):
    name: str
    """As `culprit.rule` gives it."""
    fidelity: Fidelity
    uses: tuple[Use, ...]
    """What it puts in a plan. A slope that it fills is noted under the first."""
    cause: Cause | None = None
    """The cause that a repair by this rule proves. If None, the culprits tell."""
    keeps_loss = True
    """Whether a finite loss stays as it was, so that the first pass can vouch for a replay's.

    A rule that changes it is tried by itself, once the rules before it have nothing to propose, and its gradient must
    not be an outlier.
    """
    keeps_gradient = True
    """The same, for the finite elements of the gradients."""
    exceeds_the_range = False
    """Whether its pass may compute values that the step's own state cannot hold."""

    def propose(self, inquiry: Inquiry) -> Plan:
        """What the next replay should try. It proves nothing."""
        return NOTHING

    def recall(self, inquiry: Inquiry, remembered: Plan) -> Plan:
        """Spare a later bad step the traced replay, by trying what an earlier one needed.

        `remembered` holds the installed uses that `needs_replay`, and `inquiry` has no findings. Its trials must make
        the whole proof that `propose` would. With `NOTHING`, the step is traced and searched as a first one is.
        """
        return NOTHING

    def edit(self, batch: Any, plan: Plan, scene: Scene, microbatch: int) -> Edit | None:
        """Asked before each replay, if some use in the plan `changes_batch`. It must leave `batch` as it is."""
        return None

    @abstractmethod
    def apply(self, run: Pass) -> Hooks | None:
        """None if it has nothing to do in this pass."""

    @abstractmethod
    def explain(self) -> str:
        """Why its repairs are right."""

    @abstractmethod
    def advise(self, culprits: Sequence[Culprit]) -> str:
        """How to fix the source, after a repair of these."""

    def cured(self, culprits: Sequence[Culprit], used: Plan, scene: Scene) -> list[Culprit]:
        """Of an earlier replay's culprits, those that it has kept from occurring at all."""
        return []

    def regret(self, inquiry: Inquiry) -> str | None:
        """What to say if it might have applied, and the policy does not accept its fidelity."""
        return None

    def qualify(self, culprits: Sequence[Culprit], inquiry: Inquiry) -> list[Culprit]:
        """The culprits of a step that no rule repaired, with whatever it has found out about them."""
        return list(culprits)
