"""An optimizer that does things around its closure, as SAM does: a step is right, or it is skipped without a trace."""

import lightning as L
import pytest
import torch
from harness import fit

from gradguard import GradGuard, GuardedOptimizer


class Sam(torch.optim.SGD):
    """`has_gradient` says that the caller has run the first pass."""

    has_gradient = False

    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        if not self.has_gradient:
            closure()
        before, weight.data = weight.data, weight.data + 0.05 * weight.grad / weight.grad.norm()
        self.zero_grad()
        loss = closure()
        weight.data = before - 0.01 * weight.grad
        return loss


class SamAfterAPass(Sam):
    has_gradient = True


class LooksAhead(torch.optim.SGD):
    """Takes its one gradient beside the weights."""

    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight.data += 0.5
        self.zero_grad()
        loss = closure()
        weight.data -= 0.5 + 0.01 * weight.grad
        return loss


class Model(L.LightningModule):
    def __init__(self, kind, fault, is_manual=False, by_hand=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))
        self.kind, self.fault, self.by_hand, self.automatic_optimization = kind, fault, by_hand, not is_manual

    def loss(self, x):
        z = x @ self.weight
        if self.fault == "discarded":
            return torch.where(z != 0, 1 / (z.where(z != 0, 1) if self.by_hand else z), 1).mean() + z.mean()
        count = (x[0, :1] != 0).sum()  # its NaN loss leaves nothing to compare a replay with
        return (z[:1] * count).sum() / (count.clamp(min=1) if self.by_hand else count) + z.square().mean()

    def training_step(self, x):
        if self.automatic_optimization:
            return self.loss(x)

        def closure():
            self.manual_backward(loss := self.loss(x))
            return loss

        if self.kind is SamAfterAPass:
            closure()
        self.optimizers().step(closure)
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        return self.kind(self.parameters())


def with_closures(model, batches, is_guarded):
    optimizer = model.configure_optimizers()
    optimizer = GuardedOptimizer(optimizer, model) if is_guarded else optimizer
    for x in batches:

        def closure(x=x):
            (loss := model.loss(x)).backward()
            return loss

        optimizer.zero_grad()
        if model.kind is SamAfterAPass:
            closure()
        optimizer.step(closure)
    return optimizer


CASES = [("automatic", Sam), ("automatic", LooksAhead)]
CASES += [(loop, kind) for loop in ("manual", "closures") for kind in (Sam, SamAfterAPass, LooksAhead)]


@pytest.mark.parametrize(("loop", "kind"), CASES)
@pytest.mark.parametrize("fault", ["discarded", "empty"])
@pytest.mark.parametrize("bad", [(0, 1), (5, 6)], ids=["at once", "later"])
def test_the_weights_are_those_of_the_fix_by_hand_without_the_skipped_batches(loop, kind, fault, bad):
    def train(batches, by_hand):
        model, guard = Model(kind, fault, loop == "manual", by_hand), GradGuard()
        if loop == "closures":
            return model.weight, with_closures(model, batches, not by_hand)
        fit(model, batches, *([] if by_hand else [guard]))
        return model.weight, guard

    batches = torch.rand(8, 4, 3) + 1
    batches[list(bad), 0] = 0
    weight, guard = train(list(batches), by_hand=False)
    skipped = {each.step for each in guard.incidents if each.action == "skipped"}
    expected, _ = train([each for index, each in enumerate(batches) if index not in skipped], by_hand=True)
    torch.testing.assert_close(weight, expected)
    assert skipped <= set(bad)
    if loop != "manual" and kind is not SamAfterAPass and bad[0]:
        assert not skipped
    if loop == "manual" and kind is not LooksAhead and fault == "discarded":
        assert bad[1] not in skipped, "the swap that the first pass found mends both passes from then on"
