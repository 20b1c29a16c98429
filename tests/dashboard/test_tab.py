"""The tab, in a browser, on logs that real training wrote."""

import re

import pytest
from playwright.sync_api import expect

from dashboard import training
from dashboard.serving import eventually, open_tab, tensorboard


@pytest.fixture(scope="module")
def board(logs):
    with tensorboard(logs, "--path_prefix=/behind/proxy") as board:
        eventually(lambda: len(board.get("runs")["runs"]) == training.RUNS)
        yield board


@pytest.fixture
def tab(page, board):
    """The tab's frame alone, since TensorBoard's own page takes seconds to start."""
    page.goto(f"{board.frame_url}#gradguard.run=1:mixed/gradguard_logs")
    expect(page.locator(".detail h2")).to_contain_text("Step 14")  # its worst site
    return page


def choose(tab, run):
    tab.locator(".runs").get_by_role("button", name=run, exact=True).click()
    expect(tab.locator(".verdict")).to_contain_text(f"{run} · ")


def test_each_run_has_its_shares_and_a_verdict(tab):
    cells = tab.locator(".runs tr[aria-current] > *").all_inner_texts()
    assert (cells[0], cells[1], cells[3]) == ("mixed", "skipped steps\nfinished", "100")
    assert re.search(r"sqrt at .*training.py:\d+", cells[2])
    assert [each.split() for each in cells[5:-1] if "%" in each] == [["90", "90.0%"], ["10", "10.0%"]]
    assert re.fullmatch(r"[\d.]+%", cells[-1])
    verdicts = {
        "halted": "Training halted at step 2",
        "poisoned": "Step 2 was taken with non-finite values",
        "stereo": re.compile(r"steps \(.*%\) repaired"),
        "rolled back": "Training was rolled back 1 time",
        "healthy": "20 steps, all clean",
    }
    for run, title in verdicts.items():
        choose(tab, run)
        expect(tab.locator(".verdict h1")).to_have_text(title)
    expect(tab.locator(".detail")).to_be_hidden()


def test_a_repair_is_explained(tab):
    choose(tab, "stereo")
    detail = tab.locator(".detail")
    expect(detail.locator("h2")).to_contain_text("repaired · exact")
    expect(detail.locator(".culprit .excerpt mark")).to_have_text("(predicted - disparity) ** 2")
    expect(detail.locator(".stack").last).to_contain_text("in training_step")
    expect(detail.locator(".path .birth")).to_contain_text("['disparity']")
    expect(detail.locator(".path .parameter").first).to_contain_text("net.")
    for words in ("Why the repair was allowed", "Samples", "Discarded by", "Suggested fix"):
        expect(detail).to_contain_text(words)
    expect(detail.locator(".diff .removed")).to_contain_text("(predicted - disparity) ** 2")
    expect(detail.locator("[data-copies=command]")).to_contain_text("gradguard replay ")
    alphas = detail.locator(".map canvas").first.evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].filter((_, i) => i % 4 == 3)"
    )
    assert min(alphas) == 0 < max(alphas)
    expect(tab.locator(".sites .spark canvas")).to_have_count(1)


def test_a_resume_keeps_every_incident_and_counts_each_step_once(tab):
    choose(tab, "resumed")
    expect(tab.locator(".verdict")).to_contain_text("3 steps (25.0%) skipped")
    expect(tab.locator(".incidents tbody th")).to_have_text(["1", "5", "9", "5", "9"])
    expect(tab.locator(".incidents tr", has_text="undone by a resume").locator("th")).to_have_text(["5", "9"])


def test_a_mark_opens_its_incident_and_a_drag_zooms(tab):
    area = tab.locator("[data-curve=loss] .u-over").bounding_box()

    def x_of(step, first=-0.99, last=99.99):
        return area["x"] + area["width"] * (step - first) / (last - first)

    tab.mouse.click(x_of(44), area["y"] - 6)
    expect(tab.locator(".detail h2")).to_contain_text("Step 44")
    tab.mouse.move(x_of(60.5), area["y"] + 30)
    tab.mouse.down()
    tab.mouse.move(x_of(79.5), area["y"] + 30, steps=3)
    with tab.expect_response(re.compile("curves")):
        tab.mouse.up()
    expect(tab.get_by_role("button", name="Show all steps")).to_be_visible()
    expect(tab.locator(".curves")).to_have_attribute("aria-busy", "false")
    tab.mouse.click(x_of(74, 59.5, 80.5), area["y"] + 30)
    expect(tab.locator(".detail h2")).to_contain_text("Step 74")


