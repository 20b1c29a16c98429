"""Plain data about what went wrong and what the guard did."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from gradguard.records.reasons import Reason

Action = Literal["repaired", "skipped", "observed", "rolled_back", "halted"]
Fidelity = Literal["exact", "convention", "partial", "approximate"]
Phase = Literal["input", "forward", "backward"]
Fault = Literal["", "singular", "empty", "overflow", "underflow"]
RuleName = str
"""Such as `discarded`."""
CauseName = str
"""Such as `singularity`. `causes/` has the table."""

FIDELITIES: tuple[Fidelity, ...] = ("exact", "convention", "partial", "approximate")
"""From the best to the worst."""

# Symptoms. A check may add one of its own.
LOSS = "loss"
GRADIENTS = "gradients"
BUFFER = "buffer "
"""The start of a symptom that ends with the buffer's name."""
WEIGHTS = "weights"
OPTIMIZER_STATE = "optimizer state"
EXCEPTION = "exception"
SPIKE = "spike"
DAMAGE = (WEIGHTS, OPTIMIZER_STATE)
"""The symptoms that a skip cannot undo."""

UNKNOWN_SITE = "unknown site"
"""The place of an incident whose culprits are not known."""


def is_a_non_finite_result(symptom: str) -> bool:
    """Whether a symptom is a NaN or an infinity that the step itself made, and that a repair might therefore cure."""
    return symptom in (LOSS, GRADIENTS) or symptom.startswith(BUFFER)


def poisons_a_run(symptom: str) -> bool:
    """Whether taking a step with this symptom lets NaN or infinity into the model. A loss alone moves no weight."""
    return symptom in (EXCEPTION, *DAMAGE) or (symptom != LOSS and is_a_non_finite_result(symptom))


def worst_of(fidelities: Iterable[Fidelity]) -> Fidelity:
    return max(fidelities, key=FIDELITIES.index, default=FIDELITIES[0])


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
class Excerpt:
    """Source lines around a culprit, as they were when it ran."""

    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class ElementMap:
    """Where in a tensor the bad elements are, shrunk to at most 64 by 64 cells."""

    rows: tuple[str, ...]
    """A digit for each cell: its bad share in ninths, rounded up."""
    sample: int | None = None
    """Of an image-shaped tensor, the sample shown, its channels merged. Otherwise rows are the first dimension."""


@dataclass(frozen=True)
class Hop:
    """One station of a bad value on its way from its birth to the parameters."""

    phase: Literal["input", "forward", "backward", "loss", "parameter", "elided"]
    label: str
    """An input's path, an op, a parameter's name, or how many hops are left out."""
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Fix:
    """A suggested change to the user's source."""

    rewrite: str
    """The new code, on one line if it fits."""
    diff: str = ""
    """A unified diff; empty if the rewrite cannot be applied safely by a program."""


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
    end_line: int = 0
    column: int = 0
    end_column: int = 0
    """The span of `expression`, in UTF-8 bytes; zero if unknown."""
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
    rule: RuleName | None = None
    """The rule under which this op was mended."""
    discarded_by: Site | None = None
    replacement: str | None = None
    """Under the rule Registered, the import path of what stood in for `op`."""
    excerpt: Excerpt | None = None
    element_map: ElementMap | None = None
    """Kept for an incident's first few culprits only."""
    _: KW_ONLY  # a record holds the fields from here on only where they are set
    dataset_indices: tuple[int, ...] = ()
    """The bad samples' indices in a map-style dataset, where the loader's sampler tells."""
    bad_column: int | None = None
    """The index in the last dimension that all of an input's bad values share, if they do."""
    widened: str | None = None
    """Under the rule Wider, the smallest function that had to run in a wider type, and that type."""
    emptiness: str = ""
    """On the culprit of a mean over nothing, a phrase such as `the mask is empty`."""
    is_only_summed: bool = False
    """Under the rule Empty, whether every result of this op in the step met only sums and constant factors."""
    rows_are_samples: bool | None = None
    """False where the first dimension is known to be something else, such as time."""
    fault: Fault = ""
    """How the op failed; empty if it only passed a bad value on, or its code is unknown."""
    dtype: str = ""
    """For an overflow or underflow, the type that was too narrow, such as `float16`."""
    origin: str | None = None
    """The `place` of the culprit whose bad value this one met, or its own if it failed by itself. None if unknown."""

    @property
    def share(self) -> float:
        return self.count / max(math.prod(self.shape), 1)

    @property
    def site(self) -> Site:
        return Site(self.op or "", self.file or "", self.line or 0, self.end_line, self.column, self.end_column)

    @property
    def place(self) -> str:
        """A short name for the site, which incidents are grouped by."""
        if self.phase == "input":
            return f"input {self.input}".rstrip()
        return f"{self.op} at {self.file}:{self.line}" if self.file else str(self.op)


