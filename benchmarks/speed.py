"""CPU time and peak memory of `runlore LOG`, beside baselines measured in the same run.

    python benchmarks/speed.py [LOG ...]

With no argument it uses the bundled example, and healthy logs of 100,000 and 1,000,000 records that it
writes itself. Each figure is the least of several runs of a fresh process. Needs a Unix.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import runlore

EXAMPLE = Path(__file__).parents[1] / "src" / "runlore" / "examples" / "healthy" / "trainer_state.json"
LARGE = 1_000_000
WRITE = """
import json, sys, numpy as np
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
with open(sys.argv[2], "w") as file:
    json.dump({"global_step": total, "log_history": rows, "max_steps": total}, file, indent=2)
"""


def measure(arguments: list[str], repeats: int) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    costs = []
    for _ in range(repeats):
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {json.dumps(arguments)}")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        costs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit))
    return min(cpu for cpu, _ in costs), min(memory for _, memory in costs)


def compare(log: Path) -> None:
    large = log.stat().st_size > LARGE
    name, code = (
        ("json.load", "import json, sys; json.load(open(sys.argv[1]))") if large else ("import numpy",) * 2
    )
    cpu, memory = measure(["-m", "runlore", str(log)], 3 if large else 15)
    base_cpu, base_memory = measure(["-c", code, str(log)], 3 if large else 15)
    print(
        f"| {log.name} | {cpu:.2f} s, {memory:.0f} MiB | `{name}`: {base_cpu:.2f} s, {base_memory:.0f} MiB "
        f"| {cpu / base_cpu:.2f} | {memory / base_memory:.2f} |"
    )


def main() -> None:
    # As pip does on install; a checkout may have no bytecode yet.
    compileall.compile_dir(Path(runlore.__file__).parent, quiet=1)
    print("| Log | runlore | Baseline | CPU ratio | Memory ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(name) for name in sys.argv[1:]] or [EXAMPLE]
        for records in () if sys.argv[1:] else (100_000, 1_000_000):
            logs.append(Path(folder, f"{records}-records.json"))
            # In a process of its own: a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, "-c", WRITE, str(records), logs[-1]], check=True)
        for log in logs:
            compare(log)


if __name__ == "__main__":
    main()
