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
    dropped: Sites = frozenset()
    """Put zero for a singular slope even if it matters."""
    registered: Sites = frozenset()
    """Call the replacement of the target whose import path is the site's `op`."""

    def __or__(self, other: Plan) -> Plan:
        return Plan(*(getattr(self, each.name) | getattr(other, each.name) for each in fields(self)))

    def without(self, sites: set[Site]) -> Plan:
        return Plan(*(getattr(self, each.name) - sites for each in fields(self)))

    def __bool__(self) -> bool:
        return bool(self.sites or self.registered)

    @cached_property
    def sites(self) -> Sites:
        return self.mend | self.mask_products | self.watch

    @cached_property
    def swapped(self) -> tuple[Site, ...]:
        """The sites that can change something, in an order that all ranks share."""
        sites = self.mend | self.mask_products | self.registered
        return tuple(sorted(sites, key=lambda site: (site.file, site.line, site.column, site.end_column, site.op)))

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(site.op for site in self.sites)


NOTHING = Plan()
