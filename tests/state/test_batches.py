"""A replay gets the batch as it arrived, or there is no repair."""

from types import SimpleNamespace

import lightning as L
import pytest
import torch
from harness import NAN, fit

from gradguard import GradGuard


def fill_in_place(holder):
    holder.y.nan_to_num_(0.0)


def replace_with_filled(holder):
    holder.y = holder.y.nan_to_num(0.0)


class MasksThenFills(L.LightningModule):
    """On its edited batch, a replay would find no gap to mask, and train on the zero."""

    def __init__(self, edit, holder_of):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(1))
        self.edit, self.holder_of = edit, holder_of

    def training_step(self, batch):
        holder = self.holder_of(batch)
        y = holder.y.clone()
        self.edit(holder)
        return ((self.w - y) ** 2 * y.isfinite()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


@pytest.mark.parametrize("edit", [fill_in_place, replace_with_filled])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_step_that_edits_an_object_in_its_batch(edit, is_nested):
    holders = [SimpleNamespace(y=torch.tensor(y)) for y in ([1.0, 1.0], [3.0, NAN])]
    batches = [SimpleNamespace(inner=holder) for holder in holders] if is_nested else holders
    module = MasksThenFills(edit, (lambda batch: batch.inner) if is_nested else (lambda batch: batch))
    fit(module, batches, guard := GradGuard())
    (incident,) = guard.incidents
    if is_nested:
        assert (incident.action, incident.reason_codes) == ("skipped", ("edits_uncopied_batch",))
        assert module.w.item() == 1
    else:
        assert (incident.action, module.w.item()) == ("repaired", 2)
