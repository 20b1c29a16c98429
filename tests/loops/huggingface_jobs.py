"""Real trainers on tiny models, with a repairable fault, a hopeless one, and the fix by hand."""

import gc
import os
from unittest.mock import patch

import huggingface_hub.constants
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import PrinterCallback

import gradguard

huggingface_hub.constants.HF_HUB_OFFLINE = True  # or TRL sends telemetry
gc.freeze()  # each `train()` collects garbage, which takes longer than these runs if it must walk the libraries

REPAIRABLE, HOPELESS, VOCABULARY = 3, 4, 16
"""Tokens that make a batch so."""
QUIET = {"output_dir": "out", "use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
SETTINGS = {"learning_rate": 0.05, "weight_decay": 0.1, "num_train_epochs": 1, "logging_steps": 1, "max_grad_norm": 0.5}
PARTIAL = {"repair": {"accept": ["exact", "convention", "partial"]}}
SETTINGS |= {"optim": "sgd", "lr_scheduler_type": "inverse_sqrt", "warmup_steps": 1}


class FaultyEmbedding(nn.Embedding):
    by_hand = False

    def forward(self, ids):
        rows, keep = super().forward(ids), (ids != REPAIRABLE)[..., None]
        size = rows.sigmoid() * keep
        logs = torch.where(keep, (torch.where(keep, size, 1) if self.by_hand else size).log(), 0)
        return logs / (ids != HOPELESS)[..., None]


class TinyLlama(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens = FaultyEmbedding(config.vocab_size, config.hidden_size)


def llama(by_hand=False, dropout=0.0):
    torch.manual_seed(1)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, attention_dropout=dropout, pad_token_id=0, use_cache=False, **sizes)
    model = TinyLlama(config)
    model.model.embed_tokens.by_hand = by_hand
    return model


def tokenizer():
    """Its words are the numbers of its tokens."""
    words = Tokenizer(models.WordLevel({str(each): each for each in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")


def texts(kinds, seed=2):
    """A batch for each of `.` healthy, `r` repairable and `x` hopeless. Spaces only show the windows."""
    generator, made = torch.Generator().manual_seed(seed), []
    for index, kind in enumerate(kinds.replace(" ", "")):
        ids = torch.randint(5, VOCABULARY, (3, 5 + index % 3), generator=generator)
        ids[1, 2] = {"r": REPAIRABLE, "x": HOPELESS}.get(kind, 5)
        made.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()})
        made[-1]["labels"][0, : index % 4] = -100
    return made


def with_features(batches, bad_rows, by_hand=False):
    """Vectors in place of tokens, with a NaN in one row of some batches. The fix by hand leaves those rows out."""
    table, made = torch.randn(VOCABULARY, 8, generator=torch.Generator().manual_seed(3)), []
    for index, batch in enumerate(batches):
        ids, labels = (torch.cat([batch[name], batch[name].flip(1)]) for name in ("input_ids", "labels"))
        vectors, kept = table[ids], torch.arange(len(ids)) != bad_rows.get(index, -1)
        vectors[~kept, 1] = torch.nan
        rows = kept if by_hand else slice(None)
        made.append({"inputs_embeds": vectors[rows], "labels": labels[rows]})
    return made


def without(batches, steps, accumulation=1):
    return [batch for index, batch in enumerate(batches) if index // accumulation not in steps]


class _Arguments(TrainingArguments):
    """Its device is Accelerate's, also under `use_cpu`."""

    @property
    def device(self):
        return super().device and self.distributed_state.device


def feed(trainer, batches):
    """These batches as they are, in this order."""
    loader = DataLoader(batches, collate_fn=lambda one: dict(one[0]), generator=torch.Generator())
    trainer.get_train_dataloader = lambda: loader
    trainer.remove_callback(PrinterCallback)
    return trainer


def trainer_for(model, batches, cls=Trainer, device="cpu", optimizer=None, own=None, **settings):
    """`own` has arguments for the trainer itself."""
    with patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(device)):  # Accelerate does not know the stand-in
        arguments = _Arguments(**QUIET | SETTINGS | settings)
        return feed(cls(model, arguments, train_dataset=batches, optimizers=(optimizer, None), **own or {}), batches)


def sft_trainer(model, batches, **settings):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments, unused = SFTConfig(**QUIET | SETTINGS | settings), Dataset.from_dict({"input_ids": [[5, 6]]})
    return feed(SFTTrainer(model, arguments, train_dataset=unused, processing_class=tokenizer()), batches)


def callback(**hooks):
    return type("Hooks", (TrainerCallback,), {name: staticmethod(hook) for name, hook in hooks.items()})()


def guarded(trainer, policy=None, **options):
    guard = gradguard.protect(trainer, policy)
    trainer.train(**options)
    return guard


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def actions(guard):
    return [(incident.step, incident.action) for incident in guard.incidents]


def everything(trainer):
    """All that a skipped batch must leave no trace in."""
    moves_on = ("step", "epoch", "runtime", "per_second", "time")
    logs = [
        {name: float(value) for name, value in each.items() if not name.endswith(moves_on)}
        for each in trainer.state.log_history
    ]
    return {
        "weights": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "scheduler": (trainer.lr_scheduler.last_epoch, trainer.lr_scheduler.get_last_lr()),
        "logs": logs,
        "counts": (trainer.state.total_flos, trainer.state.num_input_tokens_seen),
    }


def assert_same(trainer, other, **tolerances):
    torch.testing.assert_close(everything(trainer), everything(other), **{"rtol": 1e-4, "atol": 1e-6} | tolerances)
