import collections
import copy

import lightning as L
import pytest
import torch
from harness import NAN, Weights
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradguard import GuardedOptimizer

KINDS = ["good", "repairable", "hopeless", "good", "repairable"]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1), nn.Softplus())


def batch(index, kind):
    x, gain = torch.randn(6, 3, generator=torch.Generator().manual_seed(index)), torch.ones(6, 1)
    gain[2] = kind != "repairable"
    if kind == "hopeless":
        x[0, 0] = NAN
    return x, gain


def loss_of(model, x, gain, by_hand=False):
    y = model(x) * gain
    return ((y[gain > 0].sqrt() if by_hand else y.sqrt()[gain > 0]) - 1).square().mean()


def train(model, optimizer, kinds, by_hand=False, backward=torch.Tensor.backward, step=None):
    for kind, (x, gain) in zip(kinds, [batch(*each) for each in enumerate(kinds)], strict=True):
        if by_hand and kind == "hopeless":
            continue

        def closure(x=x, gain=gain):
            optimizer.zero_grad()
            loss = loss_of(model, x, gain, by_hand)
            backward(loss)
            return loss

        (step or optimizer.step)(closure)
    return model.state_dict(), optimizer.state_dict()["state"]


def reference(make, kinds=KINDS):
    model = network()
    return train(model, make(model.parameters()), kinds, by_hand=True)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


OPTIMIZERS = {
    "sgd": sgd,
    "fused adam": lambda parameters: torch.optim.Adam(parameters, eps=1e-3, fused=True),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_run_equals_the_one_fixed_by_hand_without_the_hopeless_batch(make):
    model = network()
    optimizer = GuardedOptimizer(make(model.parameters()), model)
    torch.testing.assert_close(train(model, optimizer, KINDS), reference(make))
    assert [(each.step, each.action) for each in optimizer.incidents] == [(1, "repaired"), (2, "skipped")]
    assert optimizer.incidents[1].culprits[0].input == "x"
    assert [swap.mended_steps for swap in optimizer.swaps] == [2]


def test_lbfgs_is_undone_when_a_later_closure_call_fails():
    model = Weights([3.0])
    optimizer = GuardedOptimizer(torch.optim.LBFGS(model.parameters(), lr=5), model)

    def closure():
        optimizer.zero_grad()
        loss = 10 * model.w.sqrt().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert (optimizer.skipped, model.w.item(), optimizer.state) == (True, 3, {})


@pytest.mark.parametrize("wrap_first", [True, False])
def test_fabric(wrap_first):
    fabric, plain = L.Fabric(accelerator="cpu"), network()
    inner = sgd(plain.parameters())
    model, optimizer = fabric.setup(plain, GuardedOptimizer(inner, plain) if wrap_first else inner)
    optimizer = optimizer if wrap_first else GuardedOptimizer(optimizer, model)
    torch.testing.assert_close(train(model, optimizer, KINDS, backward=fabric.backward), reference(sgd))
    assert len(optimizer.incidents) == 2


def test_without_a_closure_a_fault_is_skipped_then_named_then_mended():
    model, kinds = network(), ["repairable", "good", "repairable", "hopeless", "repairable", "repairable"]
    optimizer, skipped = GuardedOptimizer(sgd(model.parameters()), model), []

    def step(closure):
        closure()
        optimizer.step()
        skipped.append(optimizer.skipped)

    expected = reference(sgd, ["hopeless", "good", "hopeless", *kinds[3:]])
    torch.testing.assert_close(train(model, optimizer, kinds, step=step), expected)
    assert skipped == [True, False, True, True, False, False]
    unknown, named, hopeless, repaired = optimizer.incidents
    assert "not_traced" in unknown.reason_codes
    assert named.culprits[0].expression == repaired.culprits[0].expression == "y.sqrt()"
    assert (hopeless.culprits[0].input, hopeless.culprits[0].samples) == ("x", (0,))
    assert "needs_a_closure" in hopeless.reason_codes


def test_gradients_accumulated_before_the_closure_are_kept():
    model = Weights([1.0, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
    (0.5 * model.w).sum().backward()
    optimizer.step(lambda: (torch.tensor([0.0, 4.0]) * model.w).sqrt()[1].backward())
    assert model.w.tolist() == [0.5, -0.5]


def test_a_closure_that_stops_clearing_is_not_replayed_on_lost_gradients():
    model = Weights([1.0, 1.0])
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model)
    optimizer.step(lambda: (optimizer.zero_grad(), model.w.sum().backward()))
    optimizer.step(lambda: (torch.tensor([0.0, 4.0]) * model.w).sqrt()[1].backward())
    assert optimizer.skipped


def test_a_scaler_keeps_its_overflows_and_a_real_fault_is_repaired():
    def run(guarded):
        model, scaler = Weights([1.0, 1.0]), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        optimizer = inner = torch.optim.SGD(model.parameters(), lr=0.01)
        if guarded:
            optimizer = GuardedOptimizer(inner, model, scaler=scaler)
        for step in range(12):
            x = torch.tensor([float(step < 9), 4.0])

            def closure(x=x):
                optimizer.zero_grad()
                y = (x * model.w).half()
                loss = (y.sqrt()[1] if guarded else y[1].sqrt()).float()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                return loss

            if guarded:
                optimizer.step(closure)
            else:
                closure()
                scaler.step(inner)
                scaler.update()
        return (model.w.tolist(), scaler.get_scale()), optimizer

    result, optimizer = run(guarded=True)
    assert result == run(guarded=False)[0]
    assert result[1] < 2**16
    assert [(each.step, each.action) for each in optimizer.incidents] == [(9, "repaired")]


def test_it_is_a_real_optimizer():
    model = network()
    inner = sgd(model[0].parameters())
    optimizer = GuardedOptimizer(inner, model)
    optimizer.add_param_group({"params": model[2].parameters()})
    scheduler, hooked = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5), []
    optimizer.register_step_post_hook(lambda *_: hooked.append(True))
    train(model, optimizer, ["good"])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    scheduler.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert [group["lr"] for group in inner.param_groups] == [0.05, 0.05]
    assert (len(optimizer.state), hooked) == (4, [True])


def test_swapped_arguments_are_named():
    model = network()
    with pytest.raises(TypeError, match=r"`optimizer` must be .* got Sequential"):
        GuardedOptimizer(model, sgd(model.parameters()))


def test_an_observed_step_is_not_unscaled_twice():
    model, scaler = Weights([1.0]), torch.amp.GradScaler("cpu")
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model, scaler=scaler)

    def closure():
        optimizer.zero_grad()
        loss = 0.25 * model.w.sum() + NAN
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return loss

    optimizer.step(closure)
    assert (optimizer.incidents[0].action, model.w.item()) == ("observed", 0.75)


