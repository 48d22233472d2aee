"""Held-out loss of a tiny run after a NaN batch or a blow-up, with and without `Guard("recover")`.

python benchmarks/guard_recovery.py [--processes 2] [--seeds 0 1]
"""

import argparse
import os
from functools import partial
from pathlib import Path

from lab.processes import in_processes

FAULTS = ("none", "nan-batch", "blow-up", "bad-batches")


def trained(folder: Path, fault: str, guarded: bool, seed: int) -> dict:
    """In one process of a run. A bad batch strikes the last process alone."""
    import torch

    from runlore.guard import Guard

    from lab import benches

    processes = int(os.environ["WORLD_SIZE"])
    arguments = {
        "logging_steps": 500,
        "ddp_backend": "gloo" if processes > 1 else None,
        "eval_strategy": "no",
    }
    trainer = benches.Bench(
        folder, folder, seed, arguments, lambda: [Guard("recover")] * guarded
    ).supervised()
    is_struck = trainer.args.process_index == processes - 1
    if fault == "blow-up":
        benches.with_jolt(trainer, range(120, 122), 3.0)
    elif fault == "nan-batch" and is_struck:
        benches.with_nan(trainer, range(120, 121))
    elif fault == "bad-batches" and is_struck:
        benches.with_random_labels(trainer, range(120, 132))
    trainer.train()
    checksum = torch.cat([weights.flatten() for weights in trainer.model.parameters()]).double().sum()
    return {"loss": trainer.evaluate()["eval_loss"], "weights": repr(checksum.item())}


def launch(processes: int, runs: list[tuple[str, bool, int]]) -> list[list[dict]]:
    """For each process, the result of each run."""
    return in_processes(processes, partial(work, runs=runs))


def work(folder: Path, runs: list) -> list[dict]:
    return [trained(folder, *run) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    asked = parser.parse_args()
    runs = [(fault, guarded, seed) for fault in FAULTS for seed in asked.seeds for guarded in (False, True)]
    results = launch(asked.processes, runs)
    print("| Fault | Seed | Unguarded | Guarded | Processes agree |\n|---|---|---|---|---|")
    for place in range(0, len(runs), 2):
        (fault, _, seed), (bare, guarded) = runs[place], results[0][place : place + 2]
        agree = len({own[place + 1]["weights"] for own in results}) == 1
        print(f"| {fault} | {seed} | {bare['loss']:.3f} | {guarded['loss']:.3f} | {agree} |")


if __name__ == "__main__":
    main()
