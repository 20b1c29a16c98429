"""Which call sites are swapped. A swap remembers its site, never its verdict."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

from gradguard.incident import Site

Sites = frozenset[Site]


@dataclass(frozen=True)
class Plan:
    """What a pass may do at each site, if the proof holds on that pass."""

    mend: Sites = frozenset()
    """Keep dead elements out of the gradient."""
    immaterial: Sites = frozenset()
    """Also put zero for a singular slope that cannot matter."""
    mask_products: Sites = frozenset()
    """Give zero, not NaN, where the mask is zero."""
    watch: Sites = frozenset()
    """Change nothing, but follow planted infinities."""

    def __or__(self, other: Plan) -> Plan:
        return Plan(*(getattr(self, each.name) | getattr(other, each.name) for each in fields(self)))

    def __bool__(self) -> bool:
        return bool(self.sites)

    @cached_property
    def sites(self) -> Sites:
        return self.mend | self.mask_products | self.watch

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(site.op for site in self.sites)
