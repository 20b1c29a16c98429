"""Run a training script under the guard, with no change to its code."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from gradguard.loops.launcher import startup
from gradguard.loops.request import Request

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--policy P] [--log-dir D] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.allow_abbrev = False
    parser.add_argument("--policy", metavar="P", help="a YAML file, or the name of a preset")
    parser.add_argument("--log-dir", metavar="D", help="reports go to gradguard_logs under it")
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=REMAINDER, metavar="SCRIPT", help="the script, and its own arguments")


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    """Python itself takes over this process, so nothing stands between the script and its caller."""
    from gradguard.policy import PolicyError, load_policy

    script = arguments.script
    if arguments.module is None and script[:1] == ["--"]:
        script = script[1:]
    if not (script if arguments.module is None else arguments.module):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the guard cannot reach a script under python's -E, -I or -S")
    try:
        policy = load_policy(arguments.policy).model_dump(mode="json", exclude_unset=True)
    except PolicyError as error:
        parser.exit(1, f"{error}\n")
    log_dir = arguments.log_dir and str(Path(arguments.log_dir).expanduser().absolute())
    if log_dir and "://" in arguments.log_dir:
        parser.error(f"--log-dir must be a local folder, got {arguments.log_dir}")
    if log_dir and os.path.exists(log_dir) and not os.path.isdir(log_dir):
        parser.error(f"--log-dir must be a folder, but {arguments.log_dir} is a file")
    Request(policy, log_dir or None).publish()
    startup.arrange()
    target = script if arguments.module is None else ["-m", *arguments.module, *script]
    command = [sys.executable, *_python_options(), *target]
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "nt":  # there `exec` returns to the shell at once
        return subprocess.call(command)
    os.execv(sys.executable, command)


def _python_options() -> list[str]:
    """Such as torchrun's `-u`: all that came before this program's own name."""
    options, given = list[str](), iter(sys.orig_argv[1:])
    for each in given:
        if each in _OPTIONS_WITH_A_VALUE:
            options += [each, next(given)]
        elif each.startswith(("-W", "-X")):
            options.append(each)
        elif not each.startswith("-"):
            break
        elif (flags := re.split("[mc]", each)[0]) != each:  # as in -um
            return options + [flags] * (flags != "-")
        else:
            options.append(each)
    return options
