"""Hear what plain loops do between their optimizers' steps. Each thread that trains has one listener.

Every backward pass is heard, for its loss. Ops are heard only while a loop waits for a fault or has swaps.
"""

from __future__ import annotations

import inspect
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from itertools import takewhile
from operator import is_
from typing import Any, Protocol
from weakref import WeakSet, finalize, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradguard import _torch
from gradguard._torch import BackwardCall
from gradguard.core.boundary import Boundary, is_capturing, survived
from gradguard.diagnosis.choices import Choices
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.open_trace import OpenTrace
from gradguard.loops.plain.heard_passes import HeardPasses
from gradguard.loops.request import claimed
from gradguard.monkeypatch import patched
from gradguard.records.errors import GuardWarning, warn_of
from gradguard.repair.context import RunContext
from gradguard.repair.exposure import StepFaults
from gradguard.repair.open_pass import OpenPass, OpenReport
from gradguard.repair.plan import Plan
from gradguard.state.replaying import in_a_replay, trains_by_itself

# Limits on what is kept, since a loop may compute for ever and never step.
_MOST_CALLS = 50_000
_MOST_PASSES = 4096
_TURNS = 24  # how many steps are searched for the order in which loops take turns
_NO_OPS = ("_record_function", "_set_grad_enabled")
_RUNS_EAGERLY = "GradGuard: compiled code runs eagerly while the guard waits for a fault to return, or mends one"


class Listening(Protocol):
    """What a listener needs of a loop."""

    model: nn.Module
    boundary: Boundary
    listener: Listener
    """That of the thread in which it last stepped."""
    passes: HeardPasses
    scale: Tensor | None

    def wants(self) -> tuple[Plan, RunContext, bool] | None:
        """The plan for its next passes, and whether to trace them. None if they can run as they are."""

    def parameters(self) -> list[Tensor]: ...

    def owns(self, optimizer: Optimizer) -> bool: ...

    def heard(self, roots: tuple[Tensor, ...]) -> None:
        """A backward pass has added to the gradients."""


class _OpenInterceptor(Interceptor):
    """The interceptor of a plain loop's ops, which stays on from one step to the next.

    Nothing says when a loop has ended, so it keeps out of what may follow: compiling, tracing and graph capture.
    """

    is_open = False

    @contextmanager
    def opened(self, ops: frozenset[str] | None, is_training: Callable[[], bool]) -> Iterator[None]:
        """Intercept these ops in this thread, or all if None. Compiled code runs eagerly while `is_training()`."""
        self._ops = ops
        self._thread = threading.get_ident()
        self.is_open = True
        eager = _torch.compiled_code_runs_eagerly(lambda: self._thread == threading.get_ident() and is_training())
        try:
            with eager, self.rerouting(), _torch.function_mode_underneath(self):
                yield
        finally:
            self.is_open = False
            self.see_gradient = None

    def is_listening(self) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing():
            return False
        return self.is_open and super().is_listening()


class _Turns:
    """The order in which loops step, as a GAN's two do."""

    def __init__(self) -> None:
        self._recent: deque[ref[Listening]] = deque(maxlen=_TURNS)

    def after(self, loop: Listening) -> list[Listening]:
        """Note this loop's step, and return the loops that have stepped lately.

        First comes the one that followed when the order was last the same.
        """
        recent = self._recent
        recent.append(ref(loop))
        if recent.count(recent[-1]) == len(recent):
            return [loop]
        order = [reference() for reference in reversed(recent)]

        def length_of_repeat(steps_back: int) -> int:
            return len([*takewhile(bool, map(is_, order, order[steps_back:]))])

        period = max(range(1, len(order)), key=length_of_repeat)
        expected = order[period - 1] if order[period] is loop else loop
        return [candidate for candidate in dict.fromkeys([expected, *order]) if candidate is not None]


