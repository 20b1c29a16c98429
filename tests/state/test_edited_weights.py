"""A step may edit or replace weights by itself, and may first do so on a bad step, when no copy of them was kept."""

import copy

import pytest
import torch
from harness import NAN, Guarded
from torch import nn
from torchmetrics.aggregation import RunningMean

from gradguard import GuardedOptimizer


def average_in_place(target, online):
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.data.lerp_(new.data, 0.5)


def average_into_new_memory(target, online):
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.data = (old.data + new.data) / 2


@torch.no_grad()
def average_all_at_once(target, online):
    torch._foreach_lerp_([*target.parameters()], [*online.parameters()], 0.5)


def load(target, online):
    target.load_state_dict(online.state_dict())


def run(update, updates_first, is_in_the_model, lost=None):
    """Steps 5 and 10 are bad, and update the target. With `lost`, it is the fix by hand, which omits those steps."""
    torch.manual_seed(0)
    online, target = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    model = nn.ModuleList([online, target] if is_in_the_model else [online])
    optimizer = torch.optim.SGD(online.parameters(), lr=0.1)
    guarded = GuardedOptimizer(optimizer, model) if lost is None else optimizer
    skipped = []
    for step, x in enumerate(torch.randn(12, 3, 2)):
        is_due = step in (5, 10)
        labels = torch.tensor([1.0, 1, torch.nan if is_due and lost is None else 1])[:, None]
        mask = torch.tensor([1.0, 1, 0])[:, None]

        def closure(x=x, is_due=is_due, labels=labels, mask=mask):
            optimizer.zero_grad()
            if is_due and updates_first:
                update(target, online)
            loss = ((online(x) - target(x) - labels) ** 2 * mask).sum()
            loss.backward()
            if is_due and not updates_first:
                update(target, online)
            return loss

        if lost and step in lost:
            closure()
            continue
        guarded.step(closure)
        if lost is None and guarded.skipped:
            skipped.append(step)
    return [*online.parameters(), *target.parameters()], skipped


@pytest.mark.parametrize("is_in_the_model", [True, False], ids=["in the model", "outside"])
@pytest.mark.parametrize("updates_first", [True, False], ids=["before the loss", "after it"])
@pytest.mark.parametrize("update", [average_in_place, average_into_new_memory, average_all_at_once, load])
def test_the_first_edit_happens_once_and_the_next_is_repaired(update, updates_first, is_in_the_model):
    found, skipped = run(update, updates_first, is_in_the_model)
    assert skipped in ([5], [])
    torch.testing.assert_close(found, run(update, updates_first, is_in_the_model, lost=skipped)[0])


def test_an_average_outside_the_model_that_starts_late_and_that_nothing_reads():
    model, average = nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)
    guarded, start = Guarded(model), average.bias.item()

    def loss(step):
        if step >= 5:
            average.bias.data.add_(1)
        return (model.weight.square() * torch.tensor([step < 6, 1.0])).sqrt()[0, 1]

    taken = [guarded.step(lambda step=step: loss(step)).gradient is not None for step in range(8)]
    assert (taken[-1], average.bias.item()) == (True, pytest.approx(start + 3))


class Learner(nn.Module):
    """Each step reads a target network and a codebook, and then replaces both."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.online = nn.Linear(2, 2)
        self.target = nn.Linear(2, 2)
        self.codebook = nn.Parameter(torch.ones(2))
        self.snapshots = nn.ModuleList()
        self.running = RunningMean(window=3, nan_strategy="disable")

    def forward(self, x, penalty):
        z = self.online(x)
        loss = (z - self.target(x).detach() - self.codebook.detach()).square().mean() + penalty(z)
        self.target = copy.deepcopy(self.online)
        self.codebook = nn.Parameter(0.5 * self.codebook + 0.5 * z.mean(0))
        self.snapshots.append(nn.Identity())
        self.register_buffer(f"mean_{len(self.snapshots)}", x.mean())
        self.running.update(x[0, 0])
        return loss


FAULTS = {
    "an empty mean": (lambda z: (z * (z > 99)).sum() / (z > 99).sum(), lambda z: 0),
    "an overflow": (lambda z: (z + 200).exp().sum().log(), lambda z: z.logsumexp((0, 1))),
    "no repair": (lambda z: z.sum() * NAN, None),
    "a spoiled codebook": (lambda z: z.mul_(NAN).sum(), None),
}


@pytest.mark.parametrize(("fault", "fix"), FAULTS.values(), ids=FAULTS)
def test_submodules_weights_and_buffers_that_a_step_replaces_have_seen_it_once(fault, fix):
    def train(penalties, is_guarded):
        model = Learner()
        optimizer = torch.optim.SGD(model.online.parameters(), lr=0.1)
        stepper = GuardedOptimizer(optimizer, model) if is_guarded else optimizer
        for x, penalty in zip(torch.randn(len(penalties), 3, 2), penalties, strict=True):

            def closure(x=x, penalty=penalty):
                optimizer.zero_grad()
                (loss := model(x, penalty)).backward()
                return loss

            if penalty:
                stepper.step(closure)
        return model.state_dict(), len(model.snapshots), model.running.compute()

    healthy = [torch.mean] * 4
    torch.testing.assert_close(train([*healthy, fault, torch.mean], True), train([*healthy, fix, torch.mean], False))
