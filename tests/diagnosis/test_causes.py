"""Runs whose cause is known by construction: the guard names it, and gives no other cause's advice."""

import itertools
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, Guarded, Weights
from torch import nn

from gradguard import GuardedOptimizer, TrainingHalted
from gradguard.outputs import incident_log
from gradguard.rules.discarded.rule import Discarded

AT = 30
LEADS = {
    "singularity": ["a singular point"],
    "empty": ["a mean over nothing"],
    "range": ["an overflow", "an underflow", "out of its type's range"],
    "input": ["bad input"],
    "divergence": ["the run diverged"],
    "transient": ["a passing fault"],
    "unknown": [],
}
ADVICE = {
    "singularity": ["keep the operands", "positive", "denominator", "atan2", "unmasked"],
    "empty": ["no elements"],
    "range": ["scale the operands", "log space", "`eps`"],
    "input": ["clean or drop"],
    "divergence": ["learning rate", "onset"],
    "transient": ["hardware"],
    "unknown": ["check ", "find what"],
}


def squared_error(y, target):
    return F.mse_loss(y, target)


@dataclass
class Run:
    """A regression. `batch` and `loss` take over from step `AT` on, and `rate` gives each step's."""

    cause: str
    batch: Any = lambda x, step: x
    loss: Any = squared_error
    rate: Any = lambda step: 0.02
    optimizer: Any = torch.optim.SGD
    dtype: torch.dtype = torch.float32
    onset: range | None = None
    says: str = ""

    def halt(self, policy="strict"):
        model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1)).to(self.dtype)
        optimizer = GuardedOptimizer(self.optimizer(model.parameters(), lr=0.1), model, policy)

        def closure():
            optimizer.zero_grad()
            loss = (self.loss if step >= AT else squared_error)(model(x), target)
            loss.backward()
            return loss

        with pytest.raises(TrainingHalted) as halt:
            for step in range(400):
                x = F.pad(torch.randn(32, 3), (0, 1)).to(self.dtype)  # one feature is always zero
                target = x[:, :1] + torch.randn_like(x[:, :1])
                x = self.batch(x, step) if step >= AT else x
                optimizer.param_groups[0]["lr"] = self.rate(step)
                optimizer.step(closure)
        return halt.value


def once(value):
    values = itertools.cycle([value, 1.0])
    return lambda y, t: squared_error(y, t) * next(values)


def with_a_nan_constant(y, t):
    return squared_error(y, t) + y.new_tensor(NAN) * y.sum()


def jump(to):
    return lambda step: to if step >= AT else 0.02


def adam(parameters, lr):
    return torch.optim.Adam(parameters, lr)


