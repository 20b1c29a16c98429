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
RUN = ["-m", "gradguard", "run"]
TIMEOUT = 300
SETTINGS = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONFAULTHANDLER": "1"}

# The styles that are most easily harmed, and import no large library. The rest need `--sweep`.
QUICK = [
    *("cached_causal_mask", "copy_and_pickle", "ddp_rank_zero_probe", "float16_scaler", "frees_a_model"),
    *("gan_gradient_penalty", "pinn_lbfgs", "quantization_aware", "running_minimum", "threads_free_running"),
    *("torchscript_parts", "uncaught_exception"),
]
STATUS = {"exit_with_status": 3, "uncaught_exception": 1}
# The styles that docs/any-script.md calls unprotected, and the one message that each may get.
ALLOWED = {
    "step_inside_backward": "is not protected",
    "threads_free_running": "is not protected: another thread",
    "threads_in_turn": "is not protected: another thread",
    "threads_one_model_each": "is not protected: another thread",
    "threads_with_closures": "is not protected: another thread",
    "no_optimizer": "no torch.optim optimizer has stepped",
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


def run_in_forks(launcher, names, folder):
    done = run([*launcher, FOLDER.with_name("forks.py"), *(FOLDER / f"{name}.py" for name in names)], folder)
    assert done.returncode == 0, done.stderr
    for name in names:
        status, stdout, stderr = ((folder / name / file).read_text() for file in ("status", "stdout", "stderr"))
        yield subprocess.CompletedProcess(name, int(status), stdout, stderr)


def test_the_guard_changes_nothing_in_the_quick_scripts(tmp_path):
    plain, guarded = run_in_forks([], QUICK, tmp_path / "plain"), run_in_forks(RUN, QUICK, tmp_path / "guarded")
    for name, *runs in zip(QUICK, plain, guarded, strict=True):
        assert_alike(name, *runs)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_guard_changes_nothing_in_a_process_of_its_own(name, sweep, tmp_path):
    if not sweep:
        pytest.skip("each costs two imports of torch; run with --sweep")
    script = FOLDER / f"{name}.py"
    assert_alike(name, run([script], tmp_path / "plain"), run([*RUN, script], tmp_path / "guarded"))


def assert_alike(name, plain, guarded):
    status = STATUS.get(name, 0)
    assert plain.returncode == status, f"{name} fails by itself:\n{plain.stderr}"
    assert "digest" in plain.stdout
    assert not re.search(r"\b(nan|inf)\b", plain.stdout), f"{name} is not healthy"
    assert guarded.returncode == status, f"{name}:\n{guarded.stderr}"
    assert guarded.stdout == plain.stdout, f"{name}:\n{guarded.stderr}"

    added = [line for line in guarded.stderr.splitlines() if line not in plain.stderr]
    messages = [line for line in added if re.search(r"\b(GradGuard|GuardWarning)\b", line)]
    if name in ALLOWED and messages and ALLOWED[name] in messages[0]:
        del messages[0]
    assert not messages, f"{name}:\n{guarded.stderr}"


def test_the_tables_name_real_scripts():
    assert {*QUICK, *STATUS, *ALLOWED} <= set(SCRIPTS)
