"""Watch a forward pass for ops that line up the rows of one part of the batch with those of another.

This spares trials, and may miss any pairing. A tensor counts as holding a part's rows only while that is certain.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradguard import _torch
from gradguard.diagnosis.invocation import is_pointwise
from gradguard.state.rows import Path
from gradguard.tensors import flattened, is_dense

_ELEMENTWISE = frozenset(
    {"rsub", "rdiv", "rpow", "truediv", "rtruediv", "and", "or", "iadd", "isub", "imul", "idiv", "masked_fill"}
    | {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "cosine_similarity", "gather"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
_LABELLED_LOSSES = frozenset({"cross_entropy", "nll_loss"})
_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "column_stack"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten"})
_SORTS = frozenset({"sort", "argsort", "msort", "topk"})


class Groups:
    """The parts of a batch, in groups whose rows are known to belong together."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._of = {path: frozenset([path]) for path in paths}

    def of(self, path: Path) -> frozenset[Path]:
        return self._of[path]

    def join(self, paths: Iterable[Path]) -> None:
        """Make one group of these parts' groups. A path that is not known is passed over."""
        group = frozenset[Path]().union(*(self._of.get(path, ()) for path in paths))
        self._of.update(dict.fromkeys(group, group))

    @property
    def all(self) -> list[frozenset[Path]]:
        return list(dict.fromkeys(self._of.values()))


class Pairing(TorchFunctionMode):
    """Follows each part's rows through the first dimension of the tensors that are computed from it."""

    def __init__(self, parts: Mapping[Path, Any], count: int) -> None:
        super().__init__()
        tensors = {path: part for path, part in parts.items() if is_dense(part)}
        self.groups = Groups(tensors)
        self.read: set[Path] = set()
        """The parts that some op has taken."""
        self._count = count
        self._is_settled = False
        """Whether all parts are in one group, so that there is nothing left to learn."""
        self._holders: dict[int, tuple[ReferenceType[Tensor], int, Path]] = {}
        """By `id`: each tensor that holds a part's rows, its length then, and the part."""
        for path, tensor in tensors.items():
            self._mark(tensor, path)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._is_settled:
            return result
        if outputs := [leaf for leaf in flattened(result) if isinstance(leaf, Tensor)]:
            operands = [leaf for leaf in flattened((args, kwargs)) if isinstance(leaf, Tensor)]
            with _torch.without_function_modes():
                if parts := [part for operand in operands if (part := self._part_in(operand)) is not None]:
                    self.read.update(parts)
                    self._follow(getattr(function, "__name__", "").strip("_"), operands, outputs)
        return result

    def _follow(self, op: str, operands: list[Tensor], outputs: list[Tensor]) -> None:
        """Join the parts that the op has lined up, and pass their rows on to its outputs."""
        are_regular = all(map(_is_regular, [*operands, *outputs]))
        aligned = self._aligned(op, operands, outputs[0]) if are_regular else []
        parts = [part for operand in aligned if (part := self._part_in(operand)) is not None]
        if len(parts) > 1:
            self.groups.join(parts)
            self._is_settled = len(self.groups.all) == 1
        length = len(aligned[0]) if parts else 0
        for output in outputs:
            self._holders.pop(id(output), None)  # it may be an operand that the op has changed in place
            if not parts or not output.dim():
                continue
            keeps_the_rows = len(output) % self._count == 0 if op in _RESHAPES else len(output) == length
            if keeps_the_rows:
                self._mark(output, parts[0])

    def _aligned(self, op: str, operands: list[Tensor], output: Tensor) -> list[Tensor]:
        """The operands that the op takes row by row, side by side."""
        if op in _RESHAPES:
            return operands[:1]
        if op in _LABELLED_LOSSES:  # a third operand weighs the classes
            return operands[:2] if operands[0].dim() > 1 else []
        if _is_elementwise(op):  # the other operands are broadcast over the rows
            dimensions = max(operand.dim() for operand in operands)
            length = max(len(operand) for operand in operands if operand.dim() == dimensions)
            return [operand for operand in operands if operand.dim() == dimensions and len(operand) == length]

        holders = [operand for operand in operands if self._part_in(operand) is not None]
        length = len(holders[0])
        # Where another dimension has the same size, the op may have put it in the place of the rows.
        if op in _SORTS or any(len(holder) != length or length in holder.shape[1:] for holder in holders):
            return []
        if op in _JOINS:  # a stack of as many operands as there are rows has their length by chance
            return holders if output.dim() and len(output) == length != len(operands) else []

        # Any other op pairs nothing, and can only pass on the rows of a single group.
        groups = {self.groups.of(part) for holder in holders if (part := self._part_in(holder)) is not None}
        others = (operand for operand in operands if self._part_in(operand) is None)
        return holders if len(groups) == 1 and not any(length in other.shape for other in others) else []

    def _mark(self, tensor: Tensor, part: Path) -> None:
        self._holders[id(tensor)] = ref(tensor), len(tensor), part

    def _part_in(self, tensor: Tensor) -> Path | None:
        """The part whose rows the tensor holds. An `id` may be used again, and a tensor be resized in place."""
        if (known := self._holders.get(id(tensor))) is None:
            return None
        holder, length, part = known
        return part if holder() is tensor and tensor.shape[:1] == (length,) else None


def _is_regular(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


@cache
def _is_elementwise(op: str) -> bool:
    return op in _ELEMENTWISE or (bool(op) and is_pointwise(op))
