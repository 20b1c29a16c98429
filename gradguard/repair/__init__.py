"""The means of a repair, for whichever rules it is handed.

`rule.py` says what a rule is, and `plan.py` what a pass may do at each site. `instrumented_pass.py` runs one pass
under a plan, and `mending/` is its backward half. `search.py` replays a bad step until a plan makes it finite, and
`verify.py` alone decides whether that gradient may be taken.
"""
