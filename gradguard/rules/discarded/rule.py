"""The rule Discarded: a selection throws the bad elements away, so their gradient is zero.

`mending.py` follows selections through the backward pass. This file adds the one that fails in the forward pass:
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
_PRODUCTS = frozenset({"mul", "mul_", "rmul", "multiply", "multiply_"})


class Discarded(Rule):
    name, fidelity, uses = "discarded", "exact", (MEND, _MASK_PRODUCTS, FLOAT_MASKS)

    def propose(self, search: SearchState) -> Plan:
        products = (site for each in search.reports for site in each.mask_products)
        return Plan.of(MEND, search.carriers) | Plan.of(_MASK_PRODUCTS, products)

    def apply(self, run: Pass) -> Hooks | None:
        return _MaskProducts(run) if run.hears_all else None

    def explain(self) -> str:
        return "the bad elements are discarded by a selection, but backward multiplied their zero by NaN or inf"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        root = culprits[0]
        if root.phase == "input":
            return f"replace the non-finite values in {root.input} before they are used, as `where(keep, x, 0)` does"
        op = next(each.op for each in culprits if each.rule == self.name)  # as in the rewrite
        return f"select before `{op}` as well as after it: `where(keep, f(where(keep, x, safe)), other)`"


class _MaskProducts(Hooks):
    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._factors = run.lasting(Factors)
        self._factors.note_weights(run.context.model.parameters())
        self._nans = run.lasting(MaskedNaNs)
        self._nans.step_has_failed = run.is_replay
        self._nans.can_be_replayed = run.can_be_replayed
        self._mended_sites: set[Site] = set()

    def overhear(self, heard: Heard) -> Callable[[Any], None]:
        lent = None
        if not self.run.interceptor.recomputing:
            lent = self._lend_zeros(heard) if self.run.is_replay else None
            heard.runs_as = self._nans.following(heard)
        return partial(self._after_any_call, heard, lent)

    def _lend_zeros(self, heard: Heard) -> Tensor | None:
        """Shows a division by zero the masked sum's 0, so that other rules know it for a mean over nothing.

        The quotient is NaN either way. Returns where the sum must be given its NaN back.
        """
        if heard.op != "div" or len(heard.tensors) != 2:
            return None
        total, count = heard.tensors
        products = self._nans.products_in(total)
        if not products or any(each.seen_by for each in products):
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
        if lent is not None:
            heard.tensors[0].data.masked_fill_(lent, torch.nan)
        if heard.op in _PRODUCTS and isinstance(result, Tensor) and result.grad_fn is not None:
            constants = (each for each in floats_in(heard.tensors) if not each.requires_grad)
            if any(map(self._factors.is_learned, constants)):
                note_learned_factor(result.grad_fn)
        self._factors.note(heard, result)

    def after_call(self, call: Call, invocation: Invocation, result: Any) -> None:
        unwanted = self._let_through(invocation, result)
        call.is_mask_product = unwanted is not None
        if unwanted is None or call.site not in self.run.plan[_MASK_PRODUCTS] or not call.accepted:
            return
        if not (self.run.can_be_replayed or torch.is_grad_enabled()):
            return  # a score's NaN must stay one for Python, where its comparisons are followed
        if not self.run.interceptor.recomputing:
            if result.grad_fn is not None and not self.run.exposed({result.grad_fn: call}):
                return
            self._mended_sites.discard(call.site)
            self.run.interceptor.read_item = self._nans.read
            self._nans.start(Product(call, unwanted), result)
        elif call.site in self._mended_sites:
            result.data.masked_fill_(unwanted, 0)  # unseen by autograd: a product's backward does not read its result

    def before_backward(self, backward: Backward) -> None:
        roots = [each for each in backward.request.roots if isinstance(each, Tensor)]
        products = self._nans.products_in(roots)
        if not products or not all_finite([*map(self._nans.as_masked, roots)]):
            return
        if self.run.report.is_steered and not self.run.trace:
            return
        if objection := self._objection(products):
            self.run.report.refusals.append(Reason("masked_nan_matters", objection))
            return
        self._nans.mend(products)
        self._mended_sites.update(each.call.site for each in products)
        self._note_mended(products)

    def _note_mended(self, products: frozenset[Product]) -> None:
        for product in products:
            site = product.call.site
            self.run.report.note(_MASK_PRODUCTS, site, Discarded.fidelity, product.unwanted)
            if self.run.trace and product.call in self.run.trace.records:
                self.run.mended[product.call] = Birth(product.unwanted, Discarded.name, site)

    def _objection(self, products: frozenset[Product]) -> str | None:
        if op := min((each.seen_by for each in products if each.seen_by), default=None):
            return f"a mask multiplies the NaN by zero, but `{op}` would give another result for a true zero"
        sites = {each.call.site for each in products}
        others = (each for each in self._nans.products if each not in products and not each.is_mended)
        if any(each.call.under_checkpoint and each.call.site in sites for each in others):
            return "a checkpointed block multiplies NaNs by a mask, and only some of them reach this loss"
        return None

    def _let_through(self, invocation: Invocation, result: Any) -> Tensor | None:
        """The NaNs in a product that its 0/1 mask was meant to remove."""
        if invocation.site.op not in _PRODUCTS or not invocation.bad_inputs:
            return None
        for factor in (*invocation.args, *invocation.kwargs.values()):
            if self._factors.is_mask(factor) and (unwanted := result.isnan() & (factor == 0)).any():
                return unwanted
        return None
