"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gradguard.cli import main
from gradguard.policy import load_policy
from gradguard.rules.registered import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = [(page, code) for page in PAGES for code in pattern.findall(page.read_text())]
    return [pytest.param(code, id=f"{page.name}-{index}") for index, (page, code) in enumerate(found)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    exec(compile(code, "<manual>", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("text", blocks("yaml"))
def test_policies(text):
    settings = yaml.safe_load(text)
    policy = settings["trainer"]["callbacks"][0]["init_args"]["policy"] if "trainer" in settings else settings
    assert load_policy(policy).model_fields_set == policy.keys()


def test_the_readmes_report_is_what_its_example_prints_and_the_commands_work_on_that_run(capsys):
    readme = PAGES[0].read_text()
    example = next(each.values[0] for each in blocks("python") if "class Model" in each.values[0])
    Path("train.py").write_text(example)
    printed = subprocess.run([sys.executable, "train.py"], check=True, capture_output=True, text=True).stderr
    for line in re.search(r"```text\n(GradGuard .*?)```", readme, re.DOTALL)[1].splitlines():
        assert line in printed

    (path,) = Path().rglob("*.ggrepro")
    command = [str(Path(sys.executable).with_name("gradguard")), "replay", path]
    assert subprocess.run(command, capture_output=True).returncode == 1
    for page in PAGES:
        for arguments in re.findall(r"^gradguard ((?:report|check) [^|#\n]*)", page.read_text(), re.MULTILINE):
            assert main(shlex.split(arguments)) == 0
    capsys.readouterr()
    main(["report", "lightning_logs", "--patch"])
    subprocess.run(["git", "apply"], input=capsys.readouterr().out, text=True, check=True)
    assert subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
