"""`gradguard.protect` on the real Trainer, against the script fixed by hand that never saw the skipped batches."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in
import torch
from harness import reversed_by
from loops.huggingface_jobs import (
    FaultyEmbedding,
    actions,
    assert_same,
    callback,
    everything,
    guarded,
    llama,
    texts,
    trained,
    trainer_for,
    without,
)
from transformers import Trainer

import gradguard
from gradguard import GuardWarning, TrainingHalted
from gradguard.cli import main
from gradguard.loops import request
from gradguard.loops.huggingface import protect_all_trainers
from gradguard.outputs.commands import replay_command

EXACTLY = {"rtol": 0, "atol": 0}
SET_UPS = {
    "adam, token counts": {"optim": "adamw_torch", "learning_rate": 1e-3, "include_num_input_tokens_seen": "all"},
    "no clipping, no filter": {"max_grad_norm": 0, "logging_nan_inf_filter": False, "logging_strategy": "epoch"},
    "bf16, checkpointing": {"bf16": True, "activation_checkpointing": True},
    "popped labels, reentrant": {
        "label_smoothing_factor": 0.1,
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": True},
    },
}


def by_hand(batches, skipped=(), accumulation=1, **settings):
    kept = without(batches, skipped, accumulation)
    return trained(trainer_for(llama(by_hand=True), kept, gradient_accumulation_steps=accumulation, **settings))


@pytest.mark.parametrize("settings", SET_UPS.values(), ids=SET_UPS)
def test_set_ups(settings):
    batches = texts("x. r. .x .r .")
    trainer = trainer_for(llama(), batches, gradient_accumulation_steps=2, **settings)
    guard = guarded(trainer)
    assert actions(guard) == [(0, "skipped"), (1, "repaired"), (2, "skipped")]
    assert [(swap.site.op, swap.mended_steps) for swap in guard.swaps] == [("log", 2)]
    assert guard.incidents[1].culprits[0].module == "model.embed_tokens"
    assert (trainer.state.global_step, guard.summary().splitlines()[0]) == (5, "GradGuard: 5 steps")
    assert_same(trainer, by_hand(batches, {0, 2}, 2, **settings))


def test_a_healthy_run_is_bit_identical():
    def run(protects):
        settings = {"gradient_accumulation_steps": 2, "neftune_noise_alpha": 5, "num_train_epochs": 2}
        trainer = trainer_for(llama(dropout=0.3), texts("....."), optim="adamw_torch", **settings)
        (guarded if protects else trained)(trainer)
        return everything(trainer), torch.rand(2)

    torch.testing.assert_close(run(True), run(False), **EXACTLY)


def test_a_replay_draws_the_same_dropout():
    trainer = trainer_for(llama(dropout=0.3), texts("..r..."), gradient_accumulation_steps=2)
    assert actions(guarded(trainer)) == [(1, "repaired")]
    assert_same(trainer, trained(trainer_for(llama(True, 0.3), texts("..r..."), gradient_accumulation_steps=2)))


def test_a_replay_reads_the_count_of_tokens_that_its_batch_did():
    def run(by_hand):
        model, settings = llama(by_hand), {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "all"}
        trainer = trainer_for(model, texts("..r."), **settings)

        def warm_up(module, inputs, output):
            return output * (1 + trainer.state.num_input_tokens_seen / 100)

        model.lm_head.register_forward_hook(warm_up)
        return trainer

    trainer = run(by_hand=False)
    assert actions(guarded(trainer)) == [(1, "repaired")]
    assert_same(trainer, trained(run(by_hand=True)))


@pytest.mark.parametrize("home", ["state", "args"])
def test_a_count_that_the_step_keeps_on_the_trainers_objects_has_seen_each_batch_once(home):
    def run(by_hand):
        trainer = trainer_for(model := llama(by_hand), texts("..r..."), gradient_accumulation_steps=2)

        def warm_up(module, inputs, output):
            owner = trainer.state if home == "state" else trainer.args
            owner.passes = getattr(owner, "passes", 0) + 1
            return reversed_by(owner.passes, output)

        model.lm_head.register_forward_hook(warm_up)
        return trainer

    trainer = run(by_hand=False)
    assert actions(guarded(trainer)) == [(1, "repaired")]
    assert_same(trainer, trained(run(by_hand=True)))


def test_a_log_that_falls_on_a_skipped_step_holds_the_steps_before_it():
    trainer = trainer_for(llama(), texts("..x"), logging_steps=3)
    guarded(trainer)
    log, expected = trainer.state.log_history[0], by_hand(texts(".."), logging_steps=2).state.log_history[0]
    assert (log["step"], log["loss"], "grad_norm" in log) == (3, expected["loss"], False)


def test_float16_with_a_scaler():
    def trainer_with(model, batches):
        trainer = trainer_for(model, batches, device=stand_in.device(), fp16=True, gradient_accumulation_steps=2)
        trainer.accelerator.scaler._init_scale = 2.0**19  # the first steps overflow
        return trainer

    batches = texts(".." * 7 + "r. .x ..")
    trainer, other = trainer_with(llama(), batches), trainer_with(llama(by_hand=True), batches)
    guard = guarded(trainer)
    assert actions(guard) == [(7, "repaired"), (8, "skipped")]
    trained(other)  # whose scaler withholds the hopeless step
    assert 2 < trainer.lr_scheduler.last_epoch == other.lr_scheduler.last_epoch < 9
    assert trainer.accelerator.scaler.get_scale() == other.accelerator.scaler.get_scale()
    torch.testing.assert_close(trainer.model.state_dict(), other.model.state_dict())


class Validating(Trainer):
    """Raises on a NaN, and logs from within the step."""

    def compute_loss(self, model, inputs, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        torch.distributions.Categorical(logits=outputs.logits)
        self.log({"own": loss.item()})
        return loss


def test_a_forward_pass_that_raises_on_a_nan_is_skipped_and_a_replay_logs_nothing():
    batches, settings = texts(".. x. r. .x"), {"cls": Validating, "logging_nan_inf_filter": False}
    trainer = trainer_for(llama(), batches, gradient_accumulation_steps=2, **settings)
    guard = guarded(trainer)
    assert actions(guard) == [(1, "skipped"), (2, "repaired"), (3, "skipped")]
    assert guard.incidents[0].symptoms == ("exception",)
    assert_same(trainer, by_hand(batches, {1, 3}, 2, **settings))


def test_the_log_history_holds_the_values_of_the_repaired_pass():
    def logged(fewest, train):
        class WithAnEmptyMean(Trainer):
            def compute_loss(self, model, inputs, **options):
                loss, mask = super().compute_loss(model, inputs, **options), torch.zeros(1) + self.state.global_step % 2
                extra = (loss * mask).sum() / mask.sum().clamp(min=fewest)
                self.log({"extra": extra.item()})
                return loss + extra

        train(trainer := trainer_for(llama(), texts("..."), cls=WithAnEmptyMean))
        return [each["extra"] for each in trainer.state.log_history if "extra" in each]

    assert logged(0, guarded) == logged(1, trained) == [0, pytest.approx(4, abs=3), 0]


def test_a_nan_in_a_gradient_that_is_only_clipped_is_found():
    def trainer_with(model):
        return trainer_for(model, texts(".r."), optimizer=torch.optim.SGD(model.lm_head.parameters(), lr=0.1))

    trainer = trainer_with(llama())
    assert actions(guarded(trainer)) == [(1, "repaired")]
    assert_same(trainer, trained(trainer_with(llama(by_hand=True))))


def test_a_replay_adds_to_the_gradients_that_a_callback_began_with():
    penalty = callback(on_step_begin=lambda *_, model, **__: model.model.embed_tokens.weight.square().sum().backward())
    trainer = trainer_for(llama(), texts(".r."), own={"callbacks": [penalty]})
    assert actions(guarded(trainer)) == [(1, "repaired")]
    assert_same(trainer, by_hand(texts(".r."), own={"callbacks": [penalty]}))


def test_gradients_that_a_callback_edits_between_batches_are_never_called_repaired():
    halve = callback(
        on_substep_end=lambda *_, model, **__: model.model.embed_tokens.weight.grad.mul_(0.5).sum() and None
    )
    guard = guarded(trainer_for(llama(), texts("...r"), gradient_accumulation_steps=2, own={"callbacks": [halve]}))
    assert actions(guard) == [(1, "skipped")]
    assert "edits_gradients" in guard.incidents[0].reason_codes


def test_an_optimizer_that_a_callback_swaps_in_is_guarded_too():
    def run(model, batches, train):
        def swap(args, state, control, **_):
            if state.global_step == 1:
                trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)

        trainer = trainer_for(model, batches, own={"callbacks": [callback(on_step_end=swap)]})
        train(trainer)
        return trainer

    batches = texts(".x.r")
    assert_same(run(llama(), batches, guarded), run(llama(by_hand=True), without(batches, {1}), trained))


def poisoning(step):
    def poison(args, state, control, model, **_):
        if state.global_step == step:
            model.lm_head.weight.data[0, 0] = torch.nan

    return {"callbacks": [callback(on_step_end=poison)]}


@pytest.mark.parametrize(("kinds", "lost"), [("......", {2, 3}), ("...", {2})], ids=["midway", "at the end"])
def test_rollback(kinds, lost):
    policy = {"actions": ["repair", "skip", "rollback"], "rollback": {"every_n_steps": 2}}
    trainer = trainer_for(llama(), texts(kinds), own=poisoning(3), optim="adamw_torch")
    assert actions(guarded(trainer, policy)) == [(3, "rolled_back")]
    seen, expected = everything(trainer), everything(by_hand(texts(kinds), lost, optim="adamw_torch"))
    for part in ("weights", "optimizer", "scheduler"):
        torch.testing.assert_close(seen[part], expected[part], **EXACTLY)


def test_a_rollback_lowers_the_rate():
    trainer = trainer_for(llama(), texts("x..."), learning_rate=0.02)
    guarded(trainer, {"actions": ["rollback"], "rollback": {"lr_factor": 0.5}})
    expected = by_hand(texts("x..."), {0}, learning_rate=0.01)
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())


def test_a_divergence_names_the_last_checkpoint_from_before_it():
    def swell(args, state, control, model, **_):
        model.lm_head.weight.data *= 1e9 if state.global_step > 5 else 1

    own = {"callbacks": [callback(on_step_end=swell)]}
    trainer = trainer_for(llama(), texts("." * 16), own=own, save_strategy="steps", save_steps=4)
    with pytest.raises(TrainingHalted, match="resume from out/checkpoint-4,"):
        guarded(trainer, "strict")


def test_a_checkpoint_of_bad_weights_rotates_no_good_one_out():
    trainer = trainer_for(
        llama(), texts("..."), own=poisoning(2), save_strategy="steps", save_steps=1, save_total_limit=1
    )
    with pytest.warns(GuardWarning, match="non-finite weights. Earlier checkpoints are kept"):
        guarded(trainer, "observe")
    assert Path("out/checkpoint-1/model.safetensors").exists()
    assert trainer.args.save_total_limit == 1


def test_resuming_with_the_guard_and_without():
    batches, saves = texts(".rx.r."), {"save_strategy": "steps", "save_steps": 3, "optim": "adamw_torch"}
    whole = trainer_for(llama(), batches, **saves)
    guarded(whole)
    resumed = trainer_for(llama(), batches, optim="adamw_torch")
    guard = guarded(resumed, resume_from_checkpoint="out/checkpoint-3")
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired"), (2, "skipped")], 2)
    assert guard.summary().startswith("GradGuard: 6 steps")
    plain = trainer_for(llama(by_hand=True), batches, optim="adamw_torch", restore_callback_states_from_checkpoint=True)
    for each in (resumed, trained(plain, resume_from_checkpoint="out/checkpoint-3")):
        torch.testing.assert_close(each.model.state_dict(), whole.model.state_dict())
    assert "GradGuard" in json.loads(Path("out/checkpoint-3/trainer_state.json").read_text())["stateful_callbacks"]
    assert not any(b"gradguard" in file.read_bytes() for file in Path("out/checkpoint-3").glob("*.[bp][it]*"))


def patches_on(trainer):
    owners = (trainer, trainer.callback_handler, trainer.optimizer)
    values = [(name, value) for owner in owners for name, value in vars(owner).items()]
    return [name for name, value in values if type(value).__module__.startswith("gradguard") or "lambda" in repr(value)]


def test_train_twice_and_nothing_is_left_between():
    batches, sampler = texts(".r.x"), torch.nn.functional.grid_sample
    trainer, other = trainer_for(llama(), batches), by_hand(batches, {3})
    guard = guarded(trainer)
    assert set(patches_on(trainer)) - set(patches_on(other)) == {"_inner_training_loop"}
    assert not trainer.accelerator.optimizer_step_was_skipped
    assert torch.nn.functional.grid_sample is sampler
    assert_same(trained(trainer), trained(other))
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired"), (3, "skipped"), (3, "skipped")], 2)


def test_a_halt_leaves_good_weights_and_no_patch():
    trainer, other = trainer_for(llama(), texts("..xx.")), by_hand(texts(".."))
    with pytest.raises(TrainingHalted, match="2 steps in a row"):
        guarded(trainer, {"skip": {"max_consecutive": 2}})
    assert set(patches_on(trainer)) - set(patches_on(other)) == {"_inner_training_loop"}
    torch.testing.assert_close(trainer.model.state_dict(), other.model.state_dict(), **EXACTLY)


def test_the_users_own_exception_passes_through():
    trainer = trainer_for(llama(), [{"input_ids": torch.tensor([[99]]), "labels": torch.tensor([[1]])}])
    with pytest.raises(IndexError):
        guarded(trainer)
    assert "training_step" not in vars(trainer)


def test_a_second_guard_takes_the_firsts_place():
    trainer = trainer_for(llama(), texts(".r"))
    first = gradguard.protect(trainer)
    assert (actions(guarded(trainer, {"actions": ["skip"]})), first.incidents) == ([(1, "skipped")], ())


def test_a_callback_can_copy_the_optimizer_and_the_model():
    copies = []
    hook = callback(on_step_end=lambda *_, model, optimizer, **__: copies.append(copy.deepcopy((model, optimizer))))
    guarded(trainer_for(llama(), texts(".x"), own={"callbacks": [hook]}))
    assert len(copies) == 2


@pytest.mark.parametrize("given", [None, Trainer, torch.nn.Identity()])
def test_only_a_trainer_can_be_protected(given):
    with pytest.raises(TypeError, match=r"takes an instance of transformers\.Trainer, got"):
        gradguard.protect(given)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("DeepSpeed", lambda trainer: vars(trainer).update(is_deepspeed_enabled=True)),
        ("FSDP1", lambda trainer: vars(trainer).update(is_fsdp_enabled=True)),
        ("tensor, context or sequence parallelism", lambda trainer: vars(trainer).update(get_tp_size=lambda: 2)),
        ("galore_adamw_layerwise", lambda trainer: vars(trainer.args).update(optim="galore_adamw_layerwise")),
    ],
)
def test_what_cannot_be_protected_gets_a_warning(name, change):
    """None of these runs on a CPU, so the trainer is made to look so once it has prepared its model."""
    trainer = trainer_for(llama(), texts("."))
    trainer.add_callback(callback(on_train_begin=lambda *_, **__: change(trainer)))
    with pytest.warns(GuardWarning, match=f"NOT protecting this run: .*{name}"):
        guard = guarded(trainer)
    assert (trainer.state.global_step, guard.summary().splitlines()[0]) == (1, "GradGuard: 0 steps")


def test_a_training_step_that_steps_gets_a_warning():
    class Stepping(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            self.optimizer.step()
            return loss

    with pytest.warns(GuardWarning, match="steps the optimizer itself"):
        guarded(trainer_for(llama(), texts("."), cls=Stepping))


def test_a_loop_that_goes_round_the_guard_gets_a_warning():
    class Idling(Trainer):
        def _run_epoch(self, **_):
            self.state.global_step += 1

    with pytest.warns(GuardWarning, match="did NOT protect this run"):
        guarded(trainer_for(llama(), texts("."), cls=Idling))


def test_a_compiled_model(sweep):
    if not sweep:
        pytest.skip("compiling takes several seconds: pass --sweep")
    trainer = trainer_for(llama(), texts(".rxr"), torch_compile_backend="eager")
    guard = guarded(trainer)
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired"), (2, "skipped")], 2)
    assert_same(trainer, by_hand(texts(".rxr"), {2}))


def test_all_trainers_get_the_requests_guard_unless_they_have_one(monkeypatch, tmp_path):
    monkeypatch.setattr(Trainer, "train", Trainer.train)
    protect_all_trainers(request.Request({"actions": ["skip"]}, str(tmp_path / "asked")))
    claims = []
    hook = callback(on_step_begin=lambda *_, optimizer, **__: claims.extend([optimizer, optimizer.optimizer]))
    trainer = trained(trainer_for(llama(), texts(".r"), cls=Validating, own={"callbacks": [hook]}))
    assert trainer.lr_scheduler.last_epoch == 1
    assert [each in request.claimed for each in claims] == [True] * 4
    assert actions(guarded(trainer_for(llama(), texts(".r")))) == [(1, "repaired")]
    (line,) = (tmp_path / "asked/gradguard_logs/incidents.jsonl").read_text().splitlines()
    assert json.loads(line)["action"] == "skipped"


def test_nothing_that_goes_to_the_hub_holds_source_or_a_batch():
    trainer = trainer_for(llama(), texts("r"))
    (incident,) = guarded(trainer).incidents
    trainer.save_state()
    files = (each.relative_to("out") for each in Path("out").rglob("*") if each.is_file())
    uploaded = [each for each in files if not each.parts[0].startswith("_")]
    assert uploaded == [Path("trainer_state.json")] and Path(incident.reproducer).is_relative_to(Path.cwd() / "out")
    assert incident.culprits[0].expression not in Path("out/trainer_state.json").read_text()


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "activation_checkpointing": True}], ids=["plain", "bf16"])
def test_the_command_line_replays_a_reproducer(settings, monkeypatch, capsys):
    trainer = trainer_for(llama(dropout=0.3), texts("...r"), gradient_accumulation_steps=2, **settings)
    (incident,) = guarded(trainer).incidents
    assert "--" not in replay_command(incident.reproducer).removeprefix(f"gradguard replay {incident.reproducer}")
    command = ["replay", incident.reproducer, "--project", str(Path(__file__).parent)]
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(command) == 1
    assert "log at" in capsys.readouterr().out
    # As an edit of the code. The class's own setting would be put back to the run's.
    forward = FaultyEmbedding.forward
    monkeypatch.setattr(
        FaultyEmbedding, "forward", lambda self, ids: setattr(self, "by_hand", True) or forward(self, ids)
    )
    assert main(command) == 0
    assert "equals the repaired one" in capsys.readouterr().out


def test_a_reproducer_of_a_trainers_own_loss_asks_for_that():
    class Squaring(Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs)

    def loss(model, inputs):
        return model(inputs["input_ids"]).logits.square().mean()

    (incident,) = guarded(trainer_for(llama(), texts("r."), cls=Squaring, gradient_accumulation_steps=2)).incidents
    assert "--loss" in replay_command(incident.reproducer)
    with pytest.raises(ValueError, match="a loss of its own"):
        gradguard.replay(incident.reproducer, llama())
    assert gradguard.replay(incident.reproducer, llama(), loss).reproduced
    assert gradguard.replay(incident.reproducer, llama(by_hand=True), loss).gradient_matches


def test_nothing_of_hugging_face_is_loaded_until_there_is_a_trainer():
    code = "import gradguard, sys; gradguard.protect; print({'transformers', 'accelerate', 'trl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
