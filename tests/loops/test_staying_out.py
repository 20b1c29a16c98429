"""The guard keeps out of what it cannot protect, and says so while that can still help."""

import gc
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from harness import NAN, Guarded, Weights, fit, stepper
from loops.test_run import HERE, RUN, python
from tasks import Task, batches
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from gradguard import GradGuard, GuardedOptimizer, GuardWarning, _torch, is_replaying
from gradguard.monkeypatch import patched, wrap_for_good
from gradguard.ranks import Ranks
from gradguard.state.random_streams import state_of

X = torch.tensor([0.0, 4.0])


def root_of(model):
    return lambda: (X * model.w).sqrt()[1]


def test_ranks_vote_only_where_they_share_their_gradients():
    done = python(*RUN, HERE / "peers.py", timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_vote_goes_to_the_weights_device_and_not_to_the_first(monkeypatch):
    """No second GPU is at hand, so torch's side is a mock."""
    second, seen = torch.device("cuda", 1), []
    weight = SimpleNamespace(device=second, is_cpu=False, is_meta=False)

    @contextmanager
    def made_current(device):
        seen.append(device)
        yield

    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2, "all_reduce": None}.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_: seen.append("gathered"))
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_object_coll_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device", made_current)
    monkeypatch.setattr(torch, "tensor", lambda values, dtype, device: seen.append(device) or torch.zeros(len(values)))
    ranks = Ranks(True, Mock(parameters=lambda: [weight], buffers=list))
    ranks.total([0.0])
    ranks.gather(None)
    monkeypatch.undo()
    assert seen == [second, second, "gathered"]


@pytest.mark.parametrize("has_closure", [True, False])
def test_it_reads_nothing_during_a_graph_capture_and_says_so_once(has_closure, monkeypatch):
    model = Weights([1.0, 1.0])
    step = stepper(model, has_closure)
    step(model.w.sum)
    with monkeypatch.context() as capture, pytest.warns(GuardWarning, match="CUDA graph") as warned:
        capture.setattr("gradguard.core.boundary._HAS_CUDA", True)
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        capture.setattr("gradguard.checks.scan.scan_with_sizes", pytest.fail)
        assert [step(model.w.sum).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert [each.category for each in warned].count(GuardWarning) == 1
    assert step(lambda: model.w.sum() * NAN) is None


@pytest.mark.filterwarnings("ignore:.*exactly zero gradient")
def test_threads_repair_their_own_steps_and_leave_torch_as_it_was():
    def patchable():
        return torch.grid_sampler, torch.autograd._engine_run_backward, torch._dynamo.eval_frame._stance

    def train(has_closure):
        model = Weights([1.0, 1.0])
        step = stepper(model, has_closure)
        start.wait()
        gradients = [step(root_of(model)) for _ in range(12)][2:]
        return [each if each is None else each.tolist() for each in gradients]

    Guarded(Weights([1.0]))
    start, before, interval = threading.Barrier(4), patchable(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert [*pool.map(train, [True, True, False, False])] == [[[0, 1]] * 10] * 4
    finally:
        sys.setswitchinterval(interval)
    assert patchable() == before


def backward_passes(count):
    leaf = torch.ones((), requires_grad=True)
    for _ in range(count):
        leaf.backward()
    return leaf.grad.item()


def test_a_threads_patch_is_heard_whatever_went_on_or_came_off_under_it():
    def listen(name):
        return _torch.rerouted(lambda request: (heard.append(name), request.run())[1], None, None)

    heard, main, other = [], ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(sys.getrecursionlimit()):  # two loops that take turns must not pile their patches up
            main.close()
            main.enter_context(listen("main"))
            pool.submit(other.close).result()
            pool.submit(lambda: other.enter_context(listen("other"))).result()
        with main, other, ThreadPoolExecutor(1) as bystander:
            backward_passes(1)
            pool.submit(backward_passes, 1).result()
            bystander.submit(backward_passes, 1).result()
    assert heard == ["main", "other"]


def test_what_a_trial_forbids_goes_on_in_other_threads():
    with ThreadPoolExecutor(1) as pool, _torch.accumulation_refused():
        assert pool.submit(backward_passes, 2).result() == 2
        with pytest.raises(RuntimeError, match="calls `backward` itself"):
            backward_passes(1)


def test_no_collection_starts_while_a_generators_lock_is_held():
    generator = SimpleNamespace(get_state=gc.isenabled)
    assert (state_of(generator), gc.isenabled()) == (False, True)


def test_a_tap_outlasts_the_patch_that_was_on_when_it_came():
    owner = ModuleType("owner")
    owner.name = "own"
    with patched(owner, "name", "patch"):
        wrap_for_good(owner, "name", str.upper)
    assert owner.name == "OWN"


def test_one_threads_replay_is_nothing_to_another_that_trains():
    model, other, answers = Weights([1.0, 1.0]), Weights([1.0]), []
    trainer = Guarded(other)
    ask = SimpleNamespace(add=answers.append)

    def loss():
        if is_replaying():
            pool.submit(trainer.step, lambda: (ask.add(is_replaying()), other.w.sum())[1]).result()
        return root_of(model)()

    with ThreadPoolExecutor(1) as pool:
        Guarded(model).step(loss)
    assert set(answers) == {False}


def test_patches_on_a_class_come_off_in_any_order():
    class Owner:
        name = "own"

    first, second = ExitStack(), ExitStack()
    first.enter_context(patched(Owner, "name", "first"))
    second.enter_context(patched(Owner, "name", "second"))
    first.close()
    assert Owner.name == "second"
    second.close()
    assert Owner.name == "own"


def counting(graphs):
    return lambda graph, _: graphs.append(graph) or graph


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_after_a_plain_loop_with_a_fault_tracing_and_compiling_work():
    model, x, early, late = nn.Linear(2, 1), torch.ones(3, 2), [], []
    infer = torch.compile(lambda x: model(x).sigmoid(), backend=counting(early))
    step = stepper(model, has_closure=False)
    assert step(lambda: model(x * NAN).sum()) is None
    step(lambda: model(x).sum())

    torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))
    jacobian = torch.autograd.functional.jacobian(model, x[0], vectorize=True)
    torch.testing.assert_close(jacobian, model.weight)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    step(lambda: model(x).sum())
    model.eval()
    with torch.no_grad():
        torch.testing.assert_close(infer(x), model(x).sigmoid())
    model.train()
    torch.compile(model, backend=counting(late), fullgraph=True)(x).sum().backward()
    assert (len(early), len(late)) == (1, 1)


