"""Non-finite values that the user's code puts in a buffer cost no step, and a bad batch's still do."""

import logging

import pytest
import torch
from harness import NAN, Guarded, Weights, stepper
from torch import nn

from gradguard import GuardedOptimizer

X = torch.tensor([1.0, 2.0])


def mask_of(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


class Keeper(Weights):
    def __init__(self):
        super().__init__([1.0, 1.0])
        start = torch.full((2,), torch.inf)
        self.register_buffer("lowest", start)
        for name in ("grown", "prior", "distances", "padded", "usual", "staged", "best", "scores", "center"):
            self.register_buffer(name, torch.zeros(2))
        for name in ("rarity", "recall"):
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("made", None)
        self.worst = torch.inf

    def grows_a_mask(self, index):
        self.grown = mask_of(index + 1)

    def makes_a_mask(self, index):
        self.made = mask_of(3) if index % 2 else None

    def takes_the_logarithm_of_counts(self, index):
        self.prior.copy_((X * index % 2).log())

    def resets_a_minimum(self, index):
        self.lowest.copy_(X if index % 2 else X / 0)

    def hides_a_distance(self, index):
        self.distances[0] = float("inf") if index % 2 else 1

    def pads_a_variable_first(self, index):
        row = torch.full((2,), torch.nan)
        row[: index % 3] = 1
        self.staged.copy_(row.detach())

    def resets_to_an_attribute(self, index):
        self.best.fill_(self.worst)
        if index % 2:
            self.best.clamp_(max=1)

    def records_a_score_of_nothing(self, index):
        self.scores.copy_((X * index % 2) / (X * index % 2))
        logging.debug("%s", self.scores.mean())

    def weighs_a_class_that_is_absent(self, index):
        self.rarity = 1 / (X * index % 2)
        return self.rarity[0] * 2

    def cleans_a_score_of_nothing(self, index):
        earlier = self.recall.nan_to_num()
        self.recall.copy_((X * index % 2) / (X * index % 2))
        return earlier

    def averages_a_score_of_nothing(self, index):
        self.usual.lerp_((X * index % 2) / (X * index % 2), 0.1)

    def pads(self, index):
        self.padded = torch.where(index % 3 > X, torch.nan, X)


WRITES = [name for name in vars(Keeper) if name[0] != "_"]


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_the_users_own_values_stay_and_cost_no_step(write, has_closure):
    model, unguarded = Keeper(), Keeper()
    step = stepper(model, has_closure)
    for index in range(6):
        gradient = step(lambda index=index: (getattr(model, write)(index), (model.w * X).sum())[1])
        getattr(unguarded, write)(index)
        assert gradient is not None
        torch.testing.assert_close(model.state_dict(), unguarded.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("value", [NAN, 1e30], ids=["missing", "overflows"])
def test_a_value_that_fails_the_next_two_steps_goes_back(value, has_closure):
    model = Keeper()
    step = stepper(model, has_closure)

    def loss(x):
        result = (model.w - model.center).square().sum()
        model.center += x.square()
        return result

    gradients = [step(lambda x=x: loss(x)) for x in (X, X * value, X, X, X)]
    assert [each is None for each in gradients] == [False, False, True, True, False]
    assert model.center.tolist() == [2, 8]


@pytest.mark.parametrize("has_closure", [True, False])
@pytest.mark.parametrize("kinds", ["..x.x.", "." * 20 + "xx."])
def test_one_that_steps_can_live_with_stays_through_other_faults(kinds, has_closure):
    model = Keeper()
    step = stepper(model, has_closure)
    step(lambda: (model.usual.add_(X % 2 / (X % 2)), model.w.sum())[1])
    gradients = [step(lambda kind=kind: model.w.sum() * (NAN if kind == "x" else 1)) for kind in kinds]
    assert [each is None for each in gradients] == [kind == "x" for kind in kinds]
    assert model.usual.isnan().tolist() == [False, True]


def test_a_batch_that_spoils_batch_norm_is_a_fault_though_the_gradient_is_finite():
    model = Weights([1.0, 1.0])
    model.norm = nn.BatchNorm1d(1)
    assert stepper(model, has_closure=True)(lambda: (model.norm(X[:, None] * NAN), model.w.sum())[1]) is None
    assert model.norm.running_mean.tolist() == [0]


def test_a_plain_loops_skip_keeps_a_reset_and_a_grown_cache_and_takes_back_the_batchs_nan():
    model = Keeper()
    step = stepper(model, has_closure=False)
    model.lowest.zero_()
    step(model.w.sum)
    model.lowest.fill_(torch.inf)

    def loss():
        model.grown = torch.arange(5.0)
        return (model.w * NAN).sum()

    assert step(loss) is None
    assert (model.lowest.isposinf().all(), len(model.grown)) == (True, 5)
    assert step(lambda: (model.w * model.padded.add_(X * NAN)).sum()) is None
    assert model.padded.tolist() == [0, 0]


def test_what_a_plain_loop_writes_between_its_steps_costs_none():
    model = Keeper()
    step = stepper(model, has_closure=False)
    for index in range(6):
        assert step(lambda: (model.prior.clamp_(max=1), model.w.sum())[1]) is not None
        if index == 3:
            model.usual.copy_(X % 2 / (X % 2))  # an accuracy by class, of which one was absent
            model.prior.copy_(X / 0)
            assert step(model.w.sum) is not None
    assert model.usual.isnan().tolist() == [False, True]


def test_a_step_that_grows_a_mask_is_still_repaired():
    model = Keeper()
    step = stepper(model, has_closure=True)
    x = torch.tensor([0.0, 4.0])
    assert step(lambda: (model.grows_a_mask(4), (x * model.w).sqrt()[1])[1]).tolist() == [0, 1]
    assert model.grown.equal(mask_of(5))


def test_a_weight_that_the_user_sets_to_minus_infinity_is_no_damage():
    model = Weights([1.0, 2.0, 3.0])
    step = stepper(model, has_closure=True)
    for index in range(105):  # past the next look at the weights
        if index == 5:
            model.w.data[2] = -torch.inf
        assert step(lambda: model.w.softmax(0)[0]) is not None


@pytest.mark.parametrize("has_closure", [True, False])
def test_nor_is_a_nan_that_an_unused_weight_began_with(has_closure):
    model = Weights([1.0, 2.0])
    model.unused = nn.Parameter(torch.tensor([NAN, 0]))
    step = stepper(model, has_closure)
    gradients = [step(lambda factor=factor: model.w.sum() * factor) for factor in (1, 1, NAN, 1)]
    assert [each is None for each in gradients] == [False, False, True, False]


def test_a_queue_of_labels_keeps_their_gaps():
    model = Weights([1.0, 1.0])
    model.register_buffer("queue", torch.zeros(4))
    guarded = Guarded(model)
    for first in (1.0, 2.0, 3.0):
        labels = torch.tensor([first, NAN])

        def closure(labels=labels):
            model.zero_grad()
            model.queue = torch.cat([labels, model.queue])[:4]
            (loss := model.w[0] * labels[0]).backward()
            return loss

        guarded.optimizer.step(closure)
    assert not guarded.optimizer.incidents
    torch.testing.assert_close(model.queue, torch.tensor([3, NAN, 2, NAN]), equal_nan=True)


@pytest.mark.parametrize("after_backward", [False, True])
def test_a_batch_that_a_plain_loop_drops_by_itself_costs_no_healthy_step(after_backward):
    def run(is_guarded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = GuardedOptimizer(optimizer, model) if is_guarded else optimizer
        for index in range(6):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 2) * (NAN if index == 3 else 1)).square().mean()
            if after_backward or loss.isfinite():
                loss.backward()
            if loss.isfinite():
                optimizer.step()
        return model, optimizer

    (model, optimizer), (expected, _) = run(True), run(False)
    torch.testing.assert_close([*model.parameters()], [*expected.parameters()], rtol=0, atol=0)
    assert all(each.isfinite().all() for each in model.buffers())
    assert [(each.step, each.action) for each in optimizer.incidents] == [(3, "repaired")]


def test_a_plain_loop_does_not_train_on_with_statistics_that_never_move():
    model = Weights([1.0, 1.0])
    model.norm = nn.BatchNorm1d(1)
    step = stepper(model, has_closure=False)
    gradients = [step(lambda: (model.norm(X[:, None] * NAN), model.w.sum())[1]) for _ in range(7)]
    assert [each is None for each in gradients] == [False] * 4 + [True] * 3


def test_nor_does_it_mend_a_step_whose_own_batch_has_spoiled_them():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    step, x = stepper(model, has_closure=False), torch.tensor([[1, 2], [NAN, 0], [3, 1]])
    assert [step(lambda: model(x * x.isfinite()).sin().sum()) for _ in range(5)] == [None] * 5
