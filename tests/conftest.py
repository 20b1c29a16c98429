import gc
import importlib
import logging
import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import stand_in
import torch

from gradguard.loops.plain.listener import this_threads_listener
from gradguard.rules.registered import registry


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run the long form of the property tests")
    parser.addoption("--program", type=int, metavar="SEED", help="run only this one of the random programs")
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run the files, and the tests of each, in random order"
    )


def pytest_configure(config):
    if config.getoption("--shuffle") is not None:
        config.option.loadscopereorder = False  # xdist would hand out the longest files first


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Shuffles alike in every worker. A file's tests stay together, so that its fixtures are built once."""
    seed = config.getoption("--shuffle")
    if seed is None:
        return

    def place(name):
        return random.Random(f"{seed} {name}").random()

    items.sort(key=lambda item: (place(item.nodeid.partition("::")[0]), place(item.nodeid)))


@pytest.fixture
def sweep(request):
    return request.config.getoption("--sweep")


@pytest.fixture(params=["cpu", "accelerator"])
def device(request):
    """The accelerator is the machine's own, or else the stand-in."""
    if request.param == "cpu":
        return torch.device("cpu")
    real = next((name for name in ("cuda", "mps") if torch.get_device_module(name).is_available()), None)
    return torch.device(real, 0) if real else stand_in.device()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Gives each test the same process, whichever tests ran before it."""
    monkeypatch.chdir(tmp_path)  # logs go to the working directory by default
    seed_random_streams()
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.distributions.Distribution.set_default_validate_args(True)  # `torch.compile` turns them off for good
    if {"capsys", "capfd"} & set(request.fixturenames):
        collect_earlier_guards(request)
    with torch_settings_kept(), environment_kept(), imports_forgotten(tmp_path), patch.dict(registry._entries):
        yield
        this_threads_listener().reset()  # a plain loop that waits for a fault goes on listening
        reset_libraries()


def seed_random_streams():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if harness := sys.modules.get("harness"):
        harness.ShuffledSums.shuffled.side_effect = random.Random(0).sample


def collect_earlier_guards(request):
    """Keeps their summaries, which they print when they are collected, out of what this test reads."""
    gc.collect()
    request.getfixturevalue("capsys" if "capsys" in request.fixturenames else "capfd").readouterr()


TORCH_SETTINGS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
]


@contextmanager
def torch_settings_kept():
    before = [read() for read, _ in TORCH_SETTINGS]
    yield
    for (read, write), value in zip(TORCH_SETTINGS, before, strict=True):
        if read() != value:
            write(value)


@contextmanager
def environment_kept():
    """Undoes what Lightning and Accelerate write there, which later tests and their child processes would read."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@contextmanager
def imports_forgotten(folder):
    """Unloads the modules that a test wrote for itself. Libraries stay, since few can be imported twice."""
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file and Path(file).is_relative_to(folder):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(folder)]


def reset_libraries():
    """Clears what torch and Accelerate remember. Imports nothing that the test did not."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()  # a function that is compiled too often runs eagerly from then on
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.GradientState._reset_state()


@pytest.fixture
def old_kornia(monkeypatch):
    """kornia 0.1.4, in place of the current release for one test."""

    def unloaded():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "kornia"}

    current = unloaded()
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / ".deps/kornia")
    kornia = importlib.import_module("kornia")
    assert kornia.__version__.startswith("0.1.4"), "`make test` installs it"
    yield kornia
    unloaded()
    sys.modules.update(current)
