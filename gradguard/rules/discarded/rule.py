"""The rule Discarded, and its hooks for products with a mask.

`repair/mending/` follows selections through the backward pass. This file adds the one that fails in the forward pass:
`error * mask` is NaN where the error is, even if the mask is zero there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradguard.diagnosis.culprits import Birth
from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.invocation import Heard, Invocation
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit, Site
from gradguard.records.reasons import Reason
from gradguard.repair.backward import Backward
from gradguard.repair.context import Pass
from gradguard.repair.factors import Factors
from gradguard.repair.mending.selection import note_learned_factor
from gradguard.repair.plan import FLOAT_MASKS, MEND, Plan, Use
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.discarded.masked_nans import MaskedNaNs, Product
from gradguard.tensors import floats_in

_MASK_PRODUCTS = Use("mask_products", changes_values=True, hears_all=True)
"""The site is a product with a 0/1 mask, which may be taken to give 0 where the mask does."""
_PRODUCTS = frozenset({"mul", "mul_", "rmul", "multiply", "multiply_"})

_NAN_MATTERS = Reason(
    "masked_nan_matters", "a mask multiplies the NaN by zero, but `{op}` would give another result for a true zero"
)
_SPLIT_BY_A_CHECKPOINT = Reason(
    "masked_nan_in_checkpoint", "a checkpointed block multiplies NaNs by a mask, and only some of them reach this loss"
)


class Discarded(Rule):
    """Gives the elements that a selection throws away the gradient of zero that they should have."""

    name = "discarded"
    fidelity = "exact"
    uses = (MEND, _MASK_PRODUCTS, FLOAT_MASKS)

    def propose(self, search: SearchState) -> Plan:
        products = (site for report in search.reports for site in report.mask_products)
        return Plan.of(MEND, search.carriers) | Plan.of(_MASK_PRODUCTS, products)

    def apply(self, run: Pass) -> Hooks | None:
        return _MaskProducts(run) if run.hears_all else None

    def explain(self) -> str:
        return "the bad elements are discarded by a selection, but backward multiplied their zero by NaN or inf"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        root = culprits[0]
        if root.phase == "input":
            return f"replace the non-finite values in {root.input} before they are used, as `where(keep, x, 0)` does"
        op = next(culprit.op for culprit in culprits if culprit.rule == self.name)  # as in the rewrite
        return f"select before `{op}` as well as after it: `where(keep, f(where(keep, x, safe)), other)`"


class _MaskProducts(Hooks):
    """Finds the products that let a NaN through a mask's zeros, and mends them once the loss is known."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._factors = run.lasting(Factors)
        self._factors.note_weights(run.context.model.parameters())
        self._nans = run.lasting(MaskedNaNs)
        self._nans.step_has_failed = run.is_replay
        self._nans.can_be_replayed = run.can_be_replayed
        self._mended_sites: set[Site] = set()
        """Where a checkpoint's recomputation must give the mended values too."""

    def overhear(self, heard: Heard) -> Callable[[Any], None]:
        lent = None
        if not self.run.interceptor.recomputing:
            if self.run.is_replay:
                lent = self._lend_zeros(heard)
            heard.runs_as = self._nans.following(heard)
        return partial(self._after_any_call, heard, lent)

    def _lend_zeros(self, heard: Heard) -> Tensor | None:
        """Show a division by zero the masked sum's 0, so that other rules know it for a mean over nothing.

        The quotient is NaN either way. Returns where the sum must be given its NaN back.
        """
        if heard.op != "div" or len(heard.tensors) != 2:
            return None
        total, count = heard.tensors
        products = self._nans.products_in(total)
        if not products or any(product.seen_by for product in products):
            return None
        if torch.broadcast_shapes(total.shape, count.shape) != total.shape:
            return None
        lent = total.isnan() & (self._nans.as_masked(total) == 0) & (count == 0)
        if not lent.any():
            return None
        total.data.masked_fill_(lent, 0)
        self._note_mended(products)
        return lent

    def _after_any_call(self, heard: Heard, lent: Tensor | None, result: Any) -> None:
        """Take back any zeros that were lent, and keep track of which constants are masks and which are learned."""
        if lent is not None:
            heard.tensors[0].data.masked_fill_(lent, torch.nan)
        if heard.op in _PRODUCTS and isinstance(result, Tensor) and result.grad_fn is not None:
            constants = (factor for factor in floats_in(heard.tensors) if not factor.requires_grad)
            if any(map(self._factors.is_learned, constants)):
                note_learned_factor(result.grad_fn)
        self._factors.note(heard, result)

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        """Begin to follow the NaNs that a product has let through its mask, if the plan has its site."""
        unwanted = self._let_through(invocation, result)
        call.is_mask_product = unwanted is not None
        if unwanted is None or call.site not in self.run.plan[_MASK_PRODUCTS] or not call.accepted:
            return
        if not (self.run.can_be_replayed or torch.is_grad_enabled()):
            return  # a score's NaN must stay one for Python, where its comparisons are followed
        if self.run.interceptor.recomputing:
            if call.site in self._mended_sites:
                # Unseen by autograd: a product's backward does not read its result.
                result.data.masked_fill_(unwanted, 0)
            return
        if result.grad_fn is not None and not self.run.exposed({result.grad_fn: call}):
            return
        self._mended_sites.discard(call.site)
        self.run.interceptor.read_item = self._nans.read
        self._nans.start(Product(call, unwanted), result)

    def before_backward(self, backward: Backward) -> None:
        """Put the masked values in place, if they make the loss finite and nothing has told them from the NaNs."""
        roots = [root for root in backward.request.roots if isinstance(root, Tensor)]
        products = self._nans.products_in(roots)
        if not products or not all_finite([*map(self._nans.as_masked, roots)]):
            return
        if self.run.report.is_steered and not self.run.trace:
            return
        if refusal := self._why_not_mend(products):
            self.run.report.refusals.append(refusal)
            return
        self._nans.mend(products)
        self._mended_sites.update(product.call.site for product in products)
        self._note_mended(products)

    def _note_mended(self, products: frozenset[Product]) -> None:
        for product in products:
            site = product.call.site
            self.run.report.note(_MASK_PRODUCTS, site, Discarded.fidelity, product.unwanted)
            if self.run.trace and product.call in self.run.trace.records:
                self.run.mended[product.call] = Birth(product.unwanted, Discarded.name, site)

    def _why_not_mend(self, products: frozenset[Product]) -> Reason | None:
        if op := min((product.seen_by for product in products if product.seen_by), default=None):
            return _NAN_MATTERS.format(op=op)
        # A recomputation is mended by its site, so it cannot mend one call there and leave another as it was.
        sites = {product.call.site for product in products}
        others = (other for other in self._nans.products if other not in products and not other.is_mended)
        if any(other.call.under_checkpoint and other.call.site in sites for other in others):
            return _SPLIT_BY_A_CHECKPOINT
        return None

    def _let_through(self, invocation: Invocation, result: Any) -> Tensor | None:
        """The NaNs in a product that its 0/1 mask was meant to remove."""
        if invocation.site.op not in _PRODUCTS or not invocation.bad_inputs:
            return None
        for factor in (*invocation.args, *invocation.kwargs.values()):
            if self._factors.is_mask(factor) and (unwanted := result.isnan() & (factor == 0)).any():
                return unwanted
        return None
