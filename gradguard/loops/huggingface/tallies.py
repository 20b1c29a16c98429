"""The adapter to the sums that a trainer keeps for its log."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

_TOKENS = "_total_train_tokens"


class RunningTotals:
    """What the training loop adds to after each batch, as a step found it. A replay does not touch these."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loss = trainer._tr_loss.clone()
        self._flos = trainer.current_flos
        self._tokens = trainer.state.num_input_tokens_seen
        self.logs: list[dict[str, Any]] = []
        """The entries of `log_history` that the step's passes have made."""

    def count_instead(self, losses: Iterable[Tensor]) -> None:
        """Put these in place of the losses that the step has added so far."""
        self._trainer._tr_loss.copy_(self._loss)
        for loss in losses:
            self._trainer._tr_loss += loss

    def log_instead(self, logs: list[dict[str, Any]]) -> None:
        """Put these values in the entries that the step has made, if they pair up."""
        if len(logs) == len(self.logs):
            for entry, values in zip(self.logs, logs, strict=True):
                entry.update({name: values[name] for name in (values.keys() & entry.keys()) - {"step"}})

    def withdraw_step(self) -> None:
        """Take a skipped step out of the sums and the log."""
        trainer = self._trainer
        self.count_instead(())
        trainer.current_flos = self._flos
        trainer.state.num_input_tokens_seen = self._tokens
        if withdrawn := set(map(id, self.logs)):
            trainer.state.log_history[:] = [entry for entry in trainer.state.log_history if id(entry) not in withdrawn]
        # The mean losses are divided by the steps since these two, and `global_step` moves on.
        trainer._globalstep_last_logged += 1
        trainer._initial_global_step += 1


class SavedMetrics:
    """What TRL's trainers note during a pass. Their lists only grow, so a length is enough."""

    def __init__(self, trainer: Any) -> None:
        self._attributes = vars(trainer)
        self.key = id(trainer)
        self._tokens = self._attributes.get(_TOKENS)
        self._lists = {name: (values, len(values)) for name, values in self._table().items() if type(values) is list}

    def _table(self) -> dict[str, Any]:
        """The trainer's lists of training metrics by name; an empty table if it keeps none."""
        by_mode = self._attributes.get("_metrics")
        table = by_mode.get("train") if isinstance(by_mode, dict) else None
        return table if isinstance(table, dict) else {}

    @property
    def stamp(self) -> Hashable:
        return self._tokens, *((id(values), length) for values, length in self._lists.values())

    def restore(self) -> None:
        if self._tokens is not None:
            self._attributes[_TOKENS] = self._tokens
        table = self._table()
        new_names = [name for name, values in table.items() if type(values) is list and name not in self._lists]
        for name in new_names:
            del table[name]
        table.update({name: values[:length] for name, (values, length) in self._lists.items()})

    def noted_since(self) -> Callable[[], None]:
        """A function that notes again whatever has been noted since this was made."""
        notes = []
        for name, values in self._table().items():
            if type(values) is list:
                before, length = self._lists.get(name, (None, 0))
                grew = values is before  # or else it is a new list
                notes.append((name, grew, values[length:] if grew else values[:]))

        def note_again() -> None:
            table = self._table()
            for name, grew, new in notes:
                earlier = table.get(name, []) if grew else []
                table[name] = earlier + new

        return note_again
