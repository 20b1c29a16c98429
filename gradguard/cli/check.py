"""Validate a policy, and print it with every default filled in."""

from __future__ import annotations

import json
import sys
import warnings
from argparse import ArgumentParser, Namespace

import yaml

from gradguard.policy import Policy, PolicyError, load_policy
from gradguard.records.errors import GuardWarning


def add_arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("policy", nargs="?", metavar="FILE", help="a YAML file, or the name of a preset")
    what.add_argument("--schema", action="store_true", help="print the JSON Schema of policy files, for editors")


def run(arguments: Namespace, parser: ArgumentParser) -> int:
    if arguments.schema:
        print(json.dumps(Policy.model_json_schema(), indent=2))
        return 0
    try:
        with warnings.catch_warnings(record=True, action="always", category=GuardWarning) as doubts:
            settings = load_policy(arguments.policy).model_dump(mode="json")
    except PolicyError as error:
        parser.exit(1, f"{error}\n")
    # What an override leaves out is inherited, so it has no default to show.
    for glob, override in settings["modules"].items():
        settings["modules"][glob] = {key: value for key, value in override.items() if value is not None}
    print(yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120), end="", flush=True)
    for doubt in doubts or ():
        print(f"warning: {doubt.message}", file=sys.stderr)
    return 0
