"""The rule Samples under the Trainer, against batches filtered by hand."""

from loops.huggingface_jobs import (
    PARTIAL,
    actions,
    assert_same,
    guarded,
    llama,
    texts,
    trained,
    trainer_for,
    with_features,
)
from transformers import Trainer


def test_items_are_counted_again_over_the_window():
    """Only the first of the two steps is traced, which is what gives an incident its path."""
    batches, by_hand = (with_features(texts(".. .. .. .."), {2: 1, 5: 4}, each) for each in (False, True))
    trainer = trainer_for(llama(), batches, gradient_accumulation_steps=2)
    incidents = guarded(trainer, PARTIAL).incidents
    assert [(each.dropped_samples, bool(each.path)) for each in incidents] == [(((0, 1),), True), (((1, 4),), False)]
    assert_same(trainer, trained(trainer_for(llama(), by_hand, gradient_accumulation_steps=2)))


def test_a_count_of_the_trainers_own_is_never_left_stale():
    class Counting(Trainer):
        def get_batch_samples(self, *args):
            batches, _ = super().get_batch_samples(*args)
            return batches, sum(len(batch["labels"]) for batch in batches)

    guard = guarded(trainer_for(llama(), with_features(texts(".."), {1: 1}), cls=Counting), PARTIAL)
    assert actions(guard) == [(1, "skipped")]
    assert "`get_batch_samples` of its own" in guard.incidents[0].reason


def test_a_bad_sample_is_found_in_its_dataset():
    (batch,) = with_features(texts("."), {0: 4})
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    trainer = trainer_for(llama(), rows, per_device_train_batch_size=3)
    del trainer.get_train_dataloader
    (incident,) = guarded(trainer).incidents
    assert incident.culprits[0].dataset_indices == (4,)
