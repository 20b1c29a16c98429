"""In each set-up, a guarded run equals the run fixed by hand that never saw the hopeless batches."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from harness import fit, loader, recorder
from tasks import Task, actions, assert_like_the_run_by_hand, batches, everything
from torch import nn

from gradguard import GradGuard, GuardedOptimizer, is_replaying


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    assert_like_the_run_by_hand(Task, ".rx.r", precision=precision)


def scaled_run(task, kinds, *callbacks, scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    return everything(fit(task, kinds, *callbacks, plugins=[plugin])), scaler.get_scale()


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_overflows_belong_to_the_scaler_and_cost_one_replay():
    passes, note = recorder()

    class Counts(Task):
        def loss(self, x, gain):
            note(is_replaying())
            return super().loss(x, gain)

    guard, task, made = GradGuard(), Counts(), batches("." * 20)
    guarded = scaled_run(task, made, guard, scale=2.0**28)
    torch.testing.assert_close(guarded, scaled_run(Task(), made, scale=2.0**28), rtol=0, atol=0)
    assert guarded[1] <= 2.0**16, "more overflows in a row than the skip budget allows"
    assert (sum(passes), guard.incidents, guard.swaps) == (1, (), ())


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_fault_that_no_scale_cures_is_repaired_at_once():
    guard, made = GradGuard(), batches("r" + "." * 15 + "r.r")
    torch.testing.assert_close(
        scaled_run(Task(), made, guard, scale=2.0**24), scaled_run(Task(True), made, scale=2.0**24)
    )
    assert actions(guard) == [(0, "repaired")]


def test_a_skip_under_a_scaler_halves_the_scale_and_nothing_else():
    guarded, scale = scaled_run(Task(), batches("..x"), GradGuard(), scale=64.0)
    torch.testing.assert_close((guarded, 2 * scale), scaled_run(Task(), batches(".."), scale=64.0))


def test_an_observed_loss_is_recognised_anywhere_in_a_window():
    passes, note = recorder()

    class Offset(Task):
        def training_step(self, batch, batch_idx):
            note((self.global_step, is_replaying()))
            output = super().training_step(batch, batch_idx)
            return {**output, "loss": output["loss"] + batch["offset"]}

    offsets = torch.tensor([torch.inf, 0, 0, torch.inf])
    made = [{**batch, "offset": offset} for batch, offset in zip(batches("...."), offsets, strict=True)]
    fit(Offset(), made, GradGuard(), accumulate_grad_batches=2)
    assert {step for step, is_a_replay in passes if is_a_replay} == {0}


def test_accumulation_with_a_short_last_window_and_clipping():
    assert_like_the_run_by_hand(Task, "...x..r..r", accumulate_grad_batches=3, gradient_clip_val=0.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=True),
        lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, fused=True),
        lambda parameters: torch.optim.LBFGS(parameters, 0.01, max_iter=3),
    ],
    ids=["fused AdamW", "fused SGD", "LBFGS"],
)
def test_optimizers(optimizer):
    class Other(Task):
        def configure_optimizers(self):
            self.net[0].bias.requires_grad_(False)  # its gradient is rounding alone, which Adam would amplify
            return optimizer([each for each in self.parameters() if each.requires_grad])

    assert_like_the_run_by_hand(Other, ".rx.r")


def test_sparse_gradients_and_tied_and_frozen_parameters():
    class Tied(Task):
        def __init__(self, by_hand):
            super().__init__(by_hand)
            self.table, self.first, self.second = nn.Embedding(9, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight
            self.second.bias.requires_grad_(False)

        def loss(self, x, gain):
            return super().loss(self.second(self.first(x + self.table(torch.arange(len(x)))).tanh()), gain)

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.carried = None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    assert_like_the_run_by_hand(Tied, ".rx.r")


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_dataloader_iter_is_replayed_from_a_record():
    class Pulls(Task):
        def training_step(self, dataloader_iter):
            pulled = [next(dataloader_iter)[0] for _ in range(2) if not dataloader_iter.done]
            loss = sum(self.loss(batch["x"], batch["gain"]) for batch in pulled)
            self.log("loss", loss, on_epoch=True, batch_size=2)
            return loss

        def on_train_batch_end(self, *_):
            self.in_hook.update(1)

    guard, made = GradGuard(), batches("..r.x..rr")
    guarded = everything(fit(Pulls(), made, guard))
    torch.testing.assert_close(guarded, everything(fit(Pulls(by_hand=True), made[:4] + made[6:])))
    assert actions(guard) == [(1, "repaired"), (2, "skipped")]
    assert guard.incidents[1].culprits[0].input == "[0]['x']"


def test_validation_and_checkpoints_inside_a_window_see_no_poisoned_buffer(tmp_path):
    seen = []

    class Validates(Task):
        def validation_step(self, batch, batch_idx):
            self.trainer.save_checkpoint(tmp_path / "mid.ckpt")
            seen.extend([self.net(batch["x"]), torch.load(tmp_path / "mid.ckpt")["state_dict"]["net.1.running_mean"]])

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.trainer.save_checkpoint(tmp_path / "mid.ckpt")
            seen.append(torch.load(tmp_path / "mid.ckpt")["state_dict"]["net.1.running_mean"])

    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "validation": batches(".")}
    assert_like_the_run_by_hand(Validates, "..x.r.", **options)
    assert all(each.isfinite().all() for each in seen)


def normal(y):
    return -torch.distributions.Normal(y, 1.0, validate_args=True).log_prob(torch.zeros_like(y)).sum()


def cross_entropy(y):
    return F.binary_cross_entropy(y.sigmoid(), torch.ones_like(y))


def factorization(y):
    return torch.linalg.cholesky(y @ y.T + torch.eye(len(y))).sum()


@pytest.mark.parametrize("term", [normal, cross_entropy, factorization])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_forward_pass_that_raises_because_of_a_nan(term, accumulate):
    class Raises(Task):
        def loss(self, x, gain):
            return super().loss(x, gain) + term(self.net[0](x))

    guard = assert_like_the_run_by_hand(Raises, "..x.r.", accumulate_grad_batches=accumulate)
    incident = guard.incidents[0]
    assert (incident.symptoms, incident.culprits[0].input, incident.culprits[0].samples) == (
        ("exception",),
        "['x']",
        (2,),
    )


def refuse(x):
    raise ValueError("the user's own check")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x @ x.T[:2], "shapes cannot be multiplied"),
        (lambda x: torch.distributions.Normal(0.0, -1.0, validate_args=True), "Expected parameter scale"),
        (refuse, "the user's own check"),
    ],
)
def test_other_exceptions_pass_through_although_the_batch_holds_a_nan(mistake, message):
    class Mistaken(Task):
        def loss(self, x, gain):
            return mistake(x)

    guard = GradGuard()
    with pytest.raises((RuntimeError, ValueError), match=message):
        fit(Mistaken(), batches("x"), guard)
    assert guard.incidents == ()


def test_fit_called_twice_on_one_trainer():
    def run(task, *callbacks):
        trainer = fit(task, batches(".r"), *callbacks)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(task, loader(batches("r.")))
        return everything(trainer)

    guard = GradGuard()
    torch.testing.assert_close(run(Task(), guard), run(Task(by_hand=True)))
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired")], 2)


def test_code_with_no_source_file():
    cell = {}
    exec(compile("def log_of(y, gain):\n    return y.log()[gain > 0]", "<cell 3>", "exec"), cell)

    class Notebook(Task):
        def loss(self, x, gain):
            extra = self.net[0](x)[:, :1].sigmoid() * gain
            return (
                super().loss(x, gain.clamp(min=1))
                + (extra[gain > 0].log() if self.by_hand else cell["log_of"](extra, gain)).sum()
            )

    culprit = assert_like_the_run_by_hand(Notebook, ".rx.r").incidents[0].culprits[0]
    assert (culprit.file, culprit.line, culprit.expression) == ("<cell 3>", 2, None)


def test_fabric():
    def run(task, kinds, guarded):
        fabric, optimizer = (
            L.Fabric(accelerator="cpu", precision="bf16-mixed"),
            task.configure_optimizers()["optimizer"],
        )
        model, optimizer = fabric.setup(task, GuardedOptimizer(optimizer, task) if guarded else optimizer)
        model.mark_forward_method("loss")
        for batch in kinds:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = model.loss(batch["x"], batch["gain"])
                fabric.backward(loss)
                return loss

            optimizer.step(closure)
        return task.state_dict(), optimizer.state_dict()["state"], task.error.compute()

    made = batches(".rxr")
    torch.testing.assert_close(run(Task(), made, True), run(Task(by_hand=True), made[:2] + made[3:], False))
