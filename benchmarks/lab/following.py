"""Follows the advice: trains a faulty case again with what `--fix` changes, beside the clean run."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import runlore
from runlore.train.settings.like import layer_like

from lab import trials
from lab.cases import CONTROLS, Case
from lab.trials import Trial

# Faults planted in `runlore train pretrain --preset tiny`, whose own learning rate is 2e-3.
PRESET_RATES = {"preset-rate-250-times": 0.5, "preset-rate-a-1000th": 2e-6}


@dataclass(frozen=True)
class Followed:
    """The held-out losses of a fault, of its fix and of the clean run."""

    name: str
    seed: int
    changes: dict
    faulty: float
    fixed: float
    clean: float

    @property
    def is_close(self) -> bool:
        return self.fixed <= 1.1 * self.clean

    @property
    def is_worse(self) -> bool:
        return math.isfinite(self.faulty) and not self.fixed <= self.faulty


def what_fix_changes(log: Path) -> tuple[dict, str | None]:
    report = runlore.explain(log)
    fields = {*report.recipe, *(name for finding in report.findings for name in finding.changes)}
    repeated, fixed = (layer_like(report, fields, lambda _: None, fix=fix) for fix in (False, True))
    changes = {
        name: value for name, value in fixed["recipe"].items() if repeated["recipe"].get(name) != value
    }
    return changes, fixed.get("guard", {}).get("mode")


def follow(name: str, case: Case, trial: Trial, seed: int, folder: Path) -> Followed | None:
    """None where the advice changes no setting."""
    changes, guard = what_fix_changes(trial.log)
    if not (changes or guard):
        return None
    fixed = trials.run(f"{name}.fixed", case, seed, folder, changes, guard or "warn")
    healthy = Case(case.clean) if case.clean else CONTROLS.get(name.partition("-")[0], CONTROLS["cosine"])
    shown = changes | ({"guard": guard} if guard else {})
    return Followed(name, seed, shown, trial.held_out, fixed.held_out, _clean(healthy, seed, folder))


@cache
def _clean(case: Case, seed: int, folder: Path) -> float:
    return trials.run("without.fault", case, seed, folder).held_out


def follow_preset(name: str, seed: int, folder: Path) -> Followed:
    """The same through the command line."""
    faulty = folder / f"{name}.{seed}"
    before = _preset(faulty, seed, "--set", f"recipe.learning_rate={PRESET_RATES[name]:f}")
    after = _preset(folder / f"{name}.{seed}.fixed", seed, "--like", str(faulty), "--fix")
    return Followed(
        name, seed, what_fix_changes(faulty)[0], before, after, _preset(folder / f"preset.{seed}", seed)
    )


@cache
def _preset(output: Path, seed: int, *flags: str) -> float:
    command = [
        "train",
        "pretrain",
        "--preset",
        "tiny",
        "--output-dir",
        output,
        "--set",
        f"recipe.seed={seed}",
    ]
    subprocess.run([sys.executable, "-m", "runlore", *command, *flags], check=True, capture_output=True)
    return float(json.loads((output / "heldout.json").read_text())["after"])
