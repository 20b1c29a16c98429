"""Make it safe to run a step on fewer rows than it may have been written for."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from gradguard._torch import CheckedIndices
from gradguard.repair.rule import Hooks
from gradguard.rules.samples import marks


class OnFewerRows(Hooks):
    def around(self) -> AbstractContextManager[object]:
        is_changed = self.run.plan[marks.ROW] or self.run.plan[marks.TRIAL]
        may_assert = is_changed and any(each.device.type != "cpu" for each in self.run.parameters)
        return CheckedIndices() if may_assert else nullcontext()
