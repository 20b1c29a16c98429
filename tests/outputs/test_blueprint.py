import pkgutil

import pytest
import torch
from torch import nn

from gradguard.outputs.reproducer import blueprint
from gradguard.outputs.reproducer.file import modules_of, weights_of


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(3, 2, 3, padding=1, padding_mode="reflect", bias=False),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
        lambda: nn.Sequential(shared := nn.Linear(4, 4), nn.Dropout(0.4), nn.LayerNorm(4), shared),
    ],
)
def test_a_rebuilt_model_computes_the_same(make):
    model, x = make(), torch.randn(2, 3, 4)
    modules = dict(modules_of(model))
    torch.save(blueprint.describe(modules, {}), "layers.pt")
    rebuilt = blueprint.build(
        torch.load("layers.pt", weights_only=True),
        {name: weight.detach() for name, weight in weights_of(modules)},
        lambda origin: pkgutil.resolve_name(f"{origin['module']}:{origin['name']}"),
    )
    outputs = [(torch.manual_seed(1), each(x))[1] for each in (model, rebuilt)]
    torch.testing.assert_close(*outputs)
    assert len(list(rebuilt.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize(
    "make",
    [hooked, lambda: nn.LSTM(4, 4), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))],
)
def test_a_model_that_would_lose_something_has_none(make):
    assert blueprint.describe(dict(modules_of(nn.Sequential(make()))), {}) is None
