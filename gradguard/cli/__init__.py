"""The `gradguard` command. Each subcommand's module adds its own parser, and imports what is slow only when it runs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gradguard.cli import check, demo, replay, report, run


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand, and return its exit status. A module gives its command's name, and its docstring the help."""
    parser = argparse.ArgumentParser(prog="gradguard", description="Keep training through NaN gradients.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (run, demo, check, report, replay):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments, arguments.parser)
