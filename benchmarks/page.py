"""Times a sweep's page in Chromium, from a click to the next frame, with 200 runs beside 10.

python benchmarks/page.py [--runs N...]
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from playwright.sync_api import sync_playwright

from runlore.cli import main as runlore

STEPS = np.arange(1, 2001)
CLICKS = {
    "pin a run": "#runs tbody tr:nth-child(5) .pin",
    "hide a run": "#runs tbody tr:nth-child(3) input",
    "a finding": "#runs tbody .zoom",
    "log scale": "#log",
    "sort": "#runs thead th:nth-child(2)",
    "explain a run": "#runs tbody tr:nth-child(7) td",
}
TIMED_CLICK = """selector => new Promise((done) => {
    const start = performance.now();
    document.querySelector(selector).click();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
})"""


def write_run(folder: Path, seed: int) -> None:
    """Every tenth blows up."""
    rng = np.random.default_rng(seed)
    rate, level = 10 ** rng.uniform(-5, -3), rng.uniform(1, 1.5) * (0.8 + 1.7 / (1 + STEPS / 100) ** 0.7)
    level[1500:] *= 1 if seed % 10 else 6
    history = []
    for step, loss in zip(STEPS.tolist(), level.tolist(), strict=True):
        row = {"step": step, "epoch": step / 2000, "learning_rate": rate * (1 - step / 2000)}
        history.append(row | {"loss": loss * rng.normal(1, 0.03), "grad_norm": rng.lognormal(0, 0.2)})
        history += [{"step": step, "eval_loss": 1.03 * loss}] * (not step % 100)
    folder.mkdir(parents=True)
    state = {"log_history": history, "max_steps": 2000, "global_step": 2000}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, nargs="+", default=[10, 200])
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program)
        for count in parser.parse_args().runs:
            runs, html = Path(folder, str(count)), Path(folder, f"{count}.html")
            for seed in range(count):
                write_run(runs / f"run-{seed}", seed)
            start = time.monotonic()
            runlore(["report", str(runs), "-o", str(html)], standalone_mode=False)
            written = time.monotonic()
            # Tall enough that the table and the charts are all in view.
            page = browser.new_page(viewport={"width": 1280, "height": 1800})
            page.goto(html.as_uri())
            page.wait_for_selector("#chart-0 .main-svg")
            print(
                f"{count} runs: {html.stat().st_size / 1e6:.1f} MB, written in {written - start:.1f} s, "
                f"opened in {time.monotonic() - written:.1f} s"
            )
            for name, selector in CLICKS.items():
                times = []
                for _ in range(6):
                    page.keyboard.press("Escape")
                    page.evaluate("scrollTo(0, 0)")
                    page.wait_for_timeout(500)
                    times.append(page.evaluate(TIMED_CLICK, selector))
                print(f"  {name}: median {median(times):.0f} ms, longest {max(times):.0f} ms")
            page.close()


if __name__ == "__main__":
    main()
