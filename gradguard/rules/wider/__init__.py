"""The rule Wider: the step is finite in a wider type, and rounding does not decide its answer.

The proof takes replays, and is the same on every step:

1. A traced replay shows which calls a wider type might cure (`suspects.py`, `rule.py`).
2. The whole step is replayed wide, with noise the size of its rounding (`shaking.py`, `underflow.py`). That is the
   reference.
3. The functions around those calls are replayed wide, and must give the reference's loss and gradient (`proof.py`).
   `search.py` looks for the smallest that do. On a later step, `recall.py` tries those that did before.

`uses.py` is what a replay is asked to do, `passes.py` does it, and `evidence.py` is what comes back.

The other files run code wide and change nothing else. `widening.py` gets each call (`op_call.py`, `kinds.py`) inside
the chosen functions (`scopes.py`), or inside an `autograd.Function` there (`functions.py`). It hands the call to
`arithmetic.py`, or to `decisions.py` if its result must stay as written. `as_written.py` and `limits.py` have the
special cases, and `transforms.py` notices one that cannot be handled. Four words recur:

- Width: the wider type, float32 or float64.
- Nominal type: the type that the code believes a wide tensor to have (`values.py`).
- As written: in the code's own types, as without the guard.
- Twin: a tensor's value as written, which is computed beside the wide one (`twins.py`).
"""
