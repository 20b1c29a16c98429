"""Bad samples in each loop, on each device, and where the dataset has them."""

import gc
from dataclasses import asdict
from pathlib import Path

import bad_rows
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from conformance.loops import LOOPS, Job, Net
from harness import NAN, fit, loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

import gradguard
from gradguard import GradGuard, GuardedOptimizer
from gradguard.diagnosis.sites import fingerprint_of
from gradguard.records.incident import Site

PARTIAL = {"repair": {"accept": ["exact", "convention", "partial"]}}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
BAD = [3, 17, 22, 39]


@pytest.mark.parametrize("name", ["automatic", "manual", "closures", "scaled_closures"])
def test_a_run_equals_the_one_filtered_by_hand(name, device):
    rows = [[], [2], [], [0, 5], [7]]
    steps = [{"x": torch.randn(8, 3), "gain": torch.ones(8, 1)} for _ in rows]
    for batch, bad in zip(steps, rows, strict=True):
        batch["x"][bad, 0] = NAN
    filtered = [{key: value[batch["x"].isfinite().all(1)] for key, value in batch.items()} for batch in steps]
    guarded, by_hand = Job(Net(), steps, device, True, PARTIAL), Job(Net(), filtered, device, False)
    LOOPS[name](guarded), LOOPS[name](by_hand)
    torch.testing.assert_close(guarded.state(), by_hand.state())
    incidents = guarded.guard.incidents
    assert [(each.step, each.dropped_samples) for each in incidents] == [
        (step, tuple((0, row) for row in bad)) for step, bad in enumerate(rows) if bad
    ]
    assert guarded.guard.swaps == ()


class Regression(L.LightningModule):
    def __init__(self, raises=False):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.raises, self.sizes = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), raises, []

    def loss(self, x, y):
        out = self.net(x)[:, 0]
        return -torch.distributions.Normal(out, 1.0).log_prob(y).mean() if self.raises else F.mse_loss(out, y)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        self.sizes.append(self.trainer.estimated_stepping_batches)  # which starts the loader early
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Filtered(Regression):
    def training_step(self, batch):
        return super().training_step([each[batch[0].isfinite().all(1)] for each in batch])


def dataset():
    x, y = torch.randn(40, 3, generator=torch.Generator().manual_seed(1)), torch.linspace(-1, 1, 40)
    x[BAD, 2] = NAN
    return TensorDataset(x, y)


def batches():
    return list(DataLoader(dataset(), batch_size=5))


def filtered_batches():
    return [[each[x.isfinite().all(1)] for each in (x, y)] for x, y in batches()]


@pytest.mark.parametrize("raises", [False, True], ids=["quietly", "raising"])
def test_accumulation_and_logged_means(raises):
    guard, module, by_hand = GradGuard(PARTIAL), Regression(raises), Regression(raises)
    logged = fit(module, batches(), guard, accumulate_grad_batches=2).callback_metrics
    expected = fit(by_hand, filtered_batches(), accumulate_grad_batches=2).callback_metrics
    torch.testing.assert_close((module.state_dict(), logged), (by_hand.state_dict(), expected))
    assert [each.dropped_samples for each in guard.incidents] == [((0, 3),), ((1, 2),), ((0, 2),), ((1, 4),)]


