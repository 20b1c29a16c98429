"""Run a reproducer's step again. Exits 0 once the fault is gone and the gradient is the repaired one, else 1."""

from __future__ import annotations

import os
import sys
import traceback
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a .ggrepro file")
    parser.add_argument(
        "--module",
        metavar="SOURCE:NAME",
        help="a class or function that makes the model, as in train.py:make_model or package.models:Net. "
        "By default the class named in the reproducer is imported, and given the saved hyperparameters",
    )
    parser.add_argument(
        "--loss", metavar="SOURCE:NAME", help="for a plain loop: a function of the model and the closure's variables"
    )
    parser.add_argument(
        "--project",
        type=Path,
        metavar="DIR",
        help="the folder of your own code, which alone a reproducer may name, besides the layers of installed model "
        "libraries. By default it is the checkout that you are in, or else the working directory",
    )


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    # These load torch, which the other commands should not wait for.
    from gradguard.cli.loading import models
    from gradguard.cli.loading.sources import Sources, current_project
    from gradguard.outputs.reproducer import file as reproducer
    from gradguard.outputs.reproducer import plain_data
    from gradguard.reproduction import replay

    if arguments.project and not arguments.project.is_dir():
        parser.error(f"--project: {arguments.project} is not a folder")
    sys.path.insert(0, os.getcwd())
    try:
        saved = reproducer.load(arguments.path)
        recipe = plain_data.decode(saved["recipe"])
        _require_a_loss_if_needed(recipe, arguments.loss)
        references = filter(None, [arguments.module, arguments.loss])
        sources = Sources(arguments.project or current_project(), references, saved, arguments.path.absolute().parent)
        loss = sources.named(arguments.loss) if arguments.loss else None
        model = models.named(arguments.module, saved, sources) if arguments.module else models.recorded(saved, sources)
        found = replay(arguments.path, model, loss)
    except (OSError, ValueError, ImportError, SyntaxError) as error:
        parser.exit(2, f"gradguard replay: {error}\n")
    except Exception as error:  # Python's own status would say "reproduced"
        traceback.print_exc()
        hint = ": set it at your script's top level" if isinstance(error, NameError) else ""
        parser.exit(2, f"gradguard replay: the step could not be run, for {error!r}{hint}\n")
    print(found)
    return int(found.reproduced or found.gradient_matches is False)


def _require_a_loss_if_needed(recipe: dict[str, Any], loss: str | None) -> None:
    """Raise `ValueError` if the model does not compute the step's loss by itself, and `--loss` was not given."""
    if recipe.get("needs_loss") and not loss:
        raise ValueError("its trainer had a loss of its own: pass --loss FILE.py:LOSS, a function of model and inputs")
    if recipe["loop"] not in ("lightning", "huggingface") and not loss:
        raise ValueError(
            "this reproducer is of a plain loop: pass --loss FILE.py:LOSS, "
            "where LOSS(model, variables) returns the loss from a dict of the closure's variables"
        )