def test_an_overflow_of_the_loss_scale_leaves_a_plain_loops_compiled_code_compiled():
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=backend, bw_compiler=lambda graph, _: graph))
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.0), model)
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = compiled(torch.ones(1, 2)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), len(runs)) == (2.0**15, 5)


@pytest.mark.parametrize("has_closure", [True, False])
def test_after_a_fault_a_frozen_transformer_keeps_its_fast_path(has_closure):
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    tokens, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False, True, True]])
    model = Weights([1.0, 1.0])

    def target():
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return teacher(tokens, src_key_padding_mask=padding)[:, -1].abs().sum() + 2

    assert target() == 2, "the fast path gives zeros at padded positions"
    step = stepper(model, has_closure)
    assert [step(lambda: root_of(model)() * target()) for _ in range(3)][-1].tolist() == [0, 2]
    assert step(lambda: model.w.sum() * target()).tolist() == [2, 2]


def test_a_copy_of_the_wrapper_guards_the_copy_of_its_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    original = GuardedOptimizer(torch.optim.Adam(model.parameters()), model, {"reproducers": False})
    optimizer, model = pickle.loads(pickle.dumps((original, model)))
    for factor in (1, NAN):
        optimizer.zero_grad()
        model(torch.randn(3, 2) * factor).square().sum().backward()
        optimizer.step()
    assert (optimizer.skipped, original.incidents) == (True, ())
    assert all(each.isfinite().all() for each in model.state_dict().values())


