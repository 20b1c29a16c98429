"""State that a gradient depends on and the loss does not show, and state that lives outside buffers."""

import copy
import itertools

import lightning as L
import pytest
import torch
from harness import NAN, Guarded, Weights, fit, reversed_by, unseen
from tasks import Task, actions, assert_like_the_run_by_hand, batches, everything
from torch import nn
from torch.nn.utils import prune

import gradguard
from gradguard import GradGuard, GuardedOptimizer, GuardWarning
from gradguard.core.first_passes import PATIENCE


def test_a_factor_that_a_hook_sets_for_each_microbatch():
    class Scheduled(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.factor = float(len(batch["x"]))
            self.log("mean", batch["x"].mean(), on_epoch=True, batch_size=1)

        def loss(self, x, gain):
            return reversed_by(self.factor, super().loss(x, gain))

    assert_like_the_run_by_hand(Scheduled, "..r.x..r", accumulate_grad_batches=2)


def test_an_idle_swap_checks_for_a_counter_too():
    model, x = Weights([1.0, 1.0]), torch.tensor([0.0, 4.0])
    passes, guarded = unseen(itertools.count().__next__), Guarded(model)

    def loss(x, counts):
        return (x * reversed_by(1 + counts * passes(), model.w).sum()).sqrt()[1]

    assert guarded.step(lambda: loss(x, False)).incident.action == "repaired"
    for _ in range(PATIENCE):
        guarded.step(lambda: loss(x + 1, False))
    assert guarded.step(lambda: loss(x, True)).gradient is None


def test_a_tensor_that_is_carried_on_one_of_torchs_own_layers():
    class Carries(Task):
        def loss(self, x, gain):
            layer = self.net[0]
            layer.memory = getattr(layer, "memory", 0) / 2 + x.mean(0)
            return super().loss(x + layer.memory, gain)

    assert_like_the_run_by_hand(Carries, "x.r.xr")


class KeepsOutputs(Task):
    """Lightning's own recipe for an epoch's mean, and a queue that the loss reads."""

    def __init__(self, by_hand):
        super().__init__(by_hand)
        self.outputs, self.queue, self.count, self.ends = [], torch.zeros(2, 3), 0, []

    def loss(self, x, gain):
        loss = super().loss(x + self.queue.mean(0), gain)
        self.queue[self.count % 2] = x.mean(0)
        self.count += 1
        self.outputs.append(loss.detach())
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.ends.append(batch["name"])

    def on_train_epoch_end(self):
        self.log_dict({"mean": torch.stack(self.outputs).mean(), "count": float(self.count)})


class KeepsOutputsManually(KeepsOutputs):
    def __init__(self, by_hand):
        super().__init__(by_hand)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch["x"], batch["gain"]))
        self.optimizers().step()
        self.outputs.append(2 * self.outputs[-1])
        return {"size": 1}


@pytest.mark.parametrize(("make", "size"), [(KeepsOutputs, 1), (KeepsOutputs, 2), (KeepsOutputsManually, 1)])
def test_lists_counters_and_queues_on_the_module_see_each_good_batch_once(make, size):
    made = []
    assert_like_the_run_by_hand(
        lambda by_hand: made.append(make(by_hand)) or made[-1], "x...r..x.r", accumulate_grad_batches=size
    )
    assert len(made[0].ends) == 10, "what a hook writes is no part of the step"


def test_a_hook_that_misses_what_a_skip_took_back_does_not_end_the_run():
    class ReadsTheLast(KeepsOutputs):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.last = self.outputs[-1]

    with pytest.warns(GuardWarning, match="took back what a skipped batch wrote.*IndexError"):
        assert fit(ReadsTheLast(False), batches("x."), GradGuard()).lightning_module.count == 1


