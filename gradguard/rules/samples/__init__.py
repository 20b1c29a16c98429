"""The rule Samples: take the step of the batch without its bad samples.

Every step that loses rows makes the whole proof, by trials: replays on other selections and orders of the rows.

1. Suspect rows: from a traced replay (`suspects`, `births`), or where earlier steps had bad values (`hints`, `masks`).
2. Refuse a batch that refers to its rows by number, as a graph does (`row_numbers`).
3. Find the suspects that are bad, which are those that make a sound batch fail (`narrowing`).
4. Show that the rows are samples (`proof`): their order does not matter (`shuffles`), the step reads no total that the
   drop would leave stale (`totals`), and no part of the batch has their length by chance (`second_sets`, `pairing`).
5. Drop the bad rows (`dropping`), and halt a run that loses too many (`budget`).

`rule` takes these steps in turn. `trials` runs and compares the trials, on batches that `arranging` makes and under the
index checks of `fewer_rows`. `marks` has what the rule puts in a plan, and `verdict` its reasons to refuse.
"""