def beside_another_optimizer(loss, clears_both):
    """One guarded step of `model.w`. Its closure also gives `model.other` a gradient, for that one's optimizer."""
    model = Weights([1.0, 2.0])
    model.other = nn.Parameter(torch.tensor([3.0, 0.0]))
    optimizer, x = GuardedOptimizer(torch.optim.SGD([model.w], lr=0), model), torch.ones(6, 2)
    x[0, 0] = NAN

    def closure():
        (model if clears_both else optimizer).zero_grad()
        (value := loss(model.w, model.other, x)).backward()
        return value

    optimizer.step(closure)
    return optimizer.incidents[0].action, None if model.other.grad is None else model.other.grad.tolist()


@pytest.mark.parametrize("clears_both", [False, True])
def test_replays_leave_no_trace_in_another_optimizers_gradients(clears_both):
    def discarded(w, other, x):
        return (w * torch.tensor([0.0, 1.0])).sqrt()[1] + other.sum()

    assert beside_another_optimizer(discarded, clears_both) == ("repaired", [1, 1])
    action, gradient = beside_another_optimizer(lambda w, other, x: (x * w * other).sum(), clears_both)
    assert (action, gradient) == ("skipped", None)


def test_another_optimizer_gets_a_repaired_gradient_only_if_that_is_proved_too():
    def discarded(w, other, x):
        return (w * other).sqrt()[0]

    def matters_to_the_other(w, other, x):
        return ((w[0] - 1).square() + other[1]).sqrt()

    assert beside_another_optimizer(discarded, True) == ("repaired", pytest.approx([0.5 / 3**0.5, 0]))
    assert beside_another_optimizer(matters_to_the_other, True) == ("skipped", None)


class LineSearch(torch.optim.SGD):
    def step(self, closure, name):
        first = closure(backward=True)
        super().step()
        return first, closure(backward=False), name


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.LBFGS, {}), (LineSearch, {"name": 7})])
def test_a_healthy_step_passes_on_its_arguments_and_its_result(kind, options):
    def results(is_guarded):
        model = Weights([1.0, 2.0])
        optimizer = kind(model.parameters(), lr=0.1)
        optimizer = GuardedOptimizer(optimizer, model) if is_guarded else optimizer

        def closure(backward=True):
            optimizer.zero_grad()
            loss = model.w.pow(4).sum()
            if backward:
                loss.backward()
            return loss

        first = optimizer.step(closure, **options)
        optimizer.state = collections.defaultdict(dict)
        return first, optimizer.step(closure, **options)

    torch.testing.assert_close(results(True), results(False), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [0, 2])
def test_a_skip_takes_back_the_count_of_an_optimizer_that_warms_up_by_itself(bad):
    class WarmsUp(torch.optim.SGD):
        def step(self, closure):
            group = self.param_groups[0]
            group["count"] = group.get("count", 0) + 1
            group["lr"] = group["count"] / 8
            return super().step(closure)

    model = torch.nn.Linear(1, 1)
    start, optimizer = model.bias.item(), GuardedOptimizer(WarmsUp(model.parameters()), model)
    for index in range(4):
        factor = torch.nan if index == bad else 1
        optimizer.step(lambda factor=factor: (optimizer.zero_grad(), (model.bias.sum() * factor).backward())[1])
    assert model.bias.item() == pytest.approx(start - (1 + 2 + 3) / 8)


def test_the_optimizers_own_methods_are_passed_on():
    class ScheduleFree(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["is_training"] = False

    model = torch.nn.Linear(1, 1)
    optimizer = GuardedOptimizer(ScheduleFree(model.parameters()), model)
    optimizer.eval()
    assert (optimizer.param_groups[0]["is_training"], hasattr(optimizer, "train")) == (False, False)


def test_each_hook_runs_once():
    model, heard = torch.nn.Linear(1, 1), []
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    optimizer.register_step_pre_hook(lambda *_: heard.append("own"))
    optimizer.register_state_dict_post_hook(lambda *_: heard.append("saved"))
    optimizer.register_load_state_dict_post_hook(lambda *_: heard.append("loaded"))
    model.bias.sum().backward()
    with register_optimizer_step_post_hook(lambda *_: heard.append("global")):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert heard == ["own", "global", "saved", "loaded"]
