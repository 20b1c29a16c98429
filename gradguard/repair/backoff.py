"""Decide whether a step that may have given up on a NaN, and may as well be healthy, is worth a replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from gradguard import _torch
from gradguard.diagnosis.nan_tests_in_code import may_test_for_nan
from gradguard.ops import all_finite
from gradguard.repair.replays import BadStep
from gradguard.repair.result import RepairResult
from gradguard.repair.side_effects import can_stop_before_side_effects
from gradguard.state.batches import named_tensors
from gradguard.state.step_record import StepRecord

_LONGEST_PAUSE = 128


class ReplayBackoff:
    """Such a step is replayed the first, second, fourth, eighth time, and so on, until a NaN proves to be to blame."""

    def __init__(self) -> None:
        self._times = Counter[Hashable]()

    def ask(
        self, way: Hashable, step: BadStep, explain: Callable[[BadStep], RepairResult | None]
    ) -> RepairResult | None:
        """What `explain` finds, if a replay is due for a step that ended this way."""
        if step.record.error or step.loop.why_no_replay() or not can_stop_before_side_effects():
            return None
        bad_inputs = non_finite_inputs(step.loop.batches())
        if not (bad_inputs or _may_have_found_a_nan(step.record)):
            return None

        kind = way, bad_inputs  # that no NaN was to blame on finite inputs says little about others
        self._times[kind] += 1
        times = self._times[kind]
        is_due = times.bit_count() == 1 or times % _LONGEST_PAUSE == 0
        result = explain(step) if is_due else None
        if result is not None:
            del self._times[kind]
        return result


def non_finite_inputs(batches: list[Any]) -> frozenset[str] | None:
    """Their paths. None if they cannot be read, as for want of memory."""
    try:
        return frozenset(path for batch in batches for path, tensor in named_tensors(batch) if not all_finite(tensor))
    except RuntimeError:
        return None


def _may_have_found_a_nan(record: StepRecord) -> bool:
    """Whether its code could have. A step that only fills a replay buffer must not run twice."""
    has_computed = _torch.next_node_number() != record.first_node
    return has_computed and may_test_for_nan(record.state.model, record.roots, record.state.finder.code)
