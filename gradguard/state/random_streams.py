"""The random streams that a forward pass may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomStreams:
    """The state of Python's, NumPy's and torch's global streams, and of the given generators."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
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
