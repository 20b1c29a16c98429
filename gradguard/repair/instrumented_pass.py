"""One batch's pass under a plan, traced or not. It reads from top to bottom: the calls, backward, the end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis import raised
from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.choice_watch import WATCHED_CALLS, ChoiceWatch, OperandHistories, Statistics
from gradguard.diagnosis.choices import Choices
from gradguard.diagnosis.culprits import name_culprits
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.gradient_tests import GradientTests, HookCalls
from gradguard.diagnosis.graph import Call, Graph, leaf_of, made_since
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.diagnosis.own_checks import OwnChecks
from gradguard.diagnosis.sites import call_site
from gradguard.diagnosis.steering import Steering
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.incident import Site
from gradguard.records.reasons import Reason
from gradguard.repair.attribution import note_mends
from gradguard.repair.backward import Backward
from gradguard.repair.conclusion import Conclusion
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.grid_check import raises_alarm
from gradguard.repair.mending.mending_pass import Fill, MendingPass
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.state.step_record import Loss, Runner, as_loss
from gradguard.tensors import floats_in

FUSED_RECURRENCES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})

_STEERED = Reason(
    "steered",
    "`{site.op}` at {site.file}:{site.line} chooses by a value that is not finite, "
    "and might choose otherwise by the true one",
)

Method = tuple[object, str]
"""An object, and the name of one of its methods."""


class InstrumentedPass:
    """Lets the rules act on one batch's pass, and fills in its `report`.

    With a trace, every call gets a close look. Without one, only those at the plan's sites do.
    An error in here is noted in the report, and the user's pass goes on.
    """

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
        """Ask each rule for its hooks.

        Args:
            interceptor: One that is already listening. Its handler then passes the calls on, and nobody calls `run`.
            carried: What earlier passes of the step know of its tensors.
            statistics: Those of the calls so far, if the pass has already begun.
        """
        self.interceptor = interceptor or Interceptor(self, None if trace else plan.heard_ops)
        self._run = Pass(plan, context, parameters, self.interceptor, trace, is_replay, self.can_be_replayed)
        if carried is not None:
            self._run.carried = carried
        self.report = self._run.report
        self._node_index = self._run.node_index
        with _torch.without_function_modes():  # a plain loop is being heard already
            self._hooks = {rule.name: hooks for rule in context.rules if (hooks := rule.apply(self._run))}
        self._hears_all = self._run.hears_all

        # To name the culprits.
        self._conclusion = Conclusion(self._run)
        self._own_checks = OwnChecks() if trace else None
        self._refused: tuple[int, list[Tensor]] | None = None
        """The `id` of an exception that an op raised for its non-finite operands, and those."""

        # To notice a choice that a bad value has made.
        self._choices: Choices = self._run.carried.setdefault(Choices, Choices())
        self._choices.on_branch = self._note_steering
        if not self.can_be_replayed:
            self._choices.begin_between_passes()
        self.interceptor.see_item = self.see_item

        # To notice the step's own tests of its gradients, from which a mend would hide a NaN.
        self._tests = self._run.lasting(GradientTests)
        self._tests.on_test = self._note_test

        # To feed `_choices`: a trace can tell which values stand in for finite ones, and a watch can only suspect.
        self._steering = Steering(trace, self._choices) if trace else None
        self._operand_histories = OperandHistories(context.operand_histories) if trace and plan else None
        self._watch = (
            None if trace else ChoiceWatch(context.operand_histories, self._choices, statistics or Statistics())
        )

    def run(self, runner: Runner, bystanders: Iterable[Method] = ()) -> Any:
        """Run the pass, and return its result. If it is traced and a NaN makes it raise, the report still says why."""
        trace = self._run.trace
        if trace:
            trace.outermost = sys._getframe()
        try:
            with self.interceptor.active(), ExitStack() as stack:
                if not self._run.plan.changes_values:  # or what they log must change too
                    spare(bystanders, self.interceptor, stack)
                for hooks in self._hooks.values():
                    if around := hooks.around():
                        stack.enter_context(around)  # here and in no helper, since Wider counts frames up to this one
                result = runner()
        except Exception as error:
            with self._contained():
                if trace and (refused := self._values_refused_by(error)):
                    self.report.raised_for_a_nan = True
                    self._conclusion.draw(trace, refused)
            raise
        else:
            if trace:
                with self._contained():
                    self._conclusion.draw(trace, [*self._conclusion.losses, as_loss(result)])
            return result
        finally:
            if trace and not self._conclusion.losses:
                with self._contained():
                    self._note_giving_up(trace)
            self.release()

    @property
    def needs_the_whole_pass(self) -> bool:
        """Whether it has met a checkpoint, inside which a `LazyPass` could not begin."""
        return self.interceptor.saw_checkpoint

    # Calls. This runs for every torch call that is heard, so it makes as few calls of its own as it can.

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of the step's torch calls, and note whether it tests a gradient."""
        result = self._overheard(op, function, args, kwargs)
        if self._tests.has_a_gradient and not self.interceptor.recomputing:
            with self._contained(), self._unseen():
                self._tests.see(op, (args, kwargs), result)
        return result

    def _overheard(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call, and tell those who follow calls at any site: first of its operands, then of its result."""
        is_watched = (op in WATCHED_CALLS or self._choices) and not self.interceptor.recomputing
        watch = self._watch if is_watched else None
        if not (self._hears_all or watch) or self.report.errors:
            return self._examined(op, function, args, kwargs)

        want_the_result = []
        with self._contained(), self._unseen():
            heard = Heard.of(op, function, args, kwargs)
            if self._hears_all:
                want_the_result = [tell for hooks in self._hooks.values() if (tell := hooks.overhear(heard))]
            if watch:
                want_the_result.append(watch.overhear(heard))
            if self._operand_histories and not self.interceptor.recomputing:
                want_the_result.append(partial(self._operand_histories.see, heard))
            function = heard.runs_as

        result = self._examined(op, function, args, kwargs)
        if want_the_result:
            with self._contained(), self._unseen():
                for tell in want_the_result:
                    tell(result)
        if watch and self._choices:  # a choice must be followed through every later call
            self.interceptor.hear_all()
        return result

    def _examined(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call, with a close look at its values if it is traced or at a site of the plan."""
        if not (self._run.trace or op in self._run.plan.ops):
            return function(*args, **kwargs)
        site = call_site(op)
        invocation = None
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
            if self._run.trace and raised.runs_on_finite_operands(invocation):  # so the bad ones made it raise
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
        """Examine a call that a `LazyPass` has just run. It must have left its operands as they were."""
        with self._contained():
            invocation = Invocation(site, function, args, kwargs)
            invocation.first_node = first_node
            for hooks in self._hooks.values():
                hooks.before_call(invocation)
            self._record(invocation, result)

    def _record(self, invocation: Invocation, result: Any) -> None:
        """Show the rules an examined call's result, and keep what the backward pass and the conclusion will need."""
        call = self._call_at(invocation.site)
        for hooks in self._hooks.values():
            hooks.after_call(call, invocation, result)
        if self.interceptor.recomputing:  # which makes no new nodes
            return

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

    # What may forbid a mend: a choice that a bad value has made, or the step's own test of its gradients.

    def see_item(self, tensor: Tensor, value: Any) -> None:
        """Note a number that Python has read with `item`, which is no op and so never comes to `call`."""
        with self._contained():
            self._choices.see_item(tensor, value)
            if self._tests.has_a_gradient:
                self._tests.see("item", tensor, value)
        if self._choices:
            self.interceptor.hear_all()

    def see_script(self, arguments: Any, results: Any) -> None:
        """Note a call of TorchScript, whose own ops are not heard."""
        with self._contained(), self._unseen():
            self._choices.see_script(arguments, results)
        if self._choices:
            self.interceptor.hear_all()

    def _note_steering(self) -> None:
        """Report a choice that a bad value has made so far.

        It is called as a backward pass begins, or Python branches. Any other choice after the last pass is for a log.
        """
        if self._watch:
            if self._watch.needs_a_trace():
                self.report.may_be_steered = True
                self.report.is_steered |= not self._run.is_replay  # a replay may be confirming a traced one
        elif (site := self._choices.steering) and not self.report.is_steered:
            self.report.is_steered = True
            self.report.refusals.append(_STEERED.format(site=site))

    def listen_for_tests(self) -> None:
        """From now on, notice whether the step's code tests the gradients that it reads."""
        self._tests.listen_to(self.interceptor)

    def _note_test(self, site: Site) -> None:
        self.report.tests_gradients = True

    # Backward.

    def backward(self, request: BackwardCall) -> Any:
        """Run a call of `backward` or `autograd.grad`, mended where the plan says, and traced if the pass is."""
        call = self._call_at(call_site("autograd.grad"))
        if self.interceptor.recomputing or (call.under_checkpoint and not request.accumulate_grad):
            return request.run()  # a block must compute the same values each time it runs

        with self._contained():
            self._choices.see_backward(request.roots)
            self._note_steering()
        graph, mending, backward_trace = self._prepare_backward(request, call)
        with (
            mending.hooked() if mending else nullcontext(),
            backward_trace.watching() if backward_trace else nullcontext(),
        ):
            self._tests.follows_a_mend |= mending is not None
            tests_matter = self._tests.follows_a_mend or self._run.trace
            result = self._watched(request) if tests_matter else request.run()

        with self._contained():
            if mending:
                note_mends(self._run, mending)
            self._note_other_gradients(request, call, graph, result)
            if backward_trace and self._run.trace and graph and graph.trains:
                self._note_backward_trace(self._run.trace, backward_trace, mending, request, call, result)
        return result

    def _prepare_backward(
        self, request: BackwardCall, call: Call
    ) -> tuple[Graph | None, MendingPass | None, BackwardTrace | None]:
        """Ask the rules for their fills, and make only what this backward pass needs, since a graph is walked whole."""
        run = self._run
        backward = Backward(request, run)
        fills: dict[str, Fill] = {}
        for rule, hooks in self._hooks.items():
            with self._contained():  # each by itself, since other ranks may count on a rule's collectives
                if fill := hooks.before_backward(backward):
                    fills[rule] = fill

        # A swapped `autograd.grad` makes nodes of its own, which only the graph before it tells from the others.
        makes_swapped_nodes = request.create_graph and not request.accumulate_grad and call.site in run.plan.calls
        graph = mending = backward_trace = None
        with self._contained():
            if opened := self.interceptor.opened_blocks:
                run.context.blocks.were_opened = True
                run.context.blocks.stay_shut |= opened.change_the_gradient(backward.graph.roots, backward.graph.nodes)
            if backward.swapped or makes_swapped_nodes or run.trace or run.is_replay:
                graph = backward.graph
                if run.trace:
                    backward_trace = self._backward_trace(graph)
                if backward.swapped:
                    mending = backward.mending(fills, explain=backward_trace is not None)
                if run.is_replay:
                    self.report.epsilon = max(self.report.epsilon, graph.epsilon)
        return graph, mending, backward_trace

    def _backward_trace(self, graph: Graph) -> BackwardTrace:
        return BackwardTrace(graph, raises_alarm)

    def _watched(self, request: BackwardCall) -> Any:
        """Run the backward pass, and hear any test of its gradients: in a hook, or afterwards."""
        with HookCalls(self._tests, self.interceptor) as hook_calls:
            result = request.run()
        if hook_calls.error:
            self.give_up(hook_calls.error)
        with self._contained():
            self.listen_for_tests()
            if not request.accumulate_grad:
                self._tests.follow(result)
        return result

    def _note_other_gradients(self, request: BackwardCall, call: Call, graph: Graph | None, result: Any) -> None:
        """Follow the gradients that the step may compute with: those of `autograd.grad`, and of untrained leaves."""
        if request.accumulate_grad:
            if graph and self._steering:
                self._steering.distrust(other_gradients(map(leaf_of, graph.nodes), self._run.parameters))
            return

        gradients = floats_in(result)
        if self._steering:
            self._steering.distrust(gradients)
        elif not (self._run.is_replay or request.create_graph or all_finite(gradients)):
            # Untraced, what becomes of a bad one is not followed, and mending the rest would repair half of the step.
            self.report.is_steered = True
        if graph:
            self._node_index.add(call, gradients, lambda node: node not in graph.nodes)

    def _note_backward_trace(
        self,
        trace: ForwardTrace,
        backward_trace: BackwardTrace,
        mending: MendingPass | None,
        request: BackwardCall,
        call: Call,
        result: Any,
    ) -> None:
        self._conclusion.add_backward(trace, backward_trace, mending, request, call, result)

    # The end of the pass. `Conclusion` names the culprits of a traced one.

    def _values_refused_by(self, error: Exception) -> list[Loss]:
        """The non-finite values for which this exception was raised, if it was for any."""
        if self._refused is not None and self._refused[0] == id(error):
            return list(self._refused[1])
        value = raised.value_refused_by_validation(error)
        return [] if value is None else [value]

    def _note_giving_up(self, trace: ForwardTrace) -> None:
        """For a pass with no `backward`: name the culprits of a non-finite value that the step found by itself."""
        if self._own_checks and self._own_checks.refused is not None:
            origins = trace.provenance_of(self._own_checks.refused)
            self.report.gave_up_on = name_culprits(trace, {}, origins.nan | origins.infinity)

    def release(self) -> None:
        """Let go of the graph and of tensors. This object and its interceptor refer to each other, and so linger."""
        run = self._run
        for holder in (
            self._node_index.calls,
            self._node_index.bad_outputs,
            run.inert,
            run.mended,
            self._hooks,
            self._conclusion.losses,
            self._conclusion.route,
        ):
            holder.clear()
        run.carried.clear()
        if run.trace:
            run.trace.outermost = None  # a frame keeps its callers' variables alive
        run.trace = self._refused = self._own_checks = self._steering = self._operand_histories = self._watch = None
        self.interceptor.see_item = self.interceptor.see_gradient = self.interceptor.opened_blocks = None
        self._choices.on_branch = self._tests.on_test = None

    # Keeping the guard's own work out of the user's pass.

    def give_up(self, error: Exception) -> None:
        """Note an error of the guard's, after which no proof of this pass holds."""
        self.report.errors.append(repr(error))

    def _contained(self) -> _Contained:
        return _Contained(self.report)

    def _unseen(self) -> AbstractContextManager[object]:
        """Hide the guard's own ops from a selective checkpoint, which would take them for those of its block."""
        return _torch.without_dispatch_modes() if self.interceptor.backward_runs_once else nullcontext()


def other_gradients(leaves: Iterable[Tensor | None], parameters: list[Tensor]) -> list[Tensor]:
    """The gradients of those leaves that are not among these parameters."""
    trained = set(map(id, parameters))
    return floats_in([leaf.grad for leaf in leaves if leaf is not None and id(leaf) not in trained])


def spare(bystanders: Iterable[Method], interceptor: Interceptor, stack: ExitStack) -> None:
    """Take the function mode off for methods that make many torch calls, of which none reaches a gradient."""
    for owner, name in bystanders:
        unheard = partial(_torch.called_without, interceptor, getattr(owner, name))
        stack.enter_context(patched(owner, name, unheard))


class _Contained:
    """Notes an error of the guard's, and goes on. A class for speed: an active swap enters it five times a step."""

    __slots__ = ("_report",)

    def __init__(self, report: PassReport) -> None:
        self._report = report

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._report.errors.append(repr(error))
        return isinstance(error, Exception)


@contextmanager
def _unfused() -> Iterator[None]:
    """Run a recurrence op by op. A fused one keeps its NaNs in an opaque workspace, where no mend can reach them."""
    backends: list[Any] = [backend for backend in (torch.backends.mkldnn, torch.backends.cudnn) if backend.enabled]
    for backend in backends:
        backend.enabled = False
    try:
        yield
    finally:
        for backend in backends:
            backend.enabled = True
