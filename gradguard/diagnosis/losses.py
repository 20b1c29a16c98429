"""The live terms of torch's own losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.operations import family
from gradguard.diagnosis.terms import Formula

ALL_IGNORED = "every label is `ignore_index`"
_OF_LABELS = family("cross_entropy nll_loss")
_OF_DIFFERENCES = family("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy")
_OTHERS = family("cross_entropy kl_div binary_cross_entropy binary_cross_entropy_with_logits")


def is_loss(name: str) -> bool:
    return name in _OTHERS or name.endswith("_loss")


def formula_of(name: str, args: Any, kwargs: dict[str, Any], values: list[Tensor], dimensions: int) -> Formula | None:
    """How to compute a loss's live terms from those of `values`, its float operands. None if all are live.

    `dimensions` is the result's. torch passes all but the first few arguments by name.
    """
    slots = {id(value): index for index, value in enumerate(values)}
    weight_slot = slots.get(id(kwargs.get("weight")))
    pair_slots = [slots.get(id(argument)) for argument in args[:2]]
    labels = _labels_in(name, args)
    options = _options_in(kwargs)
    if not values:
        return None
    may_remove_terms = labels is not None or weight_slot is not None or name in _OF_DIFFERENCES
    if not may_remove_terms and values[0].numel():
        return None

    def formula(*live: Tensor) -> Tensor:
        weights = None if weight_slot is None else live[weight_slot]
        if labels is not None:
            terms = _live_labels(labels, weights, *options)
        else:
            is_pair = name in _OF_DIFFERENCES and None not in pair_slots
            terms = live[pair_slots[0] or 0] + live[pair_slots[1] or 0] if is_pair else torch.ones_like(live[0])
            if weights is not None and name not in _OF_LABELS:
                terms = terms * weights
        return terms if dimensions else terms.sum()

    return formula


def only_ignores(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether only `ignore_index` can remove this loss's terms: it has labels, and no weights."""
    labels = _labels_in(name, args)
    return labels is not None and labels.numel() > 0 and kwargs.get("weight") is None


def emptiness_of(name: str, args: Any, kwargs: dict[str, Any], weighs: Tensor | None) -> str | None:
    """Why a loss that has elements averaged over none of them, if it did. `weighs` masks its live weights."""
    labels = _labels_in(name, args)
    options = _options_in(kwargs)
    if labels is None:
        is_weightless = name in ("mse_loss", "l1_loss") and weighs is not None and not weighs.any()
        return "the total weight is zero" if is_weightless else None
    if not _live_labels(labels, None, *options).any():
        return ALL_IGNORED
    return None if _live_labels(labels, weighs, *options).any() else "every label's class weight is zero"


def _labels_in(name: str, args: Any) -> Tensor | None:
    """A loss's class indices. None if it takes none, or was given probabilities."""
    return args[1] if name in _OF_LABELS and len(args) == 2 and not args[1].is_floating_point() else None


def _options_in(kwargs: dict[str, Any]) -> tuple[int, bool]:
    """The label that is ignored, and whether labels are smoothed."""
    return kwargs.get("ignore_index", -100), bool(kwargs.get("label_smoothing"))


def _live_labels(labels: Tensor, weight: Tensor | None, ignored: int, is_smoothed: bool) -> Tensor:
    """The mask of the labels that are neither ignored nor weighted zero. A smoothed one has a share of every class."""
    kept = labels.long() != ignored
    if weight is None:
        return kept
    return kept & (weight.any() if is_smoothed else weight[labels.long() * kept] != 0)
