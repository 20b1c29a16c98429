"""Overrides by module, exclusions, and the rule Dropped."""

import pytest
import torch
from harness import Guarded, Weights
from torch import nn

X = torch.tensor([0.0, 4.0])


class Root(Weights):
    def forward(self, x):
        return (x * self.w).sqrt()[1]


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(Root([1.0, 1.0])), nn.Sequential(Root([1.0, 1.0]))


def fault_in(guarded, name):
    model = guarded.model
    return guarded.step(lambda: sum(part(X if part is getattr(model, name) else X + 1) for part in model.children()))


@pytest.mark.parametrize(
    "policy",
    [
        {"modules": {"decoder": {"actions": ["skip"]}}},
        {"modules": {"dec*": {"repair": {"accept": []}}}},
        {"repair": {"exclude": ["decoder.*"]}},
        {"actions": ["skip"], "modules": {"encoder.0": {"actions": ["repair", "skip"]}}},
    ],
)
def test_a_swap_on_a_shared_line_mends_only_where_it_may(policy):
    guarded = Guarded(Two(), policy)
    assert fault_in(guarded, "encoder").incident.action == "repaired"
    refused = fault_in(guarded, "decoder").incident
    assert (refused.action, refused.reason_codes) == ("skipped", ("no_repair_allowed_there",))
    assert fault_in(guarded, "encoder").gradient[:2].tolist() == [0, 1]


def test_an_override_chooses_the_fallback():
    outcome = fault_in(Guarded(Two(), {"modules": {"decoder": {"actions": ["observe"]}}}), "decoder")
    assert outcome.incident.action == "observed"
    assert outcome.gradient.isnan().tolist() == [False, False, True, False]


def test_dropped_is_off_by_default_labelled_and_the_last_resort():
    model = Weights([1.0, 1.0])

    shift = torch.tensor([-1.0, 3.0])
    assert Guarded(model).step(lambda: (model.w + shift).sqrt().sum()).incident.action == "skipped"
    guarded = Guarded(model, {"repair": {"accept": ["exact", "convention", "approximate"]}})
    immaterial, matters = (guarded.step(lambda p=p: (model.w + shift).pow(p).sqrt().sum()) for p in (2, 1))
    assert (immaterial.incident.fidelity, immaterial.gradient.tolist()) == ("convention", [0, 1])
    assert (matters.incident.fidelity, matters.gradient.tolist()) == ("approximate", [0, 0.25])
    assert matters.incident.culprits[0].rule == "dropped"
