"""Runs one case under a guard, and keeps its log and what the guard said."""

import contextlib
import io
import json
import math
import statistics
import tempfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import runlore
from runlore.guard import Guard

from lab import world
from lab.benches import Bench
from lab.cases import Case

# Each seed has a logging interval of its own, so that both kinds of log are tried.
LOGGING_STEPS = (5, 1)


@dataclass(frozen=True)
class Trial:
    log: Path
    # The step at which the guard first gave each warning.
    live: dict[str, int]
    held_out: float

    @cached_property
    def afterwards(self) -> set[str]:
        return {finding.rule for finding in runlore.explain(self.log).faults}


def held_out_loss(trainer: Any) -> float:
    """For a policy, how far its mean praise on new prompts is from the most.

    That goes for DPO too, whose own loss gets better while its text falls apart.
    """
    if trainer.eval_dataset:
        return trainer.evaluate()["eval_loss"]
    words, policy = world.tokenizer(), getattr(trainer.model, "policy", trainer.model).eval()
    if not all(weight.isfinite().all() for weight in policy.parameters()):
        return math.nan
    prompts = words([row["prompt"] for row in world.prompts(4096, 1000)], return_tensors="pt")
    torch.manual_seed(0)
    texts = policy.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=14)[
        :, prompts["input_ids"].shape[1] :
    ]
    return world.MOST_PRAISE - statistics.fmean(
        world.praise(words.batch_decode(texts, skip_special_tokens=True))
    )


def run(
    name: str, case: Case, seed: int, folder: Path, changes: dict | None = None, guard: str = "warn"
) -> Trial:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()) as said:
        arguments = {"logging_steps": LOGGING_STEPS[seed % 2], **(changes or {})}
        trainer = case.build(Bench(Path(scratch), folder, seed, arguments, lambda: [Guard(guard)]))
        trainer.train()
        state, held_out = asdict(trainer.state), held_out_loss(trainer)
    if "guard failed" in said.getvalue():
        raise RuntimeError(said.getvalue())
    # The log is judged alone, without what the guard wrote into it.
    actions = state["stateful_callbacks"].pop("runlore.Guard", {}).get("actions", [])
    log = folder / f"{name}-{seed}.json"
    log.write_text(json.dumps(state, indent=2, sort_keys=True))
    return Trial(log, {action["rule"] or "(no rule)": action["step"] for action in actions}, held_out)
