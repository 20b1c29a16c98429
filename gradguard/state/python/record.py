"""What a step's passes did to Python state, so that a replay can start where they did, and a skip can take it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradguard.state.python import withdrawal
from gradguard.state.python.finder import Depth, Finder
from gradguard.state.python.pieces import Change, Place
from gradguard.state.python.snapshot import NO_STATE, PythonState, redo
from gradguard.state.replaying import questions_told_to


@dataclass(slots=True)
class _Pass:
    """The Python state around one batch's first pass."""

    before: PythonState
    after: PythonState | None = None
    """For the last pass, None until something needs it."""
    before_next: PythonState | None = None
    """The same objects once hooks or a validation have had their turn, which a replay does not give them."""
    held: list[Change] = field(default_factory=list)
    """The writes that the user's code makes only `if not is_replaying()`."""
    questions: int = 0
    """How often a replay calls `is_replaying`."""


class PythonRecord:
    """The Python state before and after each pass of one step."""

    __slots__ = ("_finder", "_is_thorough", "_passes", "_replays", "can_teach", "is_torn", "must_run_again")

    def __init__(self, finder: Finder, is_thorough: bool) -> None:
        self._finder = finder
        self._is_thorough = is_thorough
        self._passes: list[_Pass] = []
        self._replays = 0
        self.must_run_again = False
        """Whether the latest replay lacked a held write that only that replay has revealed."""
        self.can_teach = is_thorough
        """Whether `learn` has anything to look at."""
        self.is_torn = False
        """Whether the step added a hook. Its other writes then stay too, since one may say that it has done so."""

    @property
    def start(self) -> PythonState:
        return self._passes[0].before if self._passes else NO_STATE

    def now(self) -> PythonState:
        """What the latest pass can reach, as it stands. It does not wait for the device."""
        return self._passes[-1].before.again(may_wait=False) if self._passes else NO_STATE

    def open(self, roots: Sequence[Any]) -> None:
        """Save the state that a first pass is about to start from."""
        if self._passes:
            self._finder.accumulates = True
            self._passes[-1].before_next = self._passes[-1].before.again(may_wait=False)
        depth = Depth.LEARNING if self._is_thorough else Depth.ORDINARY
        before = self._finder.snapshot(roots, depth)
        self._passes.append(_Pass(before))
        self.can_teach |= bool(before.uncopied)

    def close(self, may_wait: bool = True) -> None:
        """Save the state that the latest pass has left. A healthy step that ends with that pass need not."""
        if self._passes:
            self._passes[-1].after = self._passes[-1].before.again(may_wait)

    def learn(self) -> None:
        """Tell the finder where the passes wrote.

        Call on each step, when its passes are over. It does not wait for the device.
        """
        for pass_ in self._passes:
            for stamp in pass_.before.uncopied:
                self._finder.learn_from(stamp.changes_until(stamp.again()))
            if self._is_thorough:
                self._finder.learn_from(pass_.before.changes_on_the_host(pass_.after))
            if self._is_thorough and pass_.after and pass_.before_next:
                self._finder.learn_settings_from(pass_.after.changes_on_the_host(pass_.before_next))

    def lost_writes(self) -> Iterator[Place]:
        """Where the first passes wrote what cannot be put back. Call after `close`."""
        for pass_ in self._passes:
            for change in self._writes_of(pass_):
                if not change.before.can_undo(change):
                    yield change.before.place
            for change in self._spoiled_by_hooks(pass_):
                yield change.before.place

    def spoiled_now(self) -> Place | None:
        """Where later steps would read a non-finite value that this one did not find."""
        for change in self.start.changes():
            if withdrawal.brings_a_bad_value(change):
                return change.before.place
        return None

    def can_undo(self, change: Change) -> bool:
        return any(pass_.before.can_undo(change) for pass_ in self._passes)

    def copied_tensors(self) -> Iterator[Tensor]:
        return (tensor for pass_ in self._passes for tensor in pass_.before.copied_tensors())

    def has_a_copy_of(self, values: Any) -> bool:
        return any(pass_.before.has_a_copy_of(values) for pass_ in self._passes)

    def holds(self, value: Any) -> bool:
        return any(pass_.before.holds(value) for pass_ in self._passes)

    def return_to_the_end(self) -> None:
        """Put the state back as the first passes left it."""
        for pass_ in self._passes:
            for state in filter(None, (pass_.after, pass_.before_next)):
                state.restore()

    def rewind(self) -> None:
        """Put the state back as the step found it, for a replay."""
        for pass_ in reversed(self._passes):
            pass_.before.restore()
        self._replays += 1
        self.must_run_again = False

    def catch_up(self, index: int) -> None:
        """Before a pass of a replay, repeat what was written between the pass before and this one."""
        if index and (after := self._passes[index - 1].after):
            redo(after.changes(self._passes[index - 1].before_next))

    @contextmanager
    def replaying(self, index: int) -> Iterator[None]:
        """Around one pass of a replay.

        A write that the user holds still is made for them when they ask `is_replaying`. If they ask more than once,
        replays take turns at the first and the last time, so that two agree only where the moment does not matter.
        """
        pass_ = self._passes[index]
        moment = pass_.questions if self._replays % 2 else 1
        questions = 0

        def on_question() -> None:
            nonlocal questions
            questions += 1
            if questions == moment:
                redo(pass_.held)

        before = None if pass_.questions else pass_.before.again()
        with questions_told_to(on_question):
            yield
        if before is not None and questions:
            # The first replay that asks: whatever the first pass wrote and this one did not is held.
            repeated = {change.before.key for change in before.changes()}
            pass_.held = [change for change in self._writes_of(pass_) if change.before.key not in repeated]
            pass_.questions = questions
            self.must_run_again |= bool(pass_.held)
        elif questions < moment:  # it never came to that question
            redo(pass_.held)

    def withdraw(self) -> bool:
        """Take back what a skip should of the passes' writes. Returns whether there was any."""
        choose = withdrawal.poisoned if self.is_torn else withdrawal.after_a_skip
        by_pass = [self._spoiled_by_hooks(pass_) + choose(self._writes_of(pass_)) for pass_ in self._passes]
        for changes in reversed(by_pass):
            withdrawal.take_back(changes)
        return any(by_pass)

    @staticmethod
    def _writes_of(pass_: _Pass) -> list[Change]:
        return pass_.before.changes(pass_.after)

    def _spoiled_by_hooks(self, pass_: _Pass) -> list[Change]:
        """What a hook has made of a failed pass's outputs. A replay does not run the hook again."""
        changes = pass_.after.changes(pass_.before_next) if pass_.after and pass_.before_next else []
        changes = withdrawal.outside_the_data(changes)
        bad = withdrawal.bad_values_in(self._writes_of(pass_)) if changes else set()
        return [
            change for change in changes if withdrawal.brings_a_bad_value(change) or withdrawal.carries(change, bad)
        ]
