"""The scorer's targets on real logs, where they are at hand."""

import subprocess
import sys
from pathlib import Path

import pytest

SCORER = Path(__file__).parents[2] / "shared" / "tools" / "score.py"


@pytest.mark.skipif(not SCORER.exists(), reason="the corpus of real logs is not beside the checkout")
@pytest.mark.parametrize(
    "section",
    [
        "reference",
        "recipe",
        "faults",
        "fresh",
        "excerpts",
        "invariance",
        "pastes",
        "engines",
        "formats",
        "forecast",
    ],
)
def test_targets_are_met(section):
    result = subprocess.run([sys.executable, SCORER, section, "--misses"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
