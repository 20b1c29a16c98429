"""The ops that choose by the order of values, and so choose by accident where a value is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.operations import family
from gradguard.tensors import flattened, is_dense_float

RANKINGS_WITHOUT_NANS = family("nanmedian nanquantile")
"""They leave out a NaN on purpose, but rank an infinity."""
RANKINGS = RANKINGS_WITHOUT_NANS | family("sort msort topk kthvalue median quantile")
"""Even their float results hide a NaN."""
CONTESTS = RANKINGS | family("argsort argmin argmax min max")
"""They compare one tensor's elements with each other."""
ORDERINGS = CONTESTS | family("""lt le gt ge less greater less_equal greater_equal amin amax minimum maximum clamp clip
    clamp_min clamp_max fmin fmax sign sgn bucketize""")
ORDERING_CALLS = ORDERINGS | {f"{op}_" for op in ORDERINGS}
"""With their in-place forms."""
_MATCHES = family("eq ne isclose isin")
_CASTS = family("to type")
_INTEGER_CASTS = family("long int short byte char")
DISCRETIZERS = (
    _MATCHES
    | _CASTS
    | _INTEGER_CASTS
    | family("searchsorted count_nonzero nonzero argwhere any all logical_and logical_or logical_not histc unique")
)
"""The other common ways to make a label, an index or a count of a float. A trace goes by the result's type instead."""
PREDICATES = family("isnan isinf isposinf isneginf isfinite")
NAN_TESTS = PREDICATES | _MATCHES | family("nan_to_num nan_to_num_ nansum nanmean")
"""They are written for missing data and poles, and drop what has merely overflowed too."""
STATISTICS = family("sum mean norm vector_norm max min amax amin quantile")
"""Each can turn one infinity in the data into the scale of all of it."""

BINNINGS = family("bucketize searchsorted histc unique")
"""They put a bad value in a bin, and so change a bin's count or the number of bins."""

_FLOORS = family("clamp clip clamp_min")
_COMPARISONS = family("lt le gt ge")
_SHRINKING = family("log log1p log2 log10 sqrt logsumexp")
_SCALING = family("mul div sub mean")
_HUGE_FACTOR = 1e6
_WITH_A_COUNT = family("topk kthvalue quantile nanquantile")
_ALONG_THE_LAST = family("sort argsort topk kthvalue")


def may_decide(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call would choose by accident, if it met a bad value."""
    if op in _CASTS:
        types = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype))
        return any(not (dtype.is_floating_point or dtype.is_complex) for dtype in types)
    return op in ORDERING_CALLS or (op in DISCRETIZERS and not asks_for_nan(op, args))


def classes_among(op: str, results: list[Tensor], meets_a_nan: bool) -> list[Tensor]:
    """The integers that this call has made of a bad value: by a cast, or as the winner among nothing but NaNs."""
    if not (op in _CASTS or op in _INTEGER_CASTS or (op in CONTESTS and meets_a_nan)):
        return []
    return [
        result
        for result in results
        if not (result.is_floating_point() or result.is_complex() or result.dtype is torch.bool)
    ]


def asks_for_nan(op: str, args: tuple[Any, ...]) -> bool:
    """Whether a call looks for bad values on purpose, as `isnan(x)` and `x != x` do."""
    return op in PREDICATES or (op in _MATCHES and len(args) > 1 and args[0] is args[1])


def tests_for_bad_values(op: str, arguments: Any) -> bool:
    """Whether a call may be a test for bad values: by its name, or as `x < inf` is."""
    is_infinite = (type(value) is float and math.isinf(value) for value in flattened(arguments))
    return op in NAN_TESTS or (op in _COMPARISONS and any(is_infinite))


def shrinks(op: str, results: list[Tensor]) -> bool:
    """Whether what overflowed before this op is no longer beyond every bound. In float16 it never was by much."""
    return op in _SHRINKING or (op in _SCALING and any(result.dtype is torch.float16 for result in results))


def scales_an_infinity_back(op: str, operands: Any, results: list[Tensor]) -> bool:
    """Whether an infinity meets a factor so small that the true product may be modest, as in `exp(90) / exp(82)`."""
    if op not in ("mul", "div") or not results:
        return False
    infinite = results[0].isinf()
    if not infinite.any():
        return False
    for operand in flattened(operands):
        if is_dense_float(operand) or isinstance(operand, float):
            size = torch.as_tensor(operand, device=infinite.device).abs()
            is_extreme = size < 1 / _HUGE_FACTOR if op == "mul" else (size > _HUGE_FACTOR) & size.isfinite()
            if (infinite & is_extreme).any():
                return True
    return False


def has_a_nan_among_rivals(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a NaN competes with finite numbers in this contest. A row of nothing but NaN displaces none."""
    return op not in RANKINGS_WITHOUT_NANS and _competes(Tensor.isnan, op, args, kwargs)


def has_an_infinite_winner(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an infinity competes with finite numbers, and is not sure to lose as a mask of -inf is in a `max`."""
    if op == "topk":
        wants_the_largest = args[3] if len(args) > 3 else kwargs.get("largest", True)
        may_win = Tensor.isposinf if wants_the_largest else Tensor.isneginf
    elif op.endswith("max"):
        may_win = Tensor.isposinf
    elif op.endswith("min"):
        may_win = Tensor.isneginf
    else:
        may_win = Tensor.isinf
    return _competes(may_win, op, args, kwargs)


def _competes(is_bad: Callable[[Tensor], Tensor], op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether some row along the contest's dimension holds both bad values and others."""
    values = args[0] if args else kwargs["input"]
    position = 2 if op in _WITH_A_COUNT else 1  # of `dim` among the arguments
    default = -1 if op in _ALONG_THE_LAST else None
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
    if isinstance(dim, Tensor) or "other" in kwargs:  # `max(a, b)` works by element
        return False
    bad = is_bad(values)
    return bool((bad.any(dim) & ~bad.all(dim)).any())


def bins_a_bad_value(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a value to be binned is not finite. The edges of the bins may well be infinite."""
    position = 1 if op == "searchsorted" else 0
    values = args[position] if len(args) > position else kwargs.get("input")
    return isinstance(values, Tensor) and not values.isfinite().all()


def has_a_floor_beyond_underflow(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it clamps a logarithm so low that the true value of one that has underflowed may lie above."""
    if op not in _FLOORS or not args:
        return False
    floor = args[1] if len(args) > 1 else kwargs.get("min")
    limits = torch.finfo(args[0].dtype)
    return isinstance(floor, int | float) and floor < math.log(limits.tiny) + math.log(limits.eps)


def has_a_false_infinity(statistic: Tensor, is_computed: bool) -> bool:
    """Whether a statistic holds an infinity that has swallowed finite numbers.

    A computed sum of -inf has not: it is the true logarithm of an impossible event.
    """
    if is_computed and not statistic.is_complex():
        return bool(statistic.isposinf().any())
    return bool(statistic.isinf().any())
