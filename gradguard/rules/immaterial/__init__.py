"""The rule Immaterial: a slope is infinite or undefined, but no value in its place would change the result.

`rule.py` records the forward pass. When backward meets such a slope, it puts zero there if three tests pass:

1. The slope is truly singular, and has not just overflowed (`precision.py`).
2. At the point, no value in its place reaches anything that reads a gradient (`effect.py`).
3. Beside the point, it comes to nothing but a kink (`beside.py`). To get there, `reevaluation.py` runs the recorded
   calls again on inputs that are moved by a small step.

`rounding.py` helps the last two to tell a small value from mere rounding. `refusals.py` has each way to fail.
"""
