"""Questions about one kernel of a backward formula, answered by running it on other operands."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.repair.double import run_in_double
from gradguard.tensors import Noise, flattened, floats_in, is_dense_float, mapped, zero_unless_

Live = Tensor | None
"""Which elements of a cotangent can be non-zero. None means all; the others are dead."""

# Two ranges, far apart, from which to draw finite stand-ins for coefficients.
_HARMLESS = (0.25, 0.75)
_OTHER_HARMLESS = (-6.0, -3.0)
_BILINEAR = frozenset({"mm", "bmm", "mv", "dot", "linear_backward", "convolution_backward"})
_ATTENTION_BACKWARD = re.compile("attention.*_backward")


@dataclass
class Kernel:
    """A call of an aten op. Its float operands are cotangents, or coefficients from the forward pass."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cotangents: dict[int, Live]
    """By the operand's `id`."""
    noise: Noise

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__).rstrip("_")

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.op.tags

    @property
    def is_repeatable(self) -> bool:
        """Whether it can be run again: it draws no random numbers, and is no collective.

        CUDA's attention backward is tagged as random, but takes the forward pass's seed as an operand.
        """
        draws = torch.Tag.nondeterministic_seeded in self.op.tags and not _ATTENTION_BACKWARD.search(self.name)
        return not draws and "c10d" not in self.op.namespace

    @property
    def written(self) -> list[Tensor]:
        """The operands that it edits in place."""
        mutated = _torch.mutated_arguments(self.op, self.args, self.kwargs)
        return [tensor for tensor in flattened(mutated) if tensor is not None]

    @property
    def coefficients(self) -> list[Tensor]:
        return [operand for operand in floats_in((self.args, self.kwargs)) if id(operand) not in self.cotangents]

    def results_of(self, returned: Any) -> list[Any]:
        return self.written or flattened(returned)

    def reach_by_choice(self) -> list[Live]:
        """The live results of a selecting kernel: those that NaN in the live cotangents gets to."""
        return self._reach(lambda coefficient: coefficient)

    def reach_by_structure(self) -> list[Live]:
        """The live results of any other kernel, erring towards live.

        Random coefficients keep a kink from erasing the NaN. The actual ones count too, since some are coordinates.
        """
        reach = self._reach(lambda coefficient: self.noise.like(coefficient, *_HARMLESS))
        if self.is_pointwise or self.written:
            # These operands line up with the result, which is then live at least where they are.
            sources = list(self.cotangents) if self.is_pointwise else [id(tensor) for tensor in self.written]
            for source in sources:
                if source in self.cotangents:
                    reach = [union(live, self.cotangents[source]) for live in reach]
        if self.coefficients and not self.is_pointwise and self.name not in _BILINEAR:
            reach = [union(*pair) for pair in zip(reach, self._reach_at_actual_point(), strict=True)]
        return reach

    def _reach_at_actual_point(self) -> list[Live]:
        """The live results under the actual coefficients, as far as those are finite.

        It leaves out NaN that the kernel makes by itself, as a solve with a singular matrix does.
        """
        finite = self._replacing(_is_not_finite, _HARMLESS)
        idle = self._run(lambda cotangent, _: torch.zeros_like(cotangent), finite)
        pairs = zip(self._reach(finite), idle, strict=True)
        return [None if live is None else live & at_rest.isfinite() for live, at_rest in pairs]

    def without_dead_terms(self, results: list[Any]) -> list[Any]:
        """The results with sums redone, where each non-finite coefficient in them meets only dead cotangents.

        The coefficients are moved to a harmless point. An element is taken only if, under random live cotangents,
        it does not depend on which point that is.
        """
        results = list(results)
        for is_spoiled in (_is_not_finite, _is_not_finite_or_mask):
            if all_finite(floats_in(results)):
                break
            if not any(is_spoiled(coefficient).any() for coefficient in self.coefficients):
                break
            redone = self._run(lambda cotangent, _: cotangent, self._replacing(is_spoiled, _HARMLESS))
            for index, (first, second) in enumerate(self._at_two_points(is_spoiled)):
                if is_dense_float(results[index]):
                    unaffected = torch.isclose(first, second, rtol=1e-9, atol=0) & first.isfinite()
                    taken = unaffected.to(results[index].device) & ~results[index].isfinite()
                    results[index] = torch.where(taken, redone[index], results[index])
        return results

    def _at_two_points(self, is_spoiled: Callable[[Tensor], Tensor]) -> list[tuple[Any, Any]]:
        """Each result under the same random cotangents, with the spoiled coefficients at one point and at another."""
        drawn: dict[int, Tensor] = {}

        def random_cotangent(cotangent: Tensor, live: Live) -> Tensor:
            if id(cotangent) not in drawn:
                values = self.noise.signed_like(cotangent)
                drawn[id(cotangent)] = values if live is None else zero_unless_(values, live)
            return drawn[id(cotangent)]

        # In double precision, so that rounding does not hide one live term in a long sum.
        by_point = []
        for at in (_HARMLESS, _OTHER_HARMLESS):
            args, kwargs = self._operands(random_cotangent, self._replacing(is_spoiled, at))
            by_point.append(flattened(run_in_double(self.op, args, kwargs)))
        return list(zip(*by_point, strict=True))

    def _replacing(self, is_spoiled: Callable[[Tensor], Tensor], at: tuple[float, float]) -> Callable[[Tensor], Tensor]:
        """A function that puts random values from this range in a coefficient's spoiled elements."""

        def replace(coefficient: Tensor) -> Tensor:
            if all_finite(coefficient):
                return coefficient
            return torch.where(is_spoiled(coefficient), self.noise.like(coefficient, *at), coefficient)

        return replace

    def _reach(self, coefficient: Callable[[Tensor], Tensor]) -> list[Live]:
        """The results that NaN gets to from the live cotangents, with each coefficient passed through this function."""

        def tainted(cotangent: Tensor, live: Live) -> Tensor:
            taint = torch.full_like(cotangent, complex("nan+nanj") if cotangent.is_complex() else torch.nan)
            return taint if live is None else zero_unless_(taint, live)

        return [result != 0 if is_dense_float(result) else None for result in self._run(tainted, coefficient)]

    def _run(self, cotangent: Callable[[Tensor, Live], Tensor], coefficient: Callable[[Tensor], Tensor]) -> list[Any]:
        """The results of a trial run on `_operands`."""
        args, kwargs = self._operands(cotangent, coefficient)
        return Kernel(self.op, args, kwargs, {}, self.noise).results_of(self.op(*args, **kwargs))

    def _operands(
        self, cotangent: Callable[[Tensor, Live], Tensor], coefficient: Callable[[Tensor], Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for a trial, each passed through one of these functions. What it would edit is copied."""
        written = {id(tensor) for tensor in self.written}

        def substitute(value: Any) -> Any:
            new = value
            if id(value) in self.cotangents:
                new = cotangent(value, self.cotangents[id(value)])
            elif is_dense_float(value):
                new = coefficient(value)
            return new.clone() if id(value) in written else new

        return mapped(substitute, (self.args, self.kwargs))


def union(first: Live, second: Live) -> Live:
    """The elements that are live in either."""
    return None if first is None or second is None else first | second


def _is_not_finite(coefficient: Tensor) -> Tensor:
    return ~coefficient.isfinite()


def _is_not_finite_or_mask(coefficient: Tensor) -> Tensor:
    """The elements that are neither finite nor a mask's -inf, which fused attention needs for its live rows."""
    return ~coefficient.isfinite() & (coefficient != -torch.inf)
