"""Where a script under `gradguard run` meets the guard: each optimizer that no other guard has claimed gets a track."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradguard import _torch
from gradguard.core.boundary import Boundary
from gradguard.loops import models
from gradguard.loops.launcher.startup import note_a_step, say
from gradguard.loops.launcher.track import Track
from gradguard.loops.peers import WITH_SOME_RANKS, Company, Peers, TrialStep
from gradguard.loops.plain.listener import this_threads_listener
from gradguard.loops.request import Request, claimed
from gradguard.loops.scalers import tap_scalers
from gradguard.monkeypatch import fork_safe_lock, patched
from gradguard.outputs.log_folder import log_folder
from gradguard.policy import load_policy


class Script:
    """Gets every optimizer's step in the process, and passes those that it can guard to a `Track`.

    It guards one thread at a time: the first to step, for as long as that lives.
    """

    def __init__(self, request: Request) -> None:
        self._boundary = Boundary(self._stand_down)
        new_track = partial(Track, load_policy(request.policy), log_folder(request.log_dir), self._boundary)
        self._alone = new_track(together=False)
        self._together = new_track(together=True)
        self._new: WeakKeyDictionary[Optimizer, threading.Thread] = WeakKeyDictionary()
        """Those that have yet to step, and the threads that made them."""
        self._peers_of: WeakKeyDictionary[Optimizer, Peers | None] = WeakKeyDictionary()
        """Of those that have stepped. None for one that is not protected."""
        self._until_the_first_pass = ExitStack()
        self._thread: threading.Thread | None = None
        self._lock = fork_safe_lock()
        self._said: set[str] = set()
        """The reasons that the user has been given."""
        self.step = partial(self._boundary.cross, self._step)
        """Stands in for an optimizer's `step`. It gets the plain method, and then its arguments."""
        tap_scalers(partial(self._boundary.cross, self._scaler_step))

    def meet(self, optimizer: Optimizer) -> None:
        """Note an optimizer that is being made. The next forward pass is the moment to find its model and buffers."""
        self._boundary.run(self._meet, optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        with self._lock:
            if optimizer in self._new or optimizer in self._peers_of:
                return
            self._new[optimizer] = threading.current_thread()
            finalize(optimizer, self._boundary.run, self._let_go).atexit = False
            this_threads_listener()  # on each rank alike, so that all hear their first pass
            if self._is_the_training_thread():
                self._await_a_forward_pass()

    def _await_a_forward_pass(self) -> None:
        """Have the next call of any module with gradients enabled come to `_before_a_forward_pass` first."""
        self._until_the_first_pass.close()
        plain = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
            if not is_traced and torch.is_grad_enabled():
                self._boundary.run(self._before_a_forward_pass)
            return plain(module, *args, **kwargs)

        self._until_the_first_pass.enter_context(patched(nn.Module, "__call__", call))

    def _before_a_forward_pass(self) -> None:
        """Find the models, and save their buffers while no pass can have spoiled them."""
        with self._lock:
            if not self._is_the_training_thread() or this_threads_listener().is_stepping:
                return
            self._until_the_first_pass.close()
            self._expect_new_optimizers()
            for track in (self._alone, self._together):
                track.find_training()

    def _expect_new_optimizers(self) -> None:
        """Put them on their likely tracks, so that one model holds the weights of all that take turns."""
        for optimizer, thread in [*self._new.items()]:
            if thread is not threading.current_thread():
                self._put_on(None, optimizer)
            elif hasattr(optimizer, "param_groups") and optimizer not in claimed:
                track = self._track_for(Peers(optimizer))
                # Only its first step shows that the other ranks have it too, and will change their records alike.
                must_wait = track is self._together and track.has_begun
                self._put_on(None if must_wait else track, optimizer)

    def _track_for(self, peers: Peers) -> Track:
        return self._together if peers.company is Company.ALL else self._alone

    def _put_on(self, track: Track | None, optimizer: Optimizer) -> None:
        """Put the optimizer on this track and on no other. With None it is on none."""
        for candidate in (self._alone, self._together):
            if candidate is track:
                candidate.add(optimizer)
            else:
                candidate.remove(optimizer)

    def _step(self, plain: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """Find the closure among the arguments of an optimizer's `step`, so that a checked one can take its place."""
        closure = kwargs.get("closure", args[0] if args else None)
        if not callable(closure):
            return self._guarded(optimizer, partial(plain, optimizer, *args, **kwargs), None, None)

        def update(closure: Callable[[], Any] = closure) -> Any:
            if "closure" in kwargs:
                return plain(optimizer, *args, **kwargs | {"closure": closure})
            return plain(optimizer, closure, *args[1:], **kwargs)

        return self._guarded(optimizer, update, None, closure)

    def _scaler_step(self, plain: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
        return self._guarded(optimizer, partial(plain, scaler, optimizer), scaler, None)

    def _guarded(
        self, optimizer: Optimizer, update: Callable[..., Any], scaler: GradScaler | None, closure: Any
    ) -> Any:
        """Guard a step if that is possible and nothing else does. `update` is the unguarded step."""
        note_a_step()
        is_known = optimizer in self._peers_of
        if this_threads_listener().is_stepping or optimizer in claimed:  # it is being guarded already
            return update()
        if is_known and not self._peers_of[optimizer]:  # it has been left alone
            return update()
        with self._lock:
            if reason := self._why_unprotected(optimizer, closure, is_known):
                self._leave_alone(optimizer, reason)
            else:
                self._until_the_first_pass.close()
        if reason:
            return update()
        if not is_known:
            self._welcome(optimizer, closure is not None)
        peers = self._peers_of[optimizer]
        assert peers is not None
        if peers.need_a_trial(scaler is not None):
            return self._step_on_trial(optimizer, peers, update, closure)
        return self._track_for(peers).step(optimizer, update, scaler, closure, peers)

    def _welcome(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Choose an optimizer's track at its first step. The script may have wrapped its model since the first pass."""
        with self._lock:
            self._new.pop(optimizer, None)
            self._expect_new_optimizers()
            peers = self._peers_of[optimizer] = Peers(optimizer)
            peers.meet(has_closure)
            self._put_on(self._track_for(peers), optimizer)

    def _step_on_trial(self, optimizer: Optimizer, peers: Peers, update: Callable[..., Any], closure: Any) -> Any:
        """Take a step that shows whether the optimizer waits for other ranks, and choose its track by that."""
        if (training := self._alone.find_training()) is None:
            return update()
        trial = TrialStep(optimizer)
        result = training.loop.step_on_trial(trial, update, closure)
        peers.learn(trial)
        if peers.company is Company.SOME:
            self._leave_alone(optimizer, WITH_SOME_RANKS)
        else:
            track = self._track_for(peers)
            self._put_on(track, optimizer)
            track.rounds.number_for(optimizer)
            track.find_training()
        return result

    def _why_unprotected(self, optimizer: Optimizer, closure: Any, is_known: bool) -> str | None:
        """Why this step cannot be guarded, if it cannot. It also makes this thread the training one, if it may be."""
        if _torch.inside_backward():
            return "it steps inside the backward pass"
        if not self._is_the_training_thread():
            return "another thread is training already"
        self._thread = threading.current_thread()
        function = getattr(closure, "func", closure)  # it may be a `partial`
        if "lightning." in (getattr(function, "__module__", None) or ""):
            return "it belongs to a Lightning Trainer that the callback does not guard"
        part = None if is_known else models.unsupported_part_of(optimizer)
        return part and f"{part} is not supported"

    def _is_the_training_thread(self) -> bool:
        """Whether this thread is the one that is guarded, or may become it."""
        return self._thread in (None, threading.current_thread()) or not self._thread.is_alive()

    def _leave_alone(self, optimizer: Optimizer, reason: str) -> None:
        """Guard none of this optimizer's steps from now on, and say why, once for each reason."""
        self._peers_of[optimizer] = None
        self._new.pop(optimizer, None)
        if self._is_the_training_thread():
            self._put_on(None, optimizer)
        if reason not in self._said:
            self._said.add(reason)
            say(f"this run's {type(optimizer).__name__} is not protected: {reason}")

    def _let_go(self) -> None:
        """Free the models that no optimizer needs. Called when one has been collected, which can be in any thread."""
        if self._is_the_training_thread():
            with self._lock:
                if any([self._alone.let_go(), self._together.let_go()]):  # a list, so that both are called
                    self._await_a_forward_pass()

    def _stand_down(self) -> None:
        self._until_the_first_pass.close()
        for track in (self._alone, self._together):
            track.drop_training()
