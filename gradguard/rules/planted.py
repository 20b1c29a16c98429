"""The rule Planted: an infinity that the user put there does not move with the parameters.

Only what was written counts: in the batch, a buffer or an attribute, as a literal, or as the logarithm of a 0/1 mask.
One that the step computes from finite numbers stands for a finite value that was lost, even if no parameter feeds it.

The proof goes call by call through the forward pass. A call with a planted operand is run again with that operand made
finite, and each infinity of its result that then goes away is planted too. Those elements are noted in `Pass.inert`,
where the mending of the backward pass finds them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from gradguard import _torch
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard, Invocation, runs_the_users_code
from gradguard.diagnosis.sites import call_site
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Site
from gradguard.repair.context import Pass
from gradguard.repair.factors import Factors
from gradguard.repair.mending.mending_pass import Unmoved
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Hooks, Rule
from gradguard.repair.shadows import Shadow
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import floats_in, is_dense_float, mapped

_WATCH = Use("watch", is_swap=False, looks_back=False)
"""A call that the infinities come through."""
_FROM_A_CONSTANT = Use("watch_constants", is_swap=False, hears_all=True)
"""A call that takes them from a constant. Only a pass that has heard every call knows that none computed them."""
_LOGARITHMS = frozenset({"log", "log2", "log10"})


class Planted(Rule):
    """Gives the sites that are mended anyway one more kind of dead element, and so proposes none of its own."""

    name = "planted"
    fidelity = "exact"
    uses = (_WATCH, _FROM_A_CONSTANT)

    def apply(self, run: Pass) -> Hooks | None:
        return _Infinities(run)

    def explain(self) -> str:
        return "the bad elements are infinities from the batch, a buffer or a literal, so no parameter moves them"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        return "apply the mask after this op, or mask with a large finite value such as `torch.finfo(dtype).min`"


@dataclass(frozen=True)
class _PlantedMemory:
    """Which elements of one storage are planted infinities."""

    shadow: Shadow
    version: int
    """The tensor's at the time. After an edit that was not seen, the shadow proves nothing."""
    watched: Plan
    """The calls that a later pass must watch to prove the same."""


class _Unwritten(WeakSet[UntypedStorage]):
    """Memory in which a call may have made an infinity out of finite numbers."""


