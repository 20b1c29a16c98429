"""The rule Empty: a mean over nothing counts as 0, where its value cannot matter to the gradient.

`diagnosis/means.py` tells such a mean from any other 0/0. Every step makes the whole proof (`proof`), by trials:

1. Leave the means NaN until backward (`following`), and follow them through each op (`watch`, `flow`, `dependence`,
   `means`). One that the loss needs, and that meets only sums and constant factors, may be 0.
2. Make those means 0 from the start (`zeroing`). This is the step that is taken, and it must match the first trial.
3. If a mean was written to a module's attribute, the step must also match with other numbers there (`attributes`).

A mean that fails any of these can be 0 only as an `approximate` repair.

`rule` starts the proof, and `in_step` keeps the ranks together through it. `other_uses` finds out whether a patch may
put the 0 in the source. `marks` has what the rule puts in a plan, and `refusals` its reasons to refuse.
"""
