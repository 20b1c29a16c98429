"""One batch's forward and backward pass under a plan, traced or not."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradguard.diagnosis.culprits import Birth, by_call, merged, name_culprits
from gradguard.diagnosis.graph import Call, Graph, Tape, made_since
from gradguard.diagnosis.interception import Interceptor
from gradguard.diagnosis.invocation import Invocation
from gradguard.diagnosis.path import path_of
from gradguard.diagnosis.sites import call_site
from gradguard.diagnosis.survey import Survey
from gradguard.diagnosis.trace import Trace
from gradguard.incident import Culprit
from gradguard.ops import all_finite
from gradguard.repair import mask_products
from gradguard.repair.backward import Mender
from gradguard.repair.findings import Findings, explain
from gradguard.repair.mending import MendingPass
from gradguard.repair.planted import Planted, PlantedInfinities
from gradguard.repair.swaps import Plan
from gradguard.state.window import Runner, as_loss
from gradguard.tensors import floats_in
from gradguard.torch_private import BackwardCall

_FUSED_RECURRENCES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})


class Session:
    """Without a trace, only the plan's sites are looked at. An error in here is noted, and the pass goes on."""

    def __init__(self, plan: Plan, model: nn.Module, parameters: list[Tensor], trace: Trace | None = None) -> None:
        self.findings = Findings()
        self._plan, self._model, self._parameters, self._trace = plan, model, parameters, trace
        self._tape, self._planted, self._masks = Tape(), PlantedInfinities(), mask_products.MaskProducts()
        self._mender = Mender(plan, self._tape, self._planted.at, model, self.findings)
        self._interceptor = Interceptor(self)
        self._mended: dict[Call, Birth] = {}
        self._unmended: dict[Call, Birth] = {}
        self._untraced: list[Culprit] = []
        self._losses: list[Tensor] = []
        self._route: list[Node] = []

    def run(self, runner: Runner) -> Any:
        if self._trace:
            self._trace.outermost = sys._getframe()
        try:
            with self._interceptor.active():
                result = runner()
            if self._trace:
                self._conclude(self._trace, result)
            return result
        finally:
            # The interceptor and this session refer to each other, which must not keep the graph alive.
            for holder in (self._tape.calls, self._tape.bad_outputs, self._planted.at, self._losses, self._route):
                holder.clear()
            self._trace = None

    def wants(self, op: str) -> bool:
        return self._trace is not None or op in self._plan.ops

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, invocation = call_site(op), None
        if self._trace or site in self._plan.sites:
            with self._contained():
                invocation = Invocation(site, function, args, kwargs)
                planted_operands = self._planted.among_operands(invocation)
        if invocation is None or self.findings.errors:
            return function(*args, **kwargs)
        with _unfused() if op in _FUSED_RECURRENCES and invocation.bad_inputs else ExitStack():
            result = function(*args, **kwargs)
        with self._contained():
            self._record(invocation, planted_operands, result)
        return result

    def _record(self, invocation: Invocation, planted_operands: dict[int, Planted], result: Any) -> None:
        site, call = invocation.site, Call(invocation.site)
        unwanted = self._masks.let_through(invocation, result)
        if unwanted is not None and site in self._plan.mask_products:
            mask_products.remove(unwanted, result)
            if not self._interceptor.recomputing:
                self.findings.used |= Plan(mask_products=frozenset({site}))
                self.findings.note_share(site, unwanted)
                self._mended[call] = Birth(unwanted, "discarded", site)
        if self._interceptor.recomputing:
            return
        outputs = invocation.outputs(result)
        self._tape.add(call, outputs, made_since(invocation.first_node))
        self._planted.add(invocation, planted_operands, result)
        if self._trace:
            self._masks.note_computed_zeros(invocation, outputs)
            self._trace.add(call, invocation, outputs, mask_product=unwanted is not None)

    def backward(self, request: BackwardCall) -> Any:
        call = Call(call_site("autograd.grad"))
        if self._interceptor.recomputing or (call.under_checkpoint and not request.accumulate_grad):
            return request.run()  # a block must compute the same values each time it runs
        keeps_nodes = request.create_graph and not request.accumulate_grad and call.site in self._plan.sites
        graph = mending = survey = None
        with self._contained():
            needs_mending = not self.findings.errors and self._mender.is_needed(request)
            if needs_mending or keeps_nodes or self._trace:
                graph = Graph(request, self._parameters)
                survey = Survey(graph) if self._trace else None
                if needs_mending:
                    runs_once = self._interceptor.backward_runs_once
                    mending = self._mender.prepare(request, graph, runs_once, explain=survey is not None)
        with mending.hooked() if mending else ExitStack(), survey.watching() if survey else ExitStack():
            result = request.run()
        with self._contained():
            if mending:
                self._note_mends(mending)
            if graph and not request.accumulate_grad:
                self._tape.add(call, floats_in(result), lambda node: node not in graph.nodes)
            if survey and self._trace:
                self._note_survey(self._trace, survey, mending, request, call, result)
        return result

    def _note_mends(self, mending: MendingPass) -> None:
        if mending.error is not None:
            raise mending.error
        for node, mend in mending.mends.items():
            call = self._tape.calls[node]
            site = frozenset({call.site})
            watch = frozenset().union(*(cause.planted.sites for cause in mend.causes if cause.planted))
            self.findings.used |= Plan(site, site if mend.rule == "immaterial" else frozenset(), watch=watch)
            self.findings.note_share(call.site, mend.mask)
            if mend.rule == "planted":  # it absorbed a NaN that another call made
                self.findings.rules.setdefault(call.site, set()).add(mend.rule)
            elif self._trace and (call not in self._mended or mend.rule == "immaterial"):
                self._mended[call] = explain(mend, self._tape, self._trace)

    def _note_survey(
        self, trace: Trace, survey: Survey, mending: MendingPass | None, request: BackwardCall, call: Call, result: Any
    ) -> None:
        carriers, births = survey.carriers(), survey.births()
        named = by_call(self._tape, births)
        sites = frozenset(site for site in map(self._tape.site_of, carriers) if site)
        has_singular = mending is not None and not mending.singular.isdisjoint(births)
        self.findings.worth_trying |= Plan(sites, sites if has_singular else frozenset())
        if mending and any(mend.rule == "planted" for mend in mending.mends.values()):
            for born, birth in by_call(self._tape, survey.born).items():
                if born.site in self._plan.mend:
                    self._mended.setdefault(born, Birth(birth.mask, "planted"))
        if not request.accumulate_grad:
            trace.add_gradients(call, floats_in(result), named)
            self.findings.forward_took_a_bad_gradient |= bool(births)
            return
        self._losses += floats_in(request.roots)
        if named and not self._route:
            first = min(named, key=lambda born: trace.records[born].order)
            self._route = survey.route_from(next(node for node in births if self._tape.calls.get(node) is first))
        if all_finite(floats_in(request.roots)):  # after a non-finite loss, these are only its echoes
            self._unmended |= named
            self._untraced += [Culprit("backward", op=node.name()) for node in births if node not in self._tape.calls]

    def _conclude(self, trace: Trace, result: Any) -> None:
        losses = [trace.provenance_of(loss) for loss in (*self._losses, as_loss(result))]
        buffers = [trace.provenance_of(buffer) for buffer in trace.buffers_that_were_finite(self._model)]
        origins = [origin for each in losses + buffers for origin in each.nan | each.infinity]
        products = frozenset().union(*(loss.mask_products for loss in losses))
        self.findings.worth_trying |= Plan(mask_products=products)
        self.findings.unmended = list(merged([name_culprits(trace, self._unmended, origins), self._untraced]))
        at_loss = {origin for each in losses for origin in each.nan | each.infinity}
        self.findings.path = path_of(trace, self._tape, self._model, at_loss, self._route)
        self.findings.mended = name_culprits(trace, self._mended)
        for call, birth in self._mended.items():
            if birth.rule:
                self.findings.rules.setdefault(call.site, set()).add(birth.rule)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.findings.errors.append(error)


@contextmanager
def _unfused() -> Iterator[None]:
    """A fused recurrence keeps its NaNs in an opaque workspace, where no mend can reach them."""
    backends: list[Any] = [backend for backend in (torch.backends.mkldnn, torch.backends.cudnn) if backend.enabled]
    for backend in backends:
        backend.enabled = False
    try:
        yield
    finally:
        for backend in backends:
            backend.enabled = True
