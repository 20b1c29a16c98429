"""An error of the guard's own, on one of two ranks."""

import itertools
import warnings

import torch.distributed as dist

from gradguard import GuardWarning
from gradguard.monkeypatch import patched


def standing_aside(owner, name, run, call=2):
    """What a healthy run returns, and its warnings, when this call of a function fails on rank 1."""
    plain, calls = getattr(owner, name), itertools.count()

    def failing(*args, **kwargs):
        return 1 / 0 if next(calls) == call and dist.get_rank() == 1 else plain(*args, **kwargs)

    with warnings.catch_warnings(record=True, action="always") as caught, patched(owner, name, failing):
        seen = run()
    return seen | {"warnings": [str(each.message) for each in caught if each.category is GuardWarning]}
