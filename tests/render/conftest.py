import os
import shutil
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from runlore.cli import main

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


@pytest.fixture(scope="module")
def browser():
    if not (program := os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)):
        pytest.fail(
            "These tests need Chromium: install it (Debian: apt-get install chromium), or set "
            "CHROMIUM to its path."
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-component-update"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the page of some paths. Any error, dialog or request fails the test."""

    @contextmanager
    def open_page(*paths, **options):
        output, troubles = tmp_path / "page.html", []
        result = CliRunner().invoke(
            main, ["report", *map(str, paths), "-o", str(output)], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        with browser.new_context(**{"viewport": {"width": 1200, "height": 2000}} | options) as context:
            page = context.new_page()
            page.on(
                "console",
                lambda message: (
                    troubles.append(message.text) if message.type in ("error", "warning") else None
                ),
            )
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
            page.on(
                "request",
                lambda request: troubles.append(request.url) if request.url != output.as_uri() else None,
            )
            page.goto(output.as_uri())
            page.wait_for_selector("#chart-0 .main-svg")
            yield page
        assert not troubles

    return open_page
