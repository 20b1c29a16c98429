"""The morning after a sweep of 32 runs, in one HTML report."""

import re
import shlex
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from dashboard.training import MARKUP
from dashboard.written import PLACE, clock_at, incident, launch, progress, write
from gradguard.dashboard.export import write_html
from gradguard.outputs.events import EventFile
from gradguard.records.incident import Culprit, Growth, Incident
from gradguard.records.progress import Progress

RUNS = 32
LOG = incident(0).culprits[0]
DIVISION = Culprit("forward", op="div", file="models/a_rather_long_name/losses.py", line=22, module="head")
GROWTH = Growth(
    steps=(10, 20, 30, 40, 50),
    loss=(1.0, 0.9, 4.0, 3e4, None),
    learning_rate=(0.01, 0.02, 0.03, 0.04, 0.05),
    layers=((MARKUP, (0.5, 0.6, 80, 2e6, None)), ("encoder.0", (0, 0.1, 0.1, 50, None)), ("idle", (None,) * 5)),
)


def write_halted(folder):
    """The budget of skips runs out, and only the first of them has a reproducer."""
    (folder / "reproducers").mkdir(parents=True)
    (folder / "reproducers/step_00000005.ggrepro").touch()
    first = incident(5, reproducer="/before the move/gradguard_logs/reproducers/step_00000005.ggrepro")
    halt = incident(17, "halted", reason="13 steps in a row were skipped", cause="singularity")
    other = incident(2, culprits=(DIVISION,))
    counts = Progress(17, {"clean": 4, "skipped": 14}, {}, {PLACE: {"skipped": 13}, DIVISION.place: {"skipped": 1}})
    launch(folder, other, first, *map(incident, range(6, 18)), counts, halt)


def write_poisoned(folder):
    file, victim = EventFile(folder), replace(LOG, op="linear")
    file.add_incident(incident(20, "observed", culprits=(DIVISION,)), advice="select, then divide")
    file.add_incident(Incident(20, "observed", symptoms=("weights",)), advice="lower the learning rate")
    file.add_incident(incident(21, "observed", culprits=(victim,), symptoms=("weights", "loss")))
    by_place = {DIVISION.place: {"observed": 1}, victim.place: {"observed": 79}}
    saved = write(file, Progress(99, {"clean": 20, "observed": 80}, {}, by_place))
    by_place = {**by_place, "weights": {"observed": 1}}
    return saved, Progress(100, {"clean": 20, "observed": 81}, {}, by_place, state="finished")


def write_resumed(first, second):
    file = EventFile(first)
    saved = write(file, incident(20), progress(range(100), state="running", clean=99, skipped=1))
    write(file, incident(120), progress(range(100, 135), state="running", clean=133, skipped=2))
    write(EventFile(second, saved), incident(170), progress(range(100, 200), 0.5, "finished", clean=198, skipped=2))


def write_dropped(folder):
    batch = Culprit("input", input="batch['x']", count=3, shape=(8, 4), dataset_indices=(4711, 93, 12), bad_column=0)
    repair = incident(3, "repaired", fidelity="partial", culprits=(batch, replace(LOG, rule="a later rule")))
    repair = replace(repair, cause="input", dropped_samples=((0, 2), (0, 5), (1, 0)))
    by_place = {batch.place: {"repaired": 1}}
    launch(folder, repair, Progress(9, {"clean": 9, "repaired": 1}, {"partial": 1}, by_place, state="finished"))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    logs = root / "logs"
    write_halted(logs / "halted")
    saved, rest = write_poisoned(logs / "poisoned")
    write(EventFile(logs / "poisoned again", saved), rest)
    saved, rest = write_poisoned(root / "not in the report")
    write(EventFile(logs / "orphan", saved), rest)
    launch(logs / "strict", incident(3, "halted", reason="the policy allows no repair"))
    launch(logs / "crashed", progress(range(120), state="crashed", error=f"OSError: {MARKUP}", clean=120))
    with clock_at(1e9):
        launch(logs / "killed", progress(range(135), state="running", clean=135))
    diverged = Incident(50, "rolled_back", symptoms=("weights",), cause="divergence", onset=30, growth=GROWTH)
    launch(logs / "diverged", diverged)
    write_resumed(logs / "resumed/version_0", logs / "resumed/version_1")
    write_dropped(logs / "dropped")
    EventFile(logs / "two optimizers").add_incident(incident(40), chart_step=20)
    launch(logs / "scaled", progress(range(50), state="finished", clean=48, withheld=2))
    launch(logs / "stopped", progress(range(50), state="interrupted", clean=50))
    launch(root / "scratch", progress(range(7), state="finished", clean=7))
    (logs / "linked").symlink_to(root / "scratch")
    for seed in range(RUNS - 14):
        launch(logs / f"seed {seed}", progress(range(200), state="finished", clean=200))
    launch(logs / "running", progress(range(60), state="running", clean=60))
    write_html(logs, root / "report.html")
    return root / "report.html"


