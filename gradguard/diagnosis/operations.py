"""One name for each op's many spellings, and the families of ops that are linear in their operands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_SYNONYMS |= {"rsub": "sub", "negative": "neg", "absolute": "abs", "clip": "clamp", "concat": "cat"}
_OPERATORS = frozenset({"add", "sub", "mul", "div", "truediv", "pow", "matmul"})
_CONVERSIONS = frozenset({"__float__", "__int__", "__bool__", "__index__", "__array__", "__dlpack__"})


def family(names: str) -> frozenset[str]:
    """A set of op names, from one string of them."""
    return frozenset(names.split())


COPIES = family("""clone contiguous detach data requires_grad to type type_as float double half bfloat16 cpu cuda
    as_tensor neg positive""")
RESHAPES = family("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
EXPANSIONS = family("expand expand_as broadcast_to")
MOVES = family("""getitem select narrow gather take take_along_dim index_select masked_select diagonal t T mT transpose
    permute movedim flip roll repeat repeat_interleave tile unbind split chunk""")
REARRANGEMENTS = COPIES | RESHAPES | EXPANSIONS | MOVES
"""Each element of the result is one of the first operand's."""
ASSEMBLIES = family("""where masked_fill setitem copy fill zero cat concatenate stack hstack vstack pad triu tril
    index_put index_fill index_copy fill_diagonal""")
"""Each is one of any operand's, or a constant."""
SUMS = family("sum mean cumsum trace index_add scatter_add")
CONTRACTIONS = family("matmul mm bmm mv dot inner tensordot einsum")


def only_copies_a_shape(op: str) -> bool:
    """Whether an op is like `zeros_like` and `new_ones`, which read no value."""
    return op.endswith("_like") or op.startswith("new_")


@dataclass(frozen=True)
class Operation:
    """A torch function under the one name of all its spellings: `__itruediv__` and `divide` are both `div`."""

    function: Callable[..., Any]
    name: str
    in_place: bool = False
    is_reflected: bool = False
    """Whether its two operands come in the other order, as for `1 / x`."""


def operation_of(function: Callable[..., Any]) -> Operation:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return Operation(function, getattr(getattr(function, "__self__", None), "__name__", name))
    if name in _CONVERSIONS:
        return Operation(function, name)
    bare = name.strip("_")
    if name.startswith("__") and bare[:1] in ("i", "r") and bare[1:] in _OPERATORS:
        operator = bare[1:]
        return Operation(
            function, _SYNONYMS.get(operator, operator), in_place=bare[0] == "i", is_reflected=bare[0] == "r"
        )
    in_place = bare == "setitem" or (name.endswith("_") and not name.endswith("__") and bare != "requires_grad")
    return Operation(function, _SYNONYMS.get(bare, bare), in_place, is_reflected=bare == "rsub")
