"""Follow non-finite values through a forward pass, back to the inputs and ops they came from."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from gradguard.diagnosis.evidence import Evidence, Operands, gather
from gradguard.diagnosis.faults import fault_in_slope, fault_in_value
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import BadValue, Invocation, bad_values, is_pointwise
from gradguard.diagnosis.sites import CallStack, excerpt_at, expression_at
from gradguard.diagnosis.underflows import Underflow, Underflows
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Fault, Phase, Site
from gradguard.tensors import flattened, is_dense, is_dense_float, is_zero_one, non_finite

_NEVER_SINGULAR = frozenset({"add", "sub", "mul", "neg", "relu", "gelu", "clone"})
_MAPS = 16
"""After so many element maps, a call that only passes a NaN on gets none."""


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value came from: an input's path, or a call.

    `literal` is a value that the user wrote or stored. It is blamed only when nothing else is.
    `constant` is an infinity computed from data alone.
    """

    kind: Literal["input", "computed", "constant", "literal"]
    source: str | Call


@dataclass(frozen=True)
class Provenance:
    """The origins of a tensor's NaNs, and those of its infinities."""

    nan: frozenset[Origin] = frozenset()
    infinity: frozenset[Origin] = frozenset()
    mask_products: frozenset[Site] = frozenset()
    """Products with a 0/1 mask that let one of these NaNs through."""


@dataclass
class CallRecord:
    """What the trace knows of one call."""

    order: int
    context: CallStack
    fed_by: frozenset[Origin]
    """The origins of its non-finite operands and results."""
    has_bad_input: bool
    evidence: Evidence | None = None
    """Of its non-finite result, if it had one."""
    operands: Operands | None = None
    fault: Fault = ""
    dtype: torch.dtype | None = None


