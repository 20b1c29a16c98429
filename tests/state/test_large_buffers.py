"""A large buffer is not copied on each step while it stays the same, and must still come back after a skip."""

import pytest
import torch
from harness import NAN, Guarded, Weights

EDITS = {
    "in place": lambda model, value: model.table.add_(value),
    "through data": lambda model, value: model.table.data.add_(value),
    "by assignment": lambda model, value: setattr(model, "table", model.table + value),
}


@pytest.fixture
def model():
    model = Weights([1.0, 1.0])
    model.register_buffer("table", torch.ones(2**17))
    return model


@pytest.mark.parametrize("quiet_steps", [0, 6])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_its_first_edit_is_a_bad_one(model, edit, quiet_steps):
    guarded = Guarded(model)
    for _ in range(quiet_steps):
        guarded.step(model.w.sum)
    assert guarded.step(lambda: (edit(model, NAN), model.w.sum() * NAN)[1]).incident.action == "skipped"
    assert model.table.unique().tolist() == [1]


@pytest.mark.parametrize("quiet_steps", [0, 6])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_finite_steps_edit_that_fails_the_next_steps_goes_back(model, edit, quiet_steps):
    guarded = Guarded(model)
    for _ in range(quiet_steps):
        guarded.step(model.w.sum)
    guarded.step(lambda: (edit(model, NAN), model.w.sum())[1])
    outcomes = [guarded.step(lambda: model.w.sum() * model.table[0]) for _ in range(3)]
    assert [each.gradient is None for each in outcomes] == [True, True, False]
    assert "in `table`, which is now taken back" in outcomes[1].incident.reason


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_one_that_each_step_edits_counts_no_replay(model, edit):
    guarded = Guarded(model)
    for zero in (0.0, 1.0, 1.0, 1.0, 0.0):
        x = torch.tensor([zero, 4.0])
        assert guarded.step(lambda x=x: (edit(model, 1), (x * model.w).sqrt()[1])[1]).gradient.tolist() == [0, 1]
    assert model.table.unique().tolist() == [6]


def test_an_unseen_edit_between_steps_is_never_undone(model):
    model.table[0] = 0
    guarded = Guarded(model)
    for _ in range(6):
        guarded.step(model.w.sum)
    model.table.data.copy_(moved := model.table.roll(1))
    assert guarded.step(lambda: (model.w * NAN).sum()).incident.action == "skipped"
    assert model.table.equal(moved)


def test_a_host_with_nowhere_to_write_copies_it_instead(model, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "no such folder")
    assert Guarded(model).step(lambda: model.table.mul_(NAN).sum() * model.w.sum()).incident.action == "skipped"
    assert model.table.unique().tolist() == [1]