class _Infinities(Hooks):
    """Tells planted infinities from overflows and poles: `exp(log(x))` passes through -inf at 0, and has slope 1."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._planted: WeakKeyDictionary[UntypedStorage, _PlantedMemory] = WeakKeyDictionary()
        self._unwritten = run.lasting(_Unwritten)

    # Constants, which have no graph: find the memory whose infinities were computed, and so are not planted.

    def overhear(self, heard: Heard) -> Callable[[Any], None] | None:
        if self.run.interceptor.recomputing or self._is_logarithm_of_a_mask(heard):
            return None
        edit = None
        if is_dense_float(heard.target) and not any(tensor.requires_grad for tensor in heard.tensors):
            edit = _invocation_of(heard)  # which keeps what is about to be overwritten
        return partial(self._note_results, heard, edit)

    def _is_logarithm_of_a_mask(self, heard: Heard) -> bool:
        return heard.op.rstrip("_") in _LOGARITHMS and self.run.lasting(Factors).is_mask(heard.tensors[0])

    def _note_results(self, heard: Heard, edit: Invocation | None, result: Any) -> None:
        """Mark a call's results as unwritten, unless they are constants that hold no infinity but written ones."""
        outputs = floats_in(heard.outputs(result))
        if heard.target is None:  # a view holds what its base does
            read = [tensor.untyped_storage() for tensor in floats_in(heard.tensors)]
            if all(output.untyped_storage() in read for output in outputs):
                return
        if any(output.requires_grad for output in outputs) or not self._are_written(heard, edit, outputs):
            self._unwritten.update(output.untyped_storage() for output in outputs)

    def _are_written(self, heard: Heard, edit: Invocation | None, outputs: list[Tensor]) -> bool:
        """Whether all infinities in a call's constant results come from literals, masks or other such constants."""
        if all_finite(outputs) or not any(output.isinf().any() for output in outputs):
            return True
        if not heard.tensors:  # such as `full`, or a batch being loaded
            return True
        if heard.target is not None and edit is None:
            return False
        invocation = edit or _invocation_of(heard)
        operands = self._planted_operands(invocation)
        if not (operands or invocation.bad_literals):
            return False
        rerun = _rerun_finite(invocation, operands)
        if rerun is None:
            return False
        return all((tamed.isfinite() | ~output.isinf()).all() for output, tamed in zip(outputs, rerun, strict=True))

    # Values with a graph: follow the planted infinities from each call's operands to its results.

    def before_call(self, invocation: Invocation) -> None:
        """Find the planted operands now, since the call may overwrite one."""
        self._operands = self._planted_operands(invocation)

    def _planted_operands(self, invocation: Invocation) -> dict[int, Unmoved]:
        """The planted infinities in a call's operands, by each operand's `id`."""
        infinite = (bad.tensor for bad in invocation.bad_inputs if bad.has_infinity)
        return {id(tensor): planted for tensor in infinite if (planted := self._planted_in(tensor, invocation.site))}

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        """Note the result's planted infinities: those that go away when the planted operands are made finite."""
        operands = self._operands
        target = invocation.target
        if not (operands or invocation.bad_literals) or self.run.interceptor.recomputing:
            return
        outputs = floats_in(result if target is None else target)
        if not any(output.requires_grad for output in outputs) or all_finite(invocation.outputs(result)):
            return
        if (rerun := _rerun_finite(invocation, operands)) is None:
            return

        watched = Plan.of(_WATCH, [invocation.site])
        for planted in operands.values():
            watched |= planted.needs
        read = {tensor.untyped_storage() for tensor in invocation.inputs}
        for output, tamed in zip(outputs, rerun, strict=True):
            mask = output.isinf() & tamed.isfinite()
            if target is None and output.untyped_storage() in read:  # a view, which its base's shadow covers
                self._note(output, mask, watched)
                continue
            whole = output if target is None else _torch.base_of(target)
            shadow = Shadow(whole, False)
            if id(whole) in operands:  # an edit in place may cover only a part of it
                shadow.write(whole, operands[id(whole)].mask)
            shadow.write(output, mask)
            self._planted[whole.untyped_storage()] = _PlantedMemory(shadow, _torch.version(whole), watched)
            self._note(whole, shadow.read(whole), watched)

    def _note(self, tensor: Tensor, mask: Tensor, watched: Plan) -> None:
        """Tell the backward pass that no parameter moves these elements."""
        if tensor.grad_fn is not None and mask.any():
            self.run.inert[tensor.grad_fn, tensor.output_nr] = Unmoved(mask, Planted.name, watched)

    def _planted_in(self, tensor: Tensor, site: Site) -> Unmoved | None:
        """The planted infinities in an operand of the call at `site`. None if nothing is known of it."""
        if self.run.hears_all and not tensor.requires_grad and tensor.untyped_storage() not in self._unwritten:
            return Unmoved(tensor.isinf(), Planted.name, Plan.of(_FROM_A_CONSTANT, [site]))
        known = self._planted.get(tensor.untyped_storage())
        if known is None or known.version != _torch.version(tensor) or not known.shadow.fits(tensor):
            return None
        return Unmoved(known.shadow.read(tensor) & tensor.isinf(), Planted.name, known.watched)


def _invocation_of(heard: Heard) -> Invocation:
    return Invocation(call_site(heard.op), heard.function, heard.args, heard.kwargs)


@torch.no_grad()
def _rerun_finite(invocation: Invocation, operands: dict[int, Unmoved]) -> list[Tensor] | None:
    """Run a call again on copies, with 1 or -1 in place of each planted infinity, and return its results.

    None if that would leave a mark, or fails.

    """
    if runs_the_users_code(invocation.site.op) or invocation.kwargs.get("generator") is not None:
        return None

    def tame(value: Any) -> Any:
        if isinstance(value, float) and math.isinf(value):
            return math.copysign(1.0, value)
        if not isinstance(value, Tensor):
            return value
        is_target = value is invocation.target_before
        planted = operands.get(id(invocation.target if is_target else value))
        tamed = value.clone() if planted is None else torch.where(planted.mask, value.real.sign(), value)
        if is_target:
            edited.append(tamed)
        return tamed

    edited: list[Tensor] = []
    streams = RandomStreams({tensor.device for tensor in invocation.inputs if not tensor.is_cpu}, ())
    args, kwargs = mapped(tame, (invocation.args, invocation.kwargs))
    if invocation.site.op.endswith(".apply"):  # one of torch's own, which would register its hooks again
        return floats_in(args)
    try:
        with _torch.collectives_refused():
            result = invocation.function(*args, **kwargs)
    except RuntimeError:  # a matrix of signs is often singular
        return None
    finally:
        streams.restore()
    return edited[:1] or floats_in(result)
