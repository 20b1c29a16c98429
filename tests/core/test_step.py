"""The decision for a step, through the optimizer wrapper."""

import gc
import random
import re
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from harness import INF, NAN, Guarded, Weights, assert_skips, recorder, unseen
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import gradguard
from gradguard import GuardWarning, TrainingHalted
from gradguard.core.first_passes import COST_OF_HEARING_ALL, PATIENCE
from gradguard.diagnosis.graph import NodeIndex
from gradguard.repair.mending.mending_pass import MendingPass

X = torch.tensor([0.0, 4.0])


@pytest.fixture
def model():
    return Weights([1.0, 1.0])


def losses(model):
    return {
        "good": lambda: model.w.sum(),
        "repairable": lambda: (X * model.w).sqrt()[1],
        "hopeless": lambda: (model.w * NAN).sum(),
        "bad loss": lambda: model.w.sum() + INF,
    }


def run(guarded, *kinds):
    return [guarded.step(losses(guarded.model)[kind]) for kind in kinds]


def actions(guarded):
    return [(incident.step, incident.action) for incident in guarded.optimizer.incidents]


def test_ten_skips_in_a_row_halt(model):
    guarded = Guarded(model)
    run(guarded, *["hopeless"] * 9, "good", *["hopeless"] * 9)
    with pytest.raises(TrainingHalted, match=r"(?s)mul at .*10 steps in a row.*fix") as halt:
        run(guarded, "hopeless")
    assert actions(guarded)[-2:] == [(19, "skipped"), (19, "halted")]
    assert halt.value.incident.culprits[0].op == "mul"
    assert model.w.tolist() == [1, 1]


def test_over_a_fifth_of_a_hundred_steps_halts(model):
    guarded = Guarded(model)
    run(guarded, *(["hopeless"] + ["good"] * 4) * 30)
    with pytest.raises(TrainingHalted, match="21 of the last 100"):
        run(guarded, "hopeless", "hopeless")


def test_a_non_finite_loss_is_reported_once_and_counted_each_time(model):
    guarded = Guarded(model)
    outcomes = run(guarded, *["bad loss"] * 3)
    assert [outcome.forwards for outcome in outcomes] == [2, 1, 1]
    assert [outcome.gradient.tolist() for outcome in outcomes] == [[1, 1]] * 3
    assert actions(guarded) == [(0, "observed")]
    assert guarded.optimizer.summary().split()[-4:] == ["0", "0", "3", "0"]


def test_a_second_cause_of_a_non_finite_loss_is_found_too(model):
    guarded = Guarded(model)
    run(guarded, "bad loss")
    for _ in range(10):
        guarded.step(lambda: model.w.sum() - torch.tensor([0.0, 2.0]).log().sum())
    assert [incident.culprits[0].op for incident in guarded.optimizer.incidents] == ["add", "log"]


@pytest.mark.parametrize(
    ("policy", "kind", "action"),
    [
        ({"actions": ["skip"]}, "repairable", "skipped"),
        ({"repair": {"exclude": ["sqrt"]}}, "repairable", "skipped"),
        ({"repair": {"exclude": ["test_step.py:*"]}}, "repairable", "skipped"),
        ({"repair": {"exclude": ["log"]}}, "repairable", "repaired"),
        ({"repair": {"accept": ["convention"]}}, "repairable", "skipped"),
        ({"actions": ["repair", "observe"]}, "hopeless", "observed"),
        ({"nonfinite_loss": "skip"}, "bad loss", "skipped"),
        ("observe", "repairable", "observed"),
    ],
)
def test_the_policy_chooses_the_action(model, policy, kind, action):
    (outcome,) = run(Guarded(model, policy), kind)
    assert outcome.incident.action == action
    assert outcome.incident.culprits
    if action == "observed":
        assert outcome.gradient.isnan().any()


@pytest.mark.parametrize("kind", ["repairable", "bad loss"])
def test_strict_halts_at_once(model, kind):
    guarded = Guarded(model, "strict")
    with pytest.raises(TrainingHalted, match=r"test_step\.py"):
        run(guarded, kind)
    assert actions(guarded) == [(0, "halted")]


