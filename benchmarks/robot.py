"""A world-action model on LeRobot data: success through `Policy.act`, and memory as the data grows.

    python benchmarks/robot.py FOLDER [--memory]

It records 500 episodes of `lab.beacons`, and trains on them with no setting but the data.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from runlore.train.world_action import Policy
from runlore.train.world_action.simulation import unseen_seeds

from lab import beacons

EPISODES, TRIES = 500, 200


def trained(folder: Path, episodes: int, *settings: str) -> tuple[Path, float, float]:
    """The output folder, the minutes, and the peak memory in MiB."""
    data, output = folder / f"data-{episodes}", folder / f"model-{episodes}{'-short' * bool(settings)}"
    if not data.exists():
        beacons.recorded(data, episodes)
    command = [
        "-m",
        "runlore",
        "train",
        "world-action",
        "--data",
        data,
        "--output-dir",
        output,
        "--overwrite",
    ]
    start, job = (
        time.perf_counter(),
        subprocess.Popen([sys.executable, *command, *settings], stdout=sys.stderr),
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit("training failed")
    return output, (time.perf_counter() - start) / 60, usage.ru_maxrss / 1024


def ends_at(policy: Policy, *, is_swapped: bool) -> tuple[float, float]:
    """The shares of new starts that end at the first beacon, and at the other."""
    world, first, other = beacons.Beacons(is_swapped=is_swapped), 0, 0
    for seed in unseen_seeds(TRIES):
        policy.reset()
        seen = world.reset(seed=seed)[0]
        for _ in range(beacons.STEPS):
            seen = world.step(policy.act(seen))[0]
        first, other = first + world.at[world.wanted], other + world.at[1 - world.wanted]
    return first / TRIES, other / TRIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--memory", action="store_true", help="train briefly on these and on ten times as many"
    )
    asked = parser.parse_args()
    if asked.memory:
        few, many = (
            trained(asked.folder, n, "--set", "recipe.max_steps=20")[2] for n in (EPISODES, 10 * EPISODES)
        )
        print(f"Peak memory: {few:,.0f} MiB, and with tenfold episodes {many:,.0f} ({many / few:.2f} times)")
        return
    output, minutes, _ = trained(asked.folder, EPISODES)
    print(f"Trained in {minutes:.1f} minutes.")
    for name, is_swapped in (("As recorded", False), ("With the instruction swapped", True)):
        first, other = ends_at(Policy.from_pretrained(output), is_swapped=is_swapped)
        print(f"{name}: {first:.1%} end at the first beacon, and {other:.1%} at the other.")


if __name__ == "__main__":
    main()