class Listener:
    """Tells a thread's plain loops of each backward pass, and serves one of them at a time.

    The ops of the loop that is served run in an `OpenPass`, which traces them or applies that loop's swaps.
    """

    def __init__(self) -> None:
        self.is_stepping = False
        self.passes = 0
        """How many backward passes there have been, of any kind."""
        self.shared_passes = 0
        """How many of them have had a collective with all ranks."""
        self.shared_passes_at_last_vote = 0
        self.last_pass_was_shared = False
        self._loops: WeakSet[Listening] = WeakSet()
        self._turns = _Turns()
        self._interceptor = _OpenInterceptor(self, None)
        self._patches = ExitStack()
        self._served: Callable[[], Listening | None] = lambda: None
        """The loop whose ops are intercepted, as a weak reference."""
        self._wanted: tuple[Plan, RunContext, bool] | None = None
        """What it `wants`."""
        self._pass: OpenPass | None = None
        self._choices = Choices()
        self._carried: dict[type, Any] = {Choices: self._choices}
        """What the passes of one step hand on to each other, by its type."""
        self._may_be_steered = False
        """Whether an earlier pass of this step has left a bad gradient for the loop to read."""
        self._has_warned = False

    def add(self, loop: Listening) -> None:
        self._loops.add(loop)
        loop.listener = self

    def remove(self, loop: Listening) -> None:
        """Forget a loop. The collector may call this within an op or in another thread, so the patches stay on."""
        self._loops.discard(loop)
        if self._served() is loop:
            self._let_go()

    @contextmanager
    def stepping(self, loop: Listening) -> Iterator[None]:
        """Hear nothing during a guarded step. Then serve a loop that needs it, the one that should step next first."""
        self.stop()
        if loop.listener is not self:
            self.add(loop)
        self.is_stepping = True
        try:
            yield
        finally:
            self.is_stepping = False
            for own in self._own_loops():
                own.passes.losses = []
                own.passes.last_roots = ()
        for candidate in self._turns.after(loop):
            if candidate in self._loops and (wanted := candidate.wants()):
                return self._serve(candidate, wanted)

    def _own_loops(self) -> list[Listening]:
        """Those that have not moved on to another thread."""
        return [loop for loop in self._loops if loop.listener is self]

    def stop(self) -> None:
        """Stop intercepting ops, and take the patches off."""
        if self._wanted is not None or self._interceptor.is_open:
            self._let_go()
            self._patches.close()

    def _let_go(self, _: object = None) -> None:
        """Stop serving the loop, and hand it what its passes have found.

        It is also called when the loop is collected. That can be within an op, where the patches cannot come off.
        """
        if self._pass is not None:
            self._end_pass()
        if (loop := self._served()) and StepFaults in self._carried:
            with self._interceptor.paused():
                loop.passes.exposure.update(self._carried[StepFaults].exposure())
        self._served = lambda: None
        self._wanted = None
        self._choices = self._choices.for_the_next_step()
        self._carried = {Choices: self._choices}
        self._may_be_steered = False

    def reset(self) -> None:
        """Stop, and forget the turns. The loops that have stepped so far are done, unless they step again."""
        self.stop()
        self._turns = _Turns()
        self._choices = self._carried[Choices] = Choices()

    def _serve(self, loop: Listening, wanted: tuple[Plan, RunContext, bool]) -> None:
        """Intercept ops for this loop until the next step."""
        _tap_optimizer_steps()
        self._served = ref(loop, self._let_go)
        self._wanted = wanted
        plan, _, is_traced = wanted
        ops = None if is_traced or self._choices else plan.heard_ops
        try:
            self._patches.enter_context(self._interceptor.opened(ops, self._is_training))
            self._patches.enter_context(self._stopping_before_compile())
            self._next_pass()
        except Exception as error:
            self.stop()
            warn_of(repr(error))

    def _is_training(self) -> bool:
        loop = self._served()
        return loop is not None and (torch.is_grad_enabled() or loop.model.training)

    def _stopping_before_compile(self) -> patched:
        """A patch that stops the interception when the user calls `torch.compile`.

        A script that compiles something new has left its loop. If not, the next step begins to intercept again.
        """

        @wraps(inspect.unwrap(torch.compile))
        def stop_and_compile(*args: Any, **kwargs: Any) -> Any:
            if self is this_threads_listener() and self._interceptor.is_listening() and not _is_called_by_torch():
                with survived():
                    self._stop_early()
            return patch.underneath(*args, **kwargs)

        patch = patched(torch, "compile", stop_and_compile)
        return patch

    def _stop_early(self) -> None:
        """Stop within a step. If the loop does go on, the rest is not heard, and may choose by what was mended."""
        loop = self._served()
        self.stop()
        if loop is not None:
            loop.passes.reports.append(OpenReport(is_steered=True))

    def before_any_step(self, optimizer: Optimizer) -> None:
        """Stop if the served loop is gone or another guard is taking over. Nothing else says that a loop has ended."""
        if not self._interceptor.is_open:
            return
        is_plain = any(loop.owns(optimizer) for loop in self._loops)
        if self._served() is None or (optimizer in claimed and not is_plain):
            self.reset()

    def _current_pass(self) -> OpenPass | None:
        """The open pass, begun on demand: after a step's last backward pass there is seldom anything to hear."""
        if self._pass is None and self._wanted is not None and (loop := self._served()):
            plan, context, is_traced = self._wanted
            try:
                trace = OpenTrace(context.model, len(loop.passes.losses)) if is_traced else None
                self._pass = OpenPass(plan, context, self._interceptor, trace, self._carried)
            except Exception as error:
                self._wanted = None
                warn_of(repr(error))
        return self._pass

    def _end_pass(self) -> None:
        """Close the open pass, and give the loop its report."""
        assert self._pass is not None
        open_pass = self._pass
        self._pass = None
        report: OpenReport = open_pass.close()
        self._may_be_steered |= open_pass.left_a_bad_gradient
        if (loop := self._served()) and len(loop.passes.reports) < _MOST_PASSES:
            loop.passes.reports.append(report)
        if loop and report.is_compiled and not self._has_warned:
            self._has_warned = True
            warnings.warn(_RUNS_EAGERLY, GuardWarning, stacklevel=1)

    def _next_pass(self) -> None:
        """End the open pass, and begin the next one at once if it cannot wait for its first op."""
        if self._pass is not None:
            self._end_pass()
        if self._wanted is not None and not all(use.intercepts for use in self._wanted[0].uses):
            self._current_pass()  # a stand-in for a function must be in place before the function is looked up

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that the interceptor has caught."""
        if op.startswith(_NO_OPS):
            return function(*args, **kwargs)
        if self._pass is not None and self._pass.calls > _MOST_CALLS and not self._interceptor.recomputing:
            self._next_pass()
        open_pass = self._current_pass()
        return function(*args, **kwargs) if open_pass is None else open_pass.call(op, function, args, kwargs)

    def backward(self, request: BackwardCall) -> Any:
        """Run a backward pass that the interceptor has caught. One that adds to the gradients ends the open pass."""
        open_pass = self._current_pass()
        loop = self._served()
        if open_pass and self._may_be_steered and self._wanted and self._wanted[0]:  # with no plan, nothing is mended
            open_pass.report.is_steered = True
        collectives = _torch.collectives_so_far()[0]
        if open_pass and loop:  # noqa: SIM108
            result = open_pass.run_backward(request, loop.parameters(), loop.scale)
        else:
            result = request.run()
        self.after_backward(request.roots, request.accumulate_grad, collectives)
        if self._pass is not None and request.accumulate_grad and not self._interceptor.recomputing:
            self._next_pass()
        return result

    def see_script(self, arguments: Any, results: Any) -> None:
        if open_pass := self._current_pass():
            open_pass.see_script(arguments, results)

    def give_up(self, error: Exception) -> None:
        self._wanted = None  # until the next step
        if self._pass is None:
            warn_of(repr(error))
        else:
            self._pass.give_up(error)

    def after_backward(self, roots: tuple[Any, ...], accumulates: bool, earlier_collectives: int) -> None:
        """Count a backward pass of the user's loop, and tell the loops of it if it has added to the gradients."""
        if self.is_stepping or in_a_replay() or _torch.inside_backward() or is_capturing():
            return
        self.passes += 1
        if accumulates:
            self.last_pass_was_shared = _torch.collectives_so_far()[0] > earlier_collectives
            self.shared_passes += self.last_pass_was_shared
            tensors = tuple(root for root in roots if isinstance(root, Tensor))
            for loop in self._own_loops():
                if len(loop.passes.losses) < _MOST_PASSES:
                    loop.boundary.run(loop.heard, tensors)

    def close_interceptor(self) -> None:
        """Have it pass all ops on, and leave the patches in place."""
        self._interceptor.is_open = False


