"""TRL's trainers, against the script fixed by hand. Their logs hold their metrics and token counts."""

import pytest
import torch
import trl
from datasets import Dataset
from loops.huggingface_jobs import (
    HOPELESS,
    QUIET,
    REPAIRABLE,
    SETTINGS,
    actions,
    assert_same,
    callback,
    feed,
    guarded,
    llama,
    sft_trainer,
    texts,
    tokenizer,
    trained,
    without,
)

ACCUMULATING = {"gradient_accumulation_steps": 2, "logging_strategy": "epoch"}


def dpo_trainer(model, batches, **settings):
    unused = Dataset.from_dict({"prompt": ["5 "], "chosen": ["6"], "rejected": ["7"]})
    arguments = trl.DPOConfig(**QUIET | SETTINGS | settings)
    trainer = trl.DPOTrainer(model, llama(by_hand=True), arguments, train_dataset=unused, processing_class=tokenizer())
    pairs = [
        {"prompt_ids": ids[1, :3].tolist(), "chosen_ids": ids[0].tolist(), "rejected_ids": ids[2, 1:].tolist()}
        for ids in (batch["input_ids"] for batch in batches)
    ]
    return feed(trainer, [trainer.data_collator([pair]) for pair in pairs])


@pytest.mark.parametrize("make", [sft_trainer, dpo_trainer])
def test_a_repair_and_a_skip(make):
    batches = texts(".. r. .x .r")
    trainer = make(llama(), batches, **ACCUMULATING)
    guard = guarded(trainer)
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired"), (2, "skipped")], 2)
    assert {"num_tokens", "entropy"} <= trainer.state.log_history[0].keys()
    assert_same(trainer, trained(make(llama(by_hand=True), without(batches, {2}, 2), **ACCUMULATING)))


def generating_trainer(name, model, prompts, rewarded, **settings):
    def reward(completion_ids, **_):
        rewarded.append(completion_ids)
        return [float(sum(each)) for each in completion_ids]

    settings |= {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3}
    settings |= {"generation_kwargs": {"suppress_tokens": [REPAIRABLE, HOPELESS]}, "shuffle_dataset": False, "beta": 0}
    arguments = getattr(trl, f"{name}Config")(**QUIET | SETTINGS | ACCUMULATING | settings)
    data = Dataset.from_dict({"prompt": prompts})
    return getattr(trl, f"{name}Trainer")(model, reward, arguments, data, processing_class=tokenizer())


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_replay_neither_generates_nor_rewards_again(name):
    prompts, rewarded, expected = ["5 6", "7 8", f"9 {REPAIRABLE}", "6 7", "8 9", f"{REPAIRABLE} 5"], [], []
    trainer = generating_trainer(name, llama(dropout=0.3), prompts, rewarded)
    guard = guarded(trainer)
    assert (actions(guard), guard.swaps[0].mended_steps) == ([(1, "repaired")], 2)
    assert_same(trainer, trained(generating_trainer(name, llama(True, 0.3), prompts, expected)))
    assert rewarded == expected


def test_after_a_skip_the_next_prompts_are_generated_from():
    def run(prompts, train):
        model, rewarded = llama(), []
        trainer = generating_trainer("GRPO", model, prompts, rewarded)
        trainer.add_callback(callback(on_step_begin=lambda *_, **__: torch.manual_seed(0) and None))

        def spoil(module, inputs, output):
            return output / (inputs[0] != 9)[..., None] if torch.is_grad_enabled() else output

        model.model.embed_tokens.register_forward_hook(spoil)
        trainer.generation_config.suppress_tokens += [9]
        return trainer, train(trainer), rewarded

    trainer, guard, rewarded = run(["5 6", "7 8", "9 5", "6 7", "8 6", "7 5"], guarded)
    other, _, expected = run(["5 6", "7 8", "8 6", "7 5"], trained)
    assert actions(guard) == [(1, "skipped")]
    assert rewarded[::2] == expected
    assert_same(trainer, other)
