"""The `Terms` of an op's result, from those of its operands."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any

from torch import Tensor

from gradguard import _torch
from gradguard.diagnosis import losses
from gradguard.diagnosis.operations import (
    ASSEMBLIES,
    CONTRACTIONS,
    COPIES,
    EXPANSIONS,
    REARRANGEMENTS,
    RESHAPES,
    SUMS,
    Operation,
    family,
)
from gradguard.diagnosis.terms import Formula, Terms
from gradguard.tensors import mapped

_SIZES = family("abs square sqrt pow dropout")
"""They keep a removed term removed."""
_HINGES = family("relu clamp clamp_min maximum nan_to_num")
_NORMS = family("norm linalg_norm linalg_vector_norm")
_TOTALS = SUMS | CONTRACTIONS | family("nansum count_nonzero bincount")
_ARITHMETIC = family("add sub mul div reciprocal")
_FOLLOWED = REARRANGEMENTS | ASSEMBLIES | _TOTALS | _SIZES | _HINGES | _NORMS | _ARITHMETIC
_OPTIONS_OF_NO_WEIGHT = ("dtype", "alpha")


@cache
def is_followed(name: str) -> bool:
    """Whether the terms of this op's result can be derived."""
    return name in _FOLLOWED or losses.is_loss(name)