class _Life:
    """Ends with its thread, whose patches must then come off."""


_thread = threading.local()


def this_threads_listener() -> Listener:
    if not hasattr(_thread, "listener"):
        _tap_backward_passes()
        trains_by_itself()
        _thread.listener = Listener()
        _thread.life = _Life()
        finalize(_thread.life, _thread.listener.stop).atexit = False
    return _thread.listener


def _is_called_by_torch() -> bool:
    """Whether torch itself is calling `compile`, as `torch.cond` and flex attention do in the middle of a pass.

    A call by way of `Module.compile` is the user's.
    """
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.startswith("torch.") and caller != "torch.nn.modules.module"


def _told_to_the_listener(method: Callable[..., None]) -> Callable[..., None]:
    """A hook for torch, which all threads share, that calls this method of the running thread's listener."""

    @_torch.never_compiled
    def tell(*args: Any) -> None:
        compiler = _torch.swap_compiler(None)
        try:
            if listener := getattr(_thread, "listener", None):
                with survived():
                    method(listener, *args)
        finally:
            _torch.swap_compiler(compiler)

    return tell


@cache
def _tap_backward_passes() -> None:
    _torch.tap_backward_passes(_told_to_the_listener(Listener.after_backward))
    if hasattr(os, "register_at_fork"):  # a loader's worker trains nothing
        os.register_at_fork(after_in_child=_told_to_the_listener(Listener.close_interceptor))


@cache
def _tap_optimizer_steps() -> None:
    hook = _told_to_the_listener(lambda listener, optimizer, *_: listener.before_any_step(optimizer))
    register_optimizer_step_pre_hook(hook)
