"""Real Trainers. A guarded run must equal the run fixed by hand, without the batches that nothing can fix."""

import collections
import dataclasses
import pickle
import random
import types

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from harness import fit
from lightning.pytorch.loggers import CSVLogger
from tasks import Task, Training, actions, batches, everything

from gradguard import GradGuard, GuardWarning, TrainingHalted


def test_a_healthy_run_is_bit_identical_and_silent(tmp_path, capsys):
    guard = GradGuard()
    guarded = everything(fit(Task(dropout=0.3), batches("....."), guard, accumulate_grad_batches=2))
    stream = torch.get_rng_state()
    plain = everything(fit(Task(dropout=0.3), batches("....."), accumulate_grad_batches=2))
    torch.testing.assert_close((guarded, stream), (plain, torch.get_rng_state()), rtol=0, atol=0)
    assert (guard.incidents, guard.swaps, list(tmp_path.rglob("incidents*"))) == ((), (), [])
    assert "GradGuard" not in capsys.readouterr().err


@pytest.mark.parametrize("mask_product", [False, True])
@pytest.mark.parametrize(("accumulate", "kinds"), [(1, "r.r"), (2, "..r..r."), (3, ".r....r"), (3, "....r")])
def test_a_repaired_run_equals_the_one_fixed_by_hand(accumulate, kinds, mask_product):
    guard, options = GradGuard(), {"accumulate_grad_batches": accumulate, "gradient_clip_val": 1.0}
    guarded = everything(fit(Task(dropout=0.3, mask_product=mask_product), batches(kinds), guard, **options))
    stream = torch.get_rng_state()
    by_hand = everything(fit(Task(by_hand=True, dropout=0.3), batches(kinds), **options))
    torch.testing.assert_close((guarded, stream), (by_hand, torch.get_rng_state()))
    assert actions(guard) == [(kinds.index("r") // accumulate, "repaired")]
    assert guard.incidents[0].culprits[0].microbatch == kinds.index("r") % accumulate
    assert {swap.mended_steps for swap in guard.swaps} == {kinds.count("r")}


@pytest.mark.parametrize(("accumulate", "kinds"), [(1, "x.x."), (1, "..x"), (2, "..x..."), (2, "..rx"), (2, ".x..")])
def test_a_skipped_run_equals_the_one_without_those_batches(accumulate, kinds):
    guard, made = GradGuard(), batches(kinds)
    skipped = sorted({index // accumulate for index, kind in enumerate(kinds) if kind == "x"})
    trainer = fit(Task(), made, guard, accumulate_grad_batches=accumulate)
    rest = [batch for index, batch in enumerate(made) if index // accumulate not in skipped]
    expected = everything(fit(Task(), rest, accumulate_grad_batches=accumulate))
    torch.testing.assert_close(everything(trainer), expected, rtol=0, atol=0)
    assert actions(guard) == [(step, "skipped") for step in skipped]
    assert trainer.global_step == len(kinds) // accumulate


def test_a_skipped_step_sends_nothing_to_the_logger(tmp_path):
    fit(Task(), batches(".x.r"), GradGuard(), logger=CSVLogger(tmp_path, "run", 0), log_every_n_steps=1)
    rows = np.genfromtxt(tmp_path / "run/version_0/metrics.csv", delimiter=",", names=True)
    assert rows["step"][np.isfinite(rows["loss_step"])].tolist() == [0, 2, 3]
    assert "nan" not in (tmp_path / "run/version_0/metrics.csv").read_text()
    assert (tmp_path / "run/version_0/gradguard_logs/incidents.jsonl").exists()


def test_random_streams_are_those_of_one_pass_after_a_repair_or_a_skip():
    class Draws(Task):
        def __init__(self, **options):
            super().__init__(**options)
            self.generator = torch.Generator().manual_seed(3)
            random.seed(4)
            np.random.seed(5)

        def draw(self):
            return random.random() + np.random.rand() + torch.rand(()) + torch.rand((), generator=self.generator)

        def loss(self, x, gain):
            return super().loss(x * self.draw(), gain)

    guard, task = GradGuard(), Draws()
    fit(task, batches(".rx."), guard)
    after_guarded, task = task.draw(), Draws(by_hand=True)
    fit(task, batches("...."))
    assert after_guarded == task.draw()
    assert actions(guard) == [(1, "repaired"), (2, "skipped")]


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    gain: torch.Tensor
    name: str


class Encoding(collections.UserDict):
    """Like transformers' BatchEncoding: a mapping that is no dict, with attribute access."""

    def __getattr__(self, name):
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None


Named = collections.namedtuple("Named", "x gain name")
SHAPES = {
    "tuple": (lambda b: (b["x"], [b["gain"], b["name"]]), lambda b: (b[0], b[1][0]), "[0]"),
    "named tuple": (lambda b: Named(**b), lambda b: (b.x, b.gain), ".x"),
    "dataclass": (lambda b: Record(**b), lambda b: (b.x, b.gain), ".x"),
    "object": (lambda b: types.SimpleNamespace(**b), lambda b: (b.x, b.gain), ".x"),
    "mapping, popped": (Encoding, lambda b: (b.x, b.pop("gain")), "['x']"),
    "nested, popped": (lambda b: {"in": b}, lambda b: (b["in"].pop("x"), b["in"]["gain"]), "['in']['x']"),
    "edited in place": (dict, lambda b: (b["x"].mul_(2), b["gain"]), "['x']"),
}


@pytest.mark.parametrize(("pack", "unpack", "path"), SHAPES.values(), ids=SHAPES)
def test_batch_shapes(pack, unpack, path):
    class Unpacks(Task):
        def transfer_batch_to_device(self, batch, *_):
            return batch

        def training_step(self, batch, batch_idx):
            return self.loss(*unpack(batch))

        def on_train_batch_end(self, *_):
            pass

    guard = GradGuard()
    guarded = fit(Unpacks(), [pack(each) for each in batches("r.x")], guard).lightning_module
    by_hand = fit(Unpacks(by_hand=True), [pack(each) for each in batches("r.")]).lightning_module
    torch.testing.assert_close(guarded.state_dict(), by_hand.state_dict())
    assert actions(guard) == [(0, "repaired"), (2, "skipped")]
    assert (guard.incidents[1].culprits[0].input, guard.incidents[1].culprits[0].samples) == (path, (2,))


def through_data(x):
    x.data[x > 0] = 0


def through_numpy(x):
    np.minimum(x.numpy(), 0, out=x.numpy())


@pytest.mark.parametrize("edit", [through_data, through_numpy])
def test_a_batch_that_is_edited_with_no_sign_is_replayed_as_it_came(edit):
    class Edits(Task):
        edits = staticmethod(edit)

        def loss(self, x, gain):
            before = x.clone()
            if not gain.all():
                self.edits(x)
            return super().loss(before, gain)

    guarded = fit(Edits(), batches("....r"), guard := GradGuard()).lightning_module
    torch.testing.assert_close(guarded.state_dict(), fit(Edits(by_hand=True), batches("....r")).model.state_dict())
    assert actions(guard) == [(4, "repaired")]


def test_a_batch_first_edited_on_the_bad_step_is_not_replayed():
    class Edits(Task):
        def loss(self, x, gain):
            return super().loss(x if gain.all() else x.mul_(2), gain)

    guard = GradGuard()
    fit(Edits(), batches(".rr"), guard)
    assert actions(guard) == [(1, "skipped"), (2, "repaired")]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_training_step_that_returns_none():
    class Declines(Task):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 3, 4, 5) else self.loss(batch["x"], batch["gain"])

        def on_train_batch_end(self, *_):
            pass

    guard, made = GradGuard(), batches(".rr...")
    guarded = fit(Declines(), made, guard, accumulate_grad_batches=2).lightning_module
    by_hand = fit(Declines(by_hand=True), made, accumulate_grad_batches=2).lightning_module
    torch.testing.assert_close(guarded.state_dict(), by_hand.state_dict())
    assert actions(guard) == [(0, "repaired")]


def test_validation_inside_a_window_is_not_undone_by_a_repair():
    class Validates(Task):
        def validation_step(self, batch, batch_idx):
            self.in_hook.update(100)
            self.log("validated", self.net(batch["x"]).mean(), batch_size=1)

    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "validation": batches(".")}
    guarded = fit(Validates(), batches("r."), GradGuard(), **options)
    torch.testing.assert_close(everything(guarded), everything(fit(Validates(by_hand=True), batches("r."), **options)))


def test_the_pytorch_lightning_package():
    class Older(Training, pytorch_lightning.LightningModule):
        pass

    guarded = fit(Older(), batches(".rx"), GradGuard(), package=pytorch_lightning)
    torch.testing.assert_close(everything(guarded), everything(fit(Task(by_hand=True), batches(".r"))))


def patched_names(trainer):
    loop = trainer.fit_loop.epoch_loop
    owners = (loop, loop.automatic_optimization, trainer._logger_connector, loop.val_loop, trainer, trainer.strategy)
    return [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]


def test_a_halt_leaves_finite_weights_and_no_patches(capsys):
    task = Task()
    with pytest.raises(TrainingHalted, match=r"(?s)input \['x'\].*10 steps in a row.*clean or drop"):
        fit(task, batches("." + "x" * 12), GradGuard())
    assert task.trainer.global_step == 11
    assert all(value.isfinite().all() for value in task.state_dict().values())
    assert patched_names(task.trainer) == []
    assert capsys.readouterr().err.split("all steps")[1].split()[:4] == ["1", "0", "0", "10"]


def test_the_users_exception_passes_through():
    class Fails(Task):
        def training_step(self, batch, batch_idx):
            assert patched_names(self.trainer)
            raise KeyError("the user's own")

    task = Fails()
    with pytest.raises(KeyError, match="the user's own"):
        fit(task, batches("."), GradGuard())
    assert patched_names(task.trainer) == []


def test_a_guard_keeps_its_swaps_for_a_second_fit_and_can_be_pickled():
    guard = GradGuard()
    fit(Task(), batches("r"), guard)
    guard = pickle.loads(pickle.dumps(guard))
    fit(Task(), batches("r"), guard)
    assert (len(guard.incidents), guard.swaps[0].mended_steps) == (1, 2)


def test_an_unprotected_set_up_is_announced():
    class Accumulates(L.pytorch.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = True  # as DeepSpeed does

    with pytest.warns(GuardWarning, match="NOT protecting this run: .*not Accumulates"):
        fit(Task(), batches("."), GradGuard(), strategy=Accumulates())


def test_two_guards_are_refused():
    with pytest.raises(RuntimeError, match="more than one stateful callback of type `GradGuard`"):
        fit(Task(), batches("."), GradGuard(), GradGuard())


def test_a_batch_that_cannot_be_copied_costs_only_its_own_repair():
    class Uncopyable(dict):
        def __copy__(self):
            raise MemoryError

    made = batches(".rr")
    made[:2] = map(Uncopyable, made[:2])
    fit(Task(), made, guard := GradGuard())
    assert actions(guard) == [(1, "skipped"), (2, "repaired")]
    assert "could not be copied: MemoryError" in guard.incidents[0].reason
