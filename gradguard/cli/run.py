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
    """Start the script. Python itself takes over this process, so nothing stands between the script and its caller."""
    from gradguard.policy import PolicyError, load_policy

    target = _target(arguments, parser)
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the guard cannot reach a script under python's -E, -I or -S")
    try:
        policy = load_policy(arguments.policy).model_dump(mode="json", exclude_unset=True)
    except PolicyError as error:
        parser.exit(1, f"{error}\n")
    log_dir = _checked_log_dir(arguments.log_dir, parser)
    Request(policy, log_dir).publish()
    startup.arrange()
    command = [sys.executable, *_python_options(), *target]
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "nt":  # there `exec` returns to the shell at once
        return subprocess.call(command)
    os.execv(sys.executable, command)


def _target(arguments: Namespace, parser: ArgumentParser) -> list[str]:
    """What Python is to run: the script or `-m MODULE`, with its own arguments."""
    script = arguments.script
    if arguments.module is None and script[:1] == ["--"]:
        script = script[1:]
    if arguments.module is None and script:
        return script
    if arguments.module:
        return ["-m", *arguments.module, *script]
    parser.error("name a script, or a module after -m")


def _checked_log_dir(given: str | None, parser: ArgumentParser) -> str | None:
    """The folder as an absolute path, which holds even if the script changes its working directory."""
    if not given:
        return None
    log_dir = str(Path(given).expanduser().absolute())
    if "://" in given:
        parser.error(f"--log-dir must be a local folder, got {given}")
    if os.path.exists(log_dir) and not os.path.isdir(log_dir):
        parser.error(f"--log-dir must be a folder, but {given} is a file")
    return log_dir


def _python_options() -> list[str]:
    """The options that this Python got before the program's name, such as torchrun's `-u`."""
    options: list[str] = []
    given = iter(sys.orig_argv[1:])
    for argument in given:
        if argument in _OPTIONS_WITH_A_VALUE:
            options += [argument, next(given)]
        elif argument.startswith(("-W", "-X")):
            options.append(argument)
        elif not argument.startswith("-"):
            break
        elif (flags := re.split("[mc]", argument)[0]) != argument:
            # -m and -c end the options, and may have flags before them, as in -um.
            if flags != "-":
                options.append(flags)
            break
        else:
            options.append(argument)
    return options
