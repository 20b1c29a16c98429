"""The logs stay out of what everyday commands publish."""

import socket
import subprocess
from pathlib import Path

import pytest
from harness import fit
from tasks import Task, batches

from gradguard import GradGuard


def test_git_stages_nothing_of_them():
    subprocess.run(["git", "init", "-q"], check=True)
    fit(Task(), batches("r"), guard := GradGuard())
    staged = subprocess.run(["git", "add", "-A", "--dry-run"], check=True, capture_output=True, text=True).stdout
    assert (staged, Path(guard.incidents[0].reproducer).is_file()) == ("", True)


@pytest.mark.parametrize("name", ["offline-run-20260101_120000-abc123", "latest-run"])
def test_they_stay_out_of_a_wandb_runs_files_and_of_its_sync_of_this_hosts_events(name):
    run = Path("wandb/offline-run-20260101_120000-abc123").absolute()
    (run / "files").mkdir(parents=True)
    Path("wandb/latest-run").symlink_to(run)
    fit(Task(), batches("r"), GradGuard(), default_root_dir=f"wandb/{name}/files")
    (events,) = run.rglob("*tfevents*")
    assert ([*(run / "files").iterdir()], socket.gethostname() in events.name.split(".")) == ([], False)
