"""The replay command, as it is shown, split into words by bash."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradguard import GradGuard, demo
from gradguard.cli import main
from gradguard.outputs.commands import replay_command

LIGHTNING = """
import lightning as L, torch
from torch import nn
from gradguard import GradGuard

def root(y, keep):
    return y.sqrt()[keep]

class Model(L.LightningModule):
    def __init__(self, PARAMETERS):
        super().__init__()
        act, self.root, self.scales = nn.Tanh(), ROOT, {"loss": 2 * width}
        self.net = nn.Sequential(nn.Linear(3, width), act, nn.BatchNorm1d(width), nn.Linear(width, 3, bias=False), act)
        self.head = nn.Linear(width, 3, bias=False)
        self.head.weight = self.net[3].weight

    def training_step(self, x, index):
        y = (self.net(x) + self.head(self.net[0](x))).sigmoid() * x
        return self.scales["loss"] * self.root(y, x > 0).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def make():
    return Model(5)

if __name__ == "__main__":
    data = torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3), batch_size=4)
    L.Trainer(callbacks=[GradGuard()], max_epochs=1, logger=False, accelerator="cpu").fit(make(), data)
"""
PLAIN = """
import torch
from gradguard import GuardedOptimizer

def loss(model, variables):
    return (model(variables["x"]).sigmoid() * variables["x"]).sqrt()[variables["x"] > 0].sum()

if __name__ == "__main__":
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.arange(6.0).view(2, 3)
    GuardedOptimizer(torch.optim.SGD(model.parameters()), model).step(lambda: loss(model, {"x": x}).backward())
"""


def lightning_script(parameters="width", root="root"):
    return LIGHTNING.replace("PARAMETERS", parameters).replace("ROOT", root)


def words_of(command):
    assert command.isprintable()
    script = os.fsencode(f'gradguard() {{ printf "%s\\0" "$@"; }}\n{command}')
    printed = subprocess.run(["bash"], input=script, capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


@pytest.fixture
def shown(capsys):
    """The latest command that was printed."""
    return lambda: re.findall(r"^  again (.*)", "".join(capsys.readouterr()), re.MULTILINE)[-1]


@pytest.fixture
def train(shown):
    def run(script):
        Path("train.py").write_text(script)
        runpy.run_path(str(Path("train.py").absolute()), run_name="__main__")
        return shown()

    return run


@pytest.fixture
def replay(monkeypatch, capsys):
    """Gives the status and what was printed. Each call reads the script afresh, as a new process would."""

    def run(command):
        with monkeypatch.context() as process:
            process.setattr(sys, "path", list(sys.path))
            process.setitem(sys.modules, "__main__", sys.modules["__main__"])
            try:
                status = main(words_of(command))
            except SystemExit as stop:
                status = stop.code
            sys.modules.pop("_gradguard_replayed_train", None)
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("folder", ["-run", "a\tb", "a\u00a0b", "it's $(x) !\\\n\x1b[2J", "~", "caf\udce9", "é x"])
def test_any_folder_survives_bash(folder):
    path = Path(folder, "step_1.ggrepro").absolute()
    _, word = words_of(replay_command(str(path), cwd=Path.cwd()))
    assert (Path(word).absolute(), word.startswith("-")) == (path, False)


@pytest.mark.parametrize("parameters", ["width", "width=7"])
def test_a_model_whose_argument_was_not_saved_runs_before_and_after_a_fix(train, replay, parameters):
    script = lightning_script(parameters)
    command = train(script)
    status, printed = replay(command)
    assert (status, "Reproduced" in printed, "rebuilt from its saved layers" in printed) == (1, True, True)
    Path("train.py").write_text(script.replace("y.sqrt()[keep]", "y[keep].sqrt()"))
    status, printed = replay(command)
    assert (status, "equals the repaired one" in printed) == (0, True)


ACCUMULATING = """
import dataclasses, lightning as L, torch
from gradguard import GradGuard

@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    gain: torch.Tensor

class Model(L.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.3))

    def training_step(self, batch, index):
        y = self.net(batch.x).sigmoid() * batch.gain * (1 + index + self.global_step)
        loss = y.sqrt()[batch.gain[:, 0] > 0].sum()
        self.log("loss", loss, batch_size=4)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

if __name__ == "__main__":
    data = [Batch(torch.randn(4, 3), torch.tensor([[1.0], [index != 2], [1], [1]])) for index in range(6)]
    data = torch.utils.data.DataLoader(data, batch_size=None)
    L.Trainer(callbacks=[GradGuard()], max_epochs=1, accumulate_grad_batches=2, logger=False).fit(Model(5), data)