def test_gradients_that_a_hook_edits_between_a_steps_batches():
    class Halves(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for weight in self.parameters():
                weight.grad = weight.grad if weight.grad is None else weight.grad / 2

    fit(Halves(), batches("r."), guard := GradGuard(), accumulate_grad_batches=2)
    assert (actions(guard), "edits_gradients" in guard.incidents[0].reason_codes) == ([(0, "skipped")], True)


def test_a_reproducer_holds_the_queue_and_the_counter_from_before_the_step():
    fit(KeepsOutputs(False), batches("....r"), guard := GradGuard())
    assert gradguard.replay(guard.incidents[0].reproducer, KeepsOutputs(by_hand=True)).gradient_matches


class HasCentres(Task):
    """One leaf has an optimizer of its own, and another is moved by hand, as in free adversarial training."""

    def __init__(self, by_hand):
        super().__init__(by_hand)
        self.centre, self.delta = nn.Parameter(torch.zeros(3)), torch.zeros(3, requires_grad=True)
        self.own_optimizer = torch.optim.SGD([self.centre], 0.5)

    def loss(self, x, gain):
        return super().loss(x + self.delta, gain) + (x - self.centre).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.own_optimizer.step()
        self.own_optimizer.zero_grad()
        self.delta.data += 0.1 * self.delta.grad
        self.delta.grad = None

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05)


class Unfreezes(Task):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(batch["name"] >= "crop 9")


class Schedules(Task):
    """It changes torch's own layers only late in the run."""

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        if batch["name"] == "crop 8":
            self.net[1].eval()
            self.net[2].p = 0.5
        return output


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize(
    ("make", "kinds", "size"),
    [(HasCentres, "....r.x.r", 1), (Unfreezes, "........r.", 2), (Schedules, "........r.", 1)],
)
def test_other_leaves_frozen_weights_and_layers_settings_are_rewound(make, kinds, size):
    assert_like_the_run_by_hand(make, kinds, accumulate_grad_batches=size)


def test_a_momentum_encoder_that_the_step_updates():
    class Momentum(Task):
        def __init__(self, by_hand):
            super().__init__(by_hand)
            self.key = copy.deepcopy(self.net[0]).requires_grad_(False)

        def loss(self, x, gain):
            self.key.weight.data = 0.9 * self.key.weight.data + 0.1 * self.net[0].weight.data
            return super().loss(x + self.key(x)[:, :3], gain)

    assert_like_the_run_by_hand(Momentum, "...rx.r")


@pytest.mark.parametrize("kinds", ["r..", "x.."])
def test_a_lazy_batch_norm_and_a_fault_on_the_first_step(kinds):
    class Lazy(Task):
        def __init__(self, by_hand):
            super().__init__(by_hand)
            self.net[1] = nn.LazyBatchNorm1d()

    assert_like_the_run_by_hand(Lazy, kinds)


class TwoPhases(Task):
    """Manual optimization. The second optimizer's gradient depends on `global_step`, and its loss does not."""

    def __init__(self, by_hand=False, sharpness_aware=False):
        super().__init__(by_hand)
        self.automatic_optimization, self.sharpness_aware = False, sharpness_aware

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(reversed_by(1 / (1 + self.global_step), self.loss(batch["x"], batch["gain"])))
            if self.sharpness_aware:
                self.net[3].weight.data += 0.01 * self.net[3].weight.grad
            optimizer.step()
        self.lr_schedulers().step()
        return {"size": 1}

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.parameters(), 0.05, momentum=0.5) for _ in range(2)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


@pytest.mark.parametrize("sharpness_aware", [False, True])
def test_manual_optimization_with_global_step_a_profiler_and_checkpoints(sharpness_aware):
    options = {"profiler": "simple", "enable_checkpointing": True}
    assert_like_the_run_by_hand(lambda by_hand: TwoPhases(by_hand, sharpness_aware), ".r.r", **options)


