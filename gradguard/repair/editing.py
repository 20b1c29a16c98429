"""Let a `BatchRule` change the batch that a pass runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradguard.records.errors import headline_of
from gradguard.records.reasons import Reason
from gradguard.repair.context import RunContext
from gradguard.repair.pass_report import PassReport
from gradguard.repair.plan import Plan
from gradguard.repair.rule import BatchEdit
from gradguard.state.step_record import BatchIsFixed, Rerun

_FIXED = "this loop cannot run its step on a changed batch"


class EditedPass:
    """`ready` is the pass to run: the one given, unless a rule wants another batch and the loop can run it."""

    def __init__(self, ready: Rerun, plan: Plan, context: RunContext, microbatch: int) -> None:
        self.ready = ready
        self._edit: BatchEdit | None = None
        self._trouble = PassReport()
        try:
            if edit := _edit_of(ready.batch, plan, context, microbatch):
                if ready.on is None:
                    raise BatchIsFixed(_FIXED)
                self.ready = Rerun(ready.on(edit.batch), edit.batch)
                self._edit = edit
        except BatchIsFixed as refusal:
            self._trouble.refusals.append(refusal_after(refusal))
        except Exception as error:  # the pass must still run, since other ranks count on its collectives
            self._trouble.errors.append(repr(error))

    @property
    def is_changed(self) -> bool:
        return self._edit is not None

    def note_in(self, report: PassReport) -> None:
        """Tell the finished pass's report of the change, or of what prevented it."""
        report.refusals += self._trouble.refusals
        report.errors += self._trouble.errors
        if self._edit is not None:
            report.has_another_batch = True
            self._edit.note(report)


def as_they_will_run(batches: Sequence[Any], plan: Plan, context: RunContext) -> list[Any]:
    """The batches with the plan's edits, for a loop that must see them all before the first pass."""
    offers = (Rerun(tuple, batch, lambda _: tuple) for batch in batches)
    return [EditedPass(offer, plan, context, index).ready.batch for index, offer in enumerate(offers)]


def refusal_after(error: Exception) -> Reason:
    """Why a pass that raised on a changed batch does not count."""
    if isinstance(error, BatchIsFixed):
        return Reason("batch_is_fixed", str(error))
    return Reason("raised_on_changed_batch", f"the step raised on the changed batch: {headline_of(error)}")


def _edit_of(batch: Any, plan: Plan, context: RunContext, microbatch: int) -> BatchEdit | None:
    if not plan.changes_batches:
        return None
    edits = (rule.edit(batch, plan, context, microbatch) for rule in context.rules.batch_rules_in(plan))
    return next(filter(None, edits), None)
