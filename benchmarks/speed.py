"""CPU time and peak memory of runlore, beside baselines and peers measured in the same run. Needs a Unix.

    python benchmarks/speed.py [--peers BIN] [--long LOG] [--fleet FOLDER]

It writes 1,000,000 records as a state, as console text, as JSON lines and as CSV. With `--fleet`, it also
scans 2,000 and 20,000 runs: links to the trainer states under that folder, used again and again.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import runlore

import peers

EXAMPLE = Path(runlore.__file__).parent / "examples" / "healthy" / "trainer_state.json"
RUNLORE = [sys.executable, "-m", "runlore"]
MOST_SECONDS = 60
WRITE = """
import json, sys, numpy as np
from pathlib import Path
total, random = int(sys.argv[1]), np.random.default_rng(0)
steps = np.arange(1, total + 1)
columns = {
    "epoch": steps / total,
    "grad_norm": random.lognormal(0, 0.1, total),
    "learning_rate": 2e-4 * np.where(steps < 500, steps / 500, (total - steps) / (total - 500)),
    "loss": ((2 + 9 / np.sqrt(1 + steps / 50)) * random.normal(1, 0.03, total)).round(4),
    "step": steps,
}
rows = [dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))]
folder = Path(sys.argv[2])
with open(folder / "long.json", "w") as file:
    json.dump({"global_step": total, "log_history": rows, "max_steps": total}, file, indent=2)
(folder / "long.jsonl").write_text("".join(json.dumps(row) + "\\n" for row in rows))
lines = [rows[0], *(map(repr, row.values()) for row in rows)]
(folder / "long.csv").write_text("".join(",".join(line) + "\\n" for line in lines))
(folder / "dicts.log").write_text("".join(f"{row}\\n" for row in rows))
line = "12:00:00 INFO step {step} | loss {loss:.4f} | lr {learning_rate:.3e} | grad_norm {grad_norm:.3f}\\n"
(folder / "prints.log").write_text("".join(line.format(**row) for row in rows))
"""
# For each long log of lines, a plain loop that parses it and keeps nothing.
LOOPS = {
    "dicts.log": r"""pair = re.compile(r"'(\w+)': ([^,}]+)")
for line in file: {key: float(value) for key, value in pair.findall(line)}""",
    "prints.log": r"""pair = re.compile(r"([a-z_]+) ([-\d.e]+)")
for line in file: {key: float(value) for key, value in pair.findall(line)}""",
    "long.jsonl": "for line in file: json.loads(line)",
    "long.csv": "for row in csv.DictReader(file): {key: float(value) for key, value in row.items()}",
}


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    # Of the largest single process.
    mebibytes: float
    finished: bool


def measure(command: list, limit: float = 3600) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(
        command,
        cwd=tempfile.gettempdir(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    (timer := threading.Timer(limit, process.kill)).start()
    _, status, usage = os.wait4(process.pid, 0)
    timer.cancel()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and command[: len(RUNLORE)] == RUNLORE:
        sys.exit(f"failed: {command}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Cost(
        usage.ru_utime + usage.ru_stime,
        time.perf_counter() - start,
        usage.ru_maxrss / unit,
        process.returncode >= 0,
    )


def one_log(log: Path, baseline: tuple[str, str], repeats: int, peer_folder: Path | None) -> None:
    """Each figure is the least of several fresh processes, which take turns."""
    commands = {f"`{baseline[0]}`": [sys.executable, "-c", baseline[1], log], "runlore": [*RUNLORE, log]}
    commands |= {name: peers.command(name, peer_folder, log) for name in peers.NAMES if peer_folder}
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * repeats:
        # One run is enough of a tool that takes this long.
        if not any(cost.wall > MOST_SECONDS / 6 for cost in costs[name]):
            costs[name].append(measure(command, MOST_SECONDS))
    least = {name: (min(c.cpu for c in own), min(c.mebibytes for c in own)) for name, own in costs.items()}
    base_cpu, base_memory = next(iter(least.values()))
    print(
        f"\n| {log.name}, {log.stat().st_size / 1e6:.2f} MB | CPU s | Ratio | Peak MiB | Ratio "
        "|\n|---|---|---|---|---|"
    )
    for name, (cpu, memory) in least.items():
        over = "" if costs[name][0].finished else "over "
        print(
            f"| {name} | {over}{cpu:.2f} | {over}{cpu / base_cpu:.2f} | {memory:.0f} | "
            f"{memory / base_memory:.2f} |",
            flush=True,
        )


def fleet(states: list[Path], scratch: Path) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as two_at_once:
        list(two_at_once.map(measure, [[*RUNLORE, state, "--format", "json"] for state in states]))
    each = (time.perf_counter() - start) / len(states)
    print(f"\nOne process for each run, two at a time, on {len(states)} runs: {1000 * each:.0f} ms a run.\n")
    print(
        "| Runs | Wall s | Times faster | CPU ms a run | Peak MiB | Rescan, wall s | Table, bytes a run |\n"
        + "|---" * 7
        + "|"
    )
    for runs in (2000, 20_000):
        root, table = scratch / f"fleet-{runs}", scratch / f"{runs}.parquet"
        for number, state in enumerate(islice(cycle(states), runs)):
            (folder := root / f"{number // 100}" / f"{number}").mkdir(parents=True)
            (folder / state.name).symlink_to(state.resolve())
        first, again = (measure([*RUNLORE, "scan", root, "-o", table, "--workers", "2"]) for _ in range(2))
        print(
            f"| {runs:,} | {first.wall:.1f} | {each * runs / first.wall:.0f} | {1000 * first.cpu / runs:.1f} "
            f"| {first.mebibytes:.0f} | {again.wall:.1f} | {table.stat().st_size / runs:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--peers",
        type=lambda text: Path(text).resolve(),
        help="the bin folder of an environment that has the peers",
    )
    parser.add_argument("--long", type=Path, help="a long trainer state")
    parser.add_argument("--fleet", type=Path, help="a folder with real trainer states under it")
    asked = parser.parse_args()
    # As pip does on install; a checkout may have no bytecode yet.
    compileall.compile_dir(Path(runlore.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        one_log(EXAMPLE, ("import numpy", "import numpy"), 15, asked.peers)
        # In a process of its own: a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", WRITE, "1000000", scratch], check=True)
        loading = ("json.load", "import json, sys; json.load(open(sys.argv[1]))")
        one_log((asked.long or Path(scratch, "long.json")).resolve(), loading, 3, asked.peers)
        for name, loop in LOOPS.items():
            code = f"import csv, json, re, sys\nfile = open(sys.argv[1])\n{loop}"
            one_log(Path(scratch, name), ("a plain loop", code), 3, None)
        if asked.fleet:
            fleet(sorted(asked.fleet.resolve().rglob("trainer_state.json")), Path(scratch))


if __name__ == "__main__":
    main()
