"""State on the trainer, its data and the weights, and what hooks set between the batches of a step."""

from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from harness import fit, reversed_by, unchanged
from tasks import Task, actions, batches, everything
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset
from transformers import BertConfig

from gradguard import GradGuard


class Scored(Dataset):
    def __init__(self, items):
        self.items, self.array, self.tensor = items, np.ones(2**17), torch.ones(3)
        self.samples = [{"score": 1.0} for _ in range(100)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class InOrder(Sampler):
    def __init__(self, length):
        self.length, self.score = length, 1.0

    def __iter__(self):
        return iter(range(self.length))


def fitted(task, loader, *callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=list(callbacks), **quiet, **options)
    trainer.fit(task, loader)
    return trainer


def scored_loader(kinds):
    data = Subset(Scored(batches(kinds)), range(len(kinds)))
    return DataLoader(data, batch_size=None, collate_fn=unchanged, sampler=InOrder(len(kinds)))


def on_an_array(task):
    task.trainer.train_dataloader.dataset.dataset.array[0] *= 1.1
    return float(task.trainer.train_dataloader.dataset.dataset.array[0])


def on_a_tensor(task):
    return float(task.trainer.train_dataloader.dataset.dataset.tensor.mul_(1.1)[0])


def on_a_sample(task):
    sample = task.trainer.train_dataloader.dataset.dataset.samples[-1]
    sample["score"] *= 1.1
    return sample["score"]


def on_the_sampler(task):
    task.trainer.train_dataloader.sampler.score *= 1.1
    return task.trainer.train_dataloader.sampler.score


def on_the_trainer(task):
    task.trainer.score = getattr(task.trainer, "score", 1.0) * 1.1
    return task.trainer.score


def on_the_optimizer(task):
    optimizer = task.trainer.optimizers[0]
    optimizer.score = getattr(optimizer, "score", 1.0) * 1.1
    return optimizer.score


def on_a_weight(task):
    weight = task.net[0].weight
    weight.score = getattr(weight, "score", 1.0) * 1.1
    return weight.score


class Scaled(Task):
    """Its state scales the gradient and not the loss, so only a rewind can get it right."""

    def __init__(self, factor, by_hand=False, start=0):
        super().__init__(by_hand)
        self.factor, self.start = factor, start

    def loss(self, x, gain):
        return reversed_by(self.factor(self) if self.global_step >= self.start else 1, super().loss(x, gain))


WRITES = [on_an_array, on_a_tensor, on_the_sampler, on_the_trainer, on_the_optimizer, on_a_weight]


@pytest.mark.parametrize("write", WRITES)
def test_state_around_the_model_has_seen_a_repaired_batch_once(write):
    kinds = ".....r."
    guarded = fitted(Scaled(write), scored_loader(kinds), guard := GradGuard())
    assert actions(guard) == [(5, "repaired")]
    torch.testing.assert_close(everything(guarded), everything(fitted(Scaled(write, True), scored_loader(kinds))))


@pytest.mark.parametrize("write", [*WRITES, on_a_sample])
def test_such_state_that_is_first_written_on_a_bad_step_costs_that_step(write):
    fitted(Scaled(write, start=5), scored_loader(".....rr"), guard := GradGuard())
    assert actions(guard) == [(5, "skipped"), (6, "repaired")]


def by_a_variable(samples):
    sample = samples[-1]
    sample.score *= 1.1
    return sample.score


def by_its_index(samples):
    samples[-1].history.append(1.0)
    return len(samples[-1].history)


def by_a_new_item(samples):
    samples[-1] = SimpleNamespace(score=samples[-1].score * 1.1)
    return samples[-1].score


@pytest.mark.parametrize(
    ("write", "action"), [(by_a_variable, "skipped"), (by_its_index, "skipped"), (by_a_new_item, "repaired")]
)
def test_a_write_into_an_item_of_a_list_that_is_too_long_to_search_causes_a_skip(write, action):
    samples = [SimpleNamespace(score=1.0, history=[]) for _ in range(6000)]
    fit(Scaled(lambda _: write(samples)), batches(".r"), guard := GradGuard())
    assert actions(guard) == [(1, action)]


def test_a_stream_of_data_is_not_rewound_for_the_nan_that_it_has_read():
    class Stream(IterableDataset):
        def __init__(self):
            self.waiting, self.held = batches(".xx.r."), [torch.zeros(1)]

        def __iter__(self):
            while self.waiting:
                self.held.append(self.waiting[0]["x"])
                yield self.waiting.pop(0)

    task = Task()
    task.stream = Stream()
    fitted(task, DataLoader(task.stream, None, collate_fn=unchanged), guard := GradGuard(), accumulate_grad_batches=2)
    assert actions(guard) == [(0, "skipped"), (1, "skipped"), (2, "repaired")]
    assert len(task.stream.held) == 7


HOMES = {
    "hparams": lambda task: task.hparams,
    "trainer": lambda task: task.trainer,
    "weight": lambda task: task.net[0].weight,
    "config": lambda task: task.config,
    "callback": lambda task: task.trainer.callbacks[0],
    "a library's object": lambda task: task.settings,
}


@pytest.mark.parametrize("home", HOMES)
def test_each_batch_of_a_step_is_replayed_with_the_setting_that_a_hook_gave_it(home):
    start = 0 if home == "a library's object" else 8  # the others need no step to have been watched

    class Sets(L.Callback):
        def on_train_start(self, trainer, task):
            HOMES[home](task).beta = 1.0

        def on_train_batch_start(self, trainer, task, batch, index):
            if index >= start:
                HOMES[home](task).beta = index / 4

    def run(by_hand, *callbacks):
        task = Scaled(lambda task: HOMES[home](task).beta, by_hand)
        task.hparams.update(beta=1.0)
        task.config, task.settings = BertConfig(), BertConfig()
        return everything(fit(task, batches("........r."), Sets(), *callbacks, accumulate_grad_batches=2))

    torch.testing.assert_close(run(False, guard := GradGuard()), run(True))
    assert actions(guard) == [(4, "repaired")]


@pytest.mark.parametrize(("size", "action"), [(1, "repaired"), (2, "skipped")])
def test_a_step_whose_batches_had_other_hooks_is_skipped(size, action):
    class Masks(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.handle = self.net[0].weight.register_hook(lambda gradient: gradient * batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.handle.remove()

    fit(Masks(), batches("r."), guard := GradGuard(), accumulate_grad_batches=size)
    assert actions(guard) == [(0, action)]


def test_so_is_one_whose_hook_has_removed_itself():
    class ScalesOnce(Task):
        def on_train_batch_start(self, batch, batch_idx):
            handle = self.net[0].register_forward_hook(lambda _, __, y: handle.remove() or reversed_by(2, y))

    fit(ScalesOnce(mask_product=True), batches(".r."), guard := GradGuard())
    assert actions(guard) == [(1, "skipped")]
    assert "the model's hooks" in guard.incidents[0].reason
