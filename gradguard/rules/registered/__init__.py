"""The rule Registered: where a known function's gradient is not finite, call its safe replacement.

1. `registry.py` finds the registered function, the target, that a culprit lies inside. `known_targets.py` has the
   entries that ship with the guard.
2. `rule.py` wraps that target for the length of a pass.
3. `proof.py` tries each call on copies. The target's gradient must be non-finite, the replacement's must be finite, and
   the replacement must reproduce the finite outputs. Any other call stays the target's.
4. `unmarked.py` takes back whatever the user's code writes in those trials.
"""
