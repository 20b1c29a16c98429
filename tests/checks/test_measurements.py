from gradguard.checks.measurements import Measurements


def test_a_symptom_is_traced_to_the_first_rank_that_noticed_it():
    measured = Measurements([], False, symptoms_by_rank=[("loss",), (), ("loss", "weights"), ("weights",)])
    assert [measured.first_rank_with([symptom]) for symptom in ("loss", "weights", "spike")] == [0, 2, 0]
