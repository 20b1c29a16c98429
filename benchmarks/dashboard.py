"""How long the tab takes to show a run of 5,000 incidents and 200,000 steps, and what writing that run costs.

python benchmarks/dashboard.py
"""

import math
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import expect

from gradguard.dashboard.export import write_html
from gradguard.outputs.events import EventFile
from gradguard.outputs.text import describe
from gradguard.records.causes import advice_for
from gradguard.records.progress import ChartPoint, Progress, Share

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "examples")]
from dashboard import serving, training  # noqa: E402

INCIDENTS = 5000
STEPS = 200_000
STRIDE = 20
"""The steps from one chart point to the next."""
VISITS = 3


def chart_point(step):
    """A point on a loss that wavers as it falls."""
    return ChartPoint(step, (2 + math.sin(step)) / (1 + step) ** 0.3, 2 + math.cos(step))


def write_run(scratch):
    """Write the run, and print what each kind of record costs.

    It repeats an incident from real training, in full each time. The guard stores most repeats shorter.
    """
    optimizer, model = training.guarded(scratch / "seed")
    training.take_steps(optimizer, model, "-")
    (incident,) = optimizer.incidents
    file = EventFile(scratch / "logs/run")
    costs = {"an incident": [], "progress": []}

    def add_incident(repeat):
        file.add_incident(repeat, describe(repeat), advice_for(repeat))

    def timed(kind, write, item):
        start = time.perf_counter()
        write(item)
        costs[kind].append(time.perf_counter() - start)

    apart = STEPS // INCIDENTS
    for skipped, step in enumerate(range(apart - 1, STEPS, apart), start=1):
        sampled = range(step + 1 - apart, step, STRIDE)
        progress = Progress(
            step,
            {"clean": step + 1 - skipped, "skipped": skipped},
            by_place={incident.place: {"skipped": skipped}},
            points=tuple(map(chart_point, sampled)),
            shares=(Share(step, incident.place, 1 / 12),),
        )
        timed("an incident", add_incident, replace(incident, step=step))
        timed("progress", file.add_progress, progress)
    for kind, seconds in costs.items():
        print(f"writing {kind}: {statistics.median(seconds) * 1e3:.2f} ms")


def seconds_to_show(browser, url):
    """The time from the request for the page until an incident is open beside the charts."""
    page = browser.new_page(viewport={"width": 1440, "height": 1000})
    start = time.perf_counter()
    page.goto(url)
    page.wait_for_function("document.querySelector('.detail .culprit') && document.querySelector('.curves canvas')")
    seconds = time.perf_counter() - start
    expect(page.locator(".incidents .pager")).to_contain_text(f"of {INCIDENTS:,}")
    page.close()
    return seconds


def time_tab(browser, logs, fast):
    """Print how long the first visit and later ones take, with TensorBoard's fast loader or its Python one."""
    with serving.tensorboard(logs, f"--load_fast={fast}") as board:

        def is_loaded():
            """Whether the loader is done. It asks another plugin, so that the tab's first visit is a cold one."""
            body = board.request("data/plugin/scalars/scalars", run="run", tag="gradguard/skipped_steps")[1]
            return f"{STEPS - 1}, {INCIDENTS}.0]" in body

        serving.eventually(is_loaded)
        first, *later = (seconds_to_show(browser, board.frame_url) for _ in range(1 + VISITS))
        print(f"--load_fast={fast}: first visit {first:.2f} s, later {statistics.median(later):.2f} s")


def main():
    with tempfile.TemporaryDirectory() as folder, serving.browser() as browser:
        scratch = Path(folder)
        write_run(scratch)
        for fast in ("true", "false"):
            time_tab(browser, scratch / "logs", fast)
        report = scratch / "report.html"
        start = time.perf_counter()
        write_html(scratch / "logs", report)
        written = f"{report.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s"
        print(f"HTML report: {written}, shown in {seconds_to_show(browser, report.as_uri()):.2f} s")


if __name__ == "__main__":
    main()
