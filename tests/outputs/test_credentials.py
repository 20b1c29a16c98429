"""A reproducer holds the settings that a replay needs, and none of the credentials that lie among them."""

from argparse import Namespace
from pathlib import Path

import lightning as L
import pytest
import torch
from harness import fit

from gradguard import GradGuard
from gradguard.outputs.reproducer import plain_data

GENERATED = "aB3" * 12
OPTIONS = {"hub": {"hf_token": "on a layer"}}
CONFIG = {"floor": 0.0, "services": [{"api_key": "in a global"}]}


class Model(L.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1, bias=False)
        self.layer.options = OPTIONS

    def training_step(self, batch, index):
        z = self.layer(batch) + CONFIG["floor"] * len(CONFIG["services"])
        return torch.where(z != 0, 1 / z, 1).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_none_is_in_the_hyperparameters_the_layers_or_the_globals():
    guard = GradGuard()
    fit(Model(Namespace(password="in the arguments", image_key="pixel values")), [torch.eye(3, 2)], guard)
    stored = Path(guard.incidents[0].reproducer).read_bytes()
    assert b"pixel values" in stored and b"services" in stored
    assert [each for each in (b"in a global", b"on a layer", b"in the arguments") if each in stored] == []


@pytest.mark.parametrize(
    ("name", "value", "is_kept"),
    [
        ("token", "short", False),
        ("WANDB_API_KEY", "short", False),
        ("comet_key", GENERATED, False),
        ("Authorization", f"Bearer {GENERATED}", False),
        ("storage", "postgresql://me:word@host/studies", False),
        ("storage", "postgresql://host:5432/studies", True),
        ("eos_token", "<|end_of_the_whole_text|>", True),
        ("image_key", "observation.images.top_camera", True),
        ("max_tokens", 512, True),
        ("revision", GENERATED, True),
    ],
)
def test_a_setting_is_judged_by_its_name_and_its_looks_and_a_batch_not_at_all(name, value, is_kept):
    held = {name: [value]}
    assert plain_data.decode(plain_data.encode_setting("config", held)) == {name: [value if is_kept else None]}
    assert plain_data.decode(plain_data.encode(held)) == held
