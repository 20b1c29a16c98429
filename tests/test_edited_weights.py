"""A step that edits weights only now and then may first do so on a bad step, when no copy of them was kept."""

import pytest
import torch
from torch import nn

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
