"""Tiny runs of Lightning, Keras and Stable-Baselines3 themselves, read from their output and their files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import runlore

SCRIPT = Path(__file__).parents[2] / "scripts" / "make_engine_logs.py"
LOGS = {
    "lightning": ["console.log", "lightning_logs/version_0/metrics.csv"],
    "keras": ["console.log", "training.csv", "history.json", "frame.json"],
    "stable-baselines3": ["console.log", "progress.csv", "progress.json", "events.*"],
}


@pytest.mark.parametrize("engine", LOGS)
def test_every_log_has_what_the_engine_held_in_memory(engine, tmp_path):
    subprocess.run([sys.executable, SCRIPT, tmp_path, engine], check=True)
    folder = tmp_path / engine
    truth = json.loads((folder / ".truth.json").read_text())
    steps = truth.pop("steps", None)
    for path in [folder, *(next(folder.glob(pattern)) for pattern in LOGS[engine])]:
        report = runlore.explain(path)
        assert (report.run.source.engine, report.outcome) == (engine, "healthy"), path
        for role, values in truth.items():
            # The console shows three digits.
            assert report.run.signal(role).values.tolist() == pytest.approx(values, rel=5e-3), (path, role)
        assert not steps or report.run["reward"].steps.tolist() == steps