@pytest.mark.parametrize(
    ("later", "gradient"),
    [(lambda w: (4 * w[1]).sqrt(), [0, 1]), (lambda w: 3 * w[1], None), (lambda w: 2 * w[1], None)],
    ids=["faithful", "another loss", "the same loss but another gradient"],
)
def test_a_fault_that_does_not_come_back(model, later, gradient):
    is_first, guarded = unseen(partial(next, iter([True]), False)), Guarded(model)
    outcome = guarded.step(lambda: (X * model.w).sqrt()[1] if is_first() else later(model.w))
    assert "no_return" in outcome.incident.reason_codes
    assert outcome.incident.action == ("repaired" if gradient else "skipped")
    assert (outcome.gradient.tolist() if gradient else outcome.gradient, guarded.optimizer.swaps) == (gradient, ())


@pytest.mark.parametrize("loss_is_nan", [False, True])
def test_a_closure_that_reads_a_new_batch_is_never_called_repaired(model, loss_is_nan):
    batches = (X * scale for scale in range(1, 9))

    def loss():
        x = next(batches) * model.w
        return (x.log() * (X > 0)).sum() if loss_is_nan else x.sqrt()[1]

    assert "writes to `batches`" in assert_skips(model, loss).reason


def test_frequent_replays_are_told_once_with_their_cost_and_their_cure(model, capsys):
    guarded = Guarded(model)
    for count in torch.tensor([[0.0, 0], [1, 1]] * 25):
        guarded.step(lambda count=count: (model.w * count).sum() / count.sum() + model.w.sum())
    _, notice = capsys.readouterr().err.split("GradGuard repaired 10 of the last 19 steps by replay, for div at")
    assert re.search(r"cost  each such step runs \d more times.*\n  fix   sum the terms", notice)


def test_is_replaying(model):
    seen, see = recorder()
    Guarded(model).step(lambda: see(gradguard.is_replaying()) or (X * model.w).sqrt()[1])
    assert seen == [False, True, True, True]
    assert not gradguard.is_replaying()


def patches():
    checkpointing = torch.utils.checkpoint
    return (
        torch.autograd._engine_run_backward,
        "apply" in vars(torch.autograd.function._SingleLevelFunction),
        checkpointing._CheckpointFrame,
        checkpointing._checkpoint_without_reentrant_generator,
        _get_current_function_mode_stack(),
        _get_current_dispatch_mode_stack(),
    )


class Explodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise KeyError("the user's own")


def test_the_users_exception_passes_through_a_mending_pass(model):
    before, guarded = patches(), Guarded(model)

    def step(function):
        return guarded.step(lambda: function((X * model.w).sqrt())[1])

    step(torch.clone)
    with pytest.raises(KeyError, match="the user's own"):
        step(Explodes.apply)
    assert patches() == before
    assert step(torch.clone).gradient.tolist() == [0, 1]


@pytest.mark.parametrize(("owner", "name"), [(NodeIndex, "add"), (MendingPass, "_send"), (MendingPass, "_arrive")])
@pytest.mark.parametrize("swap_installed", [False, True])
def test_an_error_inside_the_guard_costs_a_warning_and_the_step(model, monkeypatch, owner, name, swap_installed):
    before, guarded = patches(), Guarded(model)
    run(guarded, "repairable" if swap_installed else "good")
    with monkeypatch.context() as patch, pytest.warns(GuardWarning, match="ZeroDivisionError"):
        patch.setattr(owner, name, lambda *_: 1 / 0)
        (outcome,) = run(guarded, "repairable")
    assert outcome.incident.action == "skipped"
    assert patches() == before
    assert run(guarded, "repairable")[0].gradient.tolist() == [0, 1]


def test_no_activation_outlives_its_step(model):
    guarded, (activations, note) = Guarded(model), recorder()

    def loss():
        root = (X * model.w).sqrt()
        note(weakref.ref(root.untyped_storage()))
        return root[1] * 2

    gc.disable()
    try:
        for _ in range(3):
            guarded.step(loss)
        assert [each() for each in activations] == [None] * 6
    finally:
        gc.enable()