RUNS = {
    "log of a negative": Run("singularity", loss=lambda y, t: y.log().mean()),
    "root of zero": Run("singularity", loss=lambda y, t: (y * 0).sqrt().mean()),
    "division by zero": Run("singularity", loss=lambda y, t: (y / (t > 0)).mean()),
    "acos of one": Run("singularity", loss=lambda y, t: (y - y.detach() + 1).acos().mean()),
    "a masked row": Run("singularity", loss=lambda y, t: y.masked_fill(t > 0, -INF).softmax(1).mean()),
    "an empty selection": Run("empty", loss=lambda y, t: y[t > 99].mean()),
    "exp": Run("range", loss=lambda y, t: (y + 1000).exp().mean(), says="an overflow in float32"),
    "log of a softmax": Run("range", loss=lambda y, t: (y * 500).softmax(0).log().mean(), says="`softmax` underflowed"),
    "a half sum": Run("range", loss=lambda y, t: (y + 5000).half().sum(), says="compute `sum` in float32"),
    "a tiny divisor": Run("range", loss=lambda y, t: ((y + 1e3) / 1e-37).mean()),
    "a slope that overflows": Run("range", loss=lambda y, t: (1 / (y - y.detach() + 1e-25)).mean()),
    "eps in float16": Run("range", optimizer=adam, dtype=torch.float16, rate=lambda _: 1e-3, says="`eps` of 1e-08"),
    "unscaled data": Run("range", batch=lambda x, _: x * 1e25, says="scale the data, since x holds values up to"),
    "an outlier, then one that overflows": Run(
        "range", batch=lambda x, step: x * {AT: 1e6, AT + 1: 1e25}[step], optimizer=adam
    ),
    "a stretch of unscaled data, then worse": Run(
        "range", batch=lambda x, step: x * (1e6 if step < AT + 8 else 1e25), optimizer=adam
    ),
    "a NaN feature": Run("input", batch=lambda x, _: x.index_fill(0, torch.tensor(3), NAN)),
    "a NaN feature while the run diverges": Run(
        "input", batch=lambda x, step: x * (NAN if step == AT + 2 else 1), rate=jump(1.5)
    ),
    "a slow divergence": Run("divergence", rate=lambda step: 0.02 + step / 400, onset=range(60, 300)),
    "a jump in the rate": Run("divergence", rate=jump(2.0), onset=range(AT - 2, AT + 2)),
    "a blow-up in two steps": Run("divergence", rate=jump(1e6), onset=range(AT - 2, AT + 1)),
    "a blow-up in one step": Run("divergence", rate=jump(1e15), optimizer=adam, onset=range(AT - 2, AT + 1)),
    "too high from the start": Run("divergence", rate=lambda _: 5.0, onset=range(1)),
    "a loss below zero": Run(
        "divergence",
        loss=lambda y, t: squared_error(y, t) - 5,
        rate=lambda s: 2.0 if s >= 60 else 0.02,
        onset=range(58, 63),
    ),
    "a fault of the first pass only": Run("transient", loss=once(NAN)),
    "a NaN constant": Run("unknown", loss=with_a_nan_constant),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_the_cause_and_only_its_advice(run):
    halt = run.halt()
    incident, message = halt.incident, str(halt)
    headline, advice = message.splitlines()[0], message[message.index("\n  did ") :].partition("\n  again")[0]
    assert incident.cause == run.cause, message
    assert {cause for cause, leads in LEADS.items() if any(each in headline for each in leads)} == {run.cause} - {
        "unknown"
    }
    assert {cause for cause, words in ADVICE.items() if any(each in advice for each in words)} == {run.cause}, message
    assert incident.onset in (run.onset or [None])
    assert run.says in message
    assert "float32" not in advice or "float16" in message
    assert "TorchScript" not in message
    assert incident_log.read("gradguard_logs")[-1].cause == run.cause


def test_a_divergence_is_told_with_its_figures():
    halt = RUNS["a jump in the rate"].halt(policy=None)
    incident, growth = halt.incident, halt.incident.growth
    assert (growth.steps[-1], growth.loss[-1], growth.learning_rate[0], growth.learning_rate[-1]) == (
        incident.step,
        None,
        0.02,
        2,
    )
    assert sorted(name for name, _ in growth.layers) == ["0", "1"]
    assert f"the growth began at step {incident.onset}, at a learning rate of" in str(halt)
    assert (incident.left_bad_weights, incident.fix, "last good step" in str(halt)) == (True, None, False)


@pytest.mark.parametrize("scale", [None, 4.0])
def test_the_layer_that_grew_first_comes_first(device, scale):
    """Each weight's gradient is its curvature times itself, so the steepest runs away first."""
    model = nn.ModuleDict({name: Weights([1.0]) for name in ("calm", "late", "early")}).to(device)
    scaler = scale and torch.amp.GradScaler(device.type, init_scale=scale)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 1.0), model, "strict", scaler=scaler)

    def closure():
        optimizer.zero_grad()
        curvatures = {"calm": 1e-3, "late": 1e4 if step >= 13 else 1e-3, "early": 101 if step >= 10 else 1e-3}
        loss = sum(each * model[name].w.square().sum() for name, each in curvatures.items()) / 2
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    with pytest.raises(TrainingHalted, match="gradients grew first in early, late\n") as halt:
        for step in range(40):  # noqa: B007
            optimizer.step(closure)
    _, norms = halt.value.incident.growth.layers[0]
    assert norms[halt.value.incident.growth.steps.index(10)] == pytest.approx(101 * 0.999**10, rel=1e-3)


def test_a_stretch_of_spikes_from_the_data_is_no_divergence():
    incident = Run("unknown", batch=lambda x, _: x * 100).halt({"spike": True}).incident
    assert (incident.symptoms, incident.cause) == (("spike",), "unknown")


def test_spikes_after_a_jump_in_the_rate_are_one():
    incident = Run("divergence", rate=jump(50.0)).halt({"spike": True}).incident
    assert (incident.symptoms, incident.cause) == (("spike",), "divergence")


def test_a_repair_has_the_cause_that_its_rule_or_else_its_culprits_show(monkeypatch):
    def repaired():
        model = Weights([0.0, 1.0])
        return Guarded(model).step(lambda: model.w.sqrt()[1]).incident

    assert (repaired().action, repaired().cause) == ("repaired", "singularity")
    monkeypatch.setattr(Discarded, "cause", "empty")
    assert repaired().cause == "empty"
