"""Turn what a traced pass has seen into its report: the culprits, their path, and the sites to swap."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradguard._torch import BackwardCall
from gradguard.diagnosis.backward_trace import BackwardTrace
from gradguard.diagnosis.culprits import Birth, by_call, merged, name_culprits
from gradguard.diagnosis.forward_trace import ForwardTrace
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.path import path_of
from gradguard.diagnosis.reentrant import HIDES_ITS_BLOCK, is_a_shut_block
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Site
from gradguard.repair.attribution import note_absorbed
from gradguard.repair.context import Pass
from gradguard.repair.mending.mending_pass import MendingPass
from gradguard.repair.mending.selection import is_smooth
from gradguard.state.step_record import Loss
from gradguard.tensors import floats_in


class Conclusion:
    """Collects the faults of each traced backward pass, and names the culprits once the whole pass is over."""

    def __init__(self, run: Pass) -> None:
        self._run = run
        self.losses: list[Tensor] = []
        """The roots of each call of `backward`."""
        self.unmended: dict[Call, Birth] = {}
        """The calls at which a non-finite gradient began, though the loss was finite."""
        self._untraced: list[Culprit] = []
        """The same, for nodes that no traced call has made."""
        self.route: list[Node] = []
        """One path of non-finite gradients, from the earliest faulty call to a leaf."""

    def add_backward(
        self,
        trace: ForwardTrace,
        backward_trace: BackwardTrace,
        mending: MendingPass | None,
        request: BackwardCall,
        call: Call,
        result: Any,
    ) -> None:
        """Take in a backward pass that has just run as `call`, and has returned `result`."""
        report = self._run.report
        node_index = self._run.node_index
        carriers = backward_trace.carriers()
        births = backward_trace.births()
        faulty_calls = by_call(node_index, births)

        report.carriers |= self._sites_to_swap(trace, backward_trace, carriers, births)
        if any(map(is_a_shut_block, births)):
            report.refusals.append(HIDES_ITS_BLOCK)
        if mending:
            report.met_a_singular_slope |= not mending.singular.isdisjoint(births)
            if lost_discard := mending.lost_discards.reason(births):
                report.refusals.append(lost_discard)
            note_absorbed(self._run, mending, backward_trace)

        if not request.accumulate_grad:  # the results of `autograd.grad` are values of the forward pass
            trace.add_gradients(call, floats_in(result), faulty_calls)
            report.forward_took_a_bad_gradient |= bool(births)
            return

        self.losses += floats_in(request.roots)
        if faulty_calls and not self.route:
            earliest = min(faulty_calls, key=lambda faulty: trace.records[faulty].order)
            start = next(node for node in births if node_index.calls.get(node) is earliest)
            self.route = backward_trace.route_from(start)
        if all_finite(floats_in(request.roots)):  # after a non-finite loss, these are only its echoes
            self.unmended |= faulty_calls
            self._untraced += [Culprit("backward", op=node.name()) for node in births if node not in node_index.calls]

    def _sites_to_swap(
        self, trace: ForwardTrace, backward_trace: BackwardTrace, carriers: set[Node], births: dict[Node, Tensor | None]
    ) -> set[Site]:
        """The sites of those carriers that made a non-finite gradient, or that might once the others are mended."""
        sites = set()
        for node in carriers:
            call = self._run.node_index.calls.get(node)
            if call is None:
                continue
            made_one = node in backward_trace.born or node in births
            is_suspect = made_one or not is_smooth(node) or trace.met_bad_values(call)
            if is_suspect and not is_a_shut_block(node):
                sites.add(call.site)
        return sites

    def draw(self, trace: ForwardTrace, results: list[Loss]) -> None:
        """Fill in the report. `results` are the losses, or else the values for which the pass raised."""
        run = self._run
        report = run.report
        model = run.context.model
        losses = [trace.provenance_of(loss) for loss in results]
        buffers = [trace.provenance_of(buffer) for buffer in trace.buffers_that_were_finite(model)]

        origins = [origin for value in losses + buffers for origin in value.nan | value.infinity]
        report.mask_products = frozenset().union(*(loss.mask_products for loss in losses))
        report.unmended = list(merged([name_culprits(trace, self.unmended, origins), self._untraced]))

        origins_at_loss = {origin for loss in losses for origin in loss.nan | loss.infinity}
        report.path = path_of(trace, run.node_index, model, origins_at_loss, self.route)
        report.is_compiled = any(record.context.is_compiled for record in trace.records.values())

        report.mended = name_culprits(trace, run.mended)
        for call, birth in run.mended.items():
            if birth.rule:
                report.rules[call.site].add(birth.rule)
