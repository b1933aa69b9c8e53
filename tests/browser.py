"""A real Chromium, which may reach loopback and nothing else."""

import os
import shutil
from contextlib import contextmanager

import pytest

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Without a GPU, the editor's canvas would take a whole core to redraw.
FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 125);
window.cancelAnimationFrame = (id) => clearTimeout(id);
"""


@contextmanager
def opened(url, **options):
    """Yields the page, and a list that gathers its script errors and its requests to anywhere else."""
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM_PATH") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        pytest.skip("no Chromium: install it, or set CHROMIUM_PATH")
    problems = []

    def keep_local(route):
        if route.request.url.startswith(("http://127.0.0.1:", "file:")):
            route.continue_()
        else:
            problems.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page = browser.new_page(**{"viewport": {"width": 1600, "height": 1000}, "reduced_motion": "reduce"} | options)
        page.route("**/*", keep_local)
        page.add_init_script(FEW_FRAMES)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.goto(url)
        yield page, problems
        browser.close()
