"""`GuardedOptimizer.step()` with no closure: each rule, the wait, and a scaler of the user's own."""

import copy
import gc
import weakref

import pytest
import torch
from conformance.test_rules import CASES, POINTS
from harness import INF, NAN, Weights, flat_gradient, plain_gradient
from loops.styles import batches, network, root, root_by_hand, sgd, train_simply
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradguard import GuardedOptimizer, TrainingHalted, register
from gradguard.loops.plain import waiting
from gradguard.rules.registered import registry


class Loop:
    """Steps at learning rate 0, so that each step's gradient can be compared at the same weights."""

    def __init__(self, values=(1.0, 2.0), policy=None):
        self.model = Weights(list(values))
        self.optimizer = GuardedOptimizer(torch.optim.SGD(self.model.parameters(), lr=0), self.model, policy)

    def step(self, loss=torch.sum):
        self.optimizer.zero_grad()
        loss(self.model.w).backward()
        self.optimizer.step()
        return None if self.optimizer.skipped else flat_gradient(self.model)

    def actions(self):
        return [(each.action, each.culprits[0].op if each.culprits else None) for each in self.optimizer.incidents]


def is_listening():
    return torch.overrides.has_torch_function([torch.ones(1)])


def discarded(w):
    return (w * torch.tensor([0.0, 1.0])).sqrt()[1]


def masked_in_place(x):
    scores = x * 1
    scores += torch.tensor([0.0, -INF])
    return (scores * x.detach().new_ones(2).requires_grad_() * x[0, 0]).softmax(1).square()


def angle(cosine):
    return cosine.acos()


def safe_angle(cosine):
    return torch.where(cosine < 1, torch.where(cosine < 1, cosine, 0).acos(), 0)


MORE_CASES = {
    "a product with a mask": (POINTS, lambda x: x.log() * (x != 0), lambda x: x[::2].log(), "exact"),
    "planted in place": (POINTS, masked_in_place, lambda x: x * 0, "exact"),
    "recomputed": (
        POINTS,
        lambda x: checkpoint(lambda x: x.log().tanh(), x, use_reentrant=False)[::2],
        lambda x: x[::2].log().tanh(),
        "exact",
    ),
    "registered": ([[1.0, 0.2]], lambda x: angle(x), safe_angle, "convention"),
}


@pytest.mark.parametrize("pause", [0, 3], ids=["within the wait", "after it"])
@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_a_new_fault_costs_two_steps(name, pause, monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_WAIT", 2)
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    register(f"{__name__}.angle", safe_angle, fidelity="convention")
    data, terms, by_hand, fidelity = (CASES | MORE_CASES)[name]
    loop, x = Loop(), torch.tensor(data)

    def fixed(w):
        return by_hand(x * w) if by_hand else terms(torch.where(x.isfinite(), x.nan_to_num(0, 0, 0) * w, -1e30))

    def faulty(w):
        return terms(x * w).sum()

    expected = plain_gradient(loop.model, lambda: fixed(loop.model.w).sum())
    assert (loop.step(faulty), loop.step(faulty)) == (None, None)
    for _ in range(pause):
        loop.step()
    for _ in range(3):
        torch.testing.assert_close(loop.step(faulty), expected)
    _, named, repaired = loop.optimizer.incidents
    assert (repaired.action, repaired.fidelity, repaired.place) == ("repaired", fidelity, named.place)
    assert loop.optimizer.swaps[0].mended_steps == 3


@pytest.mark.parametrize(
    "loss",
    [
        lambda w: w.sqrt().sum(),
        lambda w: w.sqrt().square().sum(),
        lambda w: (torch.sin(0 * w.detach()) * (w / w)).sum(),
    ],
    ids=["a slope that matters", "a zero by arithmetic", "a computed zero is no mask"],
)
def test_what_no_rule_proves_is_never_mended(loss):
    loop = Loop([0.0, 4.0])
    with pytest.raises(TrainingHalted, match="Hugging Face"):
        for _ in range(10):
            assert loop.step(loss) is None
    assert (loop.optimizer.swaps, is_listening()) == ((), False)


def test_a_swap_proves_itself_on_each_step():
    loop, gain = Loop(), torch.tensor([0.0, 1.0])
    steps = [loop.step(lambda w, kept=kept: (w * gain).sqrt()[kept]) for kept in (1, 1, 1, 0, 1)]
    assert [each is not None for each in steps] == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("policy", "code"),
    [({"actions": ["skip"]}, "no_repair_allowed"), ({"repair": {"exclude": ["sqrt"]}}, "no_repair_allowed_there")],
)
def test_a_policy_without_repairs_still_gets_the_line(policy, code):
    loop = Loop(policy=policy)
    assert [loop.step(discarded) for _ in range(3)] == [None] * 3
    assert loop.actions() == [("skipped", None), ("skipped", "sqrt"), ("skipped", "sqrt")]
    assert code in loop.optimizer.incidents[1].reason_codes


