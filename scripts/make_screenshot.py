"""Draw the README's picture from the bundled log that overfits."""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from runlore.cli import main

ROOT = Path(__file__).resolve().parents[1]

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    html = Path(folder, "page.html")
    main(["report", str(ROOT / "src/runlore/examples/overfit"), "-o", str(html)], standalone_mode=False)
    browser = playwright.chromium.launch(
        executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium")
    )
    page = browser.new_page(viewport={"width": 1100, "height": 1100})
    page.goto(html.as_uri())
    last = page.wait_for_selector("#chart-2:has(.main-svg)").bounding_box()
    page.screenshot(
        path=ROOT / "docs/page.png",
        full_page=True,
        clip={"x": 0, "y": 0, "width": 1100, "height": last["y"] + last["height"] + 20},
    )
