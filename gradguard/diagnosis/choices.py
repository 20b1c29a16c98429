"""Follow what bad values have chosen in a pass, to a gradient or out to Python. A metric alone steers nothing."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.operations import family
from gradguard.diagnosis.sites import call_site
from gradguard.diagnosis.watched_numbers import WatchedNumber
from gradguard.incident import Site
from gradguard.tensors import flattened, is_dense

_BRANCHES = family("bool is_nonzero")
_SCALAR_READS = family("int index python_float")
"""Python may branch on what these give, unseen."""
_ARRAY_READS = family("numpy array tolist")
READS = _ARRAY_READS | {"python_float"}
"""These can hand a NaN to Python."""
_TESTS_FOR_NAN = family("eq ne bool")


class Choices:
    def __init__(self) -> None:
        self._by_memory: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()
        self._idle_node: int | None = None
        self._in_python: Site | None = None
        """The first array that was read with a NaN or a choice in it."""
        self._has_lent_an_infinity = False
        self.steering: Site | None = None
        """The first choice that a gradient, or a branch in Python, depends on."""
        self.on_branch: Callable[[], object] | None = None
        """Told at once of a branch, which may leave out a backward pass or change the clipping after the last."""

    def __bool__(self) -> bool:
        """Whether it must see every call from now on."""
        return bool(self._by_memory) or self._in_python is not None or self._has_lent_an_infinity

    def begin_between_passes(self) -> None:
        """For a loop that is heard all the time. Until it builds a graph, any loss that it reads is an earlier one."""
        self._idle_node = _torch.next_node_number()

    def add(self, choice: Site, outputs: list[Tensor]) -> None:
        for each in outputs:
            self._by_memory.setdefault(each.untyped_storage(), choice)
            if each.requires_grad:
                self.steer(choice)

    def steer(self, choice: Site) -> None:
        self.steering = self.steering or choice

    def branch(self, choice: Site) -> None:
        self.steer(choice)
        if self.on_branch is not None:
            self.on_branch()

    def see(self, op: str, arguments: Any, results: Any) -> None:
        """Pass the choices among a call's operands on to its results."""
        choice, outputs = next(filter(None, map(self._choice_in, flattened(arguments))), None), dense_in(results)
        if outputs:
            if choice:
                self.add(choice, outputs)
            # What is left to do after a metric is arithmetic on the loss.
            if self._in_python and any(each.requires_grad and each.numel() > 1 for each in outputs):
                self.steer(self._in_python)
            return
        if op in READS and not self._is_an_earlier_loss(arguments) and holds_a_nan(results):
            choice = choice or call_site(op)
        if choice and op in _BRANCHES:
            self.branch(choice)
        elif choice and op in _SCALAR_READS:
            self.steer(choice)
        elif choice and op in _ARRAY_READS:
            self._in_python = self._in_python or choice

    def _is_an_earlier_loss(self, arguments: Any) -> bool:
        """A score that is computed without gradients, before the pass, may well choose its samples."""
        return _torch.next_node_number() == self._idle_node and all(each.requires_grad for each in dense_in(arguments))

    def see_item(self, tensor: Tensor, value: Any) -> Any:
        """What the user's code is to get for `value`, which it has read from `tensor`."""
        if choice := self._choice_in(tensor):
            self.steer(choice)
        if type(value) is not float or math.isfinite(value):
            return value
        self._has_lent_an_infinity |= math.isinf(value)
        return _BadNumber.of(value, weakref.ref(self), call_site("item"))

    def _choice_in(self, value: Any) -> Site | None:
        if isinstance(value, _BadNumber):  # a NaN shows in the result, but an infinity can vanish
            return None if math.isnan(value) or value.choices() is not self else value.site
        return self._by_memory.get(value.untyped_storage()) if is_dense(value) else None


class _BadNumber(WatchedNumber):
    choices: weakref.ref[Choices]
    site: Site

    @staticmethod
    def of(value: Any, choices: weakref.ref[Choices], site: Site) -> Any:
        if type(value) is not float or choices() is None:
            return value
        number = _BadNumber(value)
        number.choices, number.site = choices, site
        return number

    def carried(self, result: Any, operands: tuple[Any, ...]) -> Any:
        return _BadNumber.of(result, self.choices, self.site)

    def compared(self, name: str) -> float:
        if (choices := self.choices()) is not None and name not in _TESTS_FOR_NAN:
            choices.branch(self.site)
        return float(self)


def holds_a_nan(read: Any) -> bool:
    """Of what a call has handed to Python: a number, a list or an array."""
    if not isinstance(read, float | list | np.ndarray):
        return False
    values = np.asarray(read)
    return values.dtype.kind in "fc" and bool(np.isnan(values).any())


def dense_in(values: Any) -> list[Tensor]:
    return [*filter(is_dense, flattened(values))]
