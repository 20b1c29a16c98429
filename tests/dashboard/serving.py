"""A real TensorBoard on loopback, and a real browser to look at it. The benchmark uses these too."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import sync_playwright

PATIENCE = 60
"""Seconds before a wait counts as a hang. No test depends on being quick."""

_EXECUTABLES = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox", "firefox-esr")}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "this never came true"
        time.sleep(0.1)
    return result


@dataclass
class Board:
    url: str
    logdir: Path

    @property
    def frame_url(self):
        return f"{self.url}data/plugin_entry.html?name=gradguard"

    def request(self, path, **query):
        """The status and the body."""
        try:
            with build_opener(ProxyHandler({})).open(f"{self.url}{path}?{urlencode(query)}") as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def get(self, route, **query):
        """A plugin route's JSON, or None while TensorBoard has not loaded what it names."""
        status, body = self.request(f"data/plugin/gradguard/{route}", **query)
        assert status in (200, 404), body
        return json.loads(body) if status == 200 else None


@contextmanager
def tensorboard(logdir, *flags, prelude=None):
    """`prelude` is code that runs in TensorBoard's process before it starts."""
    program = ["-m", "tensorboard.main"]
    if prelude:
        program = ["-c", f"{prelude}\nfrom tensorboard.main import run_main\nrun_main()"]
    command = [sys.executable, *program, f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "w") as output:
        process = subprocess.Popen([*command, "--reload_interval=1", *flags], stdout=output, stderr=output, cwd=scratch)

        def address():
            printed = Path(output.name).read_text()
            assert process.poll() is None, printed
            return re.search(r"(http://127\.0\.0\.1:\S+) \(Press", printed)

        try:
            yield Board(eventually(address)[1], Path(logdir))
        finally:
            process.terminate()
            process.wait()


def browser_path(name):
    return next(filter(None, map(shutil.which, _EXECUTABLES[name])), None)


@contextmanager
def browser(name="chromium"):
    # The channel drives a stock Firefox, in place of Playwright's patched one.
    options = {"args": _QUIET} if name == "chromium" else {"channel": "moz-firefox"}
    with sync_playwright() as playwright:
        launched = getattr(playwright, name).launch(executable_path=browser_path(name), **options)
        yield launched
        launched.close()


def open_tab(page, board):
    """The GradGuard tab's frame."""
    page.goto(f"{board.url}#gradguard")
    return page.frame_locator("iframe[src*='name=gradguard']")
