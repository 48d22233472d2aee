"""Replays logs row by row through the guard's referee, and counts the runs on which it warns or acts.

python benchmarks/replay.py LOG ...
"""

import json
import sys
from pathlib import Path

from runlore.live.history import as_row, evaluates, trains
from runlore.live.monitor import Monitor
from runlore.live.referee import Mode, Referee
from runlore.readers.trainer_state import state_from
from runlore.run import Intervention


def replay(state: dict, mode: Mode) -> list[Intervention]:
    """What a guard would have said and done, with a snapshot at hand from before any fault."""
    referee = Referee(mode, Monitor(state_from(state)))
    for logged in state["log_history"]:
        row = as_row(logged)
        if "train_loss" in row:
            continue
        if trains(row):
            if referee.after_step(row, snapshots=[0]).stop:
                break
        elif evaluates(row):
            referee.monitor.add_evaluation(row)
    return referee.interventions


if __name__ == "__main__":
    print("| Mode | Runs | Warned | Acted on |\n|---|---|---|---|")
    for mode in ("stop", "recover"):
        said = {path: replay(json.loads(Path(path).read_bytes()), mode) for path in sys.argv[1:]}
        for path, items in said.items():
            for item in items:
                print(f"{path}: {item.action} at {item.step}, {item.rule}: {item.text}", file=sys.stderr)
        warned = sum(any(item.action == "warning" for item in items) for items in said.values())
        acted = sum(any(item.action != "warning" for item in items) for items in said.values())
        print(f"| `{mode}` | {len(said)} | {warned} | {acted} |")