"""


def test_a_window_of_dataclasses_before_and_after_a_right_and_a_wrong_edit(train, replay):
    command = train(ACCUMULATING)
    status, printed = replay(command)
    assert (status, printed.split(":")[0], "train.py:18" in printed) == (1, "Reproduced", True), printed

    Path("train.py").write_text(ACCUMULATING.replace(".sqrt()[batch.gain[:, 0] > 0]", "[batch.gain[:, 0] > 0].sqrt()"))
    assert replay(command) == (0, "The fault is gone: step 1 is finite.\nThe new gradient equals the repaired one.\n")

    Path("train.py").write_text(ACCUMULATING.replace("y.sqrt()", "(y + 0.1).sqrt()"))
    status, printed = replay(f"{command} --module train.py:Model")
    assert (status, "is gone" in printed, "differs from the repaired one" in printed) == (1, True, True)


def test_an_edit_of_a_constructor_that_can_be_called_counts(train, replay):
    command = train(lightning_script("width=5"))
    Path("train.py").write_text(lightning_script("width=5", root="lambda y, keep: y[keep].sqrt()"))
    assert replay(command)[0] == 0


def test_a_model_that_cannot_be_rebuilt_is_asked_for(train, replay):
    command = train(lightning_script(root="lambda y, keep: root(y, keep)"))
    assert command.endswith("--module FILE.py:MAKE  # your own functions: MAKE() returns a new Model")
    assert replay(command.replace("FILE.py:MAKE", "train.py:make"))[0] == 1
    status, printed = replay(command.partition(" --module")[0])
    assert (status, "pass --module FILE.py:MAKE" in printed) == (2, True)


def test_a_plain_loop_is_asked_for_its_loss_only(train, replay):
    command = train(PLAIN)
    assert words_of(command)[2:] == ["--loss", "FILE.py:LOSS"]
    assert command.endswith("LOSS(model, variables) returns the loss, from a dict of x")
    status, printed = replay(command.replace("FILE.py:LOSS", "train.py:loss"))
    assert (status, "Reproduced" in printed) == (1, True)
    status, printed = replay(command.partition(" --loss")[0])
    assert (status, "pass --loss" in printed) == (2, True)


@pytest.mark.parametrize(("old", "new"), [("project/gradguard_logs", "-logs\tkept"), ("project", "moved")])
def test_a_folder_that_was_moved(train, replay, shown, monkeypatch, old, new):
    Path("project").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("project")
        train(lightning_script())
    shutil.move(old, new)
    main(["report", f"./{new}"])
    status, printed = replay(shown())
    assert (status, "Reproduced" in printed) == (1, True)


def test_the_demos_command(replay, shown, monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 3)
    demo.train(demo.to_srgb, [GradGuard()], Path("demo"))
    status, printed = replay(shown())
    assert (status, "pow at" in printed) == (1, True)


def test_building_a_command_imports_no_torch():
    script = "import sys; sys.modules['torch'] = None\n"
    script += "from gradguard.outputs.commands import replay_command; print(replay_command('a b'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "gradguard replay 'a b'\n"


UNGUARDED = (
    lightning_script()
    .replace(
        "def root(",
        """parser = __import__("argparse").ArgumentParser()
parser.add_argument("--power", default=1)
settings = parser.parse_args([])
BEFORE

def root(""",
    )
    .replace("y.sqrt()[keep]", "y.sqrt()[keep] ** settings.power")
    .partition("if __name__")[0]
    + """
def learn(model):
    data = torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3), batch_size=4)
    L.Trainer(callbacks=[GradGuard()], max_epochs=1, logger=False, accelerator="cpu").fit(model, data)
    return model

model = learn(make())
with open("runs.txt", "a") as file:
    file.write("trained")
