"""The `gradguard` command."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradguard", description="Keep training through NaN gradients.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="rescue a real training run, and compare with the usual workarounds")
    demo.add_argument(
        "--log-dir", type=Path, default=Path("gradguard_demo"), metavar="DIR", help="default: %(default)s"
    )
    arguments = parser.parse_args(argv)

    if importlib.util.find_spec("skimage") is None:
        parser.exit(1, 'gradguard demo needs scikit-image: install the `demo` extra, as in pip install ".[demo]"\n')
    try:
        arguments.log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(1, f"gradguard demo cannot write to {arguments.log_dir}: {error.strerror}\n")

    from gradguard.demo import run  # slow to import, which --help should not be

    return run(arguments.log_dir)
