"""One batch's forward and backward pass under a plan, traced or not."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis import raised
from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.choice_watch import WATCHED_CALLS, ChoiceWatch, PastSurvey, Statistics
from gradguard.diagnosis.choices import Choices
from gradguard.diagnosis.culprits import Birth, by_call, merged, name_culprits
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.gradient_tests import GradientTests, HookCalls
from gradguard.diagnosis.graph import Call, Graph, leaf_of, made_since
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.diagnosis.own_checks import OwnChecks
from gradguard.diagnosis.path import path_of
from gradguard.diagnosis.reentrant import HIDES_ITS_BLOCK, is_a_shut_block
from gradguard.diagnosis.sites import call_site
from gradguard.diagnosis.steering import Steering
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Site
from gradguard.records.reasons import Reason
from gradguard.repair.attribution import note_absorbed, note_mends
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.mending.mending_pass import Fill, MendingPass
from gradguard.repair.mending.selection import is_smooth
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.preinstall import raises_alarm
from gradguard.state.step_record import Loss, Runner, as_loss
from gradguard.tensors import floats_in

FUSED_RECURRENCES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})

_STEERED = Reason(
    "steered",
    "`{site.op}` at {site.file}:{site.line} chooses by a value that is not finite, "
    "and might choose otherwise by the true one",
)

Method = tuple[object, str]


class InstrumentedPass:
    """Without a trace, only the plan's sites are looked at. An error in here is noted, and the pass goes on."""

    can_be_replayed = True

    def __init__(
        self,
        plan: Plan,
        context: RunContext,
        parameters: list[Tensor],
        trace: ForwardTrace | None = None,
        is_replay: bool = False,
        interceptor: Interceptor | None = None,
        carried: dict[type, Any] | None = None,
        statistics: Statistics | None = None,
    ) -> None:
        """With an `interceptor`, its handler passes the calls on, and nobody calls `run`."""
        self.interceptor = interceptor or Interceptor(self, None if trace else plan.heard_ops)
        self._run = Pass(plan, context, parameters, self.interceptor, trace, is_replay, self.can_be_replayed)
        if carried is not None:
            self._run.carried = carried
        self.report, self._node_index = self._run.report, self._run.node_index
        with _torch.without_function_modes():  # a plain loop is being heard already
            self._hooks = {rule.name: hooks for rule in context.rules if (hooks := rule.apply(self._run))}
        self._hears_all = self._run.hears_all
        self._unmended: dict[Call, Birth] = {}
        self._untraced: list[Culprit] = []
        self._losses: list[Tensor] = []
        self._route: list[Node] = []
        self._own_checks = OwnChecks() if trace else None
        self._choices: Choices = self._run.carried.setdefault(Choices, Choices())
        self._choices.on_branch = self._note_steering
        if not self.can_be_replayed:
            self._choices.begin_between_passes()
        self.interceptor.see_item = self.see_item
        self._tests = self._run.lasting(GradientTests)
        self._tests.on_test = self._note_test
        self._steering = Steering(trace, self._choices) if trace else None
        self._pasts = PastSurvey(context.pasts) if trace and plan else None
        self._watch = None if trace else ChoiceWatch(context.pasts, self._choices, statistics or Statistics())
        self._refused: tuple[int, list[Tensor]] | None = None
        """The `id` of an exception that an op raised for its non-finite operands, and those."""

    def run(self, runner: Runner, bystanders: Iterable[Method] = ()) -> Any:
        """If a traced pass raises because of a NaN, the findings name its culprits."""
        trace = self._run.trace
        if trace:
            trace.outermost = sys._getframe()
        try:
            with self.interceptor.active(), ExitStack() as stack:
                if not self._run.plan.changes_values:  # or what they log must change too
                    spare(bystanders, self.interceptor, stack)
                for hooks in self._hooks.values():
                    if around := hooks.around():
                        stack.enter_context(around)
                result = runner()
        except Exception as error:
            with self._contained():
                if trace and (refused := self._values_refused_by(error)):
                    self.report.raised_for_a_nan = True
                    self._conclude(trace, refused)
            raise
        else:
            if trace:
                with self._contained():
                    self._conclude(trace, [*self._losses, as_loss(result)])
            return result
        finally:
            if trace and not self._losses:
                with self._contained():
                    self._note_giving_up(trace)
            self.release()

    @property
    def needs_the_whole_pass(self) -> bool:
        return self.interceptor.saw_checkpoint

    def release(self) -> None:
        """This object and its interceptor refer to each other, which must not keep the graph alive."""
        node_index, run = self._node_index, self._run
        for holder in (
            node_index.calls,
            node_index.bad_outputs,
            run.inert,
            run.mended,
            self._hooks,
            self._losses,
            self._route,
        ):
            holder.clear()
        run.carried.clear()
        if run.trace:
            run.trace.outermost = None  # a frame keeps its callers' variables alive
        run.trace = self._refused = self._own_checks = self._steering = self._pasts = self._watch = None
        self.interceptor.see_item = self.interceptor.see_gradient = self.interceptor.opened_blocks = None
        self._choices.on_branch = self._tests.on_test = None

    def _note_giving_up(self, trace: ForwardTrace) -> None:
        if self._own_checks and self._own_checks.refused is not None:
            origins = trace.provenance_of(self._own_checks.refused)
            self.report.gave_up_on = name_culprits(trace, {}, origins.nan | origins.infinity)

    def _values_refused_by(self, error: Exception) -> list[Loss]:
        if self._refused is not None and self._refused[0] == id(error):
            return list(self._refused[1])
        value = raised.value_refused_by_validation(error)
        return [] if value is None else [value]

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._overheard(op, function, args, kwargs)
        if self._tests.has_a_gradient and not self.interceptor.recomputing:
            with self._contained(), self._unseen():
                self._tests.see(op, (args, kwargs), result)
        return result

    def _overheard(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_watched = (op in WATCHED_CALLS or self._choices) and not self.interceptor.recomputing
        watch = self._watch if is_watched else None
        if not (self._hears_all or watch) or self.report.errors:
            return self._examined(op, function, args, kwargs)
        waiting = []
        with self._contained(), self._unseen():
            heard = Heard.of(op, function, args, kwargs)
            if self._hears_all:
                waiting = [told for hooks in self._hooks.values() if (told := hooks.overhear(heard))]
            if watch:
                waiting.append(watch.overhear(heard))
            if self._pasts and not self.interceptor.recomputing:
                waiting.append(partial(self._pasts.see, heard))
            function = heard.runs_as
        result = self._examined(op, function, args, kwargs)
        if waiting:
            with self._contained(), self._unseen():
                for tell in waiting:
                    tell(result)
        if watch and self._choices:
            self.interceptor.hear_all()
        return result

    def give_up(self, error: Exception) -> None:
        self.report.errors.append(repr(error))

    def see_item(self, tensor: Tensor, value: Any) -> None:
        with self._contained():
            self._choices.see_item(tensor, value)
            if self._tests.has_a_gradient:
                self._tests.see("item", tensor, value)
        if self._choices:
            self.interceptor.hear_all()

    def see_script(self, arguments: Any, results: Any) -> None:
        with self._contained(), self._unseen():
            self._choices.see_script(arguments, results)
        if self._choices:
            self.interceptor.hear_all()

    def _examined(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the call, with a close look at its values if it is traced or at a site of the plan."""
        if not (self._run.trace or op in self._run.plan.ops):
            return function(*args, **kwargs)
        site, invocation = call_site(op), None
        if self._run.trace or site in self._run.plan.calls:
            with self._contained(), self._unseen():
                invocation = Invocation(site, function, args, kwargs)
                for hooks in self._hooks.values():
                    hooks.before_call(invocation)
        if invocation is None or self.report.errors:
            return function(*args, **kwargs)
        try:
            with _unfused() if op in FUSED_RECURRENCES and invocation.bad_inputs else nullcontext():
                result = function(*args, **kwargs)
        except Exception as error:
            if self._run.trace and raised.runs_on_finite_operands(invocation):
                self._refused = id(error), [bad.tensor for bad in invocation.bad_inputs]
            raise
        with self._contained(), self._unseen():
            self._record(invocation, result)
        return result

    def take_over(
        self,
        site: Site,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first_node: int,
        result: Any,
    ) -> None:
        """A call that has just run, and left its operands as they were."""
        with self._contained():
            invocation = Invocation(site, function, args, kwargs)
            invocation.first_node = first_node
            for hooks in self._hooks.values():
                hooks.before_call(invocation)
            self._record(invocation, result)

    def _record(self, invocation: Invocation, result: Any) -> None:
        call = self._call_at(invocation.site)
        for hooks in self._hooks.values():
            hooks.after_call(call, invocation, result)
        if not self.interceptor.recomputing:
            outputs = invocation.outputs(result)
            self._node_index.add(call, outputs, made_since(invocation.first_node))
            if self._watch:
                self._watch.see_swapped(invocation, outputs)
            if self._run.trace:
                self._run.trace.add(call, invocation, outputs, mask_product=call.is_mask_product)
            if self._own_checks:
                self._own_checks.see(invocation, result)
            if self._steering:
                self._steering.see(invocation, result)

    def _call_at(self, site: Site) -> Call:
        return Call(site, self._run.context.permissions.here(site))

    def listen_for_tests(self) -> None:
        """Of the gradients, from now on."""
        self._tests.listen_to(self.interceptor)

    def _note_test(self, site: Site) -> None:
        self.report.tests_gradients = True

    def _note_steering(self) -> None:
        """As a backward pass begins, or Python branches. Any other choice after the last pass is for a log."""
        if self._watch:
            if self._watch.needs_a_trace():
                self.report.may_be_steered = True
                self.report.is_steered |= not self._run.is_replay  # a replay may be confirming a traced one
        elif (site := self._choices.steering) and not self.report.is_steered:
            self.report.is_steered = True
            self.report.refusals.append(_STEERED.format(site=site))

    def backward(self, request: BackwardCall) -> Any:
        run, site = self._run, call_site("autograd.grad")
        call = self._call_at(site)
        if self.interceptor.recomputing or (call.under_checkpoint and not request.accumulate_grad):
            return request.run()  # a block must compute the same values each time it runs
        with self._contained():
            self._choices.see_backward(request.roots)
            self._note_steering()
        backward, fills = Backward(request, run), dict[str, Fill]()
        for rule, hooks in self._hooks.items():
            with self._contained():  # each by itself, since other ranks may count on a rule's collectives
                if fill := hooks.before_backward(backward):
                    fills[rule] = fill
        keeps_nodes = request.create_graph and not request.accumulate_grad and site in run.plan.calls
        graph = mending = backward_trace = None
        with self._contained():
            if opened := self.interceptor.opened_blocks:
                run.context.blocks.were_opened = True
                run.context.blocks.stay_shut |= opened.change_the_gradient(backward.graph.roots, backward.graph.nodes)
            if backward.swapped or keeps_nodes or run.trace or run.is_replay:
                graph = backward.graph
                backward_trace = self._backward_trace(graph) if run.trace else None
                mending = backward.mending(fills, explain=backward_trace is not None) if backward.swapped else None
                if run.is_replay:
                    self.report.epsilon = max(self.report.epsilon, graph.epsilon)
        with (
            mending.hooked() if mending else nullcontext(),
            backward_trace.watching() if backward_trace else nullcontext(),
        ):
            self._tests.follows_a_mend |= mending is not None
            result = self._watched(request) if self._tests.follows_a_mend or run.trace else request.run()
        with self._contained():
            if mending:
                note_mends(run, mending)
            if not request.accumulate_grad:
                self._note_inner_gradients(request, floats_in(result))
            elif graph and self._steering:
                self._steering.distrust(other_gradients(map(leaf_of, graph.nodes), run.parameters))
            if graph and not request.accumulate_grad:
                self._node_index.add(call, floats_in(result), lambda node: node not in graph.nodes)
            if backward_trace and run.trace and graph and graph.trains:
                self._note_backward_trace(run.trace, backward_trace, mending, request, call, result)
        return result

    def _watched(self, request: BackwardCall) -> Any:
        """Runs it, and hears any test of its gradients: in a hook, or afterwards."""
        with HookCalls(self._tests, self.interceptor) as hook_calls:
            result = request.run()
        if hook_calls.error:
            self.give_up(hook_calls.error)
        with self._contained():
            self.listen_for_tests()
            if not request.accumulate_grad:
                self._tests.follow(result)
        return result

    def _note_inner_gradients(self, request: BackwardCall, gradients: list[Tensor]) -> None:
        """Untraced, what becomes of a bad one is not followed, and mending the rest would repair half of the step."""
        if self._steering:
            self._steering.distrust(gradients)
        elif not (self._run.is_replay or request.create_graph or all_finite(gradients)):
            self.report.is_steered = True

    def _backward_trace(self, graph: Graph) -> BackwardTrace:
        return BackwardTrace(graph, raises_alarm)

    def _note_backward_trace(
        self,
        trace: ForwardTrace,
        backward_trace: BackwardTrace,
        mending: MendingPass | None,
        request: BackwardCall,
        call: Call,
        result: Any,
    ) -> None:
        carriers, births = backward_trace.carriers(), backward_trace.births()
        named = by_call(self._node_index, births)
        calls = ((node, self._node_index.calls[node]) for node in carriers if node in self._node_index.calls)
        self.report.carriers |= {
            call.site
            for node, call in calls
            if node in backward_trace.born or node in births or not is_smooth(node) or trace.met_bad_values(call)
            if not is_a_shut_block(node)
        }
        if any(map(is_a_shut_block, births)):
            self.report.refusals.append(HIDES_ITS_BLOCK)
        if mending:
            self.report.met_a_singular_slope |= not mending.singular.isdisjoint(births)
            self.report.refusals += filter(None, [mending.lost_discards.reason(births)])
            note_absorbed(self._run, mending, backward_trace)
        if not request.accumulate_grad:
            trace.add_gradients(call, floats_in(result), named)
            self.report.forward_took_a_bad_gradient |= bool(births)
            return
        self._losses += floats_in(request.roots)
        if named and not self._route:
            first = min(named, key=lambda born: trace.records[born].order)
            self._route = backward_trace.route_from(
                next(node for node in births if self._node_index.calls.get(node) is first)
            )
        if all_finite(floats_in(request.roots)):  # after a non-finite loss, these are only its echoes
            self._unmended |= named
            self._untraced += [
                Culprit("backward", op=node.name()) for node in births if node not in self._node_index.calls
            ]

    def _conclude(self, trace: ForwardTrace, results: list[Loss]) -> None:
        losses = [trace.provenance_of(loss) for loss in results]
        buffers = [trace.provenance_of(buffer) for buffer in trace.buffers_that_were_finite(self._run.context.model)]
        origins = [origin for each in losses + buffers for origin in each.nan | each.infinity]
        self.report.mask_products = frozenset().union(*(loss.mask_products for loss in losses))
        self.report.unmended = list(merged([name_culprits(trace, self._unmended, origins), self._untraced]))
        at_loss = {origin for each in losses for origin in each.nan | each.infinity}
        self.report.path = path_of(trace, self._node_index, self._run.context.model, at_loss, self._route)
        self.report.is_compiled = any(record.context.is_compiled for record in trace.records.values())
        self.report.mended = name_culprits(trace, self._run.mended)
        for call, birth in self._run.mended.items():
            if birth.rule:
                self.report.rules[call.site].add(birth.rule)

    def _unseen(self) -> AbstractContextManager[object]:
        """A selective checkpoint would take the guard's own ops for those of its block."""
        return _torch.without_dispatch_modes() if self.interceptor.backward_runs_once else nullcontext()

    def _contained(self) -> _Contained:
        return _Contained(self.report)


def other_gradients(leaves: Iterable[Tensor | None], parameters: list[Tensor]) -> list[Tensor]:
    """Those of the leaves that are not among these parameters."""
    trained = set(map(id, parameters))
    return floats_in([each.grad for each in leaves if each is not None and id(each) not in trained])


def spare(bystanders: Iterable[Method], interceptor: Interceptor, stack: ExitStack) -> None:
    """Takes the function mode off for methods that make many torch calls, of which none reaches a gradient."""
    for owner, name in bystanders:
        aside = partial(_torch.called_without, interceptor, getattr(owner, name))
        stack.enter_context(patched(owner, name, aside))


class _Contained:
    """Notes an error of the guard's, and goes on. A class, since an alert swap enters it five times a step."""

    __slots__ = ("_findings",)

    def __init__(self, findings: PassReport) -> None:
        self._findings = findings

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._findings.errors.append(repr(error))
        return isinstance(error, Exception)


@contextmanager
def _unfused() -> Iterator[None]:
    """A fused recurrence keeps its NaNs in an opaque workspace, where no mend can reach them."""
    backends: list[Any] = [backend for backend in (torch.backends.mkldnn, torch.backends.cudnn) if backend.enabled]
    for backend in backends:
        backend.enabled = False
    try:
        yield
    finally:
        for backend in backends:
            backend.enabled = True
