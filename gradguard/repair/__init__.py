"""The means of a repair, for whichever rules it is handed.

`rule.py` says what a rule is, and `plan.py` what a pass may do at each site.

One pass: `instrumented_pass.py` runs it under a plan, `mending/` is its backward half, and `lazy_pass.py` stands in
while no fault is expected.

One bad step: `search.py` has it replayed (`replays.py`) under what the rules propose (`proposals.py`), until it is
finite. `confirmation.py` then runs it once more, and `verify.py` alone decides whether the gradient may be taken.
"""
