"""Which action a bad step gets once an earlier one is used up, and what is counted when the scaler acts instead."""

import copy

import lightning as L
import pytest
import torch
from conformance.loops import Net, optimizer_for
from harness import NAN, Guarded, Weights, fit
from tasks import batches

from gradguard import GradGuard, GuardedOptimizer


def counts_of(guard):
    _, header, *_, totals = guard.summary().splitlines()
    return dict(
        zip(header.replace("rolled back", "rolled_back").split()[1:], map(int, totals.split()[2:]), strict=True)
    )


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"actions": ["skip", "observe"]}, "sso.sso"),
        ({"actions": ["skip"], "modules": {"*": {"actions": ["skip", "observe"]}}}, "sso.sso"),
        ({"actions": ["rollback", "observe"], "rollback": {"max_rollbacks": 2}}, "rro.ooo"),
    ],
)
def test_observe_always_applies(policy, expected):
    class Faulty(Weights):
        def forward(self, factor):
            self.norm(torch.full((2, 1), float(factor)))
            return self.w.sum()

    model = Faulty([1.0])
    model.norm = torch.nn.BatchNorm1d(1, affine=False)
    guarded, found = Guarded(model, policy | {"skip": {"max_consecutive": 2}}), ""
    for factor in (NAN, NAN, NAN, 1, NAN, NAN, NAN):
        model.norm.reset_running_stats()
        before = counts_of(guarded.optimizer)
        guarded.step(lambda factor=factor: model(factor))
        (outcome,) = (name for name, count in counts_of(guarded.optimizer).items() if count > before.get(name, 0))
        found += outcome[0].replace("c", ".")
    assert found == expected


@pytest.mark.parametrize("has_closure", [True, False])
def test_steps_that_the_scaler_withholds_are_not_clean(has_closure):
    model, scaler = Weights([1.0]), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model, scaler=scaler)

    def closure():
        optimizer.zero_grad()
        scaler.scale(loss := model.w.half().sum().float()).backward()
        return loss

    for _ in range(6):
        optimizer.step(closure) if has_closure else (closure(), optimizer.step())
    assert {name: count for name, count in counts_of(optimizer).items() if count} == {"clean": 2, "withheld": 4}
    assert (optimizer.incidents, scaler.get_scale()) == ((), 2**15)


@pytest.mark.parametrize(("outside", "weight"), [(1.0, -1), (0.0, 1)], ids=["the fault in the closure", "before it"])
def test_a_batch_that_is_accumulated_outside_the_closure(outside, weight):
    model = Weights([1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)

    def backward(first):
        (loss := (torch.tensor([first, 4.0]) * model.w).sqrt()[1]).backward()
        return loss

    optimizer.zero_grad()
    backward(outside)
    optimizer.step(lambda: backward(1 - outside))
    assert model.w.item() == weight
    assert ("earlier_fault" in optimizer.incidents[0].reason_codes) == (not outside)


def test_a_trainer_can_be_copied_during_fit_and_the_copy_is_its_own(tmp_path):
    copies = []

    class Copies(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch["x"], batch["gain"])

        def on_train_epoch_end(self):
            copies.append(copy.deepcopy(self.trainer))

        def configure_optimizers(self):
            return optimizer_for(self)

    trainer = fit(Copies(), batches(".r"), GradGuard())
    copies[0].fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 99
    copies[0].save_checkpoint(tmp_path / "copy.ckpt")
    assert (torch.load(tmp_path / "copy.ckpt")["global_step"], trainer.global_step) == (99, 2)


def test_a_known_fault_that_only_a_trace_can_clear_does_not_pass_for_an_overflow():
    def run(by_hand):
        model, scaler = Weights([1.0, 2.0, 3.0]), torch.amp.GradScaler("cpu", init_scale=256.0)
        optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model, scaler=scaler)
        y = torch.tensor([0.0, NAN, 2.5])

        def closure():
            optimizer.zero_grad()
            keep = ~y.isnan()
            error = (model.w - (y.nan_to_num() if by_hand else y)).abs()
            knee = 0.6 * error[keep].max().item()
            loss = torch.where(error < knee, error, (error * error + knee * knee) / (2 * knee))[keep].mean()
            scaler.scale(loss).backward()
            return loss

        for _ in range(4):
            optimizer.step(closure)
        return model.w, scaler.get_scale()

    torch.testing.assert_close(run(by_hand=False), run(by_hand=True))