@pytest.fixture
def show(page, report):
    def show(run=None):
        page.goto(report.as_uri())
        if run:
            page.locator(".runs").get_by_role("button", name=run, exact=True).click()
            expect(page.locator(".verdict")).to_contain_text(f"{run} · ")

    return show


def row_of(page, run):
    return page.locator(".runs tbody tr", has=page.get_by_role("button", name=run, exact=True))


def test_the_worst_runs_come_first_with_their_cause_line_and_counts(page, show):
    show()
    rows = page.locator(".runs tbody tr")
    expect(rows).to_have_count(RUNS)
    verdicts = ["poisoned", "poisoned", "halted", "halted", "crashed", "gone silent", "rolled back", "skipped steps"]
    assert rows.locator(".badge").all_inner_texts()[:8] == verdicts
    expect(rows.first).to_have_attribute("aria-current", "true")
    expect(page.locator(".census")).to_contain_text("32 runs, worst first2 poisoned2 halted1 crashed")
    halted = row_of(page, "halted")
    expect(halted).to_be_in_viewport()
    expect(halted.locator(".blame")).to_have_text(f"Singular point{PLACE}")
    expect(halted.locator("[data-outcome=skipped]")).to_have_text("1477.8%")
    expect(row_of(page, "linked")).to_have_count(1)


def test_each_way_to_end_is_told_apart(page, show):
    ends = {
        "running": ("60 steps so far, all clean", "running"),
        "seed 0": ("200 steps, all clean", "finished"),
        "crashed": ("Training crashed after 120 steps", f"OSError: {MARKUP}Until then: 120 steps, all clean."),
        "killed": ("Nothing was heard after step 134", "It was killed"),
        "stopped": ("Training was interrupted after 50 steps", "Ctrl+C"),
        "strict": ("Training halted at step 3", "as the policy asks: the policy allows no repair."),
        "scaled": ("50 steps, no faults", "withheld 2 steps (4.0%)"),
    }
    show()
    for run, (title, words) in ends.items():
        page.get_by_label("run", exact=True).select_option(label=run)
        expect(page.locator(".verdict h1")).to_have_text(title)
        expect(page.locator(".verdict")).to_contain_text(words)
        expect(row_of(page, run)).to_be_in_viewport()
    expect(row_of(page, "scaled").locator("[data-outcome=withheld]")).to_have_text("24.0%")
    expect(page.locator("img")).to_have_count(0)


def test_a_resume_in_another_folder_is_one_run_with_its_undone_incidents_marked(page, show):
    show("resumed/version_0 → version_1")
    expect(page.locator(".verdict h1")).to_have_text("2 steps (1.0%) skipped")
    expect(page.locator(".incidents tbody th")).to_have_text(["20", "120", "170"])
    expect(page.locator(".incidents tr", has=page.locator(".undone")).locator("th")).to_have_text(["120"])
    area = page.locator("[data-curve=loss] .u-over").bounding_box()
    x = area["x"] + area["width"] * (120 + 1.99) / (199 + 3.98)
    page.mouse.move(x, area["y"] + 30)
    expect(page.locator("[data-curve=loss] .readout")).to_have_text("step 120: skipped, undone by a resume")
    page.mouse.click(x, area["y"] + 30)
    expect(page.locator(".detail .notice").first).to_contain_text("Undone")


def test_poison_is_blamed_on_the_line_that_let_it_in(page, show):
    show("poisoned → poisoned again")
    expect(page.locator(".verdict h1")).to_have_text("Step 20 was taken with non-finite values")
    expect(page.locator(".verdict .first button")).to_have_text(DIVISION.place)
    expect(page.locator(".sites tbody th").first).to_contain_text(DIVISION.place)
    expect(page.locator(".detail")).to_contain_text("Select, then divide.")
    page.get_by_role("button", name="Next incident").click()
    expect(page.locator(".detail")).to_contain_text("only follows from the step that poisoned")
    expect(page.locator(".detail")).not_to_contain_text("learning rate")


def test_a_resume_without_its_beginning_says_so_and_stays_poisoned(page, show):
    show("orphan")
    expect(page.locator(".verdict h1")).to_have_text("The weights were not finite from the start")
    expect(page.locator(".verdict .first")).to_have_count(0)
    expect(page.locator(".verdict")).to_contain_text("resumed at step 100, from a start that could not be found")
    expect(page.locator(".incidents")).to_contain_text("No new incident since the resume")


