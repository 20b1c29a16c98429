"""Record a call of `training_step`, so that a replay can make the same."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from gradguard.loops.huggingface.tallies import SavedMetrics
from gradguard.monkeypatch import patched, wrapped
from gradguard.records.reasons import Reason
from gradguard.state.batches import RecordedBatch
from gradguard.state.step_record import ModelState

TrainingStep = Callable[[nn.Module, Any, Any], Tensor]

# Where the loop stood, which the loss may depend on. The last two are TRL's.
_POSITION = ("current_gradient_accumulation_steps", "_step", "_current_train_step_time")
_SYNCS_EACH = "sync_each_batch"
_NOT_GENERATED = Reason(
    "not_generated", "the trainer did not generate one batch for the step, so it could not be replayed"
)


def generates_its_batches(trainer: Any) -> bool:
    """Whether the trainer makes its batches from prompts inside `_prepare_inputs`, as TRL's GRPO and RLOO do."""
    return hasattr(trainer, "_buffered_inputs")


class TrainerBatch:
    """One call of `training_step`: its arguments, and where the trainer stood."""

    def __init__(
        self, trainer: Any, training_step: TrainingStep, model: nn.Module, inputs: Any, items: Any, copy: bool
    ) -> None:
        self._trainer = trainer
        self._training_step = training_step
        self._model = model
        self.items = items
        """`num_items_in_batch`, which counts over the whole window."""
        self.is_last = trainer.accelerator.sync_gradients
        """Whether the optimizer steps after it."""
        self.position = {name: vars(trainer)[name] for name in _POSITION if name in vars(trainer)}
        self._tokens_seen = trainer.state.num_input_tokens_seen
        self.recorded = RecordedBatch(inputs, copy)
        self.replayed_logs: list[dict[str, Any]] = []
        """What the latest replay would have logged."""

    def why_no_replay(self) -> Reason | None:
        return self.recorded.why_no_replay()

    def run(self, batch: Any, items: Any) -> Tensor:
        """Run the forward and backward pass. Every pass, first or not, comes through here."""
        return self._training_step(self._model, batch, items)

    def run_again(self, batch: Any, items: Any) -> Tensor:
        """Replay the pass, with the trainer as the first pass found it. Afterwards the trainer is as it was."""
        accelerator = self._trainer.accelerator
        with ExitStack() as stack:
            for name, value in self.position.items():
                stack.enter_context(patched(self._trainer, name, value))
            stack.enter_context(patched(self._trainer.state, "num_input_tokens_seen", self._tokens_seen))
            stack.callback(setattr, accelerator, "sync_gradients", accelerator.sync_gradients)
            accelerator.sync_gradients = self.is_last
            self.replayed_logs = []
            stack.enter_context(patched(self._trainer, "log", self._hold_back))
            # FSDP2 would keep what it holds back out of sight, where a replay that fails would leave it.
            syncs = self.is_last or accelerator.is_fsdp2 or accelerator.gradient_state.plugin_kwargs.get(_SYNCS_EACH)
            if not syncs:
                stack.enter_context(accelerator.no_sync(self._model))
            return self.run(batch, items)

    def _hold_back(self, logs: dict[str, Any], *_: Any, **__: Any) -> None:
        """Keep what a replay would log. The first pass has logged, and trackers take nothing back."""
        self.replayed_logs.append(dict(logs))


class GeneratedBatch(TrainerBatch):
    """A call whose batch is what it generated from the prompts. A replay neither generates nor scores again."""

    def __init__(
        self,
        trainer: Any,
        training_step: TrainingStep,
        model: nn.Module,
        prompts: Any,
        items: Any,
        copy: bool,
        state: ModelState,
    ) -> None:
        super().__init__(trainer, training_step, model, None, items, copy)
        self._prompts = prompts
        self._copy = copy
        self._state = state
        self._generations = 0

    def why_no_replay(self) -> Reason | None:
        return super().why_no_replay() if self._generations == 1 else _NOT_GENERATED

    def run(self, batch: Any, items: Any) -> Tensor:
        prepare = (lambda *_: self._play_back(batch)) if self._generations else self._generate
        with wrapped(self._trainer, "_prepare_inputs", prepare):
            return super().run(self._prompts, items)

    def _generate(self, plain: Callable[[Any], Any], prompts: Any) -> Any:
        """Generate the batch in the first pass, and record it with the random streams and metrics that this left."""
        metrics = SavedMetrics(self._trainer)
        batch = plain(prompts)
        self.recorded = RecordedBatch(batch, self._copy)
        self._streams = self._state.streams()
        self._note_rewards = metrics.noted_since()
        self._generations += 1
        return batch

    def _play_back(self, batch: Any) -> Any:
        """Stand in for the generation in a replay, with the same effect on the streams and the metrics."""
        self._streams.rewind()
        self._note_rewards()
        return batch
