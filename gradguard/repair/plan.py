"""Which call sites are swapped, and for what. A swap remembers its site, never its verdict."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gradguard.diagnosis.choice_watch import WATCHED_CALLS
from gradguard.records.incident import Site

Sites = frozenset[Site]


class Use(NamedTuple):
    """Something that a rule may do at a site. Checkpoints store its name."""

    name: str
    intercepts: bool = True
    """Whether the site is a call of an op that each pass has to look at."""
    is_swap: bool = True
    """False if the site is only watched."""
    changes_values: bool = False
    """Whether the forward pass can give other values, so that a non-finite loss may be cured."""
    changes_batch: bool = False
    """Whether it is for `BatchRule.edit`, and so needs nothing while the pass runs."""
    needs_replay: bool = False
    """Whether its proof takes replays. Then no first pass has it, and it only tells `Rule.recall` what to try."""
    lasts: bool = True
    """False if it holds for one step's replays only, and is never installed."""
    looks_back: bool = True
    """False if its proof needs nothing of a pass before the first site with a non-finite value or slope."""
    hears_all: bool = False
    """Whether its proof needs every call of the pass, and not only those at the plan's sites."""


MEND = Use("mend", looks_back=False)
"""Keep dead elements out of the site's gradient, and offer its singular slopes to the rules."""
FLOAT_MASKS = Use("float_masks", is_swap=False, hears_all=True)
"""A site that is mended behind a product with float zeros and ones. Every call is heard, to know what made those."""


@dataclass(frozen=True)
class Plan:
    """What a pass may do at each site, if the proof holds on that pass."""

    entries: frozenset[tuple[Use, Site]] = frozenset()

    @staticmethod
    def of(use: Use, sites: Iterable[Site]) -> Plan:
        return Plan(frozenset((use, site) for site in sites))

    def __getitem__(self, use: Use) -> Sites:
        return self._by_use.get(use, frozenset())

    def __or__(self, other: Plan) -> Plan:
        return Plan(self.entries | other.entries)

    def __sub__(self, other: Plan) -> Plan:
        return Plan(self.entries - other.entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def without(self, sites: Container[Site]) -> Plan:
        return Plan(frozenset(entry for entry in self.entries if entry[1] not in sites))

    @cached_property
    def _by_use(self) -> dict[Use, Sites]:
        return {use: frozenset(site for each, site in self.entries if each == use) for use in self.uses}

    @cached_property
    def uses(self) -> frozenset[Use]:
        return frozenset(use for use, _ in self.entries)

    @cached_property
    def changes_values(self) -> bool:
        return any(use.changes_values for use in self.uses)

    @cached_property
    def changes_batches(self) -> bool:
        return any(use.changes_batch for use in self.uses)

    @cached_property
    def can_start_late(self) -> bool:
        """Whether a `LazyPass` can stand in for a session. It sees only what a function mode does."""
        is_hidden = any(op.endswith(".apply") or op == "autograd.grad" for op in self.ops)
        return not is_hidden and not any(use.looks_back for use in self.uses)

    @cached_property
    def within_passes(self) -> Plan:
        """What a first pass may do, since that pass can prove it."""
        return Plan(frozenset(entry for entry in self.entries if not entry[0].needs_replay))

    @cached_property
    def lasting(self) -> Plan:
        return Plan(frozenset(entry for entry in self.entries if entry[0].lasts))

    @cached_property
    def sites(self) -> Sites:
        return frozenset(site for _, site in self.entries)

    @cached_property
    def calls(self) -> Sites:
        return frozenset(site for use, site in self.entries if use.intercepts)

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(site.op for site in self.calls)

    @cached_property
    def heard_ops(self) -> frozenset[str] | None:
        """The ops whose calls an untraced pass must be told of. None means all."""
        return None if any(use.hears_all for use in self.uses) else self.ops | WATCHED_CALLS

    @cached_property
    def swapped(self) -> tuple[Site, ...]:
        """The sites that can change something, in an order that all ranks share."""
        sites = {site for use, site in self.entries if use.is_swap}
        return tuple(sorted(sites, key=lambda site: (site.file, site.line, site.column, site.end_column, site.op)))


NOTHING = Plan()
