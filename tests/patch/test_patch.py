"""A patch as a change to a file: its bytes, its imports, and which files it may touch."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from torch.testing import assert_close
from user_code import FAULTY, central_differences, git_apply, incident_in, load, value_and_gradient, write_loss

from gradguard.patch import build_patch, suggest

ROOT = "return y.sqrt()[x > 0].sum()"
QUOTIENT = "return (w / x)[x > 0].sum()"


def patch_for(*incidents):
    return build_patch(incidents, Path.cwd())


def assert_patch_fixes(file, *incidents):
    expected = central_differences(load(file).loss, FAULTY)
    patch = patch_for(*incidents or [incident_in(file)])
    assert not patch.refused
    git_apply(patch.diff)
    assert_close(value_and_gradient(load(file).loss, FAULTY)[1], expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_line_endings_and_comments_stay(encoding, newline):
    cookie = "# coding: latin-1" if encoding == "latin-1" else "# plain"
    head, tail = f"{cookie}\n", "def loss(w, x):\n\tcafé = 'é'; z = (w * x).log()  # café\n\treturn z[x > 0].sum()"
    Path("model.py").write_text(head + tail, encoding, newline=newline)
    assert_patch_fixes("model.py")
    new_tail = tail.replace("(w * x)", "torch.where((operand := w * x) > 0, operand, operand.detach())")
    assert Path("model.py").read_bytes() == f"{head}import torch\n{new_tail}".replace("\n", newline).encode(encoding)


@pytest.mark.parametrize(
    ("head", "start"),
    [
        ("import torch as th\n", "import torch as th\n\n\ndef _where_finite"),
        ("import torch.nn\n", "import torch.nn\n\n\ndef _where_finite"),
        ("from torch import nn\n", "from torch import nn\nimport torch\n\n\ndef _where_finite"),
        ('#!/bin/python\n"""Doc."""\n', '#!/bin/python\n"""Doc."""\nimport torch\n'),
        ("from __future__ import annotations\n", "from __future__ import annotations\nimport torch\n"),
        ("if False:\n    import torch\n", "import torch\n"),
        ("import torch\n_where_finite = 1\n", "import torch\n\n\ndef _where_finite_2"),
    ],
)
def test_imports_and_helpers_go_where_they_work(head, start):
    file = write_loss(QUOTIENT, head=head)
    assert_patch_fixes(file)
    assert file.read_text().startswith(start)


def test_a_shadowed_torch_gets_advice():
    incident = incident_in(write_loss(f"torch = 1\n{ROOT}"))
    assert "`torch` means something else" in patch_for(incident).refused[incident.place][1]


def test_incidents_on_one_line_and_in_several_files_make_one_diff():
    file = write_loss("return y[0].sqrt()[x[0] > 0].sum() + (w / x[1])[x[1] > 0].sum() + (w / x[1:])[x[1:] > 0].sum()")
    other = write_loss(ROOT, "my models/modèle.py")
    incidents = [incident_in(file), incident_in(file, FAULTY.roll(-1, 0)), incident_in(other)]
    assert_patch_fixes(file, *incidents, *incidents)
    assert file.read_text().count("def _where_finite") == 1
    assert value_and_gradient(load(file).loss, FAULTY.roll(-1, 0))[1].isfinite().all()
    assert value_and_gradient(load(other).loss, FAULTY)[1].isfinite().all()


def test_a_second_patch_reuses_the_helper():
    file = write_loss("return (w / x[1])[x[1] > 0].sum() + (w / x[0])[x[0] > 0].sum()")
    git_apply(patch_for(incident_in(file, FAULTY.roll(-1, 0))).diff)
    assert_patch_fixes(file)
    assert file.read_text().count("def _where_finite") == 1


def test_it_applies_in_a_subfolder_of_a_repository(monkeypatch):
    subprocess.run(["git", "init", "--quiet"], check=True)
    write_loss(ROOT, "src/model.py")
    monkeypatch.chdir("src")
    assert_patch_fixes("model.py")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: text.replace("w * x", "w + x"), "has changed"),
        (lambda text: "\n" + text, "has changed"),
        (lambda text: "", "has changed"),
        (lambda text: text + "def (", "cannot be read"),
    ],
)
def test_a_changed_source_is_refused(edit, reason):
    file = write_loss(ROOT)
    incident = incident_in(file)
    without_excerpt = replace(incident, culprits=tuple(replace(each, excerpt=None) for each in incident.culprits))
    file.write_text(edit(file.read_text()))
    patch = patch_for(without_excerpt, incident)
    assert (patch.diff, suggest(incident)) == (b"", None)
    assert reason in patch.refused[incident.place][1]


def test_an_incident_from_before_an_edit_does_not_block_one_from_after_it():
    old = incident_in(write_loss(ROOT))
    file = write_loss(f"{ROOT}  # edited")
    assert_patch_fixes(file, old, incident_in(file))


def test_an_installed_package_gets_a_suggestion_but_no_patch():
    incident = incident_in(write_loss(ROOT, "venv/site-packages/library.py"))
    fix, patch = suggest(incident), patch_for(incident)
    assert (fix.rewrite, fix.diff, patch.diff) == ("torch.where(y > 0, y, y.detach()).sqrt()", "", b"")
    assert "installed package" in patch.refused[incident.place][1]


def test_a_file_that_is_elsewhere_or_gone_gets_advice():
    file = write_loss(ROOT)
    incident = incident_in(file)
    assert "outside the working directory" in build_patch([incident], Path("other")).refused[incident.place][1]
    file.unlink()
    assert "not a file on this machine" in patch_for(incident).refused[incident.place][1]


def test_the_users_file_is_never_run():
    incident = incident_in(write_loss(ROOT, head="open('ran', 'w').close()\n"))
    Path("ran").unlink()
    assert suggest(incident).diff
    assert not Path("ran").exists()
