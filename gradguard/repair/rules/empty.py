"""The rule Empty: a mean over nothing counts as 0, where its value cannot matter to the gradient.

`diagnosis/means.py` tells such a mean from any other 0/0. `empty_flow.py` follows it to the loss. The proof is judged
when backward begins, and only then does anything change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.means import Candidate
from gradguard.diagnosis.trace import Origin
from gradguard.incident import LOSS, Culprit, Fidelity, Site
from gradguard.ops import all_finite
from gradguard.repair.empty_flow import Dependence
from gradguard.repair.empty_means import EmptyMean
from gradguard.repair.empty_watch import Watch
from gradguard.repair.plan import NOTHING, Plan, Use
from gradguard.repair.rule import Hooks, Inquiry, Rule
from gradguard.repair.scene import Pass, Scene
from gradguard.repair.selection import kind_of
from gradguard.tensors import is_dense_float

_PROVE = Use("empty", changes_values=True, needs_replay=True)
_ASSUME = Use("empty_anyway", changes_values=True, needs_replay=True)
"""Zero at once, although the value matters."""
_TRY = Use("empty_on_trial", is_swap=False, changes_values=True, needs_replay=True, lasts=False)
"""Zero at once, to see whether the step then takes another course."""
_FIDELITIES: dict[Use, Fidelity] = {_PROVE: "convention", _ASSUME: "approximate", _TRY: "convention"}
_READ = "it is read as a Python number, which may have come back"
_STEERS = "it is read as a Python number, and the step goes another way when that is 0"
_LEAST_SHARE = 3e-3  # a GPU adds in another order each time


class Empty(Rule):
    name, fidelity, uses = "empty", "convention", (_PROVE, _ASSUME, _TRY)
    keeps_loss, cause = False, "empty"

    def propose(self, inquiry: Inquiry) -> Plan:
        plan = _wanted_by(inquiry)
        read = [each.notes[_Read] for each in inquiry.findings if _Read in each.notes]
        if not (plan[_PROVE] and read) or not _is_steered(inquiry, plan):
            return plan
        inquiry.refusals.append(_refusal(read[0].phrase, _STEERS))
        may_assume = all(each.may_be_assumed for each in read)
        return Plan.of(_ASSUME, plan.sites) if may_assume else NOTHING

    def apply(self, run: Pass) -> Hooks | None:
        return _Counting(run) if run.trace or any(run.plan[use] for use in self.uses) else None

    def explain(self) -> str:
        return (
            "a mean over nothing counts as 0, which is approximate "
            "only if it reaches the loss through more than sums and constant factors"
        )

    def advise(self, culprits: Sequence[Culprit]) -> str:
        return "sum the terms, then divide by `torch.where(count > 0, count, 1)`"

    def cured(self, culprits: Sequence[Culprit], used: Plan, scene: Scene) -> list[Culprit]:
        places = {(site.op, site.file, site.line, site.column) for site in used[_PROVE] | used[_ASSUME]}
        empty = (each for each in culprits if each.emptiness)
        return [replace(c, rule=self.name) for c in empty if (c.op, c.file, c.line, c.column) in places]

    def regret(self, inquiry: Inquiry) -> str | None:
        regret = "a mean over nothing would count as 0 if the policy accepted `convention` there"
        return regret if _wanted_by(inquiry)[_PROVE] else None


@dataclass(frozen=True)
class _Read:
    """A note that a mean which could count as 0 has left the graph, to where it cannot always be followed."""

    phrase: str
    may_be_assumed: bool


def _wanted_by(inquiry: Inquiry) -> Plan:
    return Plan(frozenset().union(*(each.empty_means.entries for each in inquiry.findings)))


def _is_steered(inquiry: Inquiry, plan: Plan) -> bool:
    """Whether the step depends on when its means become 0. `float` and `math` give no sign of what they decide."""
    if inquiry.scene.has_peers:  # a pass that raises, or takes another branch, could strand the other ranks
        return False
    late = inquiry.try_out(plan)
    try:
        early = inquiry.try_out(plan | Plan.of(_TRY, plan[_PROVE]))
    except (ArithmeticError, ValueError):  # a logarithm for the log, say, which takes NaN but not 0
        return False
    if late.symptoms:  # what is left is for another rule
        late, early = replace(late, sketches=[]), replace(early, sketches=[])
    share = max(_LEAST_SHARE, *(4 * each.epsilon for each in late.findings))
    return LOSS not in late.symptoms and not inquiry.match(late, early, share)


def _refusal(phrase: str, doubt: str) -> str:
    return f"{phrase}, and 0 for that mean would be `approximate`, since its value can matter: {doubt}"


class _Counting(Hooks):
    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._watch = Watch(run, self._judge)
        self._flow = self._watch.flow
        self._candidate: Candidate | None = None
        self._assumed = defaultdict[Site, list[tuple[Tensor, Tensor]]](list)
        """For a checkpoint to repeat: each result's NaNs, and those of them that became 0."""

    @contextmanager
    def around(self) -> Iterator[None]:
        try:
            with self._watch:
                yield
            with self.run.interceptor.paused():
                self._check_buffers_again()
        finally:
            self._flow.close()
            del self._watch  # the two refer to each other

    def before_call(self, invocation: Invocation) -> None:
        run, site = self.run, invocation.site
        is_wanted = run.trace or any(site in run.plan[use] for use in Empty.uses)
        is_new = is_wanted and not run.interceptor.recomputing
        self._candidate = Candidate(invocation, self._watch.ledger) if is_new else None

    @_torch.without_dispatch_modes()  # selective checkpointing counts the ops that it sees
    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        run, candidate, self._candidate = self.run, self._candidate, None
        if run.interceptor.recomputing:
            for nans, empty in self._assumed.get(call.site, ()):
                if result.isnan().equal(nans):
                    result.data.masked_fill_(empty, 0)
        if candidate is None or (emptiness := candidate.emptiness_of(result)) is None:
            return
        mean = EmptyMean.made_by(call, invocation, result, emptiness)
        if run.trace:
            run.trace.note_emptiness(call, invocation, emptiness.phrase)
        if use := next((each for each in (_ASSUME, _TRY) if self._allows(each, mean)), None):
            self._assumed[call.site].append((result.isnan(), emptiness.mask))
            result.data.masked_fill_(emptiness.mask, 0)
            self._count(use, mean)
        else:
            self._watch.found = mean, result

    def _allows(self, use: Use, mean: EmptyMean) -> bool:
        return mean.call.site in self.run.plan[use] and _FIDELITIES[use] in mean.call.accepted

    def _count(self, use: Use, mean: EmptyMean) -> None:
        mean.count_as_zero()
        self.run.findings.note(use, mean.call.site, _FIDELITIES[use], mean.emptiness.mask)
        self.run.findings.rules[mean.call.site].add(Empty.name)

    def _judge(self, roots: list[Tensor]) -> None:
        run, flow, found = self.run, self._flow, Dependence()
        for root in roots:
            found.add(flow.dependence_of(root))
        is_cured = all_finite([flow.as_zero(root) for root in roots])
        doubts = {mean: doubt for mean in flow.means if (doubt := self._doubt(mean, found, roots, is_cured))}
        doubts |= {mean: "it is written to a buffer" for mean, buffer in self._in_buffers() if not all_finite(buffer)}
        waiting = [mean for mean in flow.means if mean in found.linear and not (mean.is_counted or mean in doubts)]
        if doubts:
            self._refuse(doubts, waiting)
            if any(mean.is_counted for mean in doubts):  # an earlier backward pass was too quick to count it
                for root in roots:
                    root.register_hook(lambda gradient: gradient * torch.nan)
        elif is_cured and all(self._allows(_PROVE, mean) for mean in waiting) and not run.findings.errors:
            for mean in waiting:
                self._count(_PROVE, mean)
            flow.count_as_zero(only=roots)
        elif is_cured:
            run.findings.empty_means |= Plan.of(_PROVE, (mean.call.site for mean in waiting))
            if read := next((mean for mean in waiting if mean.was_read), None):
                may_be_assumed = all("approximate" in mean.call.accepted for mean in waiting)
                run.findings.notes[_Read] = _Read(read.emptiness.phrase, may_be_assumed)

    def _doubt(self, mean: EmptyMean, found: Dependence, roots: list[Tensor], is_cured: bool) -> str | None:
        """How its value can matter. None also for a NaN that the user's own code has dealt with."""
        trace = self.run.trace
        is_blamed = trace and any(Origin("computed", mean.call) in trace.provenance_of(root).nan for root in roots)
        if not (mean in found.linear or mean.is_counted or is_blamed or (mean.was_read and not is_cured)):
            return None
        if mean in found.other:
            return found.other[mean]
        if mean.decides:
            return "the code branches on it"
        if mean.read_at is not None and any(_grew_since(mean.read_at, root.grad_fn) for root in roots):
            return _READ
        if is_blamed and mean not in found.linear:
            return "it goes through code that the guard cannot see into"
        return _READ if mean.was_read and not (is_cured or mean.is_counted or found.other) else None

    def _refuse(self, doubts: dict[EmptyMean, str], waiting: list[EmptyMean]) -> None:
        findings, (mean, doubt) = self.run.findings, next(iter(doubts.items()))
        findings.refusals.append(_refusal(mean.emptiness.phrase, doubt))
        if all("approximate" in each.call.accepted for each in doubts):
            findings.empty_means |= Plan.of(_ASSUME, (each.call.site for each in doubts))
            findings.empty_means |= Plan.of(_PROVE, (each.call.site for each in waiting))

    def _in_buffers(self) -> list[tuple[EmptyMean, Tensor]]:
        model = self.run.scene.model
        state = filter(is_dense_float, (*model.buffers(), *model.parameters()) if self._flow.means else ())
        return [(mean, tensor) for tensor in state for mean in self._flow.dependence_of(tensor).means]

    def _check_buffers_again(self) -> None:
        """A buffer that is written after backward gets back the NaN that it would have had, which undoes the step."""
        for mean, buffer in self._in_buffers():
            if mean.is_counted:
                buffer.detach().fill_(torch.nan)
            if not all_finite(buffer):
                self._refuse({mean: "it is written to a buffer"}, [])


def _grew_since(number: int, node: Node | None) -> bool:
    """Whether more was done to a loss since then than to scale it, as accumulation and a loss scale do."""
    while node is not None and _torch.node_number(node) >= number:
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) != 1 or not (kind_of(node) in ("Mul", "Div", "ToCopy") or _torch.is_python_node(node)):
            return True
        node = children[0]
    return False