class TwoOptimizers(Regression):
    """They share a backward pass, and the second one's gradient is finite even with a bad sample."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.offset = False, nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(*batch) + (self.offset - batch[1]).square().mean())
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(parameters, lr=0.1) for parameters in (self.net.parameters(), [self.offset])]


def test_each_optimizer_steps_without_the_bad_samples():
    module, by_hand = TwoOptimizers(), TwoOptimizers()
    fit(module, batches(), GradGuard(PARTIAL))
    fit(by_hand, filtered_batches())
    torch.testing.assert_close(module.state_dict(), by_hand.state_dict())


def test_a_resumed_run_needs_no_trace_unless_its_policy_forbids_the_drop():
    fit(Regression(), batches(), GradGuard(PARTIAL)).save_checkpoint("last.ckpt")
    for policy, action in ((PARTIAL, "repaired"), (None, "skipped")):
        guard = GradGuard(policy)
        trainer = L.Trainer(callbacks=[guard], max_epochs=2, accelerator="cpu", **QUIET)
        trainer.fit(Regression(), DataLoader(dataset(), batch_size=5), ckpt_path="last.ckpt")
        assert [each.action for each in guard.incidents[4:]] == [action] * 4
        assert bool(guard.incidents[4].path) == (policy is None)  # only a trace gives one


def test_a_reproducer_shows_the_drop_and_accepts_the_fix_by_hand():
    fit(Regression(), batches(), GradGuard(PARTIAL), max_steps=1)
    (path,) = Path().rglob("*.ggrepro")
    again = gradguard.replay(path, Regression())
    assert again.reproduced and again.incident.reason_codes[0] == "samples"
    assert again.original.dropped_samples == ((0, 3),)
    assert gradguard.replay(path, Filtered()).gradient_matches


def test_a_step_that_fetches_its_own_batches_says_why_it_skips():
    class Fetching(Regression):
        def training_step(self, dataloader_iter):
            return self.loss(*next(dataloader_iter)[0])

    fit(Fetching(), batches(), guard := GradGuard(PARTIAL), max_steps=1)
    assert "`dataloader_iter`" in guard.incidents[0].reason


def indices_in(guard):
    return sorted(index for each in guard.incidents for index in each.culprits[0].dataset_indices)


@pytest.mark.parametrize(("policy", "workers", "accumulate"), [(None, 0, 3), (PARTIAL, 2, 2)])
def test_dataset_indices_under_lightning(policy, workers, accumulate):
    class Normalizing(Regression):
        def on_after_batch_transfer(self, batch, index):
            return [batch[0] * 2, batch[1]] if accumulate == 3 else batch

    def state_after(*callbacks):
        shuffled = DataLoader(dataset(), 6, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "accelerator": "cpu", **QUIET}
        L.Trainer(callbacks=list(callbacks), **options).fit(Normalizing(), shuffled)
        return torch.get_rng_state()

    guard = GradGuard(policy)
    assert state_after(guard).equal(state_after())
    assert indices_in(guard) == sorted(BAD * 2)
    assert {each.culprits[0].bad_column for each in guard.incidents} == {2}


def test_a_fit_leaves_loaders_as_they_were():
    gc.collect()  # other tests' optimizers listen for as long as they live
    before = dict(vars(_BaseDataLoaderIter))
    fit(Regression(), batches(), GradGuard(), max_steps=1)
    assert dict(vars(_BaseDataLoaderIter)) == before


def one_ahead(source):
    iterator = iter(source)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def by_target(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[1]))


@pytest.mark.parametrize(
    ("feed", "collate", "expected"), [(iter, None, BAD), (one_ahead, None, BAD), (iter, by_target, [])]
)
def test_dataset_indices_in_a_plain_loop_are_right_or_absent(feed, collate, expected):
    model = Regression().double()
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)
    for x, y in feed(DataLoader(dataset(), 6, shuffle=True, collate_fn=collate)):

        def closure(x=x.double(), y=y.double()):  # noqa: B008
            optimizer.zero_grad()
            (loss := model.loss(x, y)).backward()
            return loss

        optimizer.step(closure)
    assert optimizer.incidents and indices_in(optimizer) == expected


def test_a_shuffling_loader_does_not_vouch_for_a_step_that_pairs_its_rows():
    class Pairing(Regression):
        def loss(self, x, y):
            first, second = self.net(x).chunk(2)  # of three rows, the last is broadcast to both others
            return (first - second).square().mean()

    guard = GradGuard(PARTIAL)
    trainer = L.Trainer(callbacks=[guard], max_epochs=1, accelerator="cpu", **QUIET)
    trainer.fit(Pairing(), DataLoader(TensorDataset(*dataset()[:8]), 4, shuffle=True))
    assert [each.action for each in guard.incidents] == ["skipped"]


@pytest.mark.parametrize(("size", "action"), [(8, "skipped"), (6, "repaired")])
def test_a_second_loaders_batch_keeps_its_rows(size, action):
    class SemiSupervised(Regression):
        def training_step(self, batch):
            (x, y), (unlabelled,) = batch
            return self.loss(x, y) + self.net(unlabelled).square().mean()

    labelled, unlabelled = TensorDataset(*dataset()[:8]), TensorDataset(torch.randn(size, 3))
    guard, module, by_hand = GradGuard(PARTIAL), SemiSupervised(), SemiSupervised()
    trainer = L.Trainer(callbacks=[guard], max_epochs=1, accelerator="cpu", **QUIET)
    trainer.fit(module, [DataLoader(labelled, 8, shuffle=True), DataLoader(unlabelled, size, shuffle=True)])
    if action == "repaired":
        fit(by_hand, [(labelled[[0, 1, 2, 4, 5, 6, 7]], unlabelled[:])])
    assert [each.action for each in guard.incidents] == [action]
    torch.testing.assert_close(module.state_dict(), by_hand.state_dict())


def test_a_checkpoint_with_the_hints_of_an_earlier_release_loads():
    fit(Regression(), batches()[1:3], GradGuard(PARTIAL)).save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    (state,) = (each for each in checkpoint["callbacks"].values() if "sites" in each)
    site = Site("[0]", "<rows of [0], [1]>", 0)
    uses = ["rows are samples", "drop rows with a NaN", "drop rows with an infinity"]
    state["sites"] = [{"site": asdict(site), "source": fingerprint_of(site), "uses": uses, "swap": None}]
    torch.save(checkpoint, "last.ckpt")
    guard, module, by_hand = GradGuard(PARTIAL), Regression(), Regression()
    trainer = L.Trainer(callbacks=[guard], max_epochs=2, accelerator="cpu", **QUIET)
    trainer.fit(module, loader(batches()[:2]), ckpt_path="last.ckpt")
    fit(by_hand, [*batches()[1:3], *filtered_batches()[:2]])
    assert [(each.dropped_samples, each.path) for each in guard.incidents] == [(((0, 3),), ())]
    torch.testing.assert_close(module.state_dict(), by_hand.state_dict())


def test_the_example_trains_as_well_as_the_table_cleaned_by_hand():
    errors, named = bad_rows.compare(rows=1280, epochs=2)
    assert errors["dropping samples"] < 1.15 * errors["table cleaned by hand"] < errors["skipping steps"] / 2
    features, _ = bad_rows.table(1280, seed=0, bad_share=bad_rows.BAD_SHARE)
    assert named == set(features.isnan().any(1).nonzero().flatten().tolist())
