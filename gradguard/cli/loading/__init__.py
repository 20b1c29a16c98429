"""Load the code that a replay needs, without training again and without running what only a file has chosen.

`models` makes the model. `sources` finds its class, and decides what a reproducer may name. A script is cut down by
`definitions`, and runs inside `fence`. `settings` then gives its globals the values that they had in the run.
"""
