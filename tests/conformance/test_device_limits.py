"""What only an accelerator shows: its memory runs out, waiting for it costs, and it may lack float64."""

import gc
import itertools
import warnings

import pytest
import stand_in
import torch
from harness import Guarded, Weights, unseen
from tasks import batches
from torch import nn

from conformance.loops import Job, Net, with_closures
from conformance.test_rules import CASES
from gradguard import GuardedOptimizer
from gradguard.core.output import Reporter


@pytest.fixture
def counters():
    gc.collect()
    stand_in.counters().reset()
    yield stand_in.counters()
    stand_in.counters().reset()


class Failing(Net):
    """Its first pass is spared, as a user's own allocations are not the guard's to survive."""

    def arm(self, counters, nth):
        self.first[0].weight.register_post_accumulate_grad_hook(lambda _: self._after_backward(counters, nth))
        self.passes = unseen(itertools.count(1).__next__)

    def _after_backward(self, counters, nth):
        if self.passes() == 2:
            counters.fail_at = counters.allocations + nth


@pytest.mark.parametrize("kind", ["r", "x"])
def test_memory_runs_out_at_each_allocation_in_turn(counters, kind, sweep):
    def run(guarded, steps, nth=None):
        job = Job(Failing(by_hand=not guarded), steps, stand_in.device(), guarded, {"reproducers": False})
        if nth:
            job.net.arm(counters, nth)
            job.optimizer.step = spared(job.optimizer.step)
        with warnings.catch_warnings(action="ignore"):
            with_closures(job)
        return job

    def spared(step):
        def call(closure):
            closure()
            unused.append(counters.fail_at)
            counters.fail_at = 0
            return step()

        return call

    made = batches(f".{kind}")
    taken, skipped = run(False, made).state(), run(False, made[:1]).state()
    for nth in itertools.count(1, 1 if sweep else 13):
        unused = []
        job = run(True, made, nth)
        was_struck, counters.fail_at = not (counters.fail_at or unused[-1]), 0
        ((_, action),) = job.actions()
        torch.testing.assert_close(job.state(), {"repaired": taken, "skipped": skipped}[action], msg=f"at {nth}")
        if not was_struck:
            break
    assert (action, nth > 20) == ({"r": "repaired", "x": "skipped"}[kind], True)


def costs_of_each_step(counters, guarded, scaler=None):
    """Waits, launches and peak memory."""
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh())))
    model.register_buffer("table", torch.zeros(2**20))
    model.register_buffer("mask", torch.full((8,), -torch.inf))
    model, x, costs = model.to(stand_in.device()), torch.rand(128, 64).to(stand_in.device()), []
    optimizer = inner = torch.optim.SGD(model.parameters(), lr=1e-6)
    optimizer = GuardedOptimizer(inner, model, scaler=scaler) if guarded else inner

    def closure():
        optimizer.zero_grad()
        loss = model(x).half().float().square().sum()
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    for _ in range(22):
        counters.reset()
        if scaler and not guarded:
            closure(), scaler.step(inner), scaler.update()
        else:
            optimizer.step(closure)
        costs.append((counters.waits, counters.launches, counters.peak))
    assert not getattr(optimizer, "incidents", ())
    return torch.tensor(costs).double()


def test_what_a_healthy_step_adds(counters):
    plain = costs_of_each_step(counters, guarded=False)
    gc.collect()
    guarded = costs_of_each_step(counters, guarded=True)
    waits, (launches, memory) = (guarded - plain)[:, 0], (guarded / plain)[:, 1:].T
    assert (waits.median(), waits.max() <= 3) == (1, True), waits
    assert launches.median() <= (1.2 if hasattr(torch, "_foreach_clone") else 1.5)
    assert memory.max() <= 1.02, memory


@pytest.mark.parametrize("offset", [-5.0, 5.0])
def test_the_charted_loss_keeps_its_sign_and_the_norm_loses_its_scale(counters, monkeypatch, offset):
    model, samples = Weights([3.0, 4.0]).to(stand_in.device()), []
    scaler = torch.amp.GradScaler(stand_in.NAME, init_scale=64.0)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model, scaler=scaler)
    monkeypatch.setattr(Reporter, "progress", lambda _, progress: samples.extend(progress.points))

    def closure():
        scaler.scale(loss := model.w.square().sum() / 10 + offset).backward()
        return loss

    optimizer.step(closure)
    assert (samples[0].loss, samples[0].gradient_norm) == pytest.approx((2.5 + offset, 1))


def test_an_overflow_of_the_loss_scale_needs_no_more_memory(counters):
    peaks = []
    for guarded in (False, True):
        gc.collect()
        scaler = torch.amp.GradScaler(stand_in.NAME, init_scale=2.0**20)
        peaks.append(costs_of_each_step(counters, guarded, scaler)[:, 2].max())
        assert scaler.get_scale() < 2**16
    assert peaks[1] <= 1.02 * peaks[0]


@pytest.mark.parametrize(("data", "terms", "_", "fidelity"), CASES.values(), ids=CASES)
def test_a_device_without_float64(counters, data, terms, _, fidelity):
    model, x = Weights([1.0, 2.0]).to(stand_in.device()), torch.tensor(data).to(stand_in.device())
    counters.lacks_float64 = 1
    incident = Guarded(model).step(lambda: terms(x * model.w).sum()).incident
    assert (incident.action, incident.fidelity) == ("repaired", fidelity), incident.reason
