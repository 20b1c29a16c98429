"""Rewrites of the user's source that do what the guard's repair did. Where that is not certain, there is none.

An incident becomes a diff in four steps. Each may raise `NoFix`, whose message tells the user why there is only advice.

1. Find each culprit's expression. `source` parses the file, `scope` indexes a function's variables, and `calls` reads
   an op however it is spelled.
2. Choose its rewrite, in `plan`, by the rule that mended it. `guards` stop a gradient, `identities` and `stable_forms`
   replace a formula, and `empty_means` makes a mean over nothing 0. They return edits, mostly in the shapes of
   `wrapping`, which may call the functions in `helpers`. `masks` and `reselection` prove that a `where`'s condition
   can guard the op, and `sentinels` that no later code relies on the NaN.
3. Apply the edits to a copy of the text, in `edits`, which also names new variables and adds the helpers.
4. Write the unified diff, in `hunks`.

`build` runs these steps: `suggest` for one incident, and `build_patch` for all of a run's.
"""

from gradguard.patch.build import Patch, build_patch, suggest

__all__ = ["Patch", "build_patch", "suggest"]
