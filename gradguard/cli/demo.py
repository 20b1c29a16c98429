"""Rescue a real training run, and compare with the usual workarounds."""

from __future__ import annotations

import importlib.util
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--log-dir", type=Path, default=Path("gradguard_demo"), metavar="DIR", help="default: %(default)s"
    )


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    if importlib.util.find_spec("skimage") is None:
        parser.exit(1, 'gradguard demo needs scikit-image: install the `demo` extra, as in pip install ".[demo]"\n')
    try:
        arguments.log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(1, f"gradguard demo cannot write to {arguments.log_dir}: {error.strerror}\n")

    from gradguard import demo

    return demo.run(arguments.log_dir)
