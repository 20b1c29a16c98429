"""Turn a trace into culprits: inputs first, then ops with the root cause first."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace

from torch import Tensor
from torch.autograd.graph import Node

from gradguard.diagnosis.forward_trace import ForwardTrace, Origin
from gradguard.diagnosis.graph import Call, NodeIndex
from gradguard.diagnosis.sites import expression_at
from gradguard.records.incident import Culprit, Frame, Site

MAX_CULPRITS = 200
_ILLUSTRATED = 4


@dataclass(frozen=True)
class Birth:
    """A call whose backward made a non-finite gradient, and what was done about it."""

    mask: Tensor | None = None
    rule: str | None = None
    discarded_by: Site | None = None
    excuses_constants: bool = False
    """Whether infinities computed from data alone are as harmless here as written ones."""


def by_call(node_index: NodeIndex, masks: Mapping[Node, Tensor | None]) -> dict[Call, Birth]:
    return {node_index.calls[node]: Birth(mask) for node, mask in masks.items() if node in node_index.calls}


def name_culprits(trace: ForwardTrace, births: Mapping[Call, Birth], origins: Iterable[Origin] = ()) -> list[Culprit]:
    """The births, and the origins of the non-finite values that they met or that are given."""
    found = set(origins).union(*(trace.records[call].fed_by for call in births))
    excused = ("literal", "constant") if any(birth.excuses_constants for birth in births.values()) else ("literal",)
    sources = {origin.source for origin in found if origin.kind not in excused} | set(births)
    sources = sources or {origin.source for origin in found}

    # An input with NaN comes before one with infinities, which may be just a mask.
    inputs = sorted((path for path in trace.inputs if path in sources), key=lambda p: not trace.inputs[p][0].has_nan)
    calls = sorted((each for each in sources if isinstance(each, Call)), key=lambda call: trace.records[call].order)
    culprits: dict[str | Call, Culprit] = {path: _rooted(trace.culprit(path)) for path in inputs}
    position = {source: index for index, source in enumerate([*inputs, *calls])}
    for call in calls[:MAX_CULPRITS]:
        birth = births.get(call, Birth())
        culprit = replace(trace.culprit(call, birth.mask), rule=birth.rule, discarded_by=birth.discarded_by)
        met = (origin.source for origin in trace.records[call].fed_by if origin.source in culprits)
        first = min(met, key=position.__getitem__, default=None)
        culprits[call] = _rooted(culprit) if first is None else replace(culprit, origin=culprits[first].origin)
    return list(culprits.values())


def culprit_at(site: Site) -> Culprit:
    """Describe a failed call of which the trace has kept no more than its site."""
    frame = Frame(site.file, site.line, "", linecache.getline(site.file, site.line).strip())
    return _rooted(Culprit("forward", expression=expression_at(site), stack=(frame,), **asdict(site)))


def _rooted(culprit: Culprit) -> Culprit:
    return replace(culprit, origin=culprit.place)


def merged(groups: Iterable[Iterable[Culprit]]) -> tuple[Culprit, ...]:
    """One culprit for each input and each place in a module, keeping the order but with inputs first."""
    unique: dict[tuple[object, ...], Culprit] = {}
    for culprit in (culprit for group in groups for culprit in group):
        first = unique.setdefault(key := (culprit.place, culprit.expression, culprit.module), culprit)
        if first is not culprit and (culprit.dataset_indices or first.bad_column != culprit.bad_column):
            indices = tuple(dict.fromkeys(first.dataset_indices + culprit.dataset_indices))
            column = first.bad_column if first.bad_column == culprit.bad_column else None
            unique[key] = replace(first, dataset_indices=indices, bad_column=column)
    ordered = sorted(unique.values(), key=lambda culprit: culprit.phase != "input")[:MAX_CULPRITS]
    return (*ordered[:_ILLUSTRATED], *(replace(each, element_map=None) for each in ordered[_ILLUSTRATED:]))
