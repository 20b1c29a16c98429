"""A first pass that only glances at the plan's sites, and starts an `InstrumentedPass` at the first faulty one.

That is enough where each proof concerns only what comes after such a call, as a selection does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.diagnosis.choice_watch import Statistics, meets_a_bad_value
from gradguard.diagnosis.choices import READS
from gradguard.diagnosis.graph import has_side_effects
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.invocation import Heard, edited_in_place
from gradguard.diagnosis.orderings import may_decide
from gradguard.diagnosis.sites import call_site
from gradguard.ops import all_finite
from gradguard.repair.context import RunContext
from gradguard.repair.instrumented_pass import FUSED_RECURRENCES, InstrumentedPass, Method, spare
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.state.step_record import Runner


class LazyPass:
    """Stands in for an `InstrumentedPass`, at a lower cost while nothing is wrong.

    A fault that it cannot hand over stays in the gradients, where the scan finds it.
    """

    _instrumented: InstrumentedPass | None = None
    report: PassReport | None = None
    needs_the_whole_pass = False
    """Whether it met a site where an instrumented pass cannot begin."""

    def __init__(self, plan: Plan, context: RunContext, parameters: list[Tensor]) -> None:
        self._plan = plan
        self._context = context
        self._parameters = parameters
        self.interceptor = Interceptor(self, plan.heard_ops)
        self._until_the_end = ExitStack()
        self._statistics = Statistics()
        self.interceptor.see_item = self._see_item

    def run(self, runner: Runner, bystanders: Iterable[Method]) -> Any:
        with self._until_the_end as stack, self.interceptor:
            stack.callback(delattr, self, "interceptor")  # they refer to each other
            spare(bystanders, self.interceptor, stack)
            return runner()

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of the step's torch calls, and hand the rest of the pass over if this one may be faulty."""
        if self._instrumented is not None:
            return self._instrumented.call(op, function, args, kwargs)
        may_steer = _may_steer(op, function, args, kwargs)
        is_swapped = op in self._plan.ops and (site := call_site(op)) in self._plan.calls
        if not (may_steer or is_swapped) or not self._can_start():
            result = function(*args, **kwargs)
            self._statistics.add(op, result)
            return result

        # An instrumented pass must see these before they run. Any other call can be handed over afterwards.
        if may_steer or op in FUSED_RECURRENCES or edited_in_place(op, args, kwargs) is not None:
            return self._start().call(op, function, args, kwargs)
        first_node = _torch.next_node_number()
        result = function(*args, **kwargs)
        self._statistics.add(op, result)
        if not _is_surely_regular(result, first_node):
            self._start().take_over(site, function, args, kwargs, first_node, result)
        return result

    def give_up(self, error: Exception) -> None:
        self.needs_the_whole_pass = True
        if self._instrumented is not None:
            self._instrumented.give_up(error)

    def _see_item(self, tensor: Tensor, value: Any) -> None:
        if type(value) is float and not math.isfinite(value) and self._can_start():
            self._start().see_item(tensor, value)

    def _can_start(self) -> bool:
        """Whether an instrumented pass can begin here.

        It cannot inside a checkpoint or an `autograd.Function`, which it must have seen begin.
        """
        self.needs_the_whole_pass |= _torch.saved_tensors_are_hooked() or not torch.is_grad_enabled()
        return not self.needs_the_whole_pass

    def backward(self, request: BackwardCall) -> Any:
        assert self._instrumented is not None  # only an instrumented pass reroutes backward passes
        return self._instrumented.backward(request)

    def see_script(self, arguments: Any, results: Any) -> None:
        assert self._instrumented is not None  # nor are scripts rerouted without one
        self._instrumented.see_script(arguments, results)

    def _start(self) -> InstrumentedPass:
        """Begin the instrumented pass, which gets every call from now on."""
        instrumented = self._instrumented = InstrumentedPass(
            self._plan, self._context, self._parameters, interceptor=self.interceptor, statistics=self._statistics
        )
        self.report = instrumented.report
        self._until_the_end.callback(instrumented.release)
        self._until_the_end.enter_context(self.interceptor.rerouting())
        return instrumented


def _may_steer(op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call decides by a bad value, or hands one to Python."""
    if not (op in READS or may_decide(op, args, kwargs)):
        return False
    try:
        with _torch.without_dispatch_modes():
            return meets_a_bad_value(Heard.of(op, function, args, kwargs))
    except Exception:  # the instrumented pass notes any error that it meets too
        return True


def _is_surely_regular(result: Any, first_node: int) -> bool:
    """Whether a call's value is finite, and the slopes of each node that it made."""
    if type(result) is not Tensor:
        return False
    values: list[Tensor | None] = [result]
    last = result.grad_fn
    end = _torch.next_node_number()
    pending = [last]
    try:
        while pending:
            node = pending.pop()
            if node is None:
                continue
            number = _torch.node_number(node)
            if not first_node <= number < end:  # the call did not make it
                continue
            if has_side_effects(node):
                return False
            # Any finite cotangent shows a singular slope, zero included.
            values += _torch.run_node_now(node, [result] if node is last else _torch.unit_cotangents(node))
            if number > first_node:
                pending += (child for child, _ in node.next_functions)
        return all_finite(values)
    except Exception:  # the instrumented pass notes any error that it meets too
        return False
