"""The preflight on planted mistakes and on correct set-ups, and what it costs beside a training step.

python benchmarks/preflight_lab.py [--pretrained]
"""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import transformers

from runlore.guard import preflight

from lab import setups


def alarms(trainer: Any) -> list[str]:
    return [finding.rule for finding in preflight(trainer) if finding.reaches("warning")]


def cost(trainer: Any) -> tuple[list[str], float, float]:
    """The alarms, the preflight's seconds, and a training step's."""
    start = time.perf_counter()
    found, seconds = alarms(trainer), time.perf_counter() - start
    return found, seconds, trainer.train().metrics["train_runtime"] / trainer.state.global_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pretrained", action="store_true", help="also download and check three real models")
    correct = setups.CORRECT | (setups.PRETRAINED if parser.parse_args().pretrained else {})
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stderr(io.StringIO()),
        redirect_stdout(io.StringIO()),
    ):
        kitchen = setups.Kitchen(Path(folder))
        found = {name: alarms(make(kitchen)) for name, (_, make) in setups.MISTAKES.items()}
        costs = {name: cost(make(kitchen)) for name, make in correct.items()}
    missed = [
        name for name, (rules, _) in setups.MISTAKES.items() if not {*rules.split("|")} & {*found[name]}
    ]
    print(f"Mistakes named: {len(found) - len(missed)} of {len(found)}", *missed, sep="\n  missed: ")
    print("\n| Correct set-up | Alarms | Preflight, s | A step, s |\n|---|---|---|---|")
    for name, (rules, seconds, step) in costs.items():
        print(f"| {name} | {', '.join(rules) or 'None'} | {seconds:.2f} | {step:.2f} |")


if __name__ == "__main__":
    main()
