"""The ops whose zeros count as selection.

A zero cotangent proves nothing: `sqrt(x) ** 2` has one at 0, and slope 1. Nor does every zero that a backward formula
writes: `cdist`, `std` and `sinc` write one at their own kinks. So this is a list, and an op that is not on it never
makes an element dead.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

from torch.autograd.graph import Node

from gradguard import _torch


class Selection(Enum):
    """How a node may make elements dead."""

    NONE = auto()
    CHOOSES = auto()
    """Passes a cotangent to the elements it chose, by an index or a boolean mask."""
    MAY_MASK = auto()
    """A product with a constant, which selects if that holds only zeros and ones."""
    MAY_MASK_BY_TYPE = auto()
    """The same, if the constant is no float tensor. One of those may be detached, and still move with the weights."""
    READS_PART = auto()
    """Computes with part of an operand, such as a triangle or some rows, whatever the values. The rest gets zeros."""


_LEARNED = "gradguard learned factor"  # a key in a node's metadata

# Nodes, as `kind_of` names them.
_BRANCHES = "Where MaskedFill MaskedScatter MaskedSelect Tril Triu NanToNum Nansum NllLoss NllLoss2D"
_INDEXING = "Index IndexSelect UnsafeIndex Gather Take Embedding Trace PackPaddedSequence UnsafeMaskedIndex"
_VIEWS = """Select Slice Diagonal Unbind Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes AsStrided Unfold
    FftR2C"""  # a real FFT is a slice of the full one
_PADDING = "ConstantPadNd UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D"
_ASSIGNMENT = """CopySlices Copys Fill Zero IndexPut IndexPutImpl IndexCopy IndexFill Put Scatter SelectScatter
    SliceScatter DiagonalScatter"""  # not `as_strided_scatter`, whose formula zeroes elements that are read
_ORDER = """Max Min Amax Amin Aminmax Maximum Minimum Fmax Fmin Topk Sort Kthvalue Median Nanmedian Mode Cummax Cummin
    MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D ScatterReduce IndexReduce"""
_SATURATION = "Clamp ClampMin ClampMax Relu Threshold Hardtanh Hardsigmoid Hardshrink Softshrink"
_CHOOSING = frozenset(" ".join([_BRANCHES, _INDEXING, _VIEWS, _PADDING, _ASSIGNMENT, _ORDER, _SATURATION]).split())
_PARTLY_READING = frozenset({"LinalgSolveTriangular", "TriangularSolve", "LinalgQr", "EmbeddingBag"})
_LINEAR = """Add Sub Rsub Mul Neg Addmm Mm Bmm Baddbmm Convolution Sum Mean Cat Stack View UnsafeView ReshapeAlias T
    Transpose Permute Expand Clone ToCopy Squeeze Unsqueeze NativeDropout"""
_LAYERS = """Gelu Silu Tanh Sigmoid Softmax SafeSoftmax LogSoftmax NativeLayerNorm NativeBatchNorm NativeGroupNorm
    ScaledDotProductFlashAttentionForCpu"""
_SMOOTH = _CHOOSING | frozenset(f"{_LINEAR} {_LAYERS}".split())


def selection_of(node: Node, knows_factors: bool = True) -> Selection:
    """How this node selects, if it does.

    `knows_factors` says that each product with a learned factor has been given to `note_learned_factor`.
    """
    if _torch.is_python_node(node):
        return Selection.CHOOSES if _is_our_where(node) else Selection.NONE
    kind = kind_of(node)
    if kind == "Mul" and sum(child is not None for child, _ in node.next_functions) == 1:
        is_trusted = knows_factors and _LEARNED not in _metadata(node)
        return Selection.MAY_MASK if is_trusted else Selection.MAY_MASK_BY_TYPE
    if kind in _CHOOSING and not _torch.reduces_by_product(node):
        return Selection.CHOOSES
    return Selection.READS_PART if kind in _PARTLY_READING else Selection.NONE


def note_learned_factor(product: Node) -> None:
    """Mark a product whose constant factor is no mask, even if it holds only zeros and ones."""
    _metadata(product)[_LEARNED] = True


def _metadata(node: Any) -> dict[str, bool]:
    return node.metadata  # which torch declares as a method


def is_smooth(node: Node) -> bool:
    """Whether finite values mean finite slopes. This only saves work: a node that makes a NaN is swapped anyway."""
    return kind_of(node) in _SMOOTH


def only_takes_a_view(node: Node) -> bool:
    """Whether it is a slice or the like. That discards elements, but is rarely what the user would call the mask."""
    return kind_of(node) in _VIEWS.split()


def kind_of(node: Node) -> str | None:
    """The op's name, the same for all its overloads. None for a user's Function, which can have any name."""
    if _torch.is_python_node(node):
        return None
    return re.sub(r"Backward\d*(_copy)?", "", node.name().rpartition(":")[2])


def _is_our_where(node: Node) -> bool:
    """Whether `gradguard.ops.where` has made it."""
    return node.name().startswith("GeneratedBackwardFor_gradguard_select_")
