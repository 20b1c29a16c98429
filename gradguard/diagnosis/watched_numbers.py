"""Floats that `item` hands to Python, and that notice when it decides by them. Logging one is harmless."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradguard.diagnosis.operations import family

_ARITHMETIC = family(
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow neg pos abs round"
)
_COMPARISONS = family("lt le gt ge eq ne bool")


class WatchedNumber(float):
    """A float whose arithmetic and comparisons a subclass hears. It is pickled and copied as a plain float."""

    def carried(self, result: Any, operands: tuple[Any, ...]) -> Any:
        """The result of arithmetic with it, watched in turn."""
        raise NotImplementedError

    def compared(self, name: str) -> float:
        """Take note of a comparison, and give the value to make it with."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    __hash__ = float.__hash__


def _carrying(name: str) -> Callable[..., Any]:
    """The arithmetic method of this name, which hands its result to `carried`."""
    method = getattr(float, f"__{name}__")
    return lambda number, *others: number.carried(method(number, *others), others)


def _comparing(name: str) -> Callable[..., Any]:
    """The comparison method of this name, which asks each watched operand for its value."""
    method = getattr(float, f"__{name}__")

    def compare(*numbers: Any) -> Any:
        return method(*(number.compared(name) if isinstance(number, WatchedNumber) else number for number in numbers))

    return compare


for _name in _ARITHMETIC:
    setattr(WatchedNumber, f"__{_name}__", _carrying(_name))
for _name in _COMPARISONS:
    setattr(WatchedNumber, f"__{_name}__", _comparing(_name))