def test_two_optimizers_that_meet_one_fault_under_a_scaler():
    def run(task, *callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
        plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return everything(fit(task, batches(".r."), *callbacks, plugins=[plugin])), scaler.get_scale()

    torch.testing.assert_close(run(TwoPhases(), GradGuard()), run(TwoPhases(by_hand=True)))


def test_a_scaler_of_the_users_own_is_announced():
    task = TwoPhases()
    task.scaler = torch.amp.GradScaler("cpu")
    with pytest.warns(GuardWarning, match="NOT protecting this run: .*GradScaler of your own"):
        fit(task, batches("."), GradGuard())


def test_fabrics_scaler():
    def run(task, made, guarded):
        scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
        fabric = L.Fabric(accelerator="cpu", plugins=[L.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)])
        task.forward = task.loss
        model, plain = fabric.setup(task, task.configure_optimizers()["optimizer"])
        optimizer = GuardedOptimizer(plain, model)
        for batch in made:

            def closure(batch=batch):
                optimizer.zero_grad()
                fabric.backward(loss := model(batch["x"], batch["gain"]))
                return loss

            if guarded:
                optimizer.step(closure)
            else:
                closure()
                plain.step()
        return task.state_dict(), scaler.get_scale() * (1 + guarded)

    made = batches(".r.rx")
    torch.testing.assert_close(run(Task(), made, True), run(Task(by_hand=True), made[:-1], False))


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="this Lightning has no WeightAveraging")
def test_a_rollback_restores_a_callbacks_average_of_the_weights():
    class Ruins(L.Callback):
        def on_train_batch_end(self, trainer, task, outputs, batch, index):
            if index == 2:
                task.net[3].bias.data.fill_(NAN)

    guard = GradGuard({"actions": ["skip", "rollback"], "rollback": {"every_n_steps": 2}})
    task = fit(
        Task(), batches("......"), guard, Ruins(), L.pytorch.callbacks.WeightAveraging(use_buffers=False)
    ).lightning_module
    assert actions(guard) == [(3, "rolled_back")]
    assert all(each.isfinite().all() for each in task.parameters())


def test_a_reproducer_knows_what_hooks_switched_on_and_the_learning_rate():
    class Switches(Task):
        is_on = False

        def on_train_epoch_start(self):
            self.is_on = True

        def loss(self, x, gain):
            scale = self.optimizers().param_groups[0]["lr"] * self.trainer.max_epochs
            return scale * super().loss(x, gain if self.is_on else gain + 1)

    guard = GradGuard()
    fit(Switches(), batches("..r"), guard)
    assert gradguard.replay(guard.incidents[0].reproducer, Switches()).reproduced
    assert gradguard.replay(guard.incidents[0].reproducer, Switches(by_hand=True)).gradient_matches


class WithAProbe(Task):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.probe = nn.Linear(1, 1)
        self.probe_optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)
        self.probe_schedule = torch.optim.lr_scheduler.StepLR(self.probe_optimizer, 2, 0.5)

    def loss(self, x, gain):
        self.probe_optimizer.zero_grad()
        self.probe(x.mean()[None]).square().sum().backward()
        self.probe_optimizer.step()
        self.probe_schedule.step()
        return super().loss(x, gain)

    def configure_optimizers(self):
        return torch.optim.SGD([each for name, each in self.named_parameters() if "probe" not in name], 0.1)


def test_an_optimizer_and_a_scheduler_that_the_step_runs_by_itself():
    assert_like_the_run_by_hand(WithAProbe, "....r.xr.")


def test_a_warm_up_by_the_trainers_count_of_batches():
    class WarmingUp(Task):
        def loss(self, x, gain):
            return reversed_by(1.0 + self.trainer.fit_loop.total_batch_idx, super().loss(x, gain))

    assert_like_the_run_by_hand(WarmingUp, "..r.r.", accumulate_grad_batches=2)


def test_a_layer_that_a_hook_prunes_between_a_steps_batches_stays_pruned():
    class Pruned(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                layer = next(each for each in self.modules() if isinstance(each, nn.Linear))
                prune.l1_unstructured(layer, "weight", 0.5)

    fit(module := Pruned(), batches("..r..."), guard := GradGuard(), accumulate_grad_batches=2)
    assert (actions(guard), prune.is_pruned(module)) == ([(1, "skipped")], True)


@pytest.mark.parametrize("makes_a_new_list", [False, True])
def test_a_window_of_losses_that_a_hook_trims_between_batches_keeps_no_failed_one(makes_a_new_list):
    class Smooths(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.recent = nn.Parameter(torch.zeros(2)), []

        def training_step(self, labels):
            loss = ((self.weight - labels).square() * labels.isfinite()).sum()
            self.recent.append(loss.item())
            return loss

        def on_train_batch_end(self, *_):
            if makes_a_new_list:
                self.recent = self.recent[-3:]
            else:
                del self.recent[:-3]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    labels = torch.tensor([[1.0, 0], [2, 0], [3, 0], [4, 0], [5, NAN], [6, 0], [7, 0], [8, 0]])
    fit(model := Smooths(), [*labels], guard := GradGuard(), accumulate_grad_batches=2)
    assert (actions(guard), model.recent) == ([(2, "skipped")], [16, 49, 64])
