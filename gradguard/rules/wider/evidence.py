"""What a replay found out about number types, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradguard.records.incident import Site
from gradguard.records.reasons import Reason

Chain = tuple[Site, ...]
"""The functions around a call, the innermost first."""
Callers = set[Chain]
"""Each way in which a call was reached."""


class Failure(NamedTuple):
    """A call that is finite in a wide pass, and not as written."""

    site: Site
    chain: Chain
    is_permitted: bool
    """Whether the policy accepts a repair of it."""


@dataclass
class Ranges:
    """Wider's notes in the report of one pass."""

    # From a traced pass:
    sizes: set[int] = field(default_factory=set)
    """The sizes in bytes of the float types that it used."""
    nan_inputs: set[str] = field(default_factory=set)
    """The paths of the inputs that hold NaN."""
    suspect: dict[Site, Callers] = field(default_factory=dict)
    """The calls that made a non-finite value which a wider type might not have."""
    callers: dict[Site, Callers] = field(default_factory=dict)
    """How all other calls were reached."""
    settled: set[Site] = field(default_factory=set)
    """Those of them that met a true pole, or a value that was already not finite."""

    # From a trial:
    failures: set[Failure] = field(default_factory=set)
    """The failures that reach the loss as written."""
    failed_sites: set[Site] = field(default_factory=set)
    """Each call that fails as written, even if a `sign` or an `argmax` keeps that from the loss."""
    overflows: Callers = field(default_factory=set)
    """The functions around each call of the reference that made or read a value too large for its own type."""
    blind_spot: Reason | None = None
    """The refusal, with `width` left to fill in, if the step uses a wide value in a way that cannot stay as written."""
    bad_slopes: set[Site | None] = field(default_factory=set)
    """Where non-finite gradients begin as written. None stands for a call that is not watched or not permitted."""
