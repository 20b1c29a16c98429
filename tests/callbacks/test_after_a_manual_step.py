"""What `training_step` does after its optimizer's step, or a hook between batches, with the results of a bad pass."""

import copy
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import NAN, fit
from torch import nn

from gradguard import GradGuard

BAD = 4


def batches(spoil=None):
    found = list(torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(0)))
    if spoil is not None:
        found[BAD][2] = spoil
    return found


def softplus(z, by_hand):
    return F.softplus(z) if by_hand else torch.log(1 + z.exp())


class Balanced(L.LightningModule):
    def __init__(self, by_hand=False):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.by_hand = False, by_hand
        self.net = nn.Linear(4, 4, bias=False)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("saliency", torch.zeros(4))
        self.usual = {"norm": 1.0, "term": 1.0}

    def training_step(self, x, batch_idx):
        self.optimizers().zero_grad()
        h = self.net(x)
        h.retain_grad()
        size = h.norm(dim=1) if self.by_hand else h.square().sum(1).sqrt()
        terms = {"soft": softplus(h.tanh() + x.amax(), self.by_hand).mean()}
        term = terms["soft"].item()
        self.manual_backward(
            size.mean()
            + terms["soft"] / self.usual["term"]
            + (h.tanh() * (self.centre + self.teacher(x).tanh())).mean()
        )
        norm = nn.utils.clip_grad_norm_(self.net.parameters(), self.usual["norm"])
        self.optimizers().step()
        self.usual = {"norm": (self.usual["norm"] + norm.item()) / 2, "term": (self.usual["term"] + term) / 2}
        self.centre.lerp_(h.detach().tanh().mean(0), 0.5)
        self.saliency += h.grad.abs().sum(0)
        self.teacher.weight.lerp_(self.net.weight.detach(), 0.5)
        self.log_dict(terms, on_epoch=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def outcome(trainer):
    module = trainer.lightning_module
    return module.state_dict(), getattr(module, "usual", {}), trainer.callback_metrics


@pytest.mark.parametrize(
    ("spoil", "policy", "action"),
    [(0, None, "repaired"), (100, None, "repaired"), (NAN, None, "skipped"), (NAN, "unattended", "repaired")],
    ids=["a slope", "an overflow", "a bad row", "a dropped row"],
)
def test_the_rest_of_the_step_has_the_repaired_values_or_leaves_nothing(spoil, policy, action):
    guard, data = GradGuard(policy), batches(spoil)
    guarded = fit(Balanced(), data, guard)
    data[BAD] = data[BAD][data[BAD].isfinite().all(1)]
    kept = data[:BAD] + data[BAD + (action == "skipped") :]
    assert [each.action for each in guard.incidents] == [action]
    torch.testing.assert_close(outcome(guarded), outcome(fit(Balanced(by_hand=True), kept)), rtol=1e-4, atol=1e-5)


class SharedFake(L.LightningModule):
    """The second optimizer goes back through a graph that the first one's repair has changed."""

    def __init__(self, by_hand=False):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.by_hand = False, by_hand
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def generate(self, x):
        z = self.generator(x.tanh()) + x
        return (F.softplus(z) if self.by_hand else torch.log(1 + z.exp())) @ torch.eye(4) / 100

    def training_step(self, x, batch_idx):
        fake = self.generate(x)
        for optimizer, sample in zip(self.optimizers(), [fake.detach(), None], strict=True):
            optimizer.zero_grad()
            self.manual_backward(self.critic(-fake if sample is None else sample).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.critic, self.generator)]


def test_a_graph_that_a_repair_has_changed_can_still_be_used():
    guarded = fit(SharedFake(), batches(100), guard := GradGuard())
    assert {each.action for each in guard.incidents} == {"repaired"}
    torch.testing.assert_close(outcome(guarded), outcome(fit(SharedFake(by_hand=True), batches(100))))


