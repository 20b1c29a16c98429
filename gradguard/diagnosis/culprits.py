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
"""How many culprits keep their element map."""


@dataclass(frozen=True)
class Birth:
    """A call whose backward made a non-finite gradient, and what was done about it."""

    mask: Tensor | None = None
    rule: str | None = None
    discarded_by: Site | None = None
    excuses_constants: bool = False
    """Whether infinities computed from data alone are as harmless here as written ones."""


def by_call(node_index: NodeIndex, masks: Mapping[Node, Tensor | None]) -> dict[Call, Birth]:
    """Turn the nodes at which bad gradients were born into births, by the call that made each node."""
    return {node_index.calls[node]: Birth(mask) for node, mask in masks.items() if node in node_index.calls}


def name_culprits(trace: ForwardTrace, births: Mapping[Call, Birth], origins: Iterable[Origin] = ()) -> list[Culprit]:
    """The culprits of a pass: the births, and the origins of the non-finite values that they met or that are given."""
    sources = _sources_to_blame(trace, births, origins)
    inputs = [path for path in trace.inputs if path in sources]
    # An input with NaN comes before one with infinities, which may be just a mask.
    inputs.sort(key=lambda path: not trace.inputs[path][0].has_nan)
    calls = [source for source in sources if isinstance(source, Call)]
    calls.sort(key=lambda call: trace.records[call].order)
    position = {source: index for index, source in enumerate([*inputs, *calls])}

    culprits: dict[str | Call, Culprit] = {path: _rooted(trace.culprit(path)) for path in inputs}
    for call in calls[:MAX_CULPRITS]:
        birth = births.get(call, Birth())
        culprit = replace(trace.culprit(call, birth.mask), rule=birth.rule, discarded_by=birth.discarded_by)
        # A call that earlier culprits have fed shares the origin of the first of them.
        met = (origin.source for origin in trace.records[call].fed_by if origin.source in culprits)
        first = min(met, key=position.__getitem__, default=None)
        culprits[call] = _rooted(culprit) if first is None else replace(culprit, origin=culprits[first].origin)
    return list(culprits.values())


def _sources_to_blame(trace: ForwardTrace, births: Mapping[Call, Birth], origins: Iterable[Origin]) -> set[str | Call]:
    """The inputs and calls to name. Values that the user wrote are excused, unless nothing else is left."""
    found = set(origins).union(*(trace.records[call].fed_by for call in births))
    excuses_constants = any(birth.excuses_constants for birth in births.values())
    excused = ("literal", "constant") if excuses_constants else ("literal",)
    sources = {origin.source for origin in found if origin.kind not in excused} | set(births)
    return sources or {origin.source for origin in found}


def culprit_at(site: Site) -> Culprit:
    """Describe a failed call of which the trace has kept no more than its site."""
    frame = Frame(site.file, site.line, "", linecache.getline(site.file, site.line).strip())
    return _rooted(Culprit("forward", expression=expression_at(site), stack=(frame,), **asdict(site)))


def _rooted(culprit: Culprit) -> Culprit:
    """The same culprit, as its own origin."""
    return replace(culprit, origin=culprit.place)


def merged(groups: Iterable[Iterable[Culprit]]) -> tuple[Culprit, ...]:
    """One culprit for each input and each place in a module, keeping the order but with inputs first."""
    unique: dict[tuple[object, ...], Culprit] = {}
    for culprit in (culprit for group in groups for culprit in group):
        key = culprit.place, culprit.expression, culprit.module
        first = unique.setdefault(key, culprit)
        if first is not culprit and (culprit.dataset_indices or first.bad_column != culprit.bad_column):
            indices = tuple(dict.fromkeys(first.dataset_indices + culprit.dataset_indices))
            column = first.bad_column if first.bad_column == culprit.bad_column else None
            unique[key] = replace(first, dataset_indices=indices, bad_column=column)
    ordered = sorted(unique.values(), key=lambda culprit: culprit.phase != "input")[:MAX_CULPRITS]
    return (*ordered[:_ILLUSTRATED], *(replace(culprit, element_map=None) for culprit in ordered[_ILLUSTRATED:]))