def test_a_compiled_step_of_the_wrapper_is_compiled_and_guarded():
    def train(wrap):
        model, graphs = Weights([1.0, 2.0]), []
        optimizer = wrap(torch.optim.Adam(model.parameters(), torch.tensor(0.1)), model)
        update = torch.compile(lambda: optimizer.step(), backend=counting(graphs))
        for factor in (1, 2, NAN, 3) if isinstance(optimizer, GuardedOptimizer) else (1, 2, 3):
            optimizer.zero_grad()
            (model.w.square().sum() * factor).backward()
            update()
            if factor == 2:
                found = model.w.tolist(), len(graphs)
        return found, model.w.detach()

    (plain, last), (guarded, guarded_last) = train(lambda optimizer, _: optimizer), train(GuardedOptimizer)
    assert guarded == plain and plain[1]
    torch.testing.assert_close(guarded_last, last)


class TwoSteps(torch.optim.SGD):
    """Has SAM's two methods, which step another optimizer."""

    def __init__(self, weights):
        super().__init__(weights := list(weights))
        self.second_step = torch.optim.SGD(weights, 0.1).step


def test_a_wrapper_whose_step_is_never_called_says_so():
    model = Weights([1.0])
    inner = TwoSteps(model.parameters())
    wrapper = GuardedOptimizer(inner, model)
    with pytest.warns(GuardWarning, match="NOT protecting.*second_step") as warned:
        for _ in range(10):
            model.w.sum().backward()
            inner.second_step()
    assert (len(warned), wrapper.incidents) == (1, ())


def test_so_does_one_whose_optimizer_calls_backward_itself():
    class LineSearch(torch.optim.SGD):
        def step(self, closure):
            closure().backward()
            super().step()

    model = Weights([1.0])
    with pytest.warns(GuardWarning, match="NOT protecting.*calls `backward` itself"):
        GuardedOptimizer(LineSearch(model.parameters(), 0.5), model).step(model.w.sum)
    assert model.w.item() == 0.5


def test_so_does_the_callback_but_not_for_a_long_accumulation():
    class Manual(Task):
        def __init__(self, step):
            super().__init__()
            self.automatic_optimization, self.step = False, step

        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            self.manual_backward(output["loss"])
            self.step(self.optimizers(), batch_idx)
            return output

        def configure_optimizers(self):
            return TwoSteps(self.parameters())

    fit(Manual(lambda optimizer, index: index == 9 and optimizer.step()), batches("." * 10), GradGuard())
    with pytest.warns(GuardWarning, match="NOT protecting.*second_step"):
        fit(Manual(lambda optimizer, _: optimizer.second_step()), batches("." * 10), GradGuard())


OTHER_OPTIMIZERS = """
import sys, torch, fastai, deepspeed.runtime.engine

model = torch.nn.Linear(2, 1)
for step in range(10):
    model(torch.ones(2)).sum().backward()
    model.weight.data -= 0.1 * model.weight.grad
print("the loop is over", file=sys.stderr)
deepspeed.runtime.engine.step(torch.optim.SGD(model.parameters()))
"""


def test_a_script_with_another_librarys_optimizer_is_told_at_its_first_steps():
    Path("deepspeed/runtime").mkdir(parents=True)
    Path("deepspeed/runtime/engine.py").write_text("def step(optimizer):\n    optimizer.step()\n")
    Path("fastai.py").touch()
    Path("train.py").write_text(OTHER_OPTIMIZERS)
    done = python(*RUN, "train.py")
    early, late = done.stderr.split("the loop is over")
    assert (done.returncode, early.count("not protected"), "OptimWrapper" in early) == (0, 1, True)
    assert late.strip() == "GradGuard: this run's SGD is not protected: DeepSpeed is not supported"


def test_a_lightning_without_a_private_name_trains_unguarded_and_is_told(monkeypatch):
    monkeypatch.delattr(L.pytorch.callbacks.ModelCheckpoint, "_link_checkpoint")
    with warnings.catch_warnings(record=True, action="always") as warned:
        trainer = fit(Task(), batches(".."), GradGuard(), enable_checkpointing=True)
    (message,) = [str(each.message) for each in warned if each.category is GuardWarning]
    assert f"lightning {L.__version__} has no `ModelCheckpoint._link_checkpoint`" in message
    assert trainer.global_step == 2