class FedByAHook(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.usual = nn.Linear(4, 4), 1.0

    def training_step(self, x, batch_idx):
        term = softplus(self.net(x).tanh() + x, False).mean()
        return {"loss": term / self.usual + self.net(x.tanh()).square().mean(), "term": term.detach()}

    def on_train_batch_end(self, outputs, x, batch_idx):
        self.usual = (self.usual + outputs["term"].item()) / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_step_is_skipped_if_a_hook_has_kept_a_failed_batchs_outputs_for_the_next():
    fit(module := FedByAHook(), batches(100), guard := GradGuard(), accumulate_grad_batches=2)
    assert [(each.action, "usual" in each.reason) for each in guard.incidents] == [("skipped", True)]
    assert 0 < module.usual < 2


@pytest.mark.filterwarnings("ignore::gradguard.GuardWarning")
@pytest.mark.parametrize("can_hand_over", [True, False])
def test_a_later_optimizer_never_steps_by_a_weight_from_the_failed_pass(can_hand_over, monkeypatch):
    if not can_hand_over:
        monkeypatch.setattr("gradguard.callbacks.manual.stale_variables", lambda *_: 1 / 0)

    class Trusting(SharedFake):
        def training_step(self, x, batch_idx):
            first = softplus(self.critic(x.tanh()) + x, False).mean()
            second = self.generator(x.tanh()).square().mean() / (1 + first.detach())
            for optimizer, loss in zip(self.optimizers(), [first, second], strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()

    fit(Trusting(), batches(100), guard := GradGuard())
    assert [each.action for each in guard.incidents] == ["repaired", "skipped"]


def test_two_optimizers_that_share_a_backward_pass_both_get_its_repair():
    class OneLoss(SharedFake):
        def training_step(self, x, batch_idx):
            term = self.critic(self.generate(x)).square().mean()
            self.manual_backward(2 * term)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.log("term", term, on_epoch=True, batch_size=1)

    torch.testing.assert_close(
        outcome(fit(OneLoss(), batches(100), GradGuard())), outcome(fit(OneLoss(by_hand=True), batches(100)))
    )


MEMORIES = {
    "a list": (list, lambda memory, z: memory.append(z), lambda memory: sum(memory)),
    "a dict": (dict, lambda memory, z: memory.update(z=z), lambda memory: memory.get("z", 0)),
    "a tensor": (lambda: torch.zeros(4), torch.Tensor.copy_, lambda memory: memory.clone()),
    "an object": (SimpleNamespace, lambda memory, z: setattr(memory, "z", z), lambda memory: getattr(memory, "z", 0)),
}


@pytest.mark.parametrize(("make", "write", "read"), MEMORIES.values(), ids=MEMORIES)
def test_a_write_through_a_variable_reaches_what_the_repaired_step_has_stored(make, write, read):
    class Remembers(L.LightningModule):
        def __init__(self, by_hand):
            super().__init__()
            torch.manual_seed(0)
            self.automatic_optimization, self.by_hand = False, by_hand
            self.net = nn.Linear(4, 4, bias=False)

        def training_step(self, x, batch_idx):
            if batch_idx % 2 == 0:
                self.memory = make()
            memory, z = self.memory, self.net(x)
            inverse = torch.where(z != 0, 1 / (torch.where(z != 0, z, 1) if self.by_hand else z), 1)
            self.optimizers().zero_grad()
            self.manual_backward(inverse.tanh().mean() + (z - read(memory)).square().mean())
            self.optimizers().step()
            write(memory, z.detach().mean(0))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    fit(guarded := Remembers(False), batches(0.0), guard := GradGuard())
    fit(by_hand := Remembers(True), batches(0.0))
    assert [incident.action for incident in guard.incidents] == ["repaired"]
    torch.testing.assert_close(guarded.state_dict(), by_hand.state_dict())


def test_a_retained_gradient_behind_a_later_optimizers_weights_is_the_repaired_one():
    class Densifies(L.LightningModule):
        def __init__(self, by_hand):
            super().__init__()
            torch.manual_seed(0)
            self.automatic_optimization, self.by_hand = False, by_hand
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.register_buffer("saliency", torch.zeros(()))

        def training_step(self, y):
            optimizer, _ = self.optimizers()
            optimizer.zero_grad()
            (points := self.second(self.first(y + 1))).retain_grad()
            ratio = points / (torch.where(y > 0, y, 1) if self.by_hand else y)
            self.manual_backward(torch.where(y > 0, ratio, 0).tanh().mean())
            optimizer.step()
            self.saliency += points.grad.norm()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (self.second, self.first)]

    fit(guarded := Densifies(False), batches(0.0), guard := GradGuard())
    fit(by_hand := Densifies(True), batches(0.0))
    assert [incident.action for incident in guard.incidents] == ["repaired"]
    torch.testing.assert_close(guarded.state_dict(), by_hand.state_dict())
