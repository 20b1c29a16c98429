"""The ops that choose by the order of values, and so choose by accident where a value is not finite."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from gradguard.diagnosis.operations import family
from gradguard.incident import Site
from gradguard.tensors import flattened, is_dense

RANKINGS = family("sort topk kthvalue median quantile")
"""Even their float results hide a NaN."""
CONTESTS = RANKINGS | family("argsort argmin argmax min max")
"""They compare one tensor's elements with each other."""
ORDERINGS = CONTESTS | family("""lt le gt ge less greater less_equal greater_equal amin amax minimum maximum clamp clip
    clamp_min clamp_max sign sgn bucketize""")
ORDERING_CALLS = ORDERINGS | {f"{op}_" for op in ORDERINGS}
"""With their in-place forms."""
SHRINKING = family("log log1p log2 log10 sqrt logsumexp")
"""After these, what overflowed is no longer beyond every bound."""
_READS = family("bool int index is_nonzero")
"""These hand a choice to Python, which may branch on it."""

_WITH_A_COUNT = family("topk kthvalue quantile")
_ALONG_THE_LAST = family("sort argsort topk kthvalue")


class Choices:
    """Follows the results of some orderings through a pass. One that only feeds a metric steers nothing."""

    def __init__(self) -> None:
        self._by_memory: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()
        self.steering: Site | None = None
        """The first that a gradient, or a branch in Python, depends on."""

    def __bool__(self) -> bool:
        return bool(self._by_memory)

    def add(self, choice: Site, outputs: list[Tensor]) -> None:
        for each in outputs:
            self._by_memory.setdefault(each.untyped_storage(), choice)
            if each.requires_grad:
                self.steering = self.steering or choice

    def pass_on(self, op: str, operands: list[Tensor], outputs: list[Tensor]) -> None:
        known = (self._by_memory.get(each.untyped_storage()) for each in operands)
        if choice := next(filter(None, known), None):
            if op in _READS and not outputs:
                self.steering = self.steering or choice
            self.add(choice, outputs)


def dense_in(values: Any) -> list[Tensor]:
    return [*filter(is_dense, flattened(values))]


def has_a_nan_among_rivals(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a NaN competes with finite numbers in this contest. A row of nothing but NaN displaces none."""
    values = args[0] if args else kwargs["input"]
    position = 2 if op in _WITH_A_COUNT else 1
    default = -1 if op in _ALONG_THE_LAST else None
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
    if isinstance(dim, Tensor) or "other" in kwargs:  # `max(a, b)` works by element
        return False
    nans = values.isnan()
    return bool((nans.any(dim) & ~nans.all(dim)).any())
