"""Measure a step: one scan, which waits for the device once, and then one vote of the ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING

from torch import Tensor

from gradguard._torch import local_part
from gradguard.checks.bad_weights import state_of
from gradguard.checks.measurements import Measurements, Mends
from gradguard.checks.scan import LEAST_HUGE, scan
from gradguard.core.readout import Readout
from gradguard.core.vote import vote
from gradguard.records.errors import warn_of
from gradguard.records.incident import GRADIENTS
from gradguard.repair.pass_report import PassReport, is_mended_and_steered
from gradguard.repair.plan import NOTHING, Plan
from gradguard.state.step_record import Loss

if TYPE_CHECKING:
    from gradguard.core.guard import Guard
    from gradguard.core.step import Step

_GRADIENT = attrgetter("grad")


def measure(guard: Guard, step: Step) -> Measurements:
    """Scan the loss, the gradients and the buffers on this rank, and now and then the weights too."""
    if step.times_checked > 1:  # a line search's trial
        return _scan(guard, step, has_totals=False, is_audit=False)
    has_totals = guard.needs_totals or guard.counters.wants_chart_point
    is_audit = guard.bad_weights.begins_an_audit(step.number, guard.rollbacks.wants_snapshot(step.number))
    return _scan(guard, step, has_totals, is_audit)


def look_closer(guard: Guard, step: Step, measured: Measurements, reports: Sequence[PassReport], swaps: Plan) -> None:
    """Add what the swaps did and what the checks notice, and pool it all over the ranks."""
    measured.mends = Mends.in_passes(reports)
    measured.is_unproven |= is_mended_and_steered(reports)
    for report in reports:
        if report.errors:
            warn_of(report.errors[0])
            measured.is_unproven |= bool(report.entries)
    try:
        for check in guard.checks:
            measured.symptoms += check.notice(step, measured)
        scaler = step.loop.scaler
        measured.is_scaled = bool(measured.non_finite) and scaler is not None and scaler.get_scale() > 1
    except Exception as error:
        warn_of(repr(error))
        if measured.saw_huge_values or measured.is_unproven:  # otherwise the scan has vouched for the step
            measured.symptoms = measured.symptoms or (GRADIENTS,)
            measured.is_unchecked = True
    vote(measured, guard.context, swaps)


def measure_again(guard: Guard, step: Step, measured: Measurements) -> None:
    """Bring the loss and the gradient norm up to date, on all ranks."""
    again = _scan(guard, step, has_totals=True, is_audit=False)
    vote(again, guard.context, NOTHING)
    measured.loss = again.loss
    measured.gradient_norm = again.gradient_norm
    measured.has_totals = True


def _scan(guard: Guard, step: Step, has_totals: bool, is_audit: bool) -> Measurements:
    losses = step.record.losses
    scaler = None if step.loop.is_unscaled else step.loop.scaler
    needs_readout = has_totals or is_audit or scaler is not None or not guard.is_on_the_host
    readout = Readout(losses, scaler) if needs_readout else None
    values = [*losses, *readout.riders] if readout else losses

    is_modest, norms = _audit(guard, step, values) if is_audit else _glance(guard, step, values)
    if readout:
        readout.alight(norms)
    norms = norms[: len(step.parameters)]
    if step.times_checked == 1:
        guard.recent_steps.note(step.number, step.optimizer, step.lr_factor, readout or losses, norms)

    measured = Measurements(norms, not is_modest or guard.context.grids.alarm, is_audit, has_totals)
    if readout and norms and (has_totals or is_audit):
        measured.loss = readout.loss
        measured.gradient_norm = math.hypot(*norms) / (readout.scale or math.nan)
    return measured


def _glance(guard: Guard, step: Step, values: list[Loss]) -> tuple[bool, list[float]]:
    """Whether no value is huge, and the norm of each gradient and then of each of `values`."""
    tensors: list[Tensor | None] = [*map(_GRADIENT, step.parameters), *values]
    count = len(tensors)
    if guard.context.is_sharded:
        tensors = [*map(local_part, tensors)]
    if step.start.buffers:
        tensors += [buffer.current for buffer in guard.non_finite.watched_buffers(step.start)]
    is_modest, norms = scan(tensors)
    return is_modest, norms[:count]


def _audit(guard: Guard, step: Step, values: list[Loss]) -> tuple[bool, list[float]]:
    """Like `_glance`, with the weights and the optimizer state. It also finds the buffers that are masks."""
    own = [*(local_part(parameter.grad) for parameter in step.parameters), *values]
    buffers = guard.non_finite.watched_buffers(step.start)
    try:
        weights = [*guard.bad_weights.weights().values()]
        state = state_of(step.loop.optimizers())
        present = [buffer.current for buffer in buffers]
        groups: list[Sequence[Loss]] = [own, weights, state, present, [buffer.copy for buffer in buffers]]
    except Exception:  # a closer look follows
        return False, []
    is_modest, norms = scan([tensor for group in groups for tensor in group])
    if not (is_modest or norms):
        return False, []

    remaining = iter(norms)
    own_norms, weight_norms, state_norms, now, before = ([*islice(remaining, len(group))] for group in groups)
    if buffers and not is_modest:  # perhaps only for a mask, which the first audit meets
        masks = (buffer for buffer, norm in zip(buffers, before, strict=True) if not math.isfinite(norm))
        guard.non_finite.note_masks(masks)
        others = (norm for buffer, norm in zip(buffers, now, strict=True) if not guard.non_finite.is_mask(buffer))
        is_modest = all(norm < LEAST_HUGE for norm in (*own_norms, *weight_norms, *state_norms, *others))
    guard.bad_weights.note_audit(weight_norms, is_modest)
    return is_modest, own_norms
