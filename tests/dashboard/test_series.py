import numpy as np

from gradguard.dashboard.series import Series, as_json, joined, thinned


def series(steps, values):
    return Series(np.array(steps, dtype=np.int64), np.array(values, dtype=float))


def test_a_later_pass_stands_in_for_the_steps_it_redid():
    whole = joined([series([0, 1, 2, 3], [1, 1, 1, 1]), series([1, 2], [5, 5]), series([2], [9])])
    assert as_json(whole) == [[0, 1, 2], [1, 5, 9]]


def test_nothing_joins_to_nothing():
    assert as_json(thinned(joined([]), 10)) == [[], []]


def test_thinning_keeps_the_ends_and_the_spikes():
    values = np.ones(100_003)
    values[[4242, 4243, 77_777]] = 1e9, np.nan, -3
    kept = dict(zip(*as_json(thinned(series(range(len(values)), values), 100)), strict=True))
    assert len(kept) <= 202
    assert (kept[0], kept[4242], kept[77_777], kept[100_002]) == (1, 1e9, -3, 1)


def test_a_non_finite_value_is_null():
    assert as_json(series([0, 1, 2], [np.inf, 0.5, np.nan])) == [[0, 1, 2], [None, 0.5, None]]