def module_of(culprits: Iterable[Culprit]) -> str | None:
    """The path of the module whose policy applies: that of the first op to fail."""
    return next((culprit.module for culprit in culprits if culprit.phase != "input"), None)


@dataclass(frozen=True)
class Growth:
    """The steps that led up to a divergence. None stands for a value that was not finite."""

    steps: tuple[int, ...]
    loss: tuple[float | None, ...]
    learning_rate: tuple[float | None, ...]
    layers: tuple[tuple[str, tuple[float | None, ...]], ...]
    """Each layer's name and gradient norms, those that grew first coming first."""


@dataclass(frozen=True)
class Incident:
    """One step on which the guard had to decide something."""

    step: int
    action: Action
    fidelity: Fidelity | None = None
    culprits: tuple[Culprit, ...] = ()
    """Non-finite inputs that are to blame, then ops, root cause first."""
    symptoms: tuple[str, ...] = ()
    """What was wrong: `loss`, `gradients`, `buffer NAME`, `weights`, `optimizer state`, `exception`, `spike`.

    A check may add a symptom of its own.
    """
    reason: str = ""
    """Why the repair is right, or why none applied."""
    replays: int = 0
    """How often the step was run again."""
    rank: int = 0
    """The first process on which the culprits were found."""
    path: tuple[Hop, ...] = ()
    fix: Fix | None = None
    reproducer: str | None = None
    """The file that `gradguard replay` takes."""
    _: KW_ONLY  # a record holds the fields from here on only where they are set
    cause: CauseName = "unknown"
    onset: int | None = None
    """For a divergence, the step at which the growth began."""
    growth: Growth | None = None
    dropped_samples: tuple[tuple[int, int], ...] = ()
    """Each as its batch's position in the window, and its row."""
    advice: str = ""
    """What the guard knew to advise when it acted: that of the rule which made the repair, say."""
    left_bad_weights: bool = False
    """After a halt: whether the weights are not fit to go on from."""
    checkpoint: str | None = None
    """For a divergence, the last checkpoint from before the onset."""
    unscaled_input: str = ""
    """Says which input holds very large finite values, where those may be to blame."""
    renewed_budget: bool = False
    """Whether this skip spent the budget on bad input, so that it was renewed in place of a rollback."""
    reason_codes: tuple[str, ...] = ()
    """A short name for each part of `reason`, such as `other_loss`. Programs should read these, and not the text."""

    def with_reason(self, addition: Reason, joint: str = "; ") -> Incident:
        """A copy whose reason ends with this one."""
        codes = tuple(dict.fromkeys((*self.reason_codes, *addition.codes)))
        return replace(self, reason=f"{self.reason}{joint}{addition.text}", reason_codes=codes)

    @property
    def underflow(self) -> Culprit | None:
        """The op that underflowed, if the root cause is a logarithm of its result."""
        second = self.culprits[1] if len(self.culprits) > 1 else None
        return second if second and second.fault == "underflow" else None

    @property
    def place(self) -> str:
        if self.culprits:
            return self.culprits[0].place
        without_a_site = (name for name in self.symptoms if name != EXCEPTION and not is_a_non_finite_result(name))
        return next(without_a_site, UNKNOWN_SITE)

    @property
    def places(self) -> tuple[str, ...]:
        """Each site that failed by itself on this step, `place` first."""
        return tuple(dict.fromkeys([self.place, *(culprit.origin for culprit in self.culprits if culprit.origin)]))


@dataclass
class Swap:
    """A call site whose gradient the guard mends, with a fresh proof on each step."""

    site: Site
    rules: set[RuleName] = field(default_factory=set)
    mended_steps: int = 0
    """Includes the step that installed it."""
