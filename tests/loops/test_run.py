"""`gradguard run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops.styles import KINDS, STYLES, root, root_by_hand, trained

from gradguard.cli import main

HERE = Path(__file__).parent
RUN = ["-m", "gradguard", "run"]
NO_STEP = "GradGuard: no torch.optim optimizer took a step, so nothing was protected\n"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def incidents_under(folder):
    return [json.loads(line) for line in (folder / "gradguard_logs/incidents.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("styles")
    done = python(*RUN, "--log-dir", "logs", HERE / "styles.py", "states.pt", cwd=folder)
    assert done.returncode == 0, done.stderr
    return *torch.load(folder / "states.pt"), incidents_under(folder / "logs"), done.stderr


def test_each_style(styles):
    """One test, so that parallel workers do not each start the script."""
    healthy, faulty, incidents, printed = styles
    for name in STYLES:
        lost = [5] if name == "lbfgs" else [2, 4, 5]
        torch.testing.assert_close({name: healthy[name]}, {name: trained(name, "....", root)}, rtol=0, atol=0)
        torch.testing.assert_close({name: faulty[name]}, {name: trained(name, KINDS, root_by_hand, lost)})
        own = [each["action"] for each in incidents if f"<{name}>" in json.dumps(each["culprits"][:1])]
        assert own == (["repaired"] if name == "lbfgs" else ["skipped", "repaired"]), name
    assert printed.count("compiled code runs eagerly") == 1
    assert "could not examine" not in printed
    assert "all steps" in printed
    assert NO_STEP not in printed


TRAINERS = """
import lightning as L
import torch
import transformers

def loss_of(layer, points):
    z = layer(points)
    return torch.where(z != 0, 1 / z, 1).mean()

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1, bias=False)

    def training_step(self, points):
        return loss_of(self.layer, points)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class Model(torch.nn.Linear):
    def forward(self, points):
        return {"loss": loss_of(super().forward, points)}

points = torch.eye(4, 3)
L.Trainer(accelerator="cpu", max_epochs=2).fit(Module(), torch.utils.data.DataLoader(points, batch_size=4))
arguments = transformers.TrainingArguments("out", num_train_epochs=2, use_cpu=True)
transformers.Trainer(Model(3, 1, bias=False), arguments, train_dataset=[{"points": each} for each in points]).train()
"""


def test_it_finds_lightnings_trainer_and_hugging_faces():
    Path("train.py").write_text(TRAINERS)
    done = python(*RUN, "--log-dir", "logs", "train.py")
    assert done.returncode == 0, done.stderr
    assert [(each["step"], each["action"]) for each in incidents_under(Path("logs"))] == [(0, "repaired")] * 2
    assert NO_STEP not in done.stderr


@pytest.mark.parametrize("launcher", ["fork", "spawn", "torchrun"])
def test_a_fault_on_one_rank(launcher, sweep):
    if launcher != "fork" and not sweep:
        pytest.skip("each process takes seconds to start; run with --sweep")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    done = python(*torchrun * (launcher == "torchrun"), *RUN, HERE / "ranks.py", launcher, timeout=600)
    assert done.returncode == 0, done.stderr
    found = [(each["step"], each["action"], each["rank"]) for each in incidents_under(Path())]
    assert found == [(2, "skipped", 0), (4, "skipped", 1), (5, "skipped", 1), (7, "repaired", 1)]
    assert NO_STEP not in done.stderr


PROBE = """
import multiprocessing, pickle, sys

class Own: ...

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=Own)
    child.start(), child.join()
    print(sys.argv, sys.path, __file__, __spec__ and __spec__.name, sorted(globals()), sys.flags, child.exitcode)
    print(type(pickle.loads(pickle.dumps(Own()))), "torch" in sys.modules, sys.modules["sitecustomize"].OWN)
    exec(sys.argv[-1])
"""


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        (["job/__main__.py"], "sys.exit(3)", 3),
        (["-m", "job"], "1 / 0", 1),
        (["job"], "import signal; sys.stdout.flush(); signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_a_script_runs_as_under_python(target, ending, status):
    for folder, name, text in (("job", "__main__.py", PROBE), ("own", "sitecustomize.py", "OWN = 1")):
        Path(folder).mkdir()
        Path(folder, name).write_text(text.replace("target=Own", "target=Own" if "." in target[0] else "target=int"))
    arguments, env = [*target, "--policy", "its own", "-m", "--", "-h", ending], os.environ | {"PYTHONPATH": "own"}
    plain, guarded = (python("-B", *start, *arguments, env=env) for start in ([], RUN))
    assert (guarded.returncode, guarded.stdout) == (status, plain.stdout)
    assert guarded.stderr == plain.stderr + NO_STEP * (status == 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--policy", "nonsense", "train.py"], "nonsense"),
        (["--log-dir", __file__, "train.py"], "is a file"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["run", *arguments])
    assert stopped.value.code
    assert message in capsys.readouterr().err
