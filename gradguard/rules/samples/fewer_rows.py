"""Make it safe to run a step on fewer rows than it may have been written for."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from gradguard._torch import CheckedIndices
from gradguard.repair.rule import Hooks
from gradguard.rules.samples import marks


class OnFewerRows(Hooks):
    """Checks indices before an op uses them. Off the CPU, one that is out of range would assert on the device."""

    def around(self) -> AbstractContextManager[object]:
        uses = self.run.plan.uses
        is_changed = marks.ROW in uses or marks.TRIAL in uses
        may_assert = is_changed and any(parameter.device.type != "cpu" for parameter in self.run.parameters)
        return CheckedIndices() if may_assert else nullcontext()
