"""Which call sites are swapped, and for what. A swap remembers its site, never its verdict."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from gradguard.diagnosis.choice_watch import WATCHED_CALLS
from gradguard.records.incident import Site

Sites = frozenset[Site]
_Subject = TypeVar("_Subject", bound=Hashable)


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

PlanEntry = tuple[Use, Any]
"""A use with its `Site`, or with its subject: see `Plan.about`."""


@dataclass(frozen=True)
class Plan:
    """What a pass may do at each site, if the proof holds on that pass.

    An entry that concerns no call, such as a row to drop, has a subject in the place of a site. Only `subjects` gives
    those out, so code that asks for sites never meets one.
    """

    entries: frozenset[PlanEntry] = frozenset()

    @staticmethod
    def of(use: Use, sites: Iterable[Site]) -> Plan:
        """The plan with this use at each of these sites."""
        return Plan(frozenset((use, site) for site in sites))

    @staticmethod
    def about(use: Use, subjects: Iterable[Hashable]) -> Plan:
        """The plan with this use for each of these subjects, which are values of the rule's own types.

        Ranks exchange their plans and reports, so a subject in either must be picklable and compare by value.
        """
        assert not (use.intercepts or use.is_swap or use.lasts), "only a site can be intercepted, swapped or stored"
        return Plan(frozenset((use, subject) for subject in subjects))

    def __getitem__(self, use: Use) -> Sites:
        """The sites that have this use."""
        return self._sites_by_use.get(use, frozenset())

    def subjects(self, use: Use, kind: type[_Subject]) -> frozenset[_Subject]:
        """The subjects of this type that have this use."""
        return frozenset(subject for own, subject in self.entries if own == use and isinstance(subject, kind))

    def __or__(self, other: Plan) -> Plan:
        return Plan(self.entries | other.entries)

    def __sub__(self, other: Plan) -> Plan:
        return Plan(self.entries - other.entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def without(self, sites: Container[Site]) -> Plan:
        """The same plan with no use at any of these sites."""
        return Plan(frozenset((use, site) for use, site in self.entries if site not in sites))

    @cached_property
    def _sites_by_use(self) -> dict[Use, Sites]:
        return {
            use: frozenset(site for own, site in self.entries if own == use and isinstance(site, Site))
            for use in self.uses
        }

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
        """Whether a `LazyPass` can stand in for an instrumented pass. It sees only what a function mode does."""
        is_hidden = any(op.endswith(".apply") or op == "autograd.grad" for op in self.ops)
        return not is_hidden and not any(use.looks_back for use in self.uses)

    @cached_property
    def within_passes(self) -> Plan:
        """What a first pass may do, since that pass can prove it."""
        return Plan(frozenset((use, site) for use, site in self.entries if not use.needs_replay))

    @cached_property
    def lasting(self) -> Plan:
        """What is installed after a repair, and stored in checkpoints."""
        return Plan(frozenset((use, site) for use, site in self.entries if use.lasts))

    @cached_property
    def sites(self) -> Sites:
        """The sites of all uses."""
        return frozenset(site for _, site in self.entries if isinstance(site, Site))

    @cached_property
    def calls(self) -> Sites:
        """The sites whose calls a pass has to intercept."""
        return frozenset(site for use, site in self.entries if use.intercepts)

    @cached_property
    def ops(self) -> frozenset[str]:
        """The ops of `calls`. A pass tests the op first, which is cheaper than finding a call's site."""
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