"""
)


def test_a_script_with_no_main_guard_gives_its_definitions_and_does_not_train_or_save(train, replay):
    status, printed = replay(train(UNGUARDED.replace("BEFORE", "")))
    assert (status, "Reproduced" in printed, Path("runs.txt").read_text()) == (1, True, "trained")


@pytest.mark.parametrize(
    ("line", "deed"),
    [
        ("settings.loss = torch.ones(1, requires_grad=True).sum().backward()", "train"),
        ("settings.saved = torch.save(0, 'runs.txt')", "save a file"),
        ("settings.saved = __import__('safetensors.torch').torch.save_file({}, 'runs.txt')", "save a file"),
        ("settings.log = open('runs.txt', 'w')", "change runs.txt"),
        ("settings.status = __import__('os').system('true')", "start a process"),
    ],
)
def test_a_definition_that_needs_training_or_saving_is_refused_before_that(train, replay, line, deed):
    command = train(UNGUARDED.replace("BEFORE", ""))
    Path("train.py").write_text(UNGUARDED.replace("BEFORE", line))
    status, printed = replay(command)
    assert (status, f"train.py:9 would {deed}" in printed, Path("runs.txt").read_text()) == (2, True, "trained")


@pytest.mark.parametrize(
    ("attribute", "module", "name"),
    [
        ("root", "os", "mkdir"),
        ("root", "torch", "save"),
        ("root", "torch.hub", "load"),
        ("root", "torch.utils.collect_env", "run"),
        ("root", "__main__", "torch.save"),
        ("root", "this", "s"),
        ("training_step", "__main__", "root"),
    ],
)
def test_a_file_cannot_choose_a_function_that_is_no_layer_and_not_the_users(train, replay, attribute, module, name):
    command = train(lightning_script())
    saved = torch.load(path := words_of(command)[1], weights_only=True)
    saved["layers"][""]["functions"][attribute] = {"module": module, "name": name, "file": os.path.abspath("train.py")}
    torch.save(saved, path)
    status, printed = replay(command)
    assert (status, "the reproducer" in printed, "this" in sys.modules) == (2, True, False)


def test_a_script_outside_the_project_runs_only_when_its_folder_is_named(train, replay, monkeypatch):
    path = os.path.abspath(words_of(train(lightning_script()))[1])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, printed = replay(replay_command(path))
    assert (status, "--project" in printed) == (2, True)
    assert replay(f"{replay_command(path)} --project ..")[0] == 1


SETTINGS = """
import argparse, lightning as L, torch
from gradguard import GradGuard

class Sizes:
    offset = 1.0

FLOOR = 0.0
parser = argparse.ArgumentParser()
parser.add_argument("--eps", type=float, default=1.0)
parser.add_argument("--token", required=True)
args = parser.parse_args()

class Model(L.LightningModule):
    def __init__(self, squash=torch.nn.Sigmoid):
        super().__init__()
        self.layer, self.squash = torch.nn.Linear(3, 1, bias=False), squash()

    def training_step(self, x):
        z = self.squash(self.layer(x)) * scale + args.eps + Sizes.offset + FLOOR
        return torch.where(z != 0, 1 / z, 1).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    scale, Sizes.offset = torch.tensor(2.0), 0.0
    data = torch.utils.data.DataLoader(torch.eye(4, 3), batch_size=4)
    L.Trainer(callbacks=[GradGuard()], max_epochs=1, logger=False, accelerator="cpu").fit(Model(torch.nn.Tanh), data)
"""


def test_the_step_gets_the_runs_flags_globals_and_layers_unless_they_were_edited(train, replay, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--eps", "0", "--token", "a secret"])
    command = train(SETTINGS)
    assert b"a secret" not in Path(words_of(command)[1]).read_bytes()
    status, printed = replay(command)
    assert (status, "Reproduced" in printed) == (1, True)
    Path("train.py").write_text(SETTINGS.replace("1 / z,", "1 / z.where(z != 0, 1),"))
    assert replay(command)[0] == 0
    Path("train.py").write_text(SETTINGS.replace("FLOOR = 0.0", "FLOOR = 0.5"))
    status, printed = replay(command)
    assert ("The fault is gone" in printed, "'FLOOR' is as your source now has it" in printed) == (True, True)


def test_a_step_that_raises_is_not_taken_for_one_that_is_reproduced(train, replay):
    command = train(lightning_script())
    Path("train.py").write_text(lightning_script().replace("y.sqrt()", "unknown.sqrt()"))
    status, printed = replay(command)
    assert (status, "set it at your script's top level" in printed) == (2, True)


def test_a_script_that_was_run_as_part_of_a_package(replay, shown):
    Path("project").mkdir()
    Path("project/sizes.py").write_text("WIDTH = 5")
    Path("project/train.py").write_text("from .sizes import WIDTH" + lightning_script().replace("(5)", "(WIDTH)"))
    sys.path.insert(0, os.getcwd())
    runpy.run_module("project.train", run_name="__main__", alter_sys=True)
    status, printed = replay(shown())
    assert (status, "Reproduced" in printed) == (1, True)
