"""The rule Registered: call a target's replacement where the target's gradient is not finite."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from gradguard._torch import collectives_refused
from gradguard.monkeypatch import patched
from gradguard.ops import all_finite
from gradguard.records.incident import Culprit
from gradguard.records.reasons import Reason
from gradguard.repair.context import Pass, RunContext
from gradguard.repair.plan import Plan, Use
from gradguard.repair.rule import Hooks, Rule, SearchState
from gradguard.rules.registered.registry import Registry, Target
from gradguard.rules.registered.unmarked import unmarked
from gradguard.state.random_streams import RandomStreams
from gradguard.tensors import Noise, flattened, floats_in, is_dense, is_dense_float, mapped

_REPLACE = Use("registered", intercepts=False, changes_values=True)
"""The site's `op` is the target's import path."""
_ULPS, _ULPS_IN_HALF = 256, 4


class Registered(Rule):
    """Each entry of the registry has a fidelity of its own."""

    name, fidelity, uses = "registered", "exact", (_REPLACE,)
    keeps_gradient = False

    def propose(self, search: SearchState) -> Plan:
        targets = _registry_of(search.context).around([each for found in search.reports for each in found.unmended])
        return Plan.of(_REPLACE, (target.site for target in targets))

    def apply(self, run: Pass) -> Hooks | None:
        return _StandIns(run) if run.plan[_REPLACE] else None

    def explain(self) -> str:
        return "a registered replacement has a finite gradient there, and reproduces the finite outputs"

    def advise(self, culprits: Sequence[Culprit]) -> str:
        replacement = next(each.replacement for each in culprits if each.rule == self.name)
        return f"call `{replacement}` in place of the function that it stood in for"

    def cured(self, culprits: Sequence[Culprit], used: Plan, context: RunContext) -> list[Culprit]:
        return [
            replace(each, rule=self.name, replacement=target.replacement_name)
            for target in _targets_in(used, context)
            for each in culprits
            if target.holds(each)
        ]


def _registry_of(context: RunContext) -> Registry:
    if Registry not in context.memory:
        context.memory[Registry] = Registry(context.policy, context.model)
    return context.memory[Registry]


def _targets_in(plan: Plan, context: RunContext) -> list[Target]:
    return [target for site in plan[_REPLACE] if (target := _registry_of(context).target(site.op))]


class _StandIns(Hooks):
    """Each call is tried on copies first, so a call that the target handles well stays the target's, bit for bit."""

    @contextmanager
    def around(self) -> Iterator[None]:
        with ExitStack() as stack:
            for target in _targets_in(self.run.plan, self.run.context):
                wrapper = self._wrapper(target)
                for owner, name in target.holders:
                    stack.enter_context(patched(owner, name, staticmethod(wrapper) if name == "apply" else wrapper))
            yield

    def _wrapper(self, target: Target) -> Callable[..., Any]:
        original, interceptor, context = target.original, self.run.interceptor, self.run.context

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not interceptor.is_listening():
                return original(*args, **kwargs)
            try:
                with interceptor.paused(), collectives_refused(), context.grids.muted():
                    accepted = target.fidelity in context.permissions.here(target.site)
                    trial = _proven_need(target, context.model, args, kwargs) if accepted else None
            except Exception as error:
                self.run.report.refusals.append(
                    Reason("replacement_refused", f"the replacement of {target.path} could not be used: {error}")
                )
                trial = None
            if trial is None:
                return original(*args, **kwargs)
            result = target.replacement(*args, **kwargs)
            with interceptor.paused():
                self._adopt(target, result, *trial)
            return result

        return call

    def _adopt(self, target: Target, result: Any, expected: Any, bad: Tensor) -> None:
        for new, old in zip(floats_in(result), floats_in(expected), strict=True):
            if not new.equal(kept := torch.where(old.isfinite(), old, new.detach())):
                new.data = kept  # forward values stay as they were, to the last bit
        if not self.run.interceptor.recomputing:
            self.run.report.note(_REPLACE, target.site, target.fidelity, bad)
            self.run.report.rules[target.site].add(Registered.name)


def _proven_need(
    target: Target, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensor] | None:
    """The target's outputs and its bad gradient's mask, if this call needs the replacement and may have it."""
    operands = floats_in((args, kwargs))
    if not any(each.requires_grad for each in operands):
        return None
    if not all_finite(operands) and any(each.isnan().any() for each in operands):
        return None  # the fault is upstream, and a replacement might hide it
    expected, bad = _tried(target.original, model, args, kwargs)
    if bad is None:
        return None
    outputs, still_bad = _tried(target.replacement, model, args, kwargs)
    if still_bad is not None:
        raise ValueError("its gradient is not finite either")
    if not _reproduces(outputs, expected):
        raise ValueError("it does not reproduce the finite outputs")
    return expected, bad


def _tried(
    function: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Tensor | None]:
    """The outputs on copies of the operands, and the mask of a gradient that is not finite. Leaves no trace."""
    leaves: list[Tensor] = []

    def copied(value: Any) -> Any:
        if not is_dense(value):
            return value
        leaf = value.detach().requires_grad_(value.requires_grad)
        leaves.extend([leaf] * leaf.requires_grad)
        return leaf.clone()

    streams = RandomStreams({each.device for each in floats_in((args, kwargs)) if not each.is_cpu}, ())
    try:
        # Hooks of its own keep the trial out of a checkpoint's count of saved tensors.
        with unmarked(model), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            args, kwargs = mapped(copied, (args, kwargs))
            result = function(*args, **kwargs)
            moving = [each for each in floats_in(result) if each.requires_grad]
            seeds = [Noise().signed_like(each.detach()) for each in moving]
            gradients = torch.autograd.grad(moving, leaves, seeds, allow_unused=True) if moving else ()
    finally:
        streams.restore()
    bad = next((~each.isfinite() for each in gradients if each is not None and not all_finite(each)), None)
    return [each.detach() if isinstance(each, Tensor) else each for each in flattened(result)], bad


def _reproduces(outputs: list[Any], expected: list[Any]) -> bool:
    """To rounding, at the scale of each row. With no finite output at all, nothing has been shown."""
    if len(outputs) != len(expected) or not any(each.isfinite().any() for each in floats_in(expected)):
        return False
    for new, old in zip(outputs, expected, strict=True):
        if not isinstance(old, Tensor):
            agrees = bool(new == old)
        elif not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            agrees = False
        elif not is_dense_float(old) or not old.numel():
            agrees = new.equal(old)
        else:
            finite = old.isfinite()
            scale = old.abs().masked_fill(~finite, 0).amax(-1, keepdim=True)
            ulps = _ULPS if old.dtype.itemsize > 2 else _ULPS_IN_HALF
            agrees = bool(((new - old).abs() <= ulps * torch.finfo(old.dtype).eps * scale)[finite].all())
        if not agrees:
            return False
    return True
