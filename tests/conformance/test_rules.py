"""Each rule on each device."""

import pytest
import torch
import torch.nn.functional as F
from harness import INF, NAN, Guarded, Weights, assert_repairs, assert_skips
from torch.utils.checkpoint import checkpoint

POINTS = [[3.0, 4.0], [0.0, 0.0], [1.0, 1.0]]
PADDED = [[3.0, 4.0], [NAN, NAN], [1.0, 1.0]]


def length(x):
    return (x * x).sum(-1).sqrt()


def gap(x):
    """Between each point and the first, which is zero only as a difference of sums."""
    return (x.square().sum(-1) + x[0].square().sum() - 2 * (x * x[0]).sum(-1)).sqrt()


CASES = {
    "discarded": (POINTS, lambda x: torch.where(x != 0, 1 / x, 0), lambda x: 1 / x[::2], "exact"),
    "discarded in a sum": (PADDED, lambda x: x.tanh()[::2], None, "exact"),
    "discarded in a checkpoint": (
        POINTS,
        lambda x: checkpoint(lambda x: x.log()[::2], x, use_reentrant=False),
        lambda x: x[::2].log(),
        "exact",
    ),
    "planted": ([[1.0, -INF], [2.0, 3.0]], lambda x: x.softmax(1).square(), None, "exact"),
    "immaterial": (POINTS, length, lambda x: x.norm(dim=-1), "convention"),
    "immaterial by cancellation": (POINTS, gap, lambda x: (x[1:] - x[0]).norm(dim=-1), "convention"),
}


@pytest.mark.parametrize(("data", "terms", "by_hand", "fidelity"), CASES.values(), ids=CASES)
def test_a_repair_equals_the_fix_by_hand(device, data, terms, by_hand, fidelity):
    model, x = Weights([1.0, 2.0]).to(device), torch.tensor(data, device=device)

    def fixed():
        if by_hand:
            return by_hand(x * model.w).sum()
        return terms(torch.where(x.isfinite(), x.nan_to_num(0, 0, 0) * model.w, -1e30)).sum()

    assert_repairs(model, lambda: terms(x * model.w).sum(), fixed, fidelity)


def test_a_slope_that_matters_is_skipped_or_if_allowed_dropped(device):
    model = Weights([0.0, 4.0]).to(device)
    assert "slope_matters" in assert_skips(model, lambda: model.w.sqrt().sum()).reason_codes
    outcome = Guarded(model, {"repair": {"accept": ["approximate"]}}).step(lambda: model.w.sqrt().sum())
    assert (outcome.incident.fidelity, outcome.gradient.tolist()) == ("approximate", [0, 0.25])


def test_a_registered_replacement(device):
    model, grid = Weights([[[[1.0, 2.0], [3.0, 4.0]]]]).to(device), torch.tensor([[[[0.0, 0.0], [INF, 0.0]]]])
    outcome = Guarded(model).step(lambda: F.grid_sample(model.w, grid.to(device), align_corners=True)[..., 0].sum())
    assert outcome.gradient.tolist() == [0.25] * 4