class ForwardTrace:
    """The calls of one forward pass, and the provenance of each non-finite tensor in it.

    Provenance is kept by memory, so that a view shares that of its base.
    """

    was_given_the_batch = True

    def __init__(self, model: nn.Module, inputs: list[tuple[str, Tensor]], microbatch: int) -> None:
        self.records: dict[Call, CallRecord] = {}
        self.outermost: FrameType | None = None
        """The frame at which a call's stack ends."""
        self._microbatch = microbatch
        self._maps_drawn = 0
        self._module_paths = {id(module): path for path, module in model.named_modules()}
        finite = {name: buffer for name, buffer in model.named_buffers() if all_finite(buffer)}
        self._finite_buffer_names = set(finite)
        self._finite_buffers = set(map(id, finite.values()))
        self._batch_size = next((len(tensor) for _, tensor in inputs if not tensor.is_nested and tensor.dim()), None)
        self._provenance: WeakKeyDictionary[UntypedStorage, Provenance] = WeakKeyDictionary()
        self._underflows = Underflows()
        self._emptiness: dict[Call, str] = {}
        """The calls that are means over nothing, each with a phrase that says why."""
        self.inputs: dict[str, tuple[BadValue, Evidence]] = {}
        """The batch's non-finite tensors, by their path in it."""
        for path, tensor in inputs:
            if not is_dense_float(tensor):
                continue
            for bad in bad_values([tensor]):
                self.inputs[path] = bad, gather(non_finite(tensor), None)
                origin = frozenset({Origin("input", path)})
                self._merge(tensor, Provenance(origin, origin))

    def buffers_that_were_finite(self, model: nn.Module) -> list[Tensor]:
        """The model's present buffers, of those that were finite when the trace began."""
        return [buffer for name, buffer in model.named_buffers() if name in self._finite_buffer_names]

    def met_bad_values(self, call: Call) -> bool:
        """Whether a call was given a non-finite value, or made one."""
        record = self.records[call]
        return record.has_bad_input or record.evidence is not None or bool(record.fed_by)

    def provenance_of(self, tensor: Tensor | None) -> Provenance:
        """The origins of the bad values that this tensor holds now. Other views of its memory may hold others."""
        if tensor is None or not is_dense_float(tensor) or all_finite(tensor):
            return Provenance()
        known = self._stored(tensor)
        return Provenance(
            known.nan if tensor.isnan().any() else frozenset(),
            known.infinity if tensor.isinf().any() else frozenset(),
            known.mask_products,
        )

    def overflowed(self, tensor: Tensor) -> bool:
        """Whether it holds an infinity that only the type's range made."""
        return any(map(self._is_an_overflow, self.provenance_of(tensor).infinity))

    def underflowed(self, tensor: Tensor) -> bool:
        """Whether it holds the infinite logarithm of a number that was only too small."""
        return any(self._fault_of(origin) == "underflow" for origin in self.provenance_of(tensor).infinity)

    def is_only_masked(self, tensor: Tensor) -> bool:
        """Whether this pass has written all its infinities, as by `masked_fill`. A stored one may be data."""
        origins = self.provenance_of(tensor).infinity
        writes = [origin.source for origin in origins if origin.kind == "literal" and isinstance(origin.source, Call)]
        if not origins or len(writes) != len(origins):
            return False
        return not any(self.records[call].has_bad_input for call in writes)

    def holds_an_overflow(self, tensor: Tensor) -> bool:
        """Whether it holds an overflow: as an infinity, or as the NaN that one has led to."""
        known = self.provenance_of(tensor)
        return any(map(self._is_an_overflow, known.infinity | known.nan))

    def lost_a_number(self, tensor: Tensor) -> bool:
        """Whether it holds a NaN that a rule would give a value: under a zero mask, over nothing, or by overflow."""
        known = self.provenance_of(tensor)
        if known.mask_products:
            return True
        return any(origin.source in self._emptiness or self._is_an_overflow(origin) for origin in known.nan)

    def made_a_nan_in(self, tensor: Tensor) -> bool:
        """Whether it holds a NaN that is no gap in the data. That of `sqrt(-1e-7)` stands for a number."""
        return any(origin.kind == "computed" for origin in self.provenance_of(tensor).nan)

    def _is_an_overflow(self, origin: Origin) -> bool:
        return self._fault_of(origin) == "overflow"

    def _fault_of(self, origin: Origin) -> str | None:
        record = self.records.get(origin.source) if isinstance(origin.source, Call) else None
        return None if record is None else record.fault

    def add(self, call: Call, invocation: Invocation, outputs: list[Tensor], mask_product: bool) -> None:
        """Record a call that has just run. `mask_product` says that it multiplied a NaN by the zero of a mask."""
        record = self._open(call, invocation.bad_inputs)
        underflows = self._blame_underflows(invocation, outputs)
        record.fed_by |= underflows
        record.dtype = outputs[0].dtype if outputs else None

        read = {tensor.untyped_storage() for tensor in invocation.inputs} if invocation.target is None else set()
        buffers = self._sound_buffers_among(invocation)  # batch norm writes its statistics without returning them
        for bad in bad_values(outputs + buffers):
            if record.evidence is None:
                self._note_bad_result(record, invocation, bad.tensor)
            is_view = bad.tensor.untyped_storage() in read and not any(bad.tensor is buffer for buffer in buffers)
            if not is_view:
                provenance = self._derive(call, invocation, bad, mask_product, underflows)
                self._provenance[bad.tensor.untyped_storage()] = provenance
                record.fed_by |= provenance.nan | provenance.infinity

        def underflow(mask: Tensor) -> Underflow:
            evidence = gather(mask, self._batch_size, Operands(invocation), draw=False)
            return Underflow(call.site, record.context, evidence, outputs[0].dtype)

        self._underflows.add(invocation, outputs, underflow)
        op = call.site.op
        if op.endswith(".apply") or (is_pointwise(op) and op.rstrip("_") not in _NEVER_SINGULAR):
            record.operands = Operands(invocation)  # for a slope that is singular where the value is not

    def _sound_buffers_among(self, invocation: Invocation) -> list[Tensor]:
        """The call's operands that are buffers, and were finite both when the trace began and before the call."""
        was_bad = {id(bad.tensor) for bad in invocation.bad_inputs}
        buffers = [tensor for tensor in invocation.inputs if id(tensor) in self._finite_buffers]
        return [buffer for buffer in buffers if id(buffer) not in was_bad]

    def _note_bad_result(self, record: CallRecord, invocation: Invocation, result: Tensor) -> None:
        # A NaN that is only passed on is rarely a culprit, and can pass through thousands of ops.
        draw = self._maps_drawn < _MAPS or not any(bad.has_nan for bad in invocation.bad_inputs)
        if draw:
            self._maps_drawn += 1
        record.evidence = gather(non_finite(result), self._batch_size, Operands(invocation), draw)
        record.fault = fault_in_value(invocation, result)

    def note_emptiness(self, call: Call, invocation: Invocation, phrase: str) -> None:
        """Mark a call as a mean over nothing. Call before `add`. In `total * (1 / count)` both ops are the mean."""
        poles = (origin.source for bad in invocation.bad_inputs for origin in self._stored(bad.tensor).infinity)
        parts = [pole for pole in poles if isinstance(pole, Call)] if "mul" in call.site.op else []
        self._emptiness |= dict.fromkeys([call, *parts], phrase)

    def add_gradients(self, call: Call, results: list[Tensor], births: Iterable[Call]) -> None:
        """Record an `autograd.grad` inside the forward pass, whose bad results come from these births."""
        origins = frozenset(Origin("computed", birth) for birth in births)
        self._open(call, []).fed_by = origins
        for bad in bad_values(results):
            self._merge(bad.tensor, Provenance(origins, origins))

    def culprit(self, source: str | Call, gradient_mask: Tensor | None = None) -> Culprit:
        """Describe an input or a call. `gradient_mask` sets the bad elements of a gradient that was born in it."""
        if isinstance(source, str):
            return Culprit("input", input=source, microbatch=self._microbatch, **vars(self.inputs[source][1]))
        record = self.records[source]
        site = source.site
        is_an_origin = any(origin.source is source and origin.kind != "literal" for origin in record.fed_by)
        was_born_here = record.evidence and is_an_origin
        phase: Phase = "forward" if was_born_here or (record.evidence and gradient_mask is None) else "backward"
        evidence = record.evidence or gather(gradient_mask, self._batch_size, record.operands)
        fault = record.fault if record.evidence or record.has_bad_input else fault_in_slope(site.op)
        is_narrow = record.dtype is not None and fault in ("overflow", "underflow")
        return Culprit(
            phase,
            op=site.op,
            file=site.file,
            line=site.line,
            end_line=site.end_line,
            column=site.column,
            end_column=site.end_column,
            expression=expression_at(site),
            excerpt=excerpt_at(site),
            module=record.context.module,
            stack=record.context.stack(),
            microbatch=self._microbatch,
            fault=fault,
            dtype=str(record.dtype).removeprefix("torch.") if is_narrow else "",
            emptiness=self._emptiness.get(source, ""),
            **vars(evidence),
        )

    def _blame_underflows(self, invocation: Invocation, outputs: list[Tensor]) -> frozenset[Origin]:
        """If this is a logarithm of values that underflowed, the ops in which they did. They are listed after it."""
        needs_grad = any(output.requires_grad for output in outputs)
        kind: Literal["computed", "constant"] = "computed" if needs_grad else "constant"
        origins = set()
        for underflow in self._underflows.under_a_logarithm(invocation):
            call = Call(underflow.site)
            self.records[call] = CallRecord(
                order=len(self.records),
                context=underflow.context,
                fed_by=frozenset(),
                has_bad_input=False,
                evidence=underflow.evidence,
                fault="underflow",
                dtype=underflow.dtype,
            )
            origins.add(Origin(kind, call))
        return frozenset(origins)

    def _open(self, call: Call, bad_inputs: list[BadValue]) -> CallRecord:
        """Begin a call's record, with the origins of its bad operands."""
        nans = (self._stored(bad.tensor).nan for bad in bad_inputs if bad.has_nan)
        infinities = (self._stored(bad.tensor).infinity for bad in bad_inputs if bad.has_infinity)
        fed_by = frozenset[Origin]().union(*nans, *infinities)
        context = CallStack(self.outermost, self._module_paths)
        record = self.records[call] = CallRecord(len(self.records), context, fed_by, bool(bad_inputs))
        return record

    def _stored(self, tensor: Tensor) -> Provenance:
        return self._provenance.get(tensor.untyped_storage(), Provenance())

    def _merge(self, tensor: Tensor, new: Provenance) -> None:
        old = self._stored(tensor)
        self._provenance[tensor.untyped_storage()] = Provenance(old.nan | new.nan, old.infinity | new.infinity)

    def _derive(
        self, call: Call, invocation: Invocation, output: BadValue, mask_product: bool, underflows: frozenset[Origin]
    ) -> Provenance:
        """The provenance of a bad result: that of the operands, or else this call itself."""
        literal = frozenset({Origin("literal", call)})
        nan: frozenset[Origin] = frozenset()
        infinity: frozenset[Origin] = frozenset()
        products = frozenset([call.site] if mask_product else [])
        for bad in invocation.bad_inputs:
            known = self._stored(bad.tensor)
            products |= known.mask_products
            if bad.has_nan:
                nan |= known.nan or literal
            if bad.has_infinity:
                infinity |= known.infinity or literal
        for value in invocation.bad_literals:
            if math.isnan(value):
                nan |= literal
            else:
                infinity |= literal

        # What no operand explains was made here.
        if output.has_nan and not nan:
            nan = infinity | {Origin("computed", call)}
        if output.has_nan and call in self._emptiness:
            nan |= {Origin("computed", call)}  # even if it was given NaNs, as `nanmean` is
        if output.has_infinity and not infinity:
            if output.tensor.requires_grad:
                infinity = frozenset({Origin("computed", call)})
            elif not underflows and _writes_a_mask(invocation, output.tensor):
                infinity = literal
            else:
                infinity = frozenset({Origin("constant", call)})
        return Provenance(nan if output.has_nan else frozenset(), infinity | underflows, products)


def _writes_a_mask(invocation: Invocation, result: Tensor) -> bool:
    """Whether a call's infinities are meant as a mask.

    `mask.log()` is one more way to write -inf. `1 / counts` is a pole, even if no count is above one.
    """
    operands = [value for value in flattened((invocation.args, invocation.kwargs)) if is_dense(value)]
    return not operands or (all(map(is_zero_one, operands)) and not (result == math.inf).any())
