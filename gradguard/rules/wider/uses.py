"""What Wider puts in a plan. None of it acts in a first pass, since the proof takes replays."""

from __future__ import annotations

import torch

from gradguard.repair.plan import Use

RUN_IN = {
    torch.float32: Use("in_float32", intercepts=False, changes_values=True, needs_replay=True),
    torch.float64: Use("in_float64", intercepts=False, changes_values=True, needs_replay=True),
}
"""The site is a function, or the whole step."""
WATCH = Use("was_too_narrow", intercepts=False, is_swap=False, needs_replay=True)
"""The site is a culprit that has been reported. A later step may fail there with no new incident."""
FAILED = Use("failed_as_written", intercepts=False, is_swap=False, needs_replay=True, lasts=False)
"""Only noted, by a traced pass. The site is a call that the repair changes, so a fix of the source must cover it."""
REFERENCE = Use("reference", intercepts=False, is_swap=False, needs_replay=True, lasts=False)
"""The trial is the one that others are held to."""
SPARE_TWINS = Use("spare_twins", intercepts=False, is_swap=False, needs_replay=True, lasts=False)
"""The reference saves a forward pass. It is then harder to match, and does not tell which calls fail."""
SURVEY = Use("survey", is_swap=False, needs_replay=True, lasts=False)
"""The trial runs as written, and tells whether its non-finite gradients begin at these sites."""
