"""Scores compare's suggestion and its gate on generated runs whose truth is known.

python benchmarks/sweeps.py [--sweeps N] [--pairs N] [--seed N]

With `--real FOLDER` it trains sweeps of the tiny pre-training preset instead, and then what they suggest.
"""

import argparse
import math
import subprocess
import sys
from pathlib import Path

import numpy as np

import runlore
from runlore.compare import against, compare
from runlore.config import Config
from runlore.readers.many import Found, load_many

STEPS = np.arange(5, 401, 5)
# The share by which the last loss is higher, by the logarithm of the rate over the best one.
BOWLS = {
    "parabola": lambda x: 0.06 * x**2,
    "steeper above": lambda x: (0.04 if x < 0 else 0.1) * x**2,
    "flattening out": lambda x: 0.5 * (1 - math.exp(-0.14 * x**2)),
}


def generated(name: str, rng, rate: float, seed: int, excess: float, seed_noise: float, **shape) -> Found:
    """A run whose loss ends higher by `excess`, and by its seed's luck."""
    luck = (1 + excess) * (1 + seed_noise * rng.standard_normal())
    level = (0.8 + 1.7 / (1 + STEPS / 20) ** 0.7) * luck ** np.minimum(STEPS / 100, 1)
    level = np.where(shape.get("blows_up", False) & (STEPS > 120), 9.0, level)
    history = []
    for step, loss in zip(STEPS.tolist(), level.tolist(), strict=True):
        noisy = loss * (1 + shape.get("row_noise", 0.02) * rng.standard_normal())
        history.append({"step": step, "loss": noisy, "learning_rate": rate * (1 - step / 400)})
        if shape.get("evaluates") and not step % 40:
            history.append({"step": step, "eval_loss": 1.03 * loss * (1 + 0.003 * rng.standard_normal())})
    state = {"log_history": history, "max_steps": 400, "global_step": 400}
    return Found(name, runlore.load(state), seed=seed)


def sweep(rng, bowl: str, is_outside: bool) -> tuple[float, list[Found]]:
    """Five to seven rates, two to 3.2 times apart, with one to three seeds. Eight times the best blows up."""
    rates = 10 ** rng.uniform(-5.5, -4) * rng.choice([2, 2.5, 10**0.5]) ** np.arange(rng.integers(5, 8))
    best = math.exp(rng.uniform(*np.log(rates[[0, -1]])))
    if is_outside:
        best = rates[-1] * rng.uniform(1.1, 4) if rng.random() < 0.5 else rates[0] / rng.uniform(1.1, 2)
    seeds, noise, evaluates = rng.integers(1, 4), rng.uniform(0.003, 0.015), rng.random() < 0.5
    return best, [
        generated(
            f"{place}-{seed}", rng, rate, seed, BOWLS[bowl](math.log(rate / best)), noise,
            blows_up=rate > 8 * best, evaluates=evaluates,
        )
        for place, rate in enumerate(rates.tolist())
        for seed in range(seeds)
    ]  # fmt: skip


def suggestions(rng, count: int, is_outside: bool) -> dict[str, list[bool]]:
    """By bowl: whether each suggestion was within a factor of 1.5, or else reported the edge."""
    right = {bowl: [] for bowl in BOWLS}
    for number in range(count):
        best, found = sweep(rng, bowl := list(BOWLS)[number % len(BOWLS)], is_outside)
        advice = compare(found, Config()).suggestion
        is_right = advice and (advice.at_edge if is_outside else 1 / 1.5 <= advice.value / best <= 1.5)
        right[bowl].append(bool(is_right))
    return right


def regressions(rng, count: int, excess: float, seed_noise: float) -> int:
    found = 0
    for number in range(count):
        shape = {"row_noise": rng.uniform(0.01, 0.05), "evaluates": number % 2}
        old, new = (
            generated(str(seed), rng, 1e-4, seed, seed * excess, seed_noise, **shape) for seed in (0, 1)
        )
        found += bool(against([old], [new], None, Config()).regression.reasons)
    return found


def trained(folder: Path, rate: float) -> str:
    if not (out := folder / f"lr{rate:g}").exists():
        command = [
            "train",
            "pretrain",
            "--preset=tiny",
            f"--set=recipe.learning_rate={rate}",
            "--output-dir",
            out,
        ]
        subprocess.run([sys.executable, "-m", "runlore", *command], capture_output=True, check=True)
    return str(out)


def follow_suggestion(folder: Path, rates: tuple[float, ...]) -> None:
    paths = [trained(folder, rate) for rate in rates]
    advice = compare(load_many(paths), Config()).suggestion
    print(advice)
    if advice:
        for entry in compare(load_many([*paths, trained(folder, advice.value)]), Config()).ranked:
            print(f"  {entry.label}: {entry.value:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", type=Path, metavar="FOLDER")
    asked = parser.parse_args()
    if asked.real:
        for rates in ((1e-4, 3e-4, 1e-3), (1e-4, 1e-3, 1e-2, 1e-1), (5e-3, 1e-2, 1e-1), (3e-4, 1e-3, 5e-3)):
            follow_suggestion(asked.real, rates)
        return
    rng = np.random.default_rng(asked.seed)
    for title, is_outside in (
        ("Within a factor of 1.5", False),
        ("Edge reported, with the best outside", True),
    ):
        right = suggestions(rng, asked.sweeps, is_outside)
        parts = ", ".join(f"{bowl} {sum(own)} of {len(own)}" for bowl, own in right.items())
        print(f"{title}: {sum(map(sum, right.values()))} of {asked.sweeps} ({parts})")
    for seed_noise in (0.005, 0.01, 0.02, 0.03):
        same, worse = (regressions(rng, asked.pairs, excess, seed_noise) for excess in (0, 0.1))
        print(
            f"Seed noise {seed_noise:.1%}: of {asked.pairs} pairs, {same} regressions by seed alone, "
            f"{worse} at 10% worse"
        )


if __name__ == "__main__":
    main()