def test_no_gradient_or_operand_outlives_an_incident(model):
    # In older releases `torch.save` itself leaves what it has written in a reference cycle.
    guarded, (storages, note) = Guarded(model, {"reproducers": torch.__version__ >= "2.11"}), recorder()

    def loss():
        gaps = (model.w - 1 + X).square()
        note(weakref.ref(gaps.untyped_storage()))
        return gaps.sqrt().sum()

    gc.disable()
    try:
        assert guarded.step(loss).incident.fidelity == "convention"
        note(weakref.ref(model.w.grad.untyped_storage()))
        model.zero_grad()
        assert [each() for each in storages] == [None] * 6
    finally:
        gc.enable()


def test_torch_func_inside_the_step(model):
    def loss():
        slope = torch.func.vmap(torch.func.grad(torch.sin))(model.w)
        return (X * model.w).sqrt()[1] + slope.sum()

    gradient = Guarded(model).step(loss).gradient
    torch.testing.assert_close(gradient, torch.tensor([0.0, 1.0]) - model.w.detach().sin())


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
@pytest.mark.parametrize("masks", [False, True])
def test_an_unused_swap_goes_idle_and_still_mends(model, masks):
    guarded, (modes, note) = Guarded(model), recorder()

    def step(x):
        def loss():
            note(len(_get_current_function_mode_stack()))
            return ((x * model.w).log() * (X > 0)).sum() if masks else (x * model.w).log()[1]

        return guarded.step(loss)

    step(X)
    first = PATIENCE // (COST_OF_HEARING_ALL if masks else 1)
    for patience in (first, 2 * first):
        modes.clear()
        for _ in range(patience + 2):
            step(X + 1)
        assert modes == [1] * patience + [0] * 2
        woken, again = step(X), step(X)
        assert [(each.gradient.tolist(), each.incident) for each in (woken, again)] == [([0, 1], None)] * 2
        assert (woken.forwards, again.forwards) == (3, 1)
    assert {swap.mended_steps for swap in guarded.optimizer.swaps} == {5}


def test_random_streams_are_rewound_however_little_the_step_drew(model):
    """NumPy's and Python's are exported only when their bytes change, which using up a spare normal does not do."""
    (drawn, note), guarded = (
        recorder(),
        Guarded(model, {"actions": ["skip"], "skip": {"max_consecutive": 99, "max_share": 1}}),
    )
    draws = [np.random.randn, partial(random.gauss, 0, 1), np.random.rand, random.random, float]
    for draw in random.Random(0).choices(draws, k=60):
        guarded.step(lambda draw=draw: note(draw()) or (model.w * NAN).sum())
    assert drawn[::2] == drawn[1::2]
    assert len(set(drawn)) == 1 + sum(each != 0 for each in drawn[::2])


def test_a_bit_generator_that_is_set_in_the_middle_of_a_run_is_rewound(model):
    guarded, (drawn, note), first = Guarded(model, {"actions": ["skip"]}), recorder(), np.random.get_bit_generator()
    try:
        for generator in (np.random.MT19937(1), np.random.PCG64(2), np.random.MT19937(3)):
            guarded.step(model.w.sum)
            np.random.set_bit_generator(generator)
            guarded.step(lambda: note(np.random.rand()) or (model.w * NAN).sum())
    finally:
        np.random.set_bit_generator(first)
    assert drawn[::2] == drawn[1::2]
    assert len(set(drawn)) == 3


def test_a_layer_s_first_buffer_is_saved_from_the_next_step_on(model):
    model.layer, guarded = torch.nn.Identity(), Guarded(model)
    for _ in range(5):
        guarded.step(model.w.sum)
    model.layer.register_buffer("total", torch.ones(2))
    model.layer.register_buffer("count", torch.tensor(7))
    step = guarded.step(lambda: model.layer.count.add_(1) * (model.w * model.layer.total.add_(NAN)).sum())
    assert (step.incident.action, model.layer.total.tolist(), model.layer.count.item()) == ("skipped", [1, 1], 7)