def test_an_incident_is_drawn_on_the_users_axis(page, show):
    show("two optimizers")
    expect(page.locator(".incidents tbody th")).to_have_text(["20"])
    expect(page.locator(".detail")).to_contain_text(re.compile("Step 20.*call this step 40"))


def test_a_divergence_shows_its_onset_and_growth_by_layer(page, show):
    show("diverged")
    expect(page.locator(".cause")).to_have_text(re.compile("^Divergence.*It began at step 30"))
    expect(page.locator(".growth tbody th")).to_have_text(["Loss", "Learning rate", MARKUP, "encoder.0"])
    first_layer = page.locator(".growth tbody tr").nth(2)
    expect(first_layer.locator(".number")).to_have_text(["0.5", "2e6"])
    expect(first_layer.locator("rect")).to_have_attribute("x", "100")
    heights = [float(each.split(",")[1]) for each in first_layer.locator("polyline").get_attribute("points").split()]
    assert len(heights) == 4 and heights == sorted(heights, reverse=True)
    expect(page.locator(".detail")).to_contain_text("only when an op or an input is to blame")


def test_dropped_samples_can_be_found_again(page, show):
    show("dropped")
    expect(page.locator(".verdict h1")).to_have_text("1 step (10.0%) lost some samples")
    detail = page.locator(".detail")
    expect(detail.locator("h2")).to_contain_text("repaired · partial")
    expect(detail).to_contain_text("3 samples droppedRows 2, 5 of microbatch 0Row 0 of microbatch 1")
    expect(detail).to_contain_text("Dataset indices4711, 93, 12Column0")
    expect(detail).to_contain_text("Rulea later rule")


def test_a_halt_links_to_its_sites_reproducer_where_that_is_now(page, show, report):
    show("halted")
    expect(page.locator(".detail h2")).to_contain_text("Step 17halted")
    command = page.locator("[data-copies=command] pre").inner_text()
    assert shlex.split(command)[-1] == str(report.with_name("logs") / "halted/reproducers/step_00000005.ggrepro")
    page.get_by_label("action", exact=True).select_option("halted")
    page.get_by_role("button", name="Open step 5").click()
    expect(page.locator(".detail")).to_contain_text("Replay this step")
    page.get_by_role("button", name="Open the incident at step 2", exact=True).click()
    expect(page.locator(".detail")).to_contain_text("None was saved for this site")


def test_a_filter_counts_and_opens_only_what_it_matches(page, show):
    show("halted")
    page.get_by_label("module", exact=True).select_option("head")
    expect(page.locator(".detail h2")).to_contain_text("Step 2")
    page.get_by_label("action", exact=True).select_option("halted")
    expect(page.locator(".detail")).to_be_hidden()
    page.get_by_label("module", exact=True).select_option("all")
    expect(page.locator(".detail h2")).to_contain_text("Step 17halted")
    expect(page.locator(".sites .tally")).to_have_text("1 halted")
    expect(page.locator(".sites td.number").first).to_have_text("15.6%")


def test_the_address_holds_the_view(page, show, report):
    show("halted")
    page.get_by_label("module", exact=True).select_option("encoder")
    page.locator(".sites").get_by_role("button", name=PLACE).click()
    page.get_by_role("button", name="Previous incident", exact=True).click()
    expect(page.locator(".detail h2")).to_have_text("Step 17skipped")
    address = page.url
    page.reload()
    expect(page.locator(".detail h2")).to_have_text("Step 17skipped")
    expect(page.locator(".filters")).to_contain_text(f"Site {PLACE}")
    expect(page.get_by_label("module", exact=True)).to_have_value("encoder")
    page.goto(f"{report.as_uri()}#gradguard.run=gone&gradguard.rank=x&gradguard.incident=99")
    expect(page.get_by_role("status")).to_contain_text("is not here")
    expect(page.locator(".runs tbody tr").first).to_have_attribute("aria-current", "true")
    page.goto(address)
    expect(page.locator(".incidents [aria-current] th")).to_have_text("17")


def test_a_phone_gives_a_sites_name_the_whole_width(page, show):
    page.set_viewport_size({"width": 390, "height": 800})
    show("poisoned → poisoned again")
    for table in (".runs", ".sites", ".incidents"):
        name = page.locator(f"{table} code", has_text=DIVISION.place).first
        assert name.evaluate("code => code.getClientRects().length") <= 2
        assert page.locator(table).evaluate("card => card.scrollWidth <= card.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
