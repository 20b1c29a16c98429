"""`gradguard run` changes nothing in a healthy run, whatever the style of the script.

To add a style, put a script in `scripts/` that calls `seed()`, prints its losses and ends with `digest(...)`.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "scripts"
SCRIPTS = sorted(file.stem for file in FOLDER.glob("[!_]*.py"))
TIMEOUT = 180
SETTINGS = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONFAULTHANDLER": "1"}

# One loop with a closure and one without. The rest need `--sweep`, since each costs two imports of torch.
QUICK = {"gan_gradient_penalty", "pinn_lbfgs"}
STATUS = {"exit_with_status": 3, "uncaught_exception": 1}
# The styles that docs/any-script.md calls unprotected, and the one message that each may get.
ALLOWED = {
    "step_inside_backward": "is not protected",
    "threads_free_running": "is not protected: another thread",
    "threads_in_turn": "is not protected: another thread",
    "threads_one_model_each": "is not protected: another thread",
    "threads_with_closures": "is not protected: another thread",
    "no_optimizer": "no torch.optim optimizer took a step",
}


def run(command, folder):
    folder.mkdir()
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | SETTINGS,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # its ranks and loader workers too
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_guard_changes_nothing(name, sweep, tmp_path):
    if not sweep and name not in QUICK:
        pytest.skip("needs --sweep")
    script, status = FOLDER / f"{name}.py", STATUS.get(name, 0)

    plain = run([script], tmp_path / "plain")
    assert plain.returncode == status, f"the script fails by itself:\n{plain.stderr}"
    assert "digest" in plain.stdout
    assert not re.search(r"\b(nan|inf)\b", plain.stdout), "the script is not healthy"

    guarded = run(["-m", "gradguard", "run", script], tmp_path / "guarded")
    assert guarded.returncode == status, guarded.stderr
    assert guarded.stdout == plain.stdout, guarded.stderr

    added = [line for line in guarded.stderr.splitlines() if line not in plain.stderr]
    messages = [line for line in added if re.search(r"\b(GradGuard|GuardWarning)\b", line)]
    if name in ALLOWED and messages and ALLOWED[name] in messages[0]:
        del messages[0]
    assert not messages, guarded.stderr


def test_the_tables_name_real_scripts():
    assert {*QUICK, *STATUS, *ALLOWED} <= set(SCRIPTS)
