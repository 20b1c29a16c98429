"""Let a rule change the batch that a pass runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradguard.repair.findings import Findings
from gradguard.repair.plan import Plan
from gradguard.repair.rule import Edit
from gradguard.repair.rules import RULES
from gradguard.repair.scene import Scene
from gradguard.state.window import BatchIsFixed, Rerun

_FIXED = "this loop cannot run its step on a changed batch"


class EditedPass:
    """`ready` is the pass to run: the one given, unless a rule wants another batch and the loop can run it."""

    def __init__(self, ready: Rerun, plan: Plan, scene: Scene, microbatch: int) -> None:
        self.ready, self._edit, self._trouble = ready, None, Findings()
        try:
            if edit := _edit_of(ready.batch, plan, scene, microbatch):
                if ready.on is None:
                    raise BatchIsFixed(_FIXED)
                self.ready, self._edit = Rerun(ready.on(edit.batch), edit.batch), edit
        except BatchIsFixed as refusal:
            self._trouble.refusals.append(str(refusal))
        except Exception as error:  # the pass must still run, since other ranks count on its collectives
            self._trouble.errors.append(repr(error))

    @property
    def is_changed(self) -> bool:
        return self._edit is not None

    def noted_in(self, findings: Findings) -> Findings:
        findings.refusals += self._trouble.refusals
        findings.errors += self._trouble.errors
        if self._edit is not None:
            self._edit.note(findings)
        return findings


def as_they_will_run(batches: Sequence[Any], plan: Plan, scene: Scene) -> list[Any]:
    offers = (Rerun(tuple, batch, lambda _: tuple) for batch in batches)
    return [EditedPass(each, plan, scene, index).ready.batch for index, each in enumerate(offers)]


def refusal_after(error: Exception) -> str:
    """Why a pass that raised on a changed batch does not count."""
    if isinstance(error, BatchIsFixed):
        return str(error)
    message = str(error).partition("\n")[0][:200]
    return f"the step raised on the changed batch: {type(error).__name__}: {message}"


def _edit_of(batch: Any, plan: Plan, scene: Scene, microbatch: int) -> Edit | None:
    edits = (rule.edit(batch, plan, scene, microbatch) for rule in RULES if plan.changes_batches)
    return next(filter(None, edits), None)
