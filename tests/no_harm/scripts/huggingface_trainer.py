"""Hugging Face's Trainer on a tiny GPT-2, with padded labels, accumulation, evaluation and a checkpoint."""

import torch
from _shared import digest, seed
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

seed()
config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) > 5, -100)} for ids in torch.randint(16, (24, 8))]
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=12,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    logging_steps=1,
    eval_strategy="epoch",
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
trainer.remove_callback(PrinterCallback)  # it prints timings
trainer.train()
for entry in trainer.state.log_history:
    print([entry.get(key) for key in ("loss", "grad_norm", "eval_loss")])
digest(model, trainer.optimizer, trainer.lr_scheduler)
