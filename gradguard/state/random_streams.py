"""The random streams that a forward pass may draw from."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import default_generator

from gradguard.monkeypatch import collector_paused


class _Library(NamedTuple):
    """How to save and restore a library's global stream, and what messages call it."""

    title: str
    export: Callable[[], Any]
    restore: Callable[[Any], None]


LIBRARIES = {
    "python": _Library("the stream of Python's `random`", random.getstate, random.setstate),
    "numpy": _Library("NumPy's random stream", partial(np.random.get_state, legacy=False), np.random.set_state),
}
"""Exporting both takes 2% of a small model's step, so a step saves only those that steps are known to draw from."""


def state_of(generator: torch.Generator) -> torch.Tensor:
    """Read a generator's state, with no risk of a deadlock.

    Torch allocates the result with the generator's lock held. A collection at that point can let another thread run,
    which then waits for that lock while it holds the interpreter's.
    """
    with collector_paused:
        return generator.get_state()


def _state_on(device: torch.device) -> torch.Tensor:
    with collector_paused:
        return torch.get_device_module(device).get_rng_state(device)


class RandomStreams:
    """The state of torch's global streams, of the given generators, and of the libraries' streams."""

    __slots__ = ("_devices", "_generators", "_libraries")

    def __init__(
        self,
        devices: Iterable[torch.device],
        generators: Iterable[torch.Generator],
        libraries: Collection[str] = LIBRARIES,
    ) -> None:
        self._libraries = {name: LIBRARIES[name].export() for name in libraries} if libraries else {}
        self._generators = [(default_generator, state_of(default_generator))]
        self._devices: list[tuple[torch.device, torch.Tensor]] = []
        for generator in generators:
            self._generators.append((generator, state_of(generator)))
        for device in devices:
            self._devices.append((device, _state_on(device)))

    def restore(self) -> None:
        """Put the streams back.

        It leaves alone a device that drew nothing: setting CUDA's state also reseeds cuDNN's RNN dropout.
        """
        self._restore_host()
        for device, state in self._devices:
            if not _state_on(device).equal(state):
                torch.get_device_module(device).set_rng_state(state, device)

    def rewind(self) -> None:
        """Put the streams back for the start of a replay.

        cuDNN's dropout cannot be put back, but reseeded it is the same in each replay.
        """
        self._restore_host()
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)

    def _restore_host(self) -> None:
        for name, state in self._libraries.items():
            LIBRARIES[name].restore(state)
        for generator, state in self._generators:
            generator.set_state(state)

    def have_moved(self) -> bool:
        """Whether any of them now stands elsewhere."""
        pairs = [(state_of(generator), state) for generator, state in self._generators]
        pairs += [(_state_on(device), state) for device, state in self._devices]
        return not all(now.equal(before) for now, before in pairs) or bool(self.libraries_drawn_from())

    def libraries_drawn_from(self) -> set[str]:
        """Those whose streams have moved. NumPy's state holds an array, so states are compared as bytes."""
        saved = self._libraries.items()
        return {name for name, state in saved if pickle.dumps(state) != pickle.dumps(LIBRARIES[name].export())}

    def to_plain(self) -> dict[str, Any]:
        """The states as containers, primitives and arrays, for another process."""
        return {
            **{name: self._libraries.get(name) or library.export() for name, library in LIBRARIES.items()},
            "generators": [state for _, state in self._generators],
            "devices": [state for _, state in self._devices],
        }

    def load(self, plain: dict[str, Any]) -> None:
        """Take on states from `to_plain`, for as many generators and devices as both processes have."""
        self._libraries = {name: plain[name] for name in LIBRARIES}
        self._generators = [(old[0], new) for old, new in zip(self._generators, plain["generators"], strict=False)]
        self._devices = [(old[0], new) for old, new in zip(self._devices, plain["devices"], strict=False)]