class Derivation:
    """Derives the terms of one call's results. Make it before the op runs.

    `known` holds the terms of `tensors`, the call's arguments, by their `id`.
    """

    def __init__(
        self, op: Operation, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], known: dict[int, Terms]
    ) -> None:
        self._op = op
        self._args = args
        self._kwargs = kwargs
        self.tensors = tensors
        self.known = known
        self._values = tensors[:1] if op.name in REARRANGEMENTS else tensors
        """The tensors whose elements go into the result. `_operands` holds their terms."""
        if op.name not in REARRANGEMENTS and op.name not in _ARITHMETIC:  # leave out indices and conditions
            self._values = [tensor for tensor in tensors if tensor.is_floating_point()]
        self._operands = tuple(known[id(value)] for value in self._values)
        if op.name == "nansum" and self._operands and self._operands[0].is_opaque:
            with _torch.without_dispatch_modes():
                self._operands = (Terms.of_mask(~self._values[0].isnan()),)

    def terms_of(self, output: Tensor, part: int | None) -> Terms:
        """The terms of one result. `part` is its place among the op's results, if there are several."""
        name = self._op.name
        is_whole = not output.is_floating_point()
        is_plain = not output.requires_grad and all(operand.is_plain for operand in self._operands)
        if is_whole or name in _HINGES or (is_plain and name in ("add", "sub", "bincount")):
            terms = Terms.of_mask(output)  # a hinge selects, and `1 - mask` is a mask
            terms.is_plain = is_plain or is_whole
        elif formula := self._formula(output, part):
            terms = Terms(output.shape, output.device, formula, self._operands, is_plain=is_plain)
        else:
            terms = Terms(output.shape, output.device)
        self._classify(terms, output)
        return terms

    def _classify(self, terms: Terms, output: Tensor) -> None:
        """Set the flags that say what kind of quantity the result is: a sum, a count, a reciprocal."""
        name = self._op.name
        operands = self._operands
        inverts = self._inverts()
        is_the_same = inverts or name in REARRANGEMENTS or (name in ("mul", "div") and len(operands) == 1)
        keeps_kind = is_the_same or name in _HINGES or name in ASSEMBLIES or name in ("add", "sub", "mul")

        reduces = name in _TOTALS or name in _NORMS or (losses.is_loss(name) and not output.dim())
        reduces |= name == "add" and len(operands) == 2 and not terms.is_plain  # a sum that is written out
        terms.is_reduced = reduces or any(operand.is_reduced for operand in operands)

        tallies = name == "add" and self._op.in_place and all(operand.is_count for operand in operands[1:])
        terms.is_total = name in _TOTALS or tallies or (keeps_kind and any(operand.is_total for operand in operands))
        terms.is_count |= terms.is_total or (keeps_kind and all(operand.is_count for operand in operands))
        terms.sums_labels = not output.dim() and losses.only_ignores(name, self._args, self._kwargs)

        if is_the_same:
            terms.sums_labels = operands[0].sums_labels
            terms.is_inverse = operands[0].is_inverse != inverts
            if output.numel() >= self._values[0].numel():
                terms.identity = operands[0].identity

    def _inverts(self) -> bool:
        """Whether the call takes a reciprocal: `number / x`, `x.reciprocal()` or `x ** -1`."""
        if self._op.name == "div":
            return len(self.tensors) == 1 and (self._op.is_reflected or self._args[0] is not self.tensors[0])
        return self._op.name == "reciprocal" or (self._op.name == "pow" and self._exponent() == -1)

    def _exponent(self) -> float:
        """The exponent of a `pow`, or zero if it is not a number."""
        exponent = self._kwargs.get("exponent", self._args[-1])
        return exponent if isinstance(exponent, int | float) and not self._op.is_reflected else 0

    def _formula(self, output: Tensor, part: int | None) -> Formula | None:
        """How to compute the result's live elements from those of the operands.

        None where every element is live, which ends the chain: a deep network leaves no formulas behind.
        """
        name = self._op.name
        args = self._args
        kwargs = self._kwargs
        shape = output.shape  # so that no formula holds on to the tensor
        opaque = [operand.is_opaque for operand in self._operands]
        if losses.is_loss(name):
            return losses.formula_of(name, args, kwargs, self._values, len(shape))
        may_remove_terms = name in ASSEMBLIES and name not in ("cat", "stack")
        if (all(opaque) and not may_remove_terms) or kwargs.get("rounding_mode"):
            return None
        if name in ("add", "sub"):
            adds_a_number = any(isinstance(value, Real) and value != 0 for value in (*args, kwargs.get("other")))
            return None if adds_a_number or any(opaque) else lambda *live: live[0] + live[-1]
        if name == "mul":  # a Python zero is no mask
            return lambda *live: live[0] * live[-1]
        if name == "pow" and not (self._exponent() > 0 or self._inverts()):
            return None
        if name in COPIES or name in EXPANSIONS or name in _SIZES or name in _ARITHMETIC:
            return None if opaque[0] else lambda *live: live[0]
        if name in RESHAPES:
            return lambda live: live.reshape(shape)

        # Any other op is its own formula.
        slots = {id(value): _Slot(index) for index, value in enumerate(self._values)}
        options = {key: value for key, value in kwargs.items() if key not in _OPTIONS_OF_NO_WEIGHT}
        template = mapped(lambda leaf: slots.get(id(leaf), leaf), (args, options))
        return partial(_run_again, self._op, template, part)


class _Slot(int):
    """Stands in an op's arguments for one of its operands."""


def _run_again(op: Operation, template: Any, part: int | None, *live: Tensor) -> Tensor:
    """Run an op with its operands' ones and zeros in the slots of `template`."""
    args, kwargs = mapped(lambda leaf: live[leaf] if isinstance(leaf, _Slot) else leaf, template)
    result = op.function(*args, **kwargs)
    if op.in_place:
        return args[0]
    return result if part is None else result[part]


def with_a_part_replaced(base: Tensor, before: Terms, view: Tensor, part: Terms) -> Terms:
    """The terms of `base` after an edit through a view, such as `sums[label] += error`."""
    size = base.shape
    strides = base.stride()
    place = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def formula(whole: Tensor, live: Tensor) -> Tensor:
        whole = whole.new_empty_strided(size, strides).copy_(whole)
        whole.as_strided(*place).copy_(live)
        return whole

    if not base.is_floating_point() or (before.is_plain and part.is_plain):
        return replace(Terms.of_mask(base), is_count=part.is_count, is_total=part.is_total)
    return Terms(size, base.device, formula, (before, part), is_reduced=before.is_reduced or part.is_reduced)
