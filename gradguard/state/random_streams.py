"""The random streams that a forward pass may draw from."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_TWISTER_BYTES = 624 * 4 + 4  # its words and its position


class _IdleStream:
    """Python and NumPy are slow to export their state, and few steps draw from them. Its raw bytes show if one did."""

    def __init__(
        self, export: Callable[[], Any], raw: Callable[[], bytes | None], is_plain: Callable[[Any], bool]
    ) -> None:
        self._export, self._raw, self._is_plain = export, raw, is_plain
        self._seen: bytes | None = None
        self._state: Any = None

    def state(self) -> Any:
        raw = self._raw()
        if raw is None or raw != self._seen:
            self._state = self._export()
            self._seen = raw if self._is_plain(self._state) else None  # a spare normal is used up without a trace
        return self._state


def _python_bytes() -> bytes | None:
    generator = getattr(random.random, "__self__", None)
    if type(generator) is not random.Random or sys.implementation.name != "cpython":
        return None
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, random.Random.__mro__[1].__basicsize__ - header)


def _numpy_bytes() -> bytes | None:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return (
        ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
        if type(generator) is np.random.MT19937
        else None
    )


_PYTHON = _IdleStream(random.getstate, _python_bytes, lambda state: state[-1] is None)
_NUMPY = _IdleStream(lambda: np.random.get_state(legacy=False), _numpy_bytes, lambda state: not state["has_gauss"])


class RandomStreams:
    """The state of Python's, NumPy's and torch's global streams, and of the given generators."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self._python = _PYTHON.state()
        self._numpy = _NUMPY.state()
        self._generators = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
        self._devices = [(each, torch.get_device_module(each).get_rng_state(each)) for each in devices]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)

    def to_plain(self) -> dict[str, Any]:
        """Containers, primitives and arrays, for another process."""
        return {
            "python": self._python,
            "numpy": self._numpy,
            "generators": [state for _, state in self._generators],
            "devices": [state for _, state in self._devices],
        }

    def load(self, plain: dict[str, Any]) -> None:
        """Take on states from `to_plain`, for as many generators and devices as both processes have."""
        self._python, self._numpy = plain["python"], plain["numpy"]
        self._generators = [(old[0], new) for old, new in zip(self._generators, plain["generators"], strict=False)]
        self._devices = [(old[0], new) for old, new in zip(self._devices, plain["devices"], strict=False)]
