"""The one-file report. It needs no server, so it also tests the parts of the page that want unusual data."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from harness import INF, NAN
from playwright.sync_api import expect

from dashboard import training
from dashboard.written import incident, launch, progress, raw_record
from gradguard.dashboard.export import write_html
from gradguard.records.incident import Excerpt, Fix, Incident


def show(page, log_dir):
    target = Path("out/report.html").absolute()
    write_html(log_dir, target)
    page.goto(target.as_uri())


def test_the_report_follows_the_systems_theme(page, browser, tmp_path):
    if browser.browser_type.name == "firefox":
        pytest.skip("a stock Firefox cannot emulate a theme")
    launch(tmp_path / "run", incident(1))
    page.emulate_media(color_scheme="dark")
    show(page, tmp_path)
    expect(page.locator(".runs")).to_have_css("background-color", "rgb(48, 48, 48)")


def test_the_report_shows_real_runs_without_a_server(page, logs):
    show(page, logs)
    expect(page.locator(".runs tbody tr")).to_have_count(training.RUNS)
    expect(page.locator(".curves canvas")).to_have_count(2)
    page.get_by_role("button", name="<i>a & b").click()
    page.get_by_role("button", name="Open the incident at step 1", exact=True).click()
    expect(page.locator(".culprit h3").first).to_contain_text(training.MARKUP)
    expect(page.locator("img, b, i")).to_have_count(0)
    assert list(Path("out").iterdir()) == [Path("out/report.html")]


@pytest.mark.parametrize("has_clipboard_api", [True, False], ids=["secure", "plain HTTP"])
def test_the_diff_and_the_command_are_copied_as_they_are(page, tmp_path, has_clipboard_api):
    diff = f"--- a/model.py\n+++ b/model.py\n@@ -7 +7 @@\n-y = x.log()\n+y = x.log1p()\n # {has_clipboard_api}\n"
    launch(tmp_path / "run", incident(3, fix=Fix("x.log1p()", diff), reproducer="/my logs/step 3.pt"))
    show(page, tmp_path)
    if not has_clipboard_api:
        assert page.evaluate("delete Navigator.prototype.clipboard, navigator.clipboard") is None
    expect(page.locator(".diff .added")).to_have_text("+y = x.log1p()")
    page.evaluate("document.body.append(Object.assign(document.createElement('textarea'), {id: 'paste'}))")
    field = page.locator("#paste")
    for what, text in {"diff": diff, "command": "gradguard replay '/my logs/step 3.pt'"}.items():
        control = page.get_by_role("button", name=f"Copy the {what}")
        control.click()
        expect(control).to_have_text("Copied")
        field.clear()
        field.press("ControlOrMeta+v")
        expect(field).to_have_value(text)


def test_a_repeat_links_to_the_incident_stored_in_full(page, tmp_path):
    excerpt = Excerpt(6, ("    def f(x):", "        return 1 + (x", "            ).log() + 2"))
    culprit = replace(incident(0).culprits[0], excerpt=excerpt, column=19, end_line=8, end_column=19)
    launch(tmp_path / "run", incident(1, culprits=(culprit,)), incident(2))
    show(page, tmp_path)
    page.get_by_role("button", name="Next incident").click()
    expect(page.locator(".notice")).to_be_visible()
    expect(page.locator(".excerpt")).to_have_count(0)
    page.locator(".notice").get_by_role("button", name="Open step 1").click()
    expect(page.locator("mark")).to_have_text(["(x", ").log()"])


def test_a_step_with_many_failing_lines_shows_the_first_and_lists_them_all(page, tmp_path):
    lines = [replace(incident(0).culprits[0], line=each, origin=f"log at model.py:{each}") for each in range(1, 21)]
    launch(tmp_path / "run", incident(0, culprits=tuple(lines)))
    show(page, tmp_path)
    expect(page.locator(".culprit")).to_have_count(3)
    expect(page.locator(".incidents .place")).to_contain_text("log at model.py:3and 17 more")
    expect(page.locator(".sites .pager")).to_contain_text("of 20")


def test_actions_and_ranks_filter_and_long_lists_have_pages(page, tmp_path):
    spike = Incident(20, "rolled_back", symptoms=("spike",))
    launch(tmp_path / "run", *(incident(step, rank=step % 2) for step in range(20)), spike)
    show(page, tmp_path)
    steps = page.locator(".incidents tbody th")
    expect(page.locator(".verdict")).to_contain_text("rolled back 1 time")
    expect(page.locator(".detail")).to_contain_text("A spike.")
    page.get_by_label("rank", exact=True).select_option("1")
    page.get_by_role("button", name="More incidents").click()
    expect(steps).to_have_text(["17", "19"])
    page.get_by_label("action", exact=True).select_option("rolled back")
    expect(page.locator(".incidents")).to_contain_text("No incident matches")
    page.get_by_label("rank", exact=True).select_option("all")
    expect(steps).to_have_text(["20"])
    expect(page.locator(".sites tbody th")).to_have_text([re.compile("spike")])


@pytest.mark.parametrize("losses", [[0.0], [NAN, INF], [1e-45, 3e38, NAN], [-1e300, 1e300], [1e30, 1e30], [1, 1.0001]])
def test_the_charts_take_the_values_of_a_diverging_run(page, tmp_path, losses):
    launch(tmp_path / "run", *(progress([step], loss, clean=step + 1) for step, loss in enumerate(losses)))
    show(page, tmp_path)
    chart = page.locator("[data-curve=loss]")
    chart.locator(".u-over").hover()
    expect(chart.locator(".readout")).to_contain_text("step ")


def test_bad_input_is_refused_with_its_reason(tmp_path):
    def refusal(log_dir, target=tmp_path / "report.html"):
        with pytest.raises(ValueError) as caught:
            write_html(log_dir, target)
        return str(caught.value)

    assert "is not a directory" in refusal(tmp_path / "absent")
    assert "holds no GradGuard event files" in refusal(tmp_path)
    launch(tmp_path / "run", incident(1))
    assert "cannot write" in refusal(tmp_path, target=tmp_path / "run")
    raw_record(tmp_path / "run", {"format": 2})
    assert "newer GradGuard, in format 2" in refusal(tmp_path)
    assert not (tmp_path / "report.html").exists()
