"""Tell the non-finite values that the user's code puts in a buffer from those that a bad batch leaves there.

A mask of -inf, a running minimum that is reset to inf and a table padded with NaN are no faults. A replay could show
where such a value came from, but a healthy step must not run twice. So the evidence is what the buffer has held
before, and what the user's source says of it.
"""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradguard._torch import local_part
from gradguard.state.batches import named_tensors
from gradguard.state.literals import Kinds, literals_by_name
from gradguard.state.python.code import is_a_frameworks
from gradguard.state.records import is_a_record
from gradguard.state.snapshots import SavedBuffer
from gradguard.tensors import is_dense_float


class Placeholders:
    """Those of one model's buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._examples: dict[Hashable, SavedBuffer] = {}

    def note(self, saved: SavedBuffer) -> None:
        """A step has begun with non-finite values in this buffer, so that is how the user keeps it."""
        self._examples.setdefault(saved.key, saved)  # it is read on demand, since that waits for the device

    def explain(self, saved: SavedBuffer, step_is_healthy: bool = False) -> bool:
        """Whether the non-finite values that this buffer has gained since it was saved are the user's own."""
        now, before = saved.current, saved.value
        if now is None or hasattr(saved.module, "track_running_stats"):
            return False
        found = _kinds_in(now)
        if Kinds.NAN in found and not step_is_healthy:  # it is then far more likely the batch's
            return False
        example = self._examples.get(saved.key)
        expected = _kinds_in(example.value if example else None)
        if step_is_healthy:
            expected |= Kinds.MINUS_INF  # a mask, or the logarithm of an impossible event
        if before is None or before.shape != now.shape:  # a cache that has been made or grown
            expected |= Kinds.MINUS_INF | Kinds.PLUS_INF
        if found in expected:
            return True
        sources = ["".join(linecache.getlines(file)) for file in {*self._model_files(), *_callers_files()}]
        for source in sources:
            expected |= literals_by_name(source).get(saved.name, Kinds.NONE)
        return found in expected or (step_is_healthy and is_a_record(saved.name, sources))

    def _model_files(self) -> Iterator[str]:
        classes = {each for module in self._model.modules() for each in type(module).__mro__}
        methods = (each for kind in classes for each in vars(kind).values() if inspect.isfunction(each))
        return (each.__code__.co_filename for each in methods if not _is_plumbing(each.__module__))


def holds_only_data(saved: SavedBuffer, batches: list[Any]) -> bool:
    """Whether the step has merely moved some of its batch into this buffer, gaps and all, as into a queue of labels."""
    now, before = saved.current, saved.value
    if now is None or before is None or not is_dense_float(now) or now.is_complex():
        return False
    gaps = _kinds_in(now)
    tensors = (each for _, each in named_tensors(batches) if is_dense_float(each) and not each.is_complex())
    sources = [each for each in tensors if _kinds_in(each) & gaps and not each.is_set_to(now)]
    new = now[now.isfinite() & ~torch.isin(now, before.to(now))].detach()
    is_data = (torch.isin(new, each.to(now)) for each in sources)
    return bool(new.numel()) and any(each.all() for each in is_data)


def _callers_files() -> Iterator[str]:
    """The training loop is among them."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return (each.f_code.co_filename for each in frames if not is_a_frameworks(each.f_globals.get("__name__")))


def _is_plumbing(module: str | None) -> bool:
    """Torch's observers for quantization reset their buffers as a user's module would."""
    return is_a_frameworks(module) and not str(module).startswith("torch.ao.")


def _kinds_in(tensor: Tensor | None) -> Kinds:
    if tensor is None:
        return Kinds.NONE
    values = local_part(tensor.detach()).to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    tests = {Kinds.NAN: values.isnan, Kinds.PLUS_INF: values.isposinf, Kinds.MINUS_INF: values.isneginf}
    return Kinds(sum(kind.value for kind, test in tests.items() if test().any()))
