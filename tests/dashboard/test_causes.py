"""The page takes each cause's label and meaning from the table of causes, in the tab and in the report alike."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from dashboard.serving import eventually, tensorboard
from dashboard.written import PLACE, incident, launch
from gradguard.records.causes import CAUSES

ADD_A_CAUSE = """
from gradguard.records.causes import CAUSES, Cause

class Added(Cause):
    name = "added"
    label = "Cosmic <b>ray</b>"
    meaning = "A bit has flipped."

    def advice(self, incident):
        return "shield the machine"

CAUSES.append(Added())
"""
EXPORT = """
from pathlib import Path
from gradguard.dashboard.export import write_html

write_html(Path("logs"), Path("report.html"))
"""
SHOWN = {
    **{cause.name: (cause.label, cause.meaning) for cause in CAUSES},
    "added": ("Cosmic <b>ray</b>", "A bit has flipped."),
    "later": ("later", ""),
    "unknown": None,
}


@pytest.fixture(params=["tab", "report"])
def url(request, tmp_path):
    """A page with a run for each name, from a process whose table has one more cause."""
    for name in SHOWN:
        launch(tmp_path / "logs" / f"run-{name}", incident(1, cause=name))
    if request.param == "report":
        subprocess.run([sys.executable, "-c", ADD_A_CAUSE + EXPORT], check=True, cwd=tmp_path)
        yield (tmp_path / "report.html").as_uri()
        return
    with tensorboard(tmp_path / "logs", prelude=ADD_A_CAUSE) as board:
        eventually(lambda: len(board.get("runs")["runs"]) == len(SHOWN))
        yield board.frame_url


def test_each_cause_is_shown_as_the_table_has_it(page, url):
    page.goto(url)
    for name, shown in SHOWN.items():
        page.locator(".runs").get_by_role("button", name=f"run-{name}", exact=True).click()
        expect(page.locator(".verdict")).to_contain_text(f"run-{name} · ")
        row = page.locator(".runs tr[aria-current] > *").nth(2)
        fix_first = page.locator(".verdict .first button")
        if shown is None:
            expect(row).to_have_text(PLACE)
            expect(fix_first).to_have_text(PLACE)
            expect(page.locator(".detail .cause")).to_have_count(0)
            expect(page.locator(".detail .culprit")).to_be_visible()
        else:
            label, meaning = shown
            expect(row).to_have_text(f"{label}{PLACE}")
            expect(fix_first).to_have_text(f"{label}: {PLACE}")
            expect(page.locator(".detail .cause")).to_have_text(f"{label}. {meaning}")
