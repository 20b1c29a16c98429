"""The one way from the user's code into the guard's. No error of the guard's own gets back through it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from gradguard._torch import never_compiled, swap_compiler
from gradguard.monkeypatch import wrapped
from gradguard.ranks import Parties, Ranks
from gradguard.records.errors import GuardWarning, TrainingHalted, warn_of

T = TypeVar("T")

_CAPTURING = "a CUDA graph is being captured, and neither the capture nor its replays can be checked"
_NOT_YET: Any = object()
_HAS_CUDA = torch.backends.cuda.is_built()


class StepSkipped(Exception):
    """Raised out of the closure, so that the optimizer does nothing more."""


_MEANT = (StepSkipped, TrainingHalted, Warning)  # a warning is raised only if the user's filter says so


class Boundary:
    """Stands between the user's code and one guard. After an unhandled error, the run goes on without that guard."""

    def __init__(self, stand_down: Callable[[], object] = bool) -> None:
        """`stand_down` takes off whatever the guard has put in the run's way that does not pass through here."""
        self.has_failed = False
        self._stand_down = stand_down
        self._has_met_a_capture = False
        self._parties = Parties()

    def join(self, together: bool, model: nn.Module, make: Callable[[Ranks], T]) -> T:
        """Make a guard that votes with the other ranks' guards. If one of them cannot be made, this raises on all."""
        ranks = Ranks(together, model)
        made: list[T] = []

        def attempt() -> None:
            if self.has_failed:
                raise RuntimeError("its guard has stood aside")
            made.append(make(ranks))

        if ranks.size == 1:
            attempt()
        elif error := ranks.attempt(attempt):
            raise RuntimeError(error)
        else:
            self._parties.add(ranks)
        return made[0]

    def run_on_all_ranks(self, work: Callable[..., object], /, *args: Any) -> None:
        """Like `run`, for work that the other ranks wait for. It is done even if the guard has stood aside."""
        try:
            work(*args)
        except _MEANT:
            raise
        except Exception as error:
            self._fail(error)

    def call_the_roll(self) -> None:
        """Stand aside if any rank's guard has. Call on all ranks, before collectives that are no part of a step."""
        self.run_on_all_ranks(self._parties.call_the_roll, self.has_failed)

    def wrapped_on_all_ranks(
        self, owner: object, name: str, guarded: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """Like `wrapped`, where `guarded` makes collectives outside a step. Leave it on after a failure."""

        def call(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.call_the_roll()
            return self.cross(guarded, plain, *args, **kwargs)

        return wrapped(owner, name, call)

    @never_compiled
    def cross(self, guarded: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `guarded(plain, ...)` in place of the user's `plain(...)`, which has its effect whatever else fails.

        If the caller is compiled code, `plain` is compiled too, and the guard never is.
        """
        if self.has_failed:
            return plain(*args, **kwargs)
        call = _UsersCall()
        call.plain = plain
        call.compiler = compiler = swap_compiler(None)
        try:
            if _HAS_CUDA and is_capturing():
                self._say_it_is_capturing()
                return call(*args, **kwargs)
            return guarded(call, *args, **kwargs)
        except Exception as error:
            if error is call.error or isinstance(error, _MEANT):
                raise
            self._fail(error)
            return call.finish(args, kwargs)
        finally:
            call.result = call.error = None  # the guard may keep the call, and these hold a batch or a graph
            if compiler is not None:
                swap_compiler(compiler)

    def wrapped(self, owner: object, name: str, guarded: Callable[..., Any]) -> AbstractContextManager[None]:
        """Have each call of this method cross."""
        return wrapped(owner, name, partial(self.cross, guarded))

    def run(self, work: Callable[..., object], /, *args: Any) -> None:
        """Cross for a hook, which stands in for nothing of the user's."""
        self.cross(lambda _: work(*args), bool)

    def _fail(self, error: Exception) -> None:
        if self.has_failed:  # in an inner crossing, of which this error is an echo
            return
        self.has_failed = True
        with survived():
            self._parties.leave()
            self._stand_down()
        warn_unprotected(f"it has met an error of its own, and stands aside from here on: {error!r}")

    def _say_it_is_capturing(self) -> None:
        if not self._has_met_a_capture:
            self._has_met_a_capture = True
            warn_unprotected(_CAPTURING)


class _UsersCall:
    """The user's own call, which remembers how it first ended. Any later call is a replay.

    It has no constructor, since a step makes three of these.
    """

    plain: Callable[..., Any]
    compiler: Any
    result: Any = _NOT_YET
    error: Exception | None = None

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.result is not _NOT_YET:
            return self.plain(*args, **kwargs)
        self.result = None
        if self.compiler is not None:
            swap_compiler(self.compiler)
        try:
            self.result = self.plain(*args, **kwargs)
        except Exception as error:
            self.error = None if isinstance(error, StepSkipped) else error
            raise
        finally:
            if self.compiler is not None:
                swap_compiler(None)
        return self.result

    def finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """End as the user's call would have without the guard."""
        if self.error is not None:
            raise self.error from None
        return self(*args, **kwargs) if self.result is _NOT_YET else self.result


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which reading a value from the device is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def survived() -> Iterator[None]:
    """Turn an error into a warning, for work after whose failure the guard can go on as before."""
    try:
        yield
    except _MEANT:
        raise
    except Exception as error:
        warn_of(repr(error))


def warn_unprotected(reason: str) -> None:
    warnings.warn(f"GradGuard is NOT protecting this run: {reason}.", GuardWarning, stacklevel=1)
