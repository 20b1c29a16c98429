"""State that libraries keep for a step: arrays, tables, files and draws. It goes back, or the step is skipped."""

import shelve
import threading
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from stateful_steps import HEALTHY, REPAIRABLE, by_hand, gradients_of, overwrite_a_cell


def by_a_helper(bank, value):
    rows = bank[:2]
    before = float(rows[0])
    np.copyto(rows, value)
    return before


def only_if_needed(bank, value):
    before = float(bank[0])
    if before != value:
        bank[0] = value
    return before


def through_a_tensor(bank, value):
    before = float(bank[0])
    torch.from_numpy(bank)[0] = value
    return before


def through_an_array(bank, value):
    before = float(bank[0])
    bank.numpy()[0] = value
    return before


@pytest.mark.parametrize("write", [by_a_helper, only_if_needed, through_a_tensor, through_an_array])
def test_a_write_through_numpy_that_a_replay_repeats_in_vain_costs_one_step(write):
    bank = torch.ones(2**17) if write is through_an_array else np.ones(2**17)
    kinds = [HEALTHY] * 5 + [REPAIRABLE] * 2
    found, guarded = gradients_of(kinds, lambda _, value: write(bank, value) if value > 6 else 1.0)
    assert found[5] is None
    assert "writes to `bank`" in guarded.optimizer.incidents[0].reason
    torch.testing.assert_close(found[6], torch.full((2,), 7 * 0.5**0.5))


def test_an_edited_copy_of_a_large_array_prevents_no_repair():
    data = np.ones(2**17)

    def first_of(rows, value):
        rows = rows.copy()
        rows[0] = value
        return float(rows[0])

    kinds, use = [HEALTHY] * 5 + [REPAIRABLE], lambda _, value: first_of(data, value)
    torch.testing.assert_close(gradients_of(kinds, use)[0], by_hand(kinds, use))


def test_a_sparse_tensor_has_seen_a_repaired_batch_once():
    def run(edges):
        return lambda *_: float(edges.mul_(2).sum())

    kinds = [HEALTHY, REPAIRABLE, HEALTHY]
    found, _ = gradients_of(kinds, run(torch.eye(2).to_sparse()))
    torch.testing.assert_close(found, by_hand(kinds, run(torch.eye(2).to_sparse())))


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("kind", ["memmap", "shelf"])
def test_a_file_that_the_step_writes_causes_a_skip_if_it_is_read_too(kind, is_read, tmp_path):
    def only_write(store, value):
        store[key] = value
        return 1.0

    def write_and_read(store, value):
        before = float(store[key])
        return before * only_write(store, value)

    with shelve.open(tmp_path / "shelf") as shelf:
        store, key = (shelf, "last") if kind == "shelf" else (np.memmap(tmp_path / "bank", "f4", "w+", shape=1), 0)
        store[key], use = 1.0, write_and_read if is_read else only_write
        found, guarded = gradients_of([HEALTHY, REPAIRABLE], lambda _, value: use(store, value))
    assert (found[1] is None, "writes to `store`" in guarded.optimizer.incidents[0].reason) == (is_read, is_read)


def test_a_table_that_is_first_written_on_a_bad_step_costs_that_step():
    table, kinds = pd.DataFrame({"last": [1.0]}), [HEALTHY] * 5 + [REPAIRABLE] * 2
    found, _ = gradients_of(kinds, lambda _, value: overwrite_a_cell(table, value) if value > 6 else 1.0)
    assert found[5] is None
    torch.testing.assert_close(found[6], torch.full((2,), 7 * 0.5**0.5))


def test_a_librarys_distribution_has_drawn_once_for_a_repaired_batch():
    def run():
        distribution = stats.uniform()
        distribution.random_state = np.random.default_rng(0)
        return lambda *_: 1 + distribution.rvs()

    kinds = [HEALTHY, REPAIRABLE, HEALTHY]
    torch.testing.assert_close(gradients_of(kinds, run())[0], by_hand(kinds, run()))


def test_a_cached_draw_of_the_repaired_step_is_not_drawn_again():
    def run(kinds):
        torch.manual_seed(0)
        projection = cache(lambda: float(torch.rand(())))
        gradients_of(kinds, lambda *_: projection())
        return torch.rand(2)

    assert run([REPAIRABLE]).equal(run([HEALTHY]))


@pytest.mark.parametrize("draw", [partial(torch.rand, ()), np.random.rand])
def test_a_cached_draw_that_would_shift_the_replays_other_draws_costs_that_step(draw):
    projection = cache(lambda: float(draw()))
    found, guarded = gradients_of([REPAIRABLE] * 2, lambda *_: projection() + float(draw()))
    assert [each is None for each in found] == [True, False]
    assert "other_draws" in guarded.optimizer.incidents[0].reason_codes


class Learner:
    def __init__(self):
        self.lock, self.steps = threading.Lock(), 0
        self.history = []

    def count(self, *_):
        self.steps += 1
        return self.steps

    def note(self, *_):
        self.history.append(1)
        return len(self.history)

    def read(self, *_):
        return 1 + self.steps


@pytest.mark.parametrize("use", [Learner.count, Learner.note])
def test_an_object_with_a_lock_is_rewound_while_no_other_thread_can_write_to_it(use):
    kinds = [HEALTHY, REPAIRABLE, HEALTHY]
    torch.testing.assert_close(gradients_of(kinds, partial(use, Learner()))[0], by_hand(kinds, partial(use, Learner())))


@pytest.mark.parametrize(("use", "action"), [("count", "skipped"), ("note", "skipped"), ("read", "repaired")])
def test_a_write_to_an_object_that_another_thread_may_share_causes_a_skip(use, action):
    has_begun, may_end = threading.Event(), threading.Event()
    (actor := threading.Thread(target=lambda: (has_begun.set(), may_end.wait()))).start()
    try:
        has_begun.wait()
        _, guarded = gradients_of([HEALTHY, REPAIRABLE], getattr(Learner(), use))
    finally:
        may_end.set()
        actor.join()
    assert [each.action for each in guarded.optimizer.incidents] == [action]


def test_a_large_data_set_does_not_hide_state_that_lies_further_from_the_step():
    def run():
        samples = [{"x": 1.0} for _ in range(6000)]
        run = SimpleNamespace(parts=SimpleNamespace(learners=[Learner() for _ in range(20)]))
        return lambda *_: samples[0]["x"] * run.parts.learners[-1].count()

    kinds = [REPAIRABLE, HEALTHY]
    torch.testing.assert_close(gradients_of(kinds, run())[0], by_hand(kinds, run()))
