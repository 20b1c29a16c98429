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

_MOST_CALLS, _MOST_PASSES = 50_000, 4096  # a loop may compute for ever and never step
_TURNS = 24
_NO_OPS = ("_record_function", "_set_grad_enabled")
_RUNS_EAGERLY = "GradGuard: compiled code runs eagerly while the guard waits for a fault to return, or mends one"


class Listening(Protocol):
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


class _Ear(Interceptor):
    """Stays on from one step to the next. Nothing says when a loop has ended, so it keeps out of what may follow."""

    is_open = False

    @contextmanager
    def opened(self, ops: frozenset[str] | None, is_training: Callable[[], bool]) -> Iterator[None]:
        self._ops, self._thread, self.is_open = ops, threading.get_ident(), True
        eager = _torch.compiled_code_runs_eagerly(lambda: self._thread == threading.get_ident() and is_training())
        try:
            with eager, self.rerouting(), _torch.function_mode_underneath(self):
                yield
        finally:
            self.is_open, self.see_gradient = False, None

    def is_listening(self) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing():
            return False
        return self.is_open and super().is_listening()


class _Turns:
    """The order in which loops step, as a GAN's two do."""

    def __init__(self) -> None:
        self._recent: deque[ref[Listening]] = deque(maxlen=_TURNS)

    def after(self, loop: Listening) -> list[Listening]:
        """Those that have stepped lately. First comes the one that followed when the order was last the same."""
        recent = self._recent
        recent.append(ref(loop))
        if recent.count(recent[-1]) == len(recent):
            return [loop]
        order = [each() for each in reversed(recent)]
        period = max(range(1, len(order)), key=lambda back: len([*takewhile(bool, map(is_, order, order[back:]))]))
        expected = order[period - 1] if order[period] is loop else loop
        return [each for each in dict.fromkeys([expected, *order]) if each is not None]


