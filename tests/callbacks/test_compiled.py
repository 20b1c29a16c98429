"""`torch.compile`: faulty steps are replayed eagerly, and healthy ones stay compiled."""

import inspect
import itertools

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import Guarded, fit, unseen
from tasks import actions, batches
from torch import nn

from gradguard import GradGuard


class Head(nn.Module):
    def __init__(self, by_hand, dropout):
        super().__init__()
        self.by_hand, self.net = by_hand, nn.Sequential(nn.Linear(3, 4), nn.Dropout(dropout), nn.Linear(4, 1))

    def forward(self, x, gain):
        y = self.net(x).sigmoid() * gain
        y = torch.where(gain > 0, y, 1) if self.by_hand else y
        return torch.where(gain > 0, y.log(), 0).sum()


LOG_LINE = inspect.getsourcelines(Head.forward)[1] + 3


class Compiled(L.LightningModule):
    def __init__(self, by_hand=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.head = Head(by_hand, dropout)

    def training_step(self, batch, batch_idx):
        return -self.head(batch["x"], batch["gain"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def same_size(kinds):
    return [{"x": each["x"][:4].clone(), "gain": each["gain"][:4].clone()} for each in batches(kinds)]


class Counting:
    """A backend that counts how often it compiles, and how often what it compiled runs."""

    def __init__(self, name):
        self.compilations = self.runs = 0
        self.backend = torch._dynamo.lookup_backend(name)

    def __call__(self, graph, inputs):
        self.compilations += 1
        compiled = self.backend(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def compile_head(task, backend):
    task.head = torch.compile(task.head, backend=backend, fullgraph=True)
    return task


def compile_method(task, backend):
    task.head.forward = torch.compile(task.head.forward, backend=backend, fullgraph=True)
    return task


def compile_all(task, backend):
    return torch.compile(task, backend=backend)


@pytest.mark.parametrize(
    ("compiled", "backend"),
    [
        (compile_head, "inductor"),
        (compile_head, "aot_eager"),
        (compile_method, "aot_eager"),
        (compile_all, "aot_eager"),
    ],
)
def test_a_compiled_run_equals_the_one_fixed_by_hand(compiled, backend):
    guard, task, made, backend = GradGuard(), Compiled(), same_size(".r.xr.."), Counting(backend)
    fit(compiled(task, backend), made, guard)
    by_hand = fit(Compiled(by_hand=True), made[:3] + made[4:]).lightning_module
    torch.testing.assert_close(list(task.parameters()), list(by_hand.parameters()))
    assert actions(guard) == [(1, "repaired"), (3, "skipped")]
    assert (guard.incidents[0].culprits[0].line, guard.swaps[0].mended_steps) == (LOG_LINE, 2)
    assert (backend.compilations, backend.runs) == (1, len(made))


def test_dropout_that_differs_from_eager_does_not_prevent_a_repair():
    guard, task = GradGuard(), Compiled(dropout=0.5)
    fit(compile_head(task, "inductor"), same_size(".r.r"), guard)
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired")], 2)
    assert all(each.isfinite().all() for each in task.parameters())


def test_a_compiled_step_that_cannot_be_rewound_is_skipped():
    class Drifts(Compiled):
        calls = unseen(itertools.count(1).__next__)

        def training_step(self, batch, batch_idx):
            return -self.head(batch["x"] * self.calls(), batch["gain"])

    guard = GradGuard()
    fit(compile_head(Drifts(), "aot_eager"), same_size(".r"), guard)
    assert actions(guard) == [(1, "skipped")]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_grid_sample_patch_breaks_neither_compile_nor_vmap_nor_script():
    def sample(image, grid):
        return F.grid_sample(image, grid, padding_mode="border", align_corners=False)

    image, grid = torch.randn(2, 1, 4, 4, requires_grad=True), torch.randn(2, 3, 3, 2)
    expected, results = sample(image, grid), []

    class Samples(Compiled):
        def on_train_batch_start(self, *_):
            assert not inspect.isbuiltin(torch.grid_sampler)
            results.append(torch.compile(sample, backend="aot_eager", fullgraph=True)(image, grid))
            results.append(torch.vmap(sample)(image[None], grid[None])[0])
            results.append(torch.jit.script(sample)(image, grid))

    fit(Samples(), same_size("."), GradGuard())
    assert [each.equal(expected) for each in results] == [True] * 3
    assert inspect.isbuiltin(torch.grid_sampler)
    torch.compiler.reset()
    assert torch.compile(sample, backend="aot_eager", fullgraph=True)(image, grid).equal(expected)


def test_a_compiled_function_in_a_variable_is_replayed_eagerly():
    """Torch's wrapper has the function's `__module__`, but its globals are no state of the user's to rewind."""
    model, backend, batch = Head(False, 0.0), Counting("aot_eager"), same_size("r")[0]
    compiled = torch.compile(Head.forward, backend=backend)
    outcome = Guarded(model).step(lambda: compiled(model, batch["x"], batch["gain"]))
    assert (outcome.incident.action, backend.compilations, backend.runs) == ("repaired", 1, 1)
