"""Runs one case under a guard that only warns, and keeps its log and what the guard said."""

import contextlib
import io
import json
import tempfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import runlore
from runlore.guard import Guard

from lab.benches import Bench
from lab.cases import Case

# Each seed has a logging interval of its own, so that both kinds of log are tried.
LOGGING_STEPS = (5, 1)


@dataclass(frozen=True)
class Trial:
    log: Path
    # The step at which the guard first gave each warning.
    live: dict[str, int]

    @cached_property
    def afterwards(self) -> set[str]:
        return {finding.rule for finding in runlore.explain(self.log).faults}


def run(name: str, case: Case, seed: int, folder: Path) -> Trial:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()) as said:
        logging = {"logging_steps": LOGGING_STEPS[seed % 2]}
        trainer = case.build(Bench(Path(scratch), folder, seed, logging, lambda: [Guard("warn")]))
        trainer.train()
    if "guard failed" in said.getvalue():
        raise RuntimeError(said.getvalue())
    state = asdict(trainer.state)
    # The log is judged alone, without what the guard wrote into it.
    actions = state["stateful_callbacks"].pop("runlore.Guard", {}).get("actions", [])
    log = folder / f"{name}-{seed}.json"
    log.write_text(json.dumps(state, indent=2, sort_keys=True))
    return Trial(log, {action["rule"] or "(no rule)": action["step"] for action in actions})
