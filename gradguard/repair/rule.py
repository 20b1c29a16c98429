"""What a rule is. Each has a file or a folder in `rules/`, and a place in the list there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.records.incident import CauseName, Culprit, Fidelity
from gradguard.records.reasons import Reason, joined
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import NOTHING, Plan, Sites, Use
from gradguard.state.step_record import Loss

if TYPE_CHECKING:
    from gradguard.repair.backward import Backward
    from gradguard.repair.context import Pass, RunContext
    from gradguard.repair.mending.mending_pass import Fill


@dataclass(frozen=True)
class Trial:
    """An untraced replay that a rule asked for. `losses` and `sketches` are this rank's, and the rest is pooled."""

    symptoms: tuple[str, ...]
    reports: Sequence[PassReport]
    losses: list[Loss]
    sketches: list[Tensor | None]
    """A few weighted sums of each gradient, for `SearchState.match`."""


@dataclass(frozen=True)
class SearchState:
    """What a rule is shown of the search for a repair: the latest traced replay, which is still not finite.

    It is the same on every rank. Its functions are collectives, so whether a rule calls one may depend only on what
    all ranks know.
    """

    context: RunContext
    plan: Plan
    symptoms: tuple[str, ...]
    reports: Sequence[PassReport]
    """Of each batch on each rank."""
    try_out: Callable[[Plan], Trial]
    """Replays the step with these entries added to the plan, locally and without a loss scale."""
    match: Callable[[Trial, Trial, float], bool]
    """Whether two trials' losses and gradients are the same on all ranks, to this share of each one's own size."""
    gather: Callable[[Any], list[Any]]
    """Each rank's value."""
    why_too_large: Callable[[], Reason | None]
    """The verifier's refusal, if the latest trial's gradient is far beyond the bound."""
    refusals: list[Reason]
    """Why rules have declined. The last is a skip's reason, so all ranks must add the same."""
    tried: set[Hashable]
    """For rules to note what they need not try again in a later round."""
    batches: Sequence[Any] = ()
    """This rank's, as they arrived. Empty if the loop cannot tell."""

    @property
    def carriers(self) -> Sites:
        """The calls that made a non-finite gradient which reached a parameter."""
        return frozenset().union(*(report.carriers for report in self.reports))

    @property
    def singular(self) -> Sites:
        """The carriers, where one of them has a singular slope."""
        return frozenset().union(*(report.carriers for report in self.reports if report.met_a_singular_slope))


class Hooks:
    """A rule at work in one pass. Each change needs a proof from that pass.

    A fill is noted in the pass's report when it is used. Any other change must be told to `run.report.note`.
    """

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
        """Gets the same calls with their results, also when a checkpoint recomputes its block."""

    def before_backward(self, backward: Backward) -> Fill | None:
        """What to put in place of singular slopes. An earlier rule's fill is asked first."""
        return None


class Rule(ABC):
    """One kind of repair, with its proof. One instance serves all runs, so state goes into `RunContext.memory`."""

    name: str
    """As `culprit.rule` gives it."""
    fidelity: Fidelity
    uses: tuple[Use, ...]
    """What it puts in a plan. A slope that it fills is noted under the first."""
    cause: CauseName | None = None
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

    def propose(self, search: SearchState) -> Plan:
        """What the next replay should try. It proves nothing."""
        return NOTHING

    def recall(self, search: SearchState, remembered: Plan) -> Plan:
        """Spare a later bad step the traced replay, by trying what an earlier one needed.

        `remembered` holds the installed uses that `needs_replay`, and `search` has no reports. Its trials must make
        the whole proof that `propose` would. With `NOTHING`, the step is traced and searched as a first one is.
        """
        return NOTHING

    @abstractmethod
    def apply(self, run: Pass) -> Hooks | None:
        """Its hooks for one pass. None if it has nothing to do there."""

    @abstractmethod
    def explain(self) -> str:
        """Why its repairs are right."""

    @abstractmethod
    def advise(self, culprits: Sequence[Culprit]) -> str:
        """How to fix the source, after a repair of these."""

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        """Of an earlier replay's culprits, those that it has kept from occurring at all."""
        return []

    def hint_if_disabled(self, search: SearchState) -> Reason | None:
        """What to say if it might have applied, and the policy does not accept its fidelity."""
        return None

    def qualify(self, culprits: Sequence[Culprit], search: SearchState) -> list[Culprit]:
        """The culprits of a step that no rule repaired, with whatever it has found out about them."""
        return list(culprits)


@dataclass(frozen=True)
class BatchEdit:
    """A batch for a pass to run on, in place of the one that arrived."""

    batch: Any
    note: Callable[[PassReport], None]
    """Tells the pass's report of the change."""


class BatchRule(Rule):
    """A rule that changes the batch. Training data is lost, so each repair is an incident and spends a budget."""

    keeps_loss = False
    keeps_gradient = False

    @abstractmethod
    def edit(self, batch: Any, plan: Plan, context: RunContext, microbatch: int) -> BatchEdit | None:
        """The batch to replay on, if some use in the plan `changes_batch`. It must leave `batch` as it is."""

    @abstractmethod
    def charge(self, context: RunContext, step: int, reports: Sequence[PassReport], batches: int) -> Reason | None:
        """Count a repair of a step of so many batches against its budget. A reason halts the run instead."""

    @abstractmethod
    def losses(self, reports: Sequence[PassReport]) -> dict[str, Any]:
        """The fields of an incident that say what a repair has left out."""


class Rules:
    """The rules of a run, in the order in which they are tried."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = tuple(rules)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def named(self, name: str) -> Rule:
        return next(rule for rule in self._rules if rule.name == name)

    def used_in(self, plan: Plan) -> list[Rule]:
        return [rule for rule in self._rules if not plan.uses.isdisjoint(rule.uses)]

    def batch_rules_in(self, plan: Plan) -> list[BatchRule]:
        return [rule for rule in self.used_in(plan) if isinstance(rule, BatchRule)]

    def keep_the_loss(self, plan: Plan) -> bool:
        """Whether a finite loss is the same under this plan as it is without."""
        return all(rule.keeps_loss for rule in self.used_in(plan))

    def cause_proven_by(self, plan: Plan) -> CauseName | None:
        return next((rule.cause for rule in reversed(self.used_in(plan)) if rule.cause), None)

    def explain(self, culprits: Sequence[Culprit]) -> Reason | None:
        """Why the repair of these culprits is right. Each rule's name is its reason's code."""
        names = dict.fromkeys(culprit.rule for culprit in culprits if culprit.rule)
        return joined(*(Reason(name, self.named(name).explain()) for name in names)) if names else None

    def advise(self, culprits: Sequence[Culprit]) -> str:
        """The advice of the last rule that was needed, since it leaves the most to fix."""
        names = {culprit.rule for culprit in culprits}
        return next((rule.advise(culprits) for rule in reversed(self._rules) if rule.name in names), "")
