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
    """It guards one thread at a time: the first to step, for as long as that lives."""

    def __init__(self, request: Request) -> None:
        self._boundary = Boundary(self._stand_down)
        new_track = partial(Track, load_policy(request.policy), log_folder(request.log_dir), self._boundary)
        self._alone, self._together = new_track(together=False), new_track(together=True)
        self._new: WeakKeyDictionary[Optimizer, threading.Thread] = WeakKeyDictionary()
        """Those that have yet to step, and the threads that made them."""
        self._peers_of: WeakKeyDictionary[Optimizer, Peers | None] = WeakKeyDictionary()
        """Of those that have stepped. None for one that is not protected."""
        self._until_the_first_pass = ExitStack()
        self._thread: threading.Thread | None = None
        self._lock = fork_safe_lock()
        self._said: set[str] = set()
        self.step = partial(self._boundary.cross, self._step)
        """Gets the plain method, and then its arguments."""
        tap_scalers(partial(self._boundary.cross, self._scaler_step))

    def meet(self, optimizer: Optimizer) -> None:
        """It is being made. The next forward pass is the moment to find its model, and to save the buffers."""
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
        self._until_the_first_pass.close()
        plain = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and torch.is_grad_enabled():
                self._boundary.run(self._before_a_forward_pass)
            return plain(module, *args, **kwargs)

        self._until_the_first_pass.enter_context(patched(nn.Module, "__call__", call))

    def _before_a_forward_pass(self) -> None:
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
                self._put_on(None if track is self._together and track.has_begun else track, optimizer)

    def _track_for(self, peers: Peers) -> Track:
        return self._together if peers.company is Company.ALL else self._alone

    def _put_on(self, track: Track | None, optimizer: Optimizer) -> None:
        for each in (self._alone, self._together):
            if each is track:
                each.add(optimizer)
            else:
                each.remove(optimizer)

    def _step(self, plain: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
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
        note_a_step()
        is_known = optimizer in self._peers_of
        if this_threads_listener().is_stepping or optimizer in claimed or (is_known and not self._peers_of[optimizer]):
            return update()
        with self._lock:
            if obstacle := self._obstacle(optimizer, closure, is_known):
                self._leave_alone(optimizer, obstacle)
            else:
                self._until_the_first_pass.close()
        if obstacle:
            return update()
        if not is_known:
            self._welcome(optimizer, closure is not None)
        peers = self._peers_of[optimizer]
        assert peers is not None
        if peers.need_a_trial(scaler is not None):
            return self._step_on_trial(optimizer, peers, update, closure)
        return self._track_for(peers).step(optimizer, update, scaler, closure, peers)

    def _welcome(self, optimizer: Optimizer, has_closure: bool) -> None:
        """At its first step. The script may have wrapped its model since the first forward pass."""
        with self._lock:
            self._new.pop(optimizer, None)
            self._expect_new_optimizers()
            peers = self._peers_of[optimizer] = Peers(optimizer)
            peers.meet(has_closure)
            self._put_on(self._track_for(peers), optimizer)

    def _step_on_trial(self, optimizer: Optimizer, peers: Peers, update: Callable[..., Any], closure: Any) -> Any:
        if (training := self._alone.find_training()) is None:
            return update()
        trial = TrialStep(optimizer)
        result = training.loop.step_on_trial(trial, update, closure)
        peers.learn(trial)
        if peers.company is Company.SOME:
            self._leave_alone(optimizer, WITH_SOME_RANKS)
        else:
            self._put_on(track := self._track_for(peers), optimizer)
            track.rounds.number_for(optimizer)
            track.find_training()
        return result

    def _obstacle(self, optimizer: Optimizer, closure: Any, is_known: bool) -> str | None:
        if _torch.inside_backward():
            return "it steps inside the backward pass"
        if not self._is_the_training_thread():
            return "another thread is training already"
        self._thread = threading.current_thread()
        if "lightning." in (getattr(getattr(closure, "func", closure), "__module__", None) or ""):
            return "it belongs to a Lightning Trainer that the callback does not guard"
        part = None if is_known else models.unsupported_part_of(optimizer)
        return part and f"{part} is not supported"

    def _is_the_training_thread(self) -> bool:
        """Or may become it."""
        return self._thread in (None, threading.current_thread()) or not self._thread.is_alive()

    def _leave_alone(self, optimizer: Optimizer, reason: str) -> None:
        self._peers_of[optimizer] = None
        self._new.pop(optimizer, None)
        if self._is_the_training_thread():
            self._put_on(None, optimizer)
        if reason not in self._said:
            self._said.add(reason)
            say(f"this run's {type(optimizer).__name__} is not protected: {reason}")

    def _let_go(self) -> None:
        """An optimizer has been collected, which can happen in any thread."""
        if self._is_the_training_thread():
            with self._lock:
                if any([self._alone.let_go(), self._together.let_go()]):
                    self._await_a_forward_pass()

    def _stand_down(self) -> None:
        self._until_the_first_pass.close()
        for track in (self._alone, self._together):
            track.drop_training()
