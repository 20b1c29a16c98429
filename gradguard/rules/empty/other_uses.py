"""Find out whether a 0 could go into the source: whether every result of a mean's line meets only sums.

A patch reaches all of the line's callers and all later batches. So the calls that were not empty are followed too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gradguard.diagnosis.graph import Call
from gradguard.diagnosis.means import Emptiness
from gradguard.repair.context import Pass
from gradguard.rules.empty import marks
from gradguard.rules.empty.marks import Occurrence
from gradguard.rules.empty.means import FollowedMean
from gradguard.rules.empty.zeroing import Zeroing


class OtherUses(Zeroing):
    """The hooks of a traced pass with zeros. They report `OTHER_USES` at each site that a patch must leave alone."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run)
        self._healthy: set[FollowedMean] = set()
        """Stand-ins for the results that were not empty."""

    def after_candidate(self, call: Call, occurrence: Occurrence, mean: FollowedMean | None, result: Tensor) -> None:
        if call.site not in self.run.plan[marks.KEPT]:
            return
        if mean is None:
            stand_in = FollowedMean(call, Emptiness("", torch.zeros_like(result, dtype=torch.bool)), is_counted=True)
            self._healthy.add(stand_in)
            self.watch.found = stand_in, result
        elif not mean.is_counted:
            self._note(mean)

    def judge(self, roots: list[Tensor]) -> None:
        for mean in self.flow.dependence_of_all(roots).other:
            self._note(mean)

    def conclude(self) -> None:
        for mean in self._healthy:
            if mean.decides or mean.is_tested:
                self._note(mean)

    def _note(self, mean: FollowedMean) -> None:
        self.run.report.entries.add((marks.OTHER_USES, mean.call.site))