def test_the_wait_is_bounded_and_each_miss_lengthens_the_next(monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_WAIT", 2)
    loop, waits = Loop(), []
    for _ in range(3):
        loop.step(discarded)
        waits.append(0)
        while is_listening():
            loop.step()
            waits[-1] += 1
    assert waits == [2, 4, 8]


def test_a_bad_loss_with_finite_gradients_is_taken_and_named():
    loop = Loop()
    assert all(loop.step(lambda w: w.sum() + w[w > 9].mean()).tolist() == [1, 1] for _ in range(3))
    assert loop.actions() == [("observed", None), ("observed", "mean")]


def test_the_wait_keeps_no_graph_alive_and_respects_the_users_modes():
    loop = Loop()
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
        loop.step(discarded)
    operand = loop.model.w * 2
    storage, result = weakref.ref(operand.untyped_storage()), operand.log()
    del operand, result
    assert storage() is None
    loop.step(discarded)
    assert loop.actions()[-1] == ("skipped", "sqrt")
    model = weakref.ref(loop.model)
    del loop
    gc.collect(), gc.collect()
    assert model() is None
    torch.optim.SGD([torch.ones(1)]).step()
    assert not is_listening()


def test_two_guards_that_take_turns_both_mend():
    first, second = Loop(), Loop()
    taken = [[each.step(discarded) is not None for each in (first, second)] for _ in range(6)]
    assert taken[-3:] == [[True, True]] * 3


def test_a_skip_does_not_undo_a_checkpoint_or_a_cast():
    model, trained = network(), network().double()
    train_simply(trained, sgd(trained.parameters()), [(x.double(), gain) for x, gain in batches("..")], root)
    optimizer = GuardedOptimizer(sgd(model.double().parameters()), model)
    model.load_state_dict(copy.deepcopy(trained.state_dict()))
    train_simply(model, optimizer, [(x.double(), gain) for x, gain in batches("r")], root)
    assert model[1].num_batches_tracked >= 2
    model = network()
    optimizer = GuardedOptimizer(sgd(model.parameters()), model)
    train_simply(model.double(), optimizer, [(x.double(), gain) for x, gain in batches("x")], root)
    torch.testing.assert_close(model.state_dict(), network().double().state_dict())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaler_steps", [True, False])
def test_a_scaler_keeps_its_overflows_and_a_real_fault_is_mended(fused, scaler_steps):
    def run(guarded, kinds):
        model, scaler = Weights([1.0, 1.0]), torch.amp.GradScaler("cpu", init_scale=2.0**19)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused)
        if guarded:
            optimizer = GuardedOptimizer(optimizer, model, scaler=None if scaler_steps else scaler)
        for kind in kinds:
            optimizer.zero_grad()
            y = (torch.tensor([float(kind != "r"), 4.0]) * model.w).half()
            scaler.scale((y.sqrt()[1] if guarded else y[1].sqrt()).float()).backward()
            if guarded and not scaler_steps:
                optimizer.step()
            else:
                scaler.step(optimizer), scaler.update()
        return model.w.tolist(), scaler.get_scale(), getattr(optimizer, "incidents", ())

    assert run(True, "." * 8) == run(False, "." * 8)
    weights, scale, incidents = run(True, "." * 8 + "rrr.")
    assert weights == pytest.approx(run(False, "." * 10)[0], rel=1e-4)
    assert (scale >= 2**13, incidents[-1].step <= 10, incidents[-1].action) == (True, True, "repaired")


def test_a_nan_loss_under_a_scaler_is_a_skip_and_the_next_batch_counts():
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    before, optimizer = model.weight.item(), GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
    for x in torch.tensor([[NAN], [1.0]]):
        optimizer.zero_grad()
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer), scaler.update()
    assert [(each.step, each.action) for each in optimizer.incidents] == [(0, "skipped")]
    assert model.weight.item() == pytest.approx(before - 1)


def test_fabrics_own_scaler():
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    def run(loss, lost):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        fabric, model = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler)), network()
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        optimizer = optimizer if lost else GuardedOptimizer(optimizer, model)
        train_simply(model, optimizer, batches(".x..", lost), loss, fabric.backward)
        return model.state_dict()

    torch.testing.assert_close(run(root, ()), run(root_by_hand, [1]), rtol=1e-2, atol=1e-3)


def test_a_gradient_penalty():
    def loss(w, root=lambda y: y.sqrt()[1]):
        x = torch.tensor([0.0, 2.0], requires_grad=True)
        (slope,) = torch.autograd.grad(root(x * w), x, create_graph=True)
        return slope.square().sum()

    loop = Loop()
    expected = plain_gradient(loop.model, lambda: loss(loop.model.w, lambda y: y[1].sqrt()))
    torch.testing.assert_close([loop.step(loss) for _ in range(4)], [None, None, expected, expected])


def test_two_sites_cost_two_steps_each():
    def other(w):
        return (w * torch.tensor([1.0, 0.0])).log()[0]

    loop = Loop()
    order = [discarded, other, discarded, other, discarded, other, discarded, other]
    assert [loop.step(each) is None for each in order] == [True, True, True, False, False, False, False, False]


def test_a_skip_takes_a_nan_off_the_models_list_of_losses():
    model = torch.nn.Linear(1, 1)
    model.losses, optimizer = [1.0], GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for x in torch.tensor([1, 2, torch.nan, 3]).view(4, 1):
        optimizer.zero_grad()
        model.losses.append((loss := model(x).square().sum() / model.losses[-1]).item())
        loss.backward()
        optimizer.step()
    assert (len(model.losses), optimizer.skipped) == (4, False)


def test_a_copy_of_the_model_between_steps_prevents_no_repair():
    model = torch.nn.Linear(1, 1)
    optimizer, labels = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model), torch.tensor([1, torch.nan])
    for _ in range(4):
        copy.deepcopy(model)
        optimizer.zero_grad()
        torch.where(labels > 0, (model(torch.ones(1)) - labels).square(), 0).sum().backward()
        optimizer.step()
    assert not optimizer.skipped
