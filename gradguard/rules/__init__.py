"""The rules. Each has a file or a folder here, with its proof and its state. Their patches are in `patch/`."""

from __future__ import annotations

from gradguard.repair.rule import Rule
from gradguard.rules.discarded.rule import Discarded
from gradguard.rules.dropped import Dropped
from gradguard.rules.empty.rule import Empty
from gradguard.rules.immaterial.rule import Immaterial
from gradguard.rules.planted import Planted
from gradguard.rules.registered.rule import Registered
from gradguard.rules.samples.rule import Samples
from gradguard.rules.wider.rule import Wider

RULES: list[Rule] = [
    Discarded(),
    Planted(),
    Registered(),
    Wider(),
    Immaterial(),
    Empty(),
    Samples(),
    Dropped(),
]
"""In the order in which they are tried."""