class Listener:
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
        self._ear, self._patches = _Ear(self, None), ExitStack()
        self._served: Callable[[], Listening | None] = lambda: None
        self._wanted: tuple[Plan, RunContext, bool] | None = None
        self._session: OpenPass | None = None
        self._choices = Choices()
        self._carried: dict[type, Any] = {Choices: self._choices}
        self._may_be_steered = False
        """Whether an earlier pass of this step has left a bad gradient for the loop to read."""
        self._has_warned = False

    def add(self, loop: Listening) -> None:
        self._loops.add(loop)
        loop.listener = self

    def remove(self, loop: Listening) -> None:
        """The collector may call this in the middle of an op or in another thread, so the ear stays on for now."""
        self._loops.discard(loop)
        if self._served() is loop:
            self._let_go()

    @contextmanager
    def stepping(self, loop: Listening) -> Iterator[None]:
        """Around a guarded step. The ear then goes to a loop that needs it, the one that should step next first."""
        self.stop()
        if loop.listener is not self:
            self.add(loop)
        self.is_stepping = True
        try:
            yield
        finally:
            self.is_stepping = False
            for each in self._own_loops():
                each.passes.losses, each.passes.last_roots = [], ()
        for each in self._turns.after(loop):
            if each in self._loops and (wanted := each.wants()):
                return self._serve(each, wanted)

    def _own_loops(self) -> list[Listening]:
        return [each for each in self._loops if each.listener is self]

    def stop(self) -> None:
        if self._wanted is not None or self._ear.is_open:
            self._let_go()
            self._patches.close()

    def _let_go(self, _: object = None) -> None:
        """Also when the loop is collected. That can be in the middle of an op, where the ear cannot be taken off."""
        if self._session is not None:
            self._end_session()
        if (loop := self._served()) and StepFaults in self._carried:
            with self._ear.paused():
                loop.passes.exposure.update(self._carried[StepFaults].exposure())
        self._served, self._wanted = lambda: None, None
        self._choices = self._choices.for_the_next_step()
        self._carried = {Choices: self._choices}
        self._may_be_steered = False

    def reset(self) -> None:
        """The loops that have stepped so far are done, unless they step again."""
        self.stop()
        self._turns = _Turns()
        self._choices = self._carried[Choices] = Choices()

    def _serve(self, loop: Listening, wanted: tuple[Plan, RunContext, bool]) -> None:
        _tap_optimizer_steps()
        self._served, self._wanted = ref(loop, self._let_go), wanted
        plan, _, is_traced = wanted
        ops = None if is_traced or self._choices else plan.heard_ops
        try:
            self._patches.enter_context(self._ear.opened(ops, self._is_training))
            self._patches.enter_context(self._stopping_before_compile())
            self._next_session()
        except Exception as error:
            self.stop()
            warn_of(repr(error))

    def _is_training(self) -> bool:
        loop = self._served()
        return loop is not None and (torch.is_grad_enabled() or loop.model.training)

    def _stopping_before_compile(self) -> patched:
        """A script that compiles something new has left its loop. If not, the next step opens the ear again."""

        @wraps(inspect.unwrap(torch.compile))
        def stop_and_compile(*args: Any, **kwargs: Any) -> Any:
            if self is this_threads_listener() and self._ear.is_listening() and not _is_called_by_torch():
                with survived():
                    self._stop_early()
            return patch.underneath(*args, **kwargs)

        patch = patched(torch, "compile", stop_and_compile)
        return patch

    def _stop_early(self) -> None:
        """If the loop does go on, the rest of its step is not heard, and may choose by what was mended."""
        loop = self._served()
        self.stop()
        if loop is not None:
            loop.passes.reports.append(OpenReport(is_steered=True))

    def before_any_step(self, optimizer: Optimizer) -> None:
        """Nothing says when a plain loop has ended, but for its being gone, or another guard's taking over."""
        if not self._ear.is_open:
            return
        is_plain = any(loop.owns(optimizer) for loop in self._loops)
        if self._served() is None or (optimizer in claimed and not is_plain):
            self.reset()

    def _current_session(self) -> OpenPass | None:
        """Begun on demand: after a step's last backward pass there is seldom anything to hear."""
        if self._session is None and self._wanted is not None and (loop := self._served()):
            plan, context, is_traced = self._wanted
            try:
                trace = OpenTrace(context.model, len(loop.passes.losses)) if is_traced else None
                self._session = OpenPass(plan, context, self._ear, trace, self._carried)
            except Exception as error:
                self._wanted = None
                warn_of(repr(error))
        return self._session

    def _end_session(self) -> None:
        assert self._session is not None
        session, self._session = self._session, None
        findings: OpenReport = session.close()
        self._may_be_steered |= session.left_a_bad_gradient
        if (loop := self._served()) and len(loop.passes.reports) < _MOST_PASSES:
            loop.passes.reports.append(findings)
        if loop and findings.is_compiled and not self._has_warned:
            self._has_warned = True
            warnings.warn(_RUNS_EAGERLY, GuardWarning, stacklevel=1)

    def _next_session(self) -> None:
        if self._session is not None:
            self._end_session()
        if self._wanted is not None and not all(use.intercepts for use in self._wanted[0].uses):
            self._current_session()  # a stand-in for a function must be in place before the function is looked up

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.startswith(_NO_OPS):
            return function(*args, **kwargs)
        if self._session is not None and self._session.calls > _MOST_CALLS and not self._ear.recomputing:
            self._next_session()
        session = self._current_session()
        return function(*args, **kwargs) if session is None else session.call(op, function, args, kwargs)

    def backward(self, request: BackwardCall) -> Any:
        session, loop = self._current_session(), self._served()
        if session and self._may_be_steered and self._wanted and self._wanted[0]:  # with no plan, nothing is mended
            session.report.is_steered = True
        collectives = _torch.collectives_so_far()[0]
        result = session.run_backward(request, loop.parameters(), loop.scale) if session and loop else request.run()
        self.after_backward(request.roots, request.accumulate_grad, collectives)
        if self._session is not None and request.accumulate_grad and not self._ear.recomputing:
            self._next_session()
        return result

    def see_script(self, arguments: Any, results: Any) -> None:
        if session := self._current_session():
            session.see_script(arguments, results)

    def give_up(self, error: Exception) -> None:
        self._wanted = None  # until the next step
        if self._session is None:
            warn_of(repr(error))
        else:
            self._session.give_up(error)

    def after_backward(self, roots: tuple[Any, ...], accumulates: bool, earlier_collectives: int) -> None:
        if self.is_stepping or in_a_replay() or _torch.inside_backward() or is_capturing():
            return
        self.passes += 1
        if accumulates:
            self.last_pass_was_shared = _torch.collectives_so_far()[0] > earlier_collectives
            self.shared_passes += self.last_pass_was_shared
            tensors = tuple(each for each in roots if isinstance(each, Tensor))
            for loop in self._own_loops():
                if len(loop.passes.losses) < _MOST_PASSES:
                    loop.boundary.run(loop.heard, tensors)

    def close_ear(self) -> None:
        self._ear.is_open = False


class _Life:
    """Ends with its thread, whose patches must then come off."""


_thread = threading.local()


def this_threads_listener() -> Listener:
    if not hasattr(_thread, "listener"):
        _tap_backward_passes()
        trains_by_itself()
        _thread.listener, _thread.life = Listener(), _Life()
        finalize(_thread.life, _thread.listener.stop).atexit = False
    return _thread.listener


def _is_called_by_torch() -> bool:
    """As `torch.cond` and flex attention call `compile`, in the middle of a pass. `Module.compile` is the user's."""
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.startswith("torch.") and caller != "torch.nn.modules.module"


def _told_to_the_listener(method: Callable[..., None]) -> Callable[..., None]:
    """For a hook of torch's, which all threads share."""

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
        os.register_at_fork(after_in_child=_told_to_the_listener(Listener.close_ear))


@cache
def _tap_optimizer_steps() -> None:
    hook = _told_to_the_listener(lambda listener, optimizer, *_: listener.before_any_step(optimizer))
    register_optimizer_step_pre_hook(hook)
