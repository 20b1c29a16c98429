"""Tell the non-finite values that the user's code puts in a buffer from those that a bad batch leaves there.

A mask of -inf and a running minimum that is reset to inf are no faults, and must not keep a bad step from its repair.
The evidence is what the buffer has held before, and what the user's source says of it.
"""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor, nn

from gradguard._torch import local_part
from gradguard.state.literals import Kinds, literals_by_name
from gradguard.state.python.code import is_a_frameworks
from gradguard.state.snapshots import SavedBuffer


class Placeholders:
    """Knows which non-finite values in one model's buffers are the user's own."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._examples: dict[Hashable, SavedBuffer] = {}

    def note(self, saved: SavedBuffer) -> None:
        """Keep an example of how the user keeps this buffer: a step has begun with non-finite values in it."""
        self._examples.setdefault(saved.key, saved)  # it is read on demand, since that waits for the device

    def forget(self, saved: SavedBuffer) -> None:
        """Drop the example, since what it held has turned out to be a fault."""
        self._examples.pop(saved.key, None)

    def explain(self, saved: SavedBuffer, expected: Kinds = Kinds.NONE) -> bool:
        """Whether the non-finite values that this buffer has gained since it was saved are the user's own."""
        now = saved.current
        before = saved.value
        if now is None or is_a_statistic(saved):
            return False
        found = _kinds_in(now)
        if Kinds.NAN in found:  # in a step that has failed, it is far more likely the batch's
            return False
        example = self._examples.get(saved.key)
        expected |= _kinds_in(example.value if example else None)
        if before is None or before.shape != now.shape:  # a cache that has been made or grown
            expected |= Kinds.MINUS_INF | Kinds.PLUS_INF
        if found in expected:
            return True
        sources = ["".join(linecache.getlines(file)) for file in {*self._model_files(), *_callers_files()}]
        for source in sources:
            expected |= literals_by_name(source).get(saved.name, Kinds.NONE)
        return found in expected

    def _model_files(self) -> Iterator[str]:
        """The files that define the methods of the model's modules."""
        classes = {kind for module in self._model.modules() for kind in type(module).__mro__}
        methods = (member for kind in classes for member in vars(kind).values() if inspect.isfunction(member))
        return (method.__code__.co_filename for method in methods if not _is_plumbing(method.__module__))


def is_a_statistic(saved: SavedBuffer) -> bool:
    """Whether it is a batch norm's. Training does not read it, so no failure would ever show that it is spoiled."""
    return hasattr(saved.module, "track_running_stats")


def _callers_files() -> Iterator[str]:
    """The user's files on the stack. The training loop's is among them."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return (frame.f_code.co_filename for frame in frames if not is_a_frameworks(frame.f_globals.get("__name__")))


def _is_plumbing(module: str | None) -> bool:
    """Whether a module's source says nothing of placeholders.

    Torch's observers for quantization are the exception: they reset their buffers as a user's module would.
    """
    return is_a_frameworks(module) and not str(module).startswith("torch.ao.")


def _kinds_in(tensor: Tensor | None) -> Kinds:
    if tensor is None:
        return Kinds.NONE
    values = local_part(tensor.detach()).to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    tests = {Kinds.NAN: values.isnan, Kinds.PLUS_INF: values.isposinf, Kinds.MINUS_INF: values.isneginf}
    return Kinds(sum(kind.value for kind, test in tests.items() if test().any()))
