"""Short real Trainer runs for the tests of the guard."""

from pathlib import Path

import torch

from lab import benches

STEPS = 100
# What a guard says, as against what it does.
SAID = ("warning", "culprit", "preflight")


def bench(folder, *guards, **arguments):
    short = {"max_steps": STEPS, "warmup_steps": 5, "eval_strategy": "no", "logging_steps": 500}
    return benches.Bench(folder, folder, 0, short | arguments, lambda: list(guards))


def saving(every=20, **more):
    return {"save_strategy": "steps", "save_steps": every, **more}


def trained(trainer):
    trainer.train()
    return trainer


def weights(trainer):
    return torch.cat([tensor.detach().flatten() for tensor in trainer.model.parameters()])


def held_out_loss(trainer):
    return trainer.evaluate()["eval_loss"]


def actions(trainer):
    record = trainer.state.stateful_callbacks.get("runlore.Guard", {"actions": []})
    return [(item["action"], item["step"]) for item in record["actions"] if item["action"] not in SAID]


def blow_up(trainer, *steps):
    for step in steps:
        benches.with_jolt(trainer, range(step, step + 1), 3.0)
    return trainer


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())
