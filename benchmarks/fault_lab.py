"""Plants faults in real, tiny training runs, and counts who names them.

    python benchmarks/fault_lab.py [CASE ...] [--seeds 0 1] [--peers BIN] [--logs FOLDER] [--follow]

Each case runs once for each seed under `Guard("warn")`, and its log is then judged alone. A peer gets
credit for any alarm on a faulty run, and its delay is that of the shortest part of the log that it alarms on.
With --follow, each fault is trained again with what `--fix` changes, and set against the clean run.
"""

import argparse
import json
import os
import statistics
import tempfile
from bisect import bisect_left
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"

import torch
import transformers

import peers
from lab import following, trials
from lab.cases import CONTROLS, FAULTS, Case
from lab.trials import Trial

Results = list[tuple[Case, Trial]]


def delay(case: Case, trial: Trial) -> int | None:
    steps = [step for rule, step in trial.live.items() if rule in case.rules and step >= case.onset]
    return min(steps) - case.onset if steps else None


def peer_delay(peer: str, folder: Path, case: Case, trial: Trial) -> int | None:
    """By bisection. None if it never alarms, or alarms before there is a fault."""
    state, part = json.loads(trial.log.read_text()), trial.log.with_name("part.json")

    def alarms_by(step: int) -> bool:
        rows = [row for row in state["log_history"] if row["step"] <= step]
        part.write_text(json.dumps(state | {"log_history": rows, "global_step": step}))
        return bool(rows) and peers.alarms(peer, folder, part)

    if not alarms_by(state["global_step"]) or alarms_by(case.onset - 1):
        return None
    return bisect_left(range(case.onset, state["global_step"]), True, key=alarms_by)


def print_row(tool: str, named: int, alarmed: int, delays: list[int | None] | None) -> None:
    caught = [steps for steps in delays or [] if steps is not None]
    soon = f"{sum(steps <= 5 for steps in caught)}" if delays else ""
    spread = f"{statistics.median(caught):g}, {max(caught)}" if caught else ""
    print(f"| {tool} | {named} | {alarmed} | {soon} | {spread} |", flush=True)


def print_summary(faults: Results, controls: Results, peer_folder: Path | None) -> None:
    abrupt = [(case, trial) for case, trial in faults if case.abrupt]
    print(
        f"\n| Tool | Faults named, of {len(faults)} | Controls alarmed, of {len(controls)} "
        f"| Abrupt faults caught within 5 steps, of {len(abrupt)} | Their delay: median, most |\n"
        "|---|---|---|---|---|"
    )
    print_row(
        "runlore, live",
        sum(delay(*result) is not None for result in faults),
        sum(bool(trial.live) for _, trial in controls),
        [delay(*result) for result in abrupt],
    )
    print_row(
        "runlore, afterwards",
        sum(not trial.afterwards.isdisjoint(case.rules) for case, trial in faults),
        sum(bool(trial.afterwards) for _, trial in controls),
        None,
    )
    for peer in peers.NAMES if peer_folder else ():
        named, alarmed = (
            sum(peers.alarms(peer, peer_folder, trial.log) for _, trial in side)
            for side in (faults, controls)
        )
        print_row(peer, named, alarmed, [peer_delay(peer, peer_folder, *result) for result in abrupt])


def print_followed(followed: list[following.Followed]) -> None:
    print("\n| Case | Seed | Changes | Faulty | Fixed | Clean | Within 10% |\n|---|---|---|---|---|---|---|")
    for one in followed:
        changes = ", ".join(f"{name}={value}" for name, value in one.changes.items())
        losses = " | ".join(f"{loss:.3f}" for loss in (one.faulty, one.fixed, one.clean))
        print(f"| {one.name} | {one.seed} | {changes} | {losses} | {'yes' if one.is_close else 'NO'} |")
    close, worse = sum(one.is_close for one in followed), sum(one.is_worse for one in followed)
    print(f"\n{close} of {len(followed)} come within 10% of the clean run; {worse} are made worse.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--peers", type=Path, help="the bin folder of an environment that has the peers")
    parser.add_argument("--logs", type=Path, help="keep the logs in this folder")
    parser.add_argument("--follow", action="store_true", help="follow the advice, and train again")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results: Results = []
    followed: list[following.Followed | None] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = asked.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        print("| Case | Seed | Right | Live, with the step | Afterwards |\n|---|---|---|---|---|")
        for name in asked.cases or FAULTS | CONTROLS:
            for seed in asked.seeds:
                case = (FAULTS | CONTROLS)[name]
                results.append((case, trial := trials.run(name, case, seed, folder)))
                later = trial.afterwards
                named = delay(case, trial) is not None and not later.isdisjoint(case.rules)
                right = named if case.rules else not (trial.live or later)
                live = ", ".join(f"{rule} {step}" for rule, step in trial.live.items())
                cells = (
                    name,
                    str(seed),
                    "yes" if right else "expected miss" if case.expected_miss else "NO",
                    live,
                    ", ".join(sorted(later)),
                )
                print(f"| {' | '.join(cells)} |", flush=True)
                if asked.follow and case.rules:
                    followed.append(following.follow(name, case, trial, seed, folder))
        print_summary([r for r in results if r[0].rules], [r for r in results if not r[0].rules], asked.peers)
        for name in following.PRESET_RATES if asked.follow and not asked.cases else ():
            followed += [following.follow_preset(name, seed, folder) for seed in asked.seeds]
        if asked.follow:
            print_followed(list(filter(None, followed)))


if __name__ == "__main__":
    main()
