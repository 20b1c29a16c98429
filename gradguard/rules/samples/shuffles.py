"""Shuffles that no pairing, grouping or sequence of rows survives."""

from __future__ import annotations

import math
import random
from functools import lru_cache

from gradguard.rules.samples.arranging import Orders

Places = tuple[int, ...]


def shuffles_for(orders: Orders) -> list[Orders]:
    """The trials to make, each with the places that the rows of each batch come from."""
    own = {key: shuffles_of(len(order)) for key, order in orders.items()}
    trials = max(map(len, own.values()))
    return [{key: shuffles[trial % len(shuffles)] for key, shuffles in own.items()} for trial in range(trials)]


@lru_cache(maxsize=256)
def shuffles_of(count: int) -> tuple[Places, ...]:
    """The shuffles to try on so many rows.

    One is enough if it moves every row, and most of them in a cycle of prime length, which breaks up groups of any
    size. The smallest counts have none such. They get a rotation and a swap, which together can make any order.
    """
    prime = next((length for length in range(count - 2, count // 2, -1) if _is_prime(length)), None)
    places = list(range(count))
    if prime is None:
        rotation = (*places[1:], *places[:1])
        swap = (*places[1::-1], *places[2:])
        return tuple(dict.fromkeys([rotation, swap]))
    rest = count - prime
    for cycle in (places[1 : rest + 1], [0, *places[rest + 1 :]]):
        random.Random(count).shuffle(cycle)  # the same on all ranks, and no draw from the user's stream
        for place, source in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            places[place] = source
    return (tuple(places),)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
