"""Follow dead elements through one node's backward formula, and keep them zero where the node is swapped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.ops import all_finite
from gradguard.repair.mending.footprints import TamedFormula, footprint_of, may_be_flat
from gradguard.repair.mending.kernels import Kernel, Live
from gradguard.repair.mending.selection import Selection
from gradguard.repair.shadows import Shadow
from gradguard.tensors import Noise, all_set, floats_in, is_dense_float, is_zero_one, zero_unless_

_ALIASING = frozenset({"_unsafe_view", "_reshape_alias", "detach", "alias"})


class NodeTracker(_torch.TorchDispatchMode):
    """Sees the formula's kernels one by one, before broadcast dimensions are summed.

    A result that depends on dead cotangents alone is zero, whatever the coefficients are. When mending, that zero
    replaces the NaN of `0 * inf`. No finite element is ever changed. Make it in one of the node's hooks.
    """

    def __init__(self, selection: Selection, noise: Noise, mend_elements: bool, mend_sums: bool) -> None:
        """Track the node that is running.

        Args:
            mend_elements: Whether to put zero in dead elements that are not finite.
            mend_sums: Whether also to redo sums that a dead term has spoiled.
        """
        super().__init__()
        self._selection = selection
        self._noise = noise
        self.is_swapped = mend_elements
        self._mend_sums = mend_sums
        # By storage address, with a tensor that keeps the address from being reused. No shadow means all live.
        self._cotangents: dict[int, tuple[Tensor, Shadow | None]] = {}
        self._lost_track = False
        node = _torch.running_node()
        self._footprint = footprint_of(node)
        self._may_be_flat = may_be_flat(node)
        self._arrived: Live = None
        """The live elements of the node's own cotangent; of the last that had dead ones, if there are several."""
        self._tamed: TamedFormula | None = None
        self.selected = selection in (Selection.CHOOSES, Selection.READS_PART)
        """Whether the node may have made elements dead itself."""
        self.took_a_float_mask = False
        self.mended: Tensor | None = None
        """The elements that the first mended kernel had spoiled."""

    def track(self, cotangent: Tensor, live: Live) -> None:
        """Follow one of the node's own cotangents. A partly dead one must have a storage of its own."""
        if live is not None:
            self._arrived = live.expand_as(cotangent)
            if self._footprint and self.is_swapped:
                self._tamed = TamedFormula(self._footprint(self._arrived), cotangent)
        self._follow(cotangent, live)

    def _follow(self, cotangent: Tensor, live: Live) -> None:
        if not cotangent.numel():
            return
        shadow = None
        if live is not None:
            shadow = Shadow(cotangent, True)
            shadow.write(cotangent, live)
        self._cotangents[_address(cotangent)] = cotangent, shadow

    def gave_up_on(self, gradient: Tensor) -> bool:
        """Whether dead elements arrived, and this gradient counts as live only because they could not be followed."""
        if self._arrived is None or not gradient.numel():
            return False
        if self._lost_track or not is_dense_float(gradient):
            return True
        return _address(gradient) not in self._cotangents and self.live_in(gradient) is None

    def live_in(self, gradient: Tensor) -> Live:
        """The live elements of a tensor that the formula has made. When in doubt, all of them."""
        if self._lost_track or not is_dense_float(gradient) or not gradient.numel():
            return None
        if self._footprint:
            return None if self._arrived is None else self._footprint(self._arrived)
        if _address(gradient) not in self._cotangents:
            if self._may_be_flat and self._arrived is not None:
                return self._arrived.sum_to_size(gradient.shape) > 0
            # What an assignment overwrote gets fresh zeros.
            return gradient != 0 if self._selection is Selection.CHOOSES else None
        shadow = self._cotangents[_address(gradient)][1]
        return shadow.read(gradient) if shadow and shadow.fits(gradient) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._tamed:  # what is live is known from the footprint, so no kernel need be followed
            returned = self._tamed.run(op, args, kwargs or {})
            self.mended = self._tamed.tamed
            return returned

        try:
            kernel = self._as_kernel(op, args, kwargs or {})
            if kernel is not None:
                reach, factor = self._reach(kernel)
                self._adopt(kernel.written)
        except Exception:  # a kernel may refuse the stand-in operands
            self._lost_track = True
            return op(*args, **(kwargs or {}))

        if kernel is None:
            returned = op(*args, **(kwargs or {}))
            if self._selection is Selection.READS_PART and op is torch.ops.aten.new_zeros.default:
                self._follow(returned, returned != 0)  # all dead, until a cotangent is written into it
            return returned
        returned = op(*args, **kernel.kwargs)
        try:
            self._settle(kernel, kernel.results_of(returned), reach, factor)
        except Exception:
            self._lost_track = True
        return returned

    def _as_kernel(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Kernel | None:
        """The call as a kernel to follow. None if it computes no cotangent, or if none is being followed."""
        if self._lost_track or self._footprint or op.is_view or torch.Tag.inplace_view in op.tags:
            return None
        name = op.overloadpacket.__name__
        if name in _ALIASING or name.endswith("_like") or name.startswith("new_"):
            return None
        operands = floats_in((args, kwargs))
        tracked = [operand for operand in operands if operand.numel() and _address(operand) in self._cotangents]
        if not tracked:
            return None
        cotangents = {id(cotangent): self.live_in(cotangent) for cotangent in tracked}
        return Kernel(op, args, kwargs, cotangents, self._noise)

    def _reach(self, kernel: Kernel) -> tuple[list[Live] | None, Tensor | None]:
        """The live results (None: all of each), and the mask that the kernel multiplies by, if it does."""
        lives = list(kernel.cotangents.values())
        operands = [argument for argument in kernel.args if id(argument) not in kernel.cotangents]

        # The commonest kernels only scale or copy one cotangent, and need no trial run.
        scales = len(lives) == 1 and len(operands) == len(kernel.args) - 1 and "out" not in kernel.kwargs
        if scales and kernel.name == "mul":
            return lives, self._as_mask(operands[0])
        if scales and kernel.name in ("div", "neg", "clone", "_to_copy") and id(kernel.args[0]) in kernel.cotangents:
            return lives, None
        if scales and kernel.name == "where" and self._selection is Selection.CHOOSES and _is_zero(operands[-1]):
            condition = kernel.args[0]
            return lives, condition if id(kernel.args[1]) in kernel.cotangents else ~condition

        if not kernel.is_repeatable:
            return None, None
        if self._selection is Selection.CHOOSES:
            return kernel.reach_by_choice(), None
        if self._selection is not Selection.READS_PART and all(live is None for live in lives):
            return None, None
        return kernel.reach_by_structure(), None

    def _as_mask(self, factor: Any) -> Tensor | None:
        """The elements that a product with this factor keeps, if it counts as a mask for this node."""
        if self._selection is Selection.NONE:
            return None
        is_float_tensor = isinstance(factor, Tensor) and factor.is_floating_point()
        factor = torch.as_tensor(factor)
        if self._selection not in (Selection.MAY_MASK, Selection.MAY_MASK_BY_TYPE):
            return factor if factor.dtype is torch.bool else None
        if (is_float_tensor and self._selection is Selection.MAY_MASK_BY_TYPE) or not is_zero_one(factor):
            return None
        self.took_a_float_mask |= is_float_tensor and not factor.all()
        return factor != 0

    def _adopt(self, written: list[Tensor]) -> None:
        """Give a shadow to each buffer that a cotangent is about to be written into."""
        for tensor in floats_in(written):
            known = self._cotangents.get(_address(tensor))
            if known is None and self._selection is Selection.CHOOSES:
                self._cotangents[_address(tensor)] = tensor, Shadow.of_nonzeros(tensor)
            elif known is None or known[1] is None or not known[1].fits(tensor):
                self._cotangents[_address(tensor)] = tensor, Shadow(tensor, True)

    def _settle(self, kernel: Kernel, results: list[Any], reach: list[Live] | None, mask: Tensor | None) -> None:
        """After a kernel has run: mend its results if the node is swapped, and note their live elements."""
        lives = reach or [None] * len(results)
        if self.is_swapped and not all_finite(floats_in(results)):
            self._mend(kernel, results, lives)
        for result, live in zip(results, lives, strict=True):
            if not is_dense_float(result) or not result.numel():
                continue
            if mask is not None:  # after mending: a mask does not excuse a live NaN that arrives at it
                self.selected = True
                live = mask.to(result.device) if live is None else live & mask
            if not kernel.written:
                self._follow(result, None if live is None or all_set(live) else live)
            elif shadow := self._cotangents[_address(result)][1]:
                shadow.write(result, True if live is None else live)

    def _mend(self, kernel: Kernel, results: list[Any], lives: list[Live]) -> None:
        """Take what dead cotangents have made non-finite out of a kernel's results, in place."""
        spoiled = [~result.isfinite() if is_dense_float(result) else None for result in results]
        for result, bad, live in zip(results, spoiled, lives, strict=True):
            if bad is not None and live is not None:
                zero_unless_(result, live | ~bad)

        # A live element may still be a sum with a dead term.
        has_dead = any(live is not None for live in kernel.cotangents.values())
        if self._mend_sums and has_dead and kernel.is_repeatable and not kernel.is_pointwise and not kernel.written:
            for result, redone in zip(results, kernel.without_dead_terms(results), strict=True):
                if redone is not result:
                    result.copy_(redone)

        for result, bad in zip(results, spoiled, strict=True):
            if self.mended is None and bad is not None:
                healed = bad & result.isfinite()
                if healed.any():
                    self.mended = healed


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_zero(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim() and bool(value == 0)
