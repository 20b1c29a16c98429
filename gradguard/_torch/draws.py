"""Keep dropout and other noise from telling a batch's rows apart by their position."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradguard._torch.dispatch import TorchDispatchMode

_NOISE = frozenset({"bernoulli", "rand", "randn", "uniform", "normal", "exponential", "cauchy", "log_normal"})
_INTEGERS = frozenset({"randint", "random"})
_RATES = frozenset({"dropout_p", "dropout"})  # of fused attention and recurrences, forward and backward
_HIGH = 0.9  # with which `rand() > p` and `floor(keep + rand())` keep their branch


class RowDraws(TorchDispatchMode):
    """Gives each row the noise that it would get in its usual place, or else gives all elements of a draw one value.

    A draw of one number is left alone, since it may decide whether a term is computed at all.
    """

    def __init__(self, places: Sequence[int] | None) -> None:
        """`places` holds each row's usual place. With None, all noise is held still."""
        super().__init__()
        self._places = places
        self.drew_any = False
        self.held_any = False
        """Whether some draw was held still, and not just moved."""
        self.missed_any = False
        """Whether some draw was left as it was, such as a sample from a categorical."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, rates, is_seeded = _traits_of(op)
        kwargs = kwargs or {}
        if rates:
            return self._without_dropout(op, list(args), dict(kwargs))
        result = op(*args, **kwargs)
        if not is_seeded:
            return result

        self.drew_any = True
        if name == "native_dropout":
            return self._dropout(result[1], *args)
        if name == "randperm":
            self.held_any = True
            return result.copy_(result.sort().values)
        if name not in _NOISE | _INTEGERS or result.numel() <= 1:
            self.missed_any = True
            return result
        if self._has_rows(result) and not _reads_data(op):
            return result.copy_(self._moved(result))
        self.held_any = True
        if name in _INTEGERS:
            return result.fill_(result.max())
        return result.fill_(1 if name == "bernoulli" else _HIGH)

    def _without_dropout(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run a fused op with its rate of dropout at zero, since its mask cannot be reached."""
        _, rates, is_seeded = _traits_of(op)
        for index, keyword in rates:
            is_positional = index < len(args)
            rate = args[index] if is_positional else kwargs.get(keyword)
            if not rate:
                continue
            if is_seeded:  # later draws must come from the same place in the stream
                op(*args, **kwargs)
            if is_positional:
                args[index] = 0.0
            else:
                kwargs[keyword] = 0.0
            self.drew_any = self.held_any = True
        return op(*args, **kwargs)

    def _dropout(self, mask: Tensor, values: Tensor, rate: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
        """The results of `native_dropout` with its mask's rows moved, or else with nothing dropped."""
        if self._has_rows(mask) and is_training is not False and rate < 1:
            mask = self._moved(mask)
            return values * mask * (1 / (1 - rate)), mask
        self.held_any = True
        return values.clone(), torch.ones_like(mask)

    def _has_rows(self, draw: Tensor) -> bool:
        """Whether its first dimension, and no other, is as long as the batch."""
        if self._places is None or not draw.dim():
            return False
        return len(draw) == len(self._places) and len(draw) not in draw.shape[1:]

    def _moved(self, draw: Tensor) -> Tensor:
        return draw.index_select(0, torch.tensor(self._places, device=draw.device))


@cache
def _traits_of(op: Any) -> tuple[str, list[tuple[int, str]], bool]:
    """Its name without the variant, where it takes a rate of dropout, and whether it draws."""
    rates = [(index, argument.name) for index, argument in enumerate(op._schema.arguments) if argument.name in _RATES]
    name = op.overloadpacket.__name__.rstrip("_").removesuffix("_like")
    return name, rates, torch.Tag.nondeterministic_seeded in op.tags


def _reads_data(op: Any) -> bool:
    """Whether a tensor gives it its distribution. Such a draw cannot be moved to another row."""
    return "Tensor" in op._overloadname or op is torch.ops.aten.bernoulli.default
