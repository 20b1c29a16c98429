"""A pass that the user's own loop runs: it begins when the last one ended, and ends with its `backward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.choice_watch import WATCHED_CALLS
from gradguard.diagnosis.evidence import Operands
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.graph import Call, Graph, leaf_of
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.invocation import Invocation, is_pointwise
from gradguard.diagnosis.open_trace import OpenTrace, ScaledSurvey
from gradguard.diagnosis.quick_sites import Callers, QuickCallStack
from gradguard.diagnosis.sites import CallStack, call_site
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Frame, Site
from gradguard.repair import node_notes
from gradguard.repair.context import RunContext
from gradguard.repair.exposure import StepFaults
from gradguard.repair.grid_check import raises_alarm
from gradguard.repair.instrumented_pass import InstrumentedPass, other_gradients
from gradguard.repair.mending.mending_pass import MendingPass
from gradguard.repair.node_notes import Note
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.rule import Rule, Rules
from gradguard.tensors import floats_in

_LOADING = frozenset({"getitem", "stack", "cat", "to", "clone", "float", "tensor", "as_tensor", "split", "pin_memory"})
_SMOOTH = frozenset({"add", "sub", "mul", "neg", "relu", "gelu", "clone"})


def rules_that_need_a_replay(rules: Rules) -> set[Rule]:
    return {rule for rule in rules if not rule.keeps_loss}


@dataclass
class OpenReport(PassReport):
    is_traced: bool = False
    met_infinities: set[Site] = field(default_factory=set)
    has_a_fault: bool = False
    """Whether a non-finite gradient was born that no lower loss scale would cure."""


class OpenPass(InstrumentedPass):
    """With a trace, a call gets a close look only if it meets or makes a bad value, or is at a site of the plan."""

    report: OpenReport
    can_be_replayed = False
    left_a_bad_gradient = False
    """In a leaf that the loop does not train, such as an attack's perturbation. A later pass may choose by it."""

    def __init__(
        self,
        plan: Plan,
        context: RunContext,
        interceptor: Interceptor,
        trace: OpenTrace | None,
        carried: dict[type, Any],
    ) -> None:
        super().__init__(plan, context, [], trace, interceptor=interceptor, carried=carried)
        self.report = self._run.report = OpenReport(is_traced=trace is not None)
        self.calls, self._own_checks = 0, None
        for rule in rules_that_need_a_replay(context.rules):
            self._hooks.pop(rule.name, None)
        self._trace, self._patches = trace, ExitStack()
        self._callers: tuple[Frame, ...] = ()
        self._scale: Tensor | None = None
        self._faults = self._run.lasting(StepFaults)
        self._tests_by_hooks: set[Site] = set()
        self._is_loading, self._saw_bad_values = True, False
        with self._contained():
            for hooks in self._hooks.values():
                if around := hooks.around():
                    self._patches.enter_context(around)

    def close(self) -> OpenReport:
        self._patches.close()
        conclusion = self._conclusion
        if (trace := self._trace) is not None:
            with self._contained():
                if conclusion.losses or self._run.mended or conclusion.unmended:
                    conclusion.draw(trace, [*conclusion.losses])
                    found = self.report
                    found.mended, found.unmended = self._trimmed(found.mended), self._trimmed(found.unmended)
                self.report.is_compiled = any(each.context.is_compiled for each in trace.records.values())
        for holder in (self._run.mended, self._hooks, conclusion.losses, conclusion.route, conclusion.unmended):
            holder.clear()
        self._trace = self._run.trace = self._refused = self._steering = self._operand_histories = self._watch = None
        self.interceptor.see_item = self._choices.on_branch = self._tests.on_test = None
        return self.report

    def _trimmed(self, culprits: list[Culprit]) -> list[Culprit]:
        """A stack ends in the training loop, and not in whatever started that."""
        return [replace(each, stack=tuple(f for f in each.stack if f not in self._callers)) for each in culprits]

    def _examined(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A trace also follows code without gradients, which may choose what is trained.
        if not torch.is_grad_enabled() and self._trace is None:
            return function(*args, **kwargs)
        self.calls += 1
        if self._trace is None:
            return super()._examined(op, function, args, kwargs)
        context = self._trace.context_of(op)
        if op in self._run.plan.ops and context.site in self._run.plan.calls:
            return super()._examined(op, function, args, kwargs)
        if self.interceptor.recomputing or self.report.errors:
            return function(*args, **kwargs)
        shows_no_sign = op in WATCHED_CALLS  # its result may be finite, or no tensor, though an input was bad
        if self._choices or ((self._saw_bad_values or shows_no_sign) and not all_finite(floats_in((args, kwargs)))):
            return super()._examined(op, function, args, kwargs)
        first_node = _torch.next_node_number()
        result = function(*args, **kwargs)
        try:
            self._glance(_Glimpse(context.site, function, args, kwargs, first_node), context, result)
        except Exception as error:
            self.report.errors.append(repr(error))
        return result

    def _glance(self, seen: _Glimpse, context: QuickCallStack, result: Any) -> None:
        assert self._trace is not None
        op, first = seen.site.op, seen.args[0] if seen.args else None
        is_edit = isinstance(first, Tensor) and (op == "setitem" or (result is first and op.endswith("_")))
        outputs = floats_in(_torch.base_of(seen.args[0]) if is_edit else result)
        is_constant = not any(each.requires_grad for each in outputs)
        if not outputs or (is_constant and self._is_loading and op in _LOADING):
            return
        self._is_loading = False
        if not all_finite(outputs):
            return self._record(self._afterwards(seen), result)
        call = self._call_at(seen.site, context)
        if is_constant:  # the rules must know which zeros were computed, and so are no mask
            invocation = self._afterwards(seen)
            for hooks in self._hooks.values():
                hooks.after_call(call, invocation, result)
            return
        self._trace.add_finite(call, context)
        may_be_singular = not is_edit and (op.endswith(".apply") or (op not in _SMOOTH and is_pointwise(op)))
        operands = Operands(seen) if may_be_singular else None  # type: ignore[arg-type]
        node_notes.leave_on(outputs, Note(call, self._trace, operands, first_node=seen.first_node))

    def _call_at(self, site: Site, context: QuickCallStack | None = None) -> Call:
        call = super()._call_at(site)
        call.callers = Callers(context or QuickCallStack(site.op, {}), self._run.context.model.training)
        return call

    def _note_test(self, site: Site) -> None:
        self._tests_by_hooks.add(site)
        self._faults.see_test(site)
        if self._tests.follows_a_mend and site not in self._run.context.exposure.harmless_tests:
            self.report.tests_gradients = True

    def _afterwards(self, seen: _Glimpse) -> Invocation:
        """An operand that the op has overwritten was finite, or the call would have had a close look."""
        invocation = Invocation(seen.site, seen.function, seen.args, seen.kwargs)
        invocation.first_node = seen.first_node
        if (target := invocation.target) is not None:
            edited = target.untyped_storage()
            invocation.bad_inputs = [bad for bad in invocation.bad_inputs if bad.tensor.untyped_storage() is not edited]
        for hooks in self._hooks.values():
            hooks.before_call(invocation)
        return invocation

    def _record(self, invocation: Invocation, result: Any) -> None:
        if self._trace is not None and not self.interceptor.recomputing:
            for bad in invocation.bad_inputs:
                self._trace.add_input(bad)
            if invocation.bad_literals or any(bad.has_infinity for bad in invocation.bad_inputs):
                self.report.met_infinities.add(invocation.site)
            self._is_loading = False
            self._saw_bad_values = self._saw_bad_values or not all_finite(invocation.outputs(result))
        super()._record(invocation, result)
        if not self.interceptor.recomputing:
            node_notes.leave(self._run)

    def run_backward(self, request: BackwardCall, parameters: list[Tensor], scale: Tensor | None) -> Any:
        """A pass that trains something else is left alone."""
        self._scale, graph, notes = scale, None, dict[Node, Note]()
        if not self.interceptor.recomputing:
            with self._contained():
                self._faults.review()
                self._tests_by_hooks.clear()
                graph = _GraphWithLeaves(request, parameters)
                self._choices.see_graph(graph.nodes)
                notes = node_notes.of(graph, are_needed_again=request.keep_graph)
        try:
            return self._run_backward(request, parameters, graph, notes) if graph and graph.trains else request.run()
        finally:
            with self._contained():
                if graph and request.accumulate_grad:
                    self.left_a_bad_gradient |= not all_finite(other_gradients(graph.leaves, parameters))

    def _run_backward(
        self, request: BackwardCall, parameters: list[Tensor], graph: _GraphWithLeaves, notes: dict[Node, Note]
    ) -> Any:
        try:
            if request.accumulate_grad and not self._run.plan:
                return self._only_watched(request, graph, notes)
            with self._contained():
                # A proof must hold for the weights of any other optimizer too.
                leaves = (each for each in graph.leaves if isinstance(each, nn.Parameter))
                self._run.parameters = list({id(each): each for each in (*parameters, *leaves)}.values())
                node_notes.read(notes, self._run)
            return self.backward(request)
        finally:
            self._run.parameters = []
            with self._contained():
                node_notes.leave(self._run) if request.keep_graph else node_notes.forget(self._run)

    def _only_watched(self, request: BackwardCall, graph: Graph, notes: dict[Node, Note]) -> Any:
        with (backward_trace := self._backward_trace(graph)).watching():
            result = self._watched(request)
        if self._trace is not None and (self._saw_bad_values or not backward_trace.is_clean):
            with self._contained():
                node_notes.read(notes, self._run)
                self._note_backward_trace(
                    self._trace, backward_trace, None, request, Call(call_site("backward")), result
                )
        return result

    def _backward_trace(self, graph: Graph) -> ScaledSurvey:
        can_rerun = not (self._run.context.is_sharded or self.interceptor.saw_checkpoint)
        return ScaledSurvey(graph, raises_alarm, can_rerun, self._scale)

    def _note_backward_trace(
        self,
        trace: ForwardTrace,
        backward_trace: BackwardTrace,
        mending: MendingPass | None,
        request: BackwardCall,
        call: Call,
        result: Any,
    ) -> None:
        assert isinstance(backward_trace, ScaledSurvey)
        if backward_trace.is_clean and not (mending or self._saw_bad_values) and request.accumulate_grad:
            return
        self._callers = CallStack(None, {}).stack()
        super()._note_backward_trace(trace, backward_trace, mending, request, call, result)
        carriers = backward_trace.carriers()
        faults = {
            node: each for node, each in self._node_index.calls.items() if node in carriers or each.is_mask_product
        }
        for nodes, routes in self._run.context.exposure.routes_of(faults, self._run.context.model, in_full=True):
            self._faults.add(nodes, routes, self._tests_by_hooks)
        self.report.has_a_fault |= any(
            each in backward_trace.born for each in backward_trace.births().keys() - backward_trace.overflowed
        )


class _GraphWithLeaves(Graph):
    leaves: Sequence[Tensor | None] = ()

    def _leaves_among(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        self.leaves = [leaf_of(node) for node in self.nodes if not node.next_functions]
        if _torch.any_sharded(parameters[:1]):
            return super()._leaves_among(parameters)
        present = set(map(id, self.leaves))
        return tuple(each for each in parameters if id(each) in present)


@dataclass(slots=True)
class _Glimpse:
    """What is known of a call without looking at its operands."""

    site: Site
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_node: int
