"""Recognise a batch that refers to its rows by number. Those numbers would be wrong once a row has moved or gone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard.rules.samples.trials import Trials
from gradguard.rules.samples.verdict import DropRefused, RowVerdict
from gradguard.state.batches import Variables, named_tensors
from gradguard.state.rows import Rows, length_of
from gradguard.tensors import is_dense


def require_no_row_numbers(trials: Trials) -> None:
    """Refuse if a batch with a suspect is of that kind on any rank, before any trial runs on it. A collective."""
    suspected = {row.batch for row in trials.step_rows.suspected}
    own = [_objection_to(rows) for key, rows in trials.step_rows.own.items() if key in suspected]
    for objections in trials.search.gather(own):
        for objection in objections:
            if objection is not None:
                raise DropRefused(objection)


def is_a_graph(batch: Any, nodes: int) -> bool:
    """Whether it holds edges between so many nodes: pairs of their numbers, or a sparse square."""

    def holds_edges(path: str, tensor: Tensor) -> bool:
        if tensor.is_nested or tensor.dim() != 2:
            return False
        if tensor.layout is not torch.strided:
            return tensor.shape == (nodes, nodes)
        is_pairs = tensor.dtype is torch.int64 and len(tensor) == 2 and tensor.numel() > 0
        if not is_pairs or nodes == 2:  # in a batch of two, it may just have an entry for each row
            return False
        return "edge" in path or 0 <= int(tensor.min()) <= int(tensor.max()) < nodes

    return any(holds_edges(path, tensor) for path, tensor in named_tensors(batch))


def may_be_sliced(rows: Rows) -> bool:
    """Whether a closure may read a whole dataset, and take its batch from that by a number or by indices.

    Then order matters though rows are samples.
    """

    def may_pick_rows(value: Any) -> bool:
        if isinstance(value, Tensor):
            return _is_index(value) and length_of(value) != rows.count
        return type(value) is int

    return isinstance(rows.batch, Variables) and any(map(may_pick_rows, rows.batch.values()))


def _objection_to(rows: Rows) -> RowVerdict | None:
    if is_a_graph(rows.batch, rows.count):
        return RowVerdict.NODES
    tensors = [tensor for _, tensor in named_tensors(rows.batch) if is_dense(tensor) and tensor.dim()]
    other_lengths = [len(tensor) for tensor in tensors if len(tensor) != rows.count]
    if not other_lengths:
        return None
    if 0 in other_lengths:  # a table that refers to rows shows nothing while it is empty
        return RowVerdict.INDEXED
    if any(_are_offsets(tensor, rows.count, max(other_lengths)) for tensor in tensors):
        return RowVerdict.INDEXED
    return None


def _are_offsets(tensor: Tensor, count: int, longest: int) -> bool:
    """Whether it may say where each of `count` rows begins in a longer tensor. Such offsets must not be shuffled."""
    if len(tensor) != count or not _is_index(tensor):
        return False
    rises_from_zero = tensor[0] == 0 and (tensor.diff() >= 0).all()
    return bool(rises_from_zero and count <= tensor[-1] <= longest)


def _is_index(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)