def test_sites_are_ranked_and_filters_narrow_them(tab):
    sites, steps = tab.locator(".sites tbody th"), tab.locator(".incidents tbody th")
    expect(sites).to_have_text([re.compile(r"sqrt at .*8 skipped"), re.compile(r"input batch\['x'\].*2 skipped")])
    sites.last.click()
    expect(steps).to_have_text(["5", "96"])
    tab.get_by_role("button", name="Clear filters").click()
    tab.get_by_label("module", exact=True).select_option("heads")
    expect(sites).to_have_text([re.compile("sqrt at")])
    expect(steps).to_have_text([str(each) for each in range(14, 85, 10)])
    tab.get_by_label("run", exact=True).select_option(label="halted")
    expect(steps).to_have_text(["2"])


def test_the_keyboard_reaches_the_incidents(tab):
    tab.get_by_role("button", name="Open the incident at step 24").press("Enter")
    expect(tab.locator(".detail h2")).to_contain_text("Step 24")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Space")
    expect(tab.locator(".detail h2")).to_contain_text("Step 34")
    expect(tab.get_by_role("button", name="Open the incident at step 34")).to_be_focused()
    tab.locator("[data-curve=loss] .chart").press("ArrowRight")
    expect(tab.locator(".detail h2")).to_contain_text("Step 44")


def test_the_users_text_stays_text(tab):
    choose(tab, "<i>a & b")
    tab.get_by_role("button", name="Open the incident at step 1").click()
    expect(tab.locator(".culprit h3").first).to_contain_text(training.MARKUP)
    tab.get_by_role("button", name="Open the incident at step 3").click()
    expect(tab.locator(".culprit dl")).to_contain_text(f"heads.{training.MARKUP}")
    expect(tab.locator(".blamed")).to_contain_text("# <b>not bold</b>")
    expect(tab.locator(".blamed mark")).to_have_text("x.sqrt()")  # after letters of two bytes
    expect(tab.locator("img, b, i")).to_have_count(0)


def test_the_tab_opens_inside_tensorboard_and_follows_its_address_and_theme(page, board):
    tab = open_tab(page, board)
    expect(tab.locator(".culprit mark")).to_have_text("x.sqrt()")
    choose(tab, "<i>a & b")
    tab.get_by_label("action", exact=True).select_option("skipped")
    tab.get_by_role("button", name="Open the incident at step 3").click()
    expect(tab.locator(".detail h2")).to_contain_text("Step 3")
    page.reload()
    expect(tab.locator(".verdict")).to_contain_text("<i>a & b · ")
    expect(tab.locator(".detail h2")).to_contain_text("Step 3")
    expect(tab.get_by_label("action", exact=True)).to_have_value("skipped")
    expect(tab.locator(".runs")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.locator(".runs")).to_have_css("background-color", "rgb(48, 48, 48)")


def test_an_empty_tab_fills_as_training_writes_and_says_when_the_server_is_gone(page, tmp_path):
    with tensorboard(tmp_path, "--load_fast=false") as board:
        tab = open_tab(page, board)
        expect(tab.locator(".empty")).to_contain_text("callbacks=[GradGuard()]")
        expect(tab.locator(".empty")).to_be_visible()
        optimizer, model = training.guarded(tmp_path / "live")
        training.take_steps(optimizer, model, ".-.n")
        opened = tab.get_by_role("button", name="Open the incident at step 3")
        opened.press("Enter")
        training.take_steps(optimizer, model, ".-")
        expect(tab.locator(".incidents tbody th")).to_have_text(["1", "3", "5"])
        expect(opened).to_be_focused()
        expect(tab.locator(".detail h2")).to_contain_text("Step 3")
        expect(tab.locator(".empty")).to_be_hidden()
    expect(tab.get_by_role("alert")).to_contain_text("may be out of date")
