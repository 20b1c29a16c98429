"""Plain data about what went wrong and what the guard did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Action = Literal["repaired", "skipped", "observed", "halted"]
Fidelity = Literal["exact", "convention"]
Phase = Literal["input", "forward", "backward"]
Rule = Literal["discarded", "planted", "immaterial"]

FIDELITY_OF: dict[Rule, Fidelity] = {"discarded": "exact", "planted": "exact", "immaterial": "convention"}


@dataclass(frozen=True)
class Site:
    """One call of one op in the source. The columns tell apart calls that share a line."""

    op: str
    file: str
    line: int
    end_line: int = 0
    column: int = 0
    end_column: int = 0

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}"


@dataclass(frozen=True)
class Frame:
    """One line of a call stack."""

    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Culprit:
    """A non-finite input, or an op that made a non-finite value or gradient."""

    phase: Phase
    input: str | None = None
    """An input's path in the batch, such as `['features']`."""
    op: str | None = None
    file: str | None = None
    line: int | None = None
    """With `file`, the innermost line outside torch."""
    expression: str | None = None
    module: str | None = None
    """The path of the innermost running module; empty for the root."""
    stack: tuple[Frame, ...] = ()
    """From that line out to the user's step function, without torch's and Lightning's frames."""
    count: int = 0
    """How many elements are non-finite, out of a tensor of `shape`."""
    shape: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    """The first affected indices in the batch; empty if the tensor's first dimension is not the batch."""
    microbatch: int = 0
    """The batch's position in its accumulation window."""
    operands: tuple[str, ...] = ()
    """The op's operand values at the first bad element, as text, since JSON has no NaN."""
    rule: Rule | None = None
    """The rule under which this op was mended."""
    discarded_by: Site | None = None

    @property
    def place(self) -> str:
        """A short name for the site, which incidents are grouped by."""
        if self.phase == "input":
            return f"input {self.input}".rstrip()
        return f"{self.op} at {self.file}:{self.line}" if self.file else str(self.op)


@dataclass(frozen=True)
class Incident:
    """One step on which the guard had to decide something."""

    step: int
    action: Action
    fidelity: Fidelity | None = None
    culprits: tuple[Culprit, ...] = ()
    """Non-finite inputs that are to blame, then ops, root cause first."""
    symptoms: tuple[str, ...] = ()
    """What was non-finite: `loss`, `gradients`, `buffer NAME`."""
    reason: str = ""
    """Why the repair is right, or why none applied."""
    replays: int = 0
    """How often the step was run again."""

    @property
    def place(self) -> str:
        return self.culprits[0].place if self.culprits else "unknown site"


@dataclass
class Swap:
    """A call site whose gradient the guard mends, with a fresh proof on each step."""

    site: Site
    rules: set[Rule] = field(default_factory=set)
    mended_steps: int = 0
    """Includes the step that installed it."""


class TrainingHalted(RuntimeError):
    """The run cannot progress. The weights are those of the last good step."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class GuardWarning(UserWarning):
    """Something the user should know that is not an incident."""
