"""One training run of any kind, from a request to its saved model, state and held-out score."""

import json
import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import PartialState
from transformers import TrainerCallback, set_seed

from runlore.errors import RunloreError
from runlore.files import write_text
from runlore.guard import Guard, preflight
from runlore.readers.folders import checkpoints_in
from runlore.report import Finding, strict_json
from runlore.train import output
from runlore.train.arguments import on_cpu
from runlore.train.job import Job, Launch
from runlore.train.settings import Config, Say
from runlore.train.stopping import Sealer, Stopper
from runlore.words import first_line


@dataclass(frozen=True)
class Outcome:
    step: int
    planned_steps: int
    # The signal that stopped the run, or 0.
    signal: int = 0
    held_out: dict[str, Any] | None = None
    # Whether the guard ended it. Its state is then saved, and its model is not.
    ruined: bool = False


def train(
    config: Config, folder: Path, say: Say, *, resume: bool, overwrite: bool, stop_after: int | None
) -> Outcome:
    cpu = on_cpu(config)
    world = PartialState(cpu=cpu)
    checkpoint = _checkpoint_to_resume(folder, stop_after, say) if resume else None
    set_seed(config.recipe.seed)
    # Rows and progress bars are progress, not results.
    with redirect_stdout(sys.stderr), TemporaryDirectory() as scratch:
        launch = Launch(folder, checkpoint, say, Path(scratch))
        opener = _Opener(config, launch, overwrite)
        stopper = Stopper(stop_after)
        with _as_bad_input(opener):
            job = _built(config, launch)
        _check_same_run(job, launch, world.num_processes)
        guard = None if config.guard.mode == "off" else Guard(**config.guard.model_dump())
        if not (guard or checkpoint):
            preflight(job.trainer, ignore=config.guard.ignore)
        # The guard may put off a save that the stopper asked for, and adds a file that the sealer must list.
        for callback in filter(None, (opener, stopper, guard, Sealer(job, launch))):
            job.trainer.add_callback(callback)
        with stopper.listening():
            with _as_bad_input(opener):
                job.trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            state = job.trainer.state
            if guard and guard.stopped:
                return Outcome(state.global_step, state.max_steps, ruined=True)
            if stopper.stopped_by and state.global_step < state.max_steps:
                return Outcome(state.global_step, state.max_steps, stopper.stopped_by)
            return Outcome(state.global_step, state.max_steps, held_out=_save(job, folder))


def check(config: Config, say: Say) -> list[Finding]:
    """The preflight alone, which writes nothing."""
    PartialState(cpu=on_cpu(config))
    set_seed(config.recipe.seed)
    with redirect_stdout(sys.stderr), TemporaryDirectory() as scratch:
        launch = Launch(Path(scratch, "out"), None, say, Path(scratch))
        with _as_bad_input(_Opener(config, launch, overwrite=False)):
            return preflight(_built(config, launch).trainer, ignore=config.guard.ignore)


def _built(config: Config, launch: Launch) -> Job:
    job: Job = import_module(f"runlore.train.kinds.{config.kind.replace('-', '_')}").build(config, launch)
    return job


def _checkpoint_to_resume(folder: Path, stop_after: int | None, say: Say) -> Path | None:
    for step, path in reversed(checkpoints_in(folder)):
        if not (seal := output.read_seal(path)):
            say(f"{path.name} was not saved whole, and is passed over.")
        # The Trainer would take one step more from a final checkpoint, so the last stretch is run again.
        elif not seal["final"]:
            if stop_after and stop_after <= step:
                raise RunloreError(f"--stop-after {stop_after}: the run is already at step {step}")
            say(f"Resuming from {path.name}.")
            return path
    if output.holds_progress(folder):
        raise RunloreError(f"--resume: no checkpoint in {folder} is whole; starting again takes --overwrite")
    say("There is no checkpoint to resume from, so the run starts at step 0.")
    return None


def _check_same_run(job: Job, launch: Launch, processes: int) -> None:
    if not launch.checkpoint or not (seal := output.read_seal(launch.checkpoint)):
        return
    if seal["data"] != job.data_digest:
        raise RunloreError(f"--resume: the data has changed since {launch.checkpoint.name} was saved")
    if len(seal["loss_sums"]) != processes:
        raise RunloreError(
            f"--resume: the run had {len(seal['loss_sums'])} process(es), and now has {processes}"
        )


class _Opener(TrainerCallback):
    """Touches the output folder only once a step has worked, so that a bad setting or row costs nothing."""

    def __init__(self, config: Config, launch: Launch, overwrite: bool) -> None:
        self._config, self._launch, self._overwrite = config, launch, overwrite
        self.opened = False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if not self.opened:
            self.opened = True
            if PartialState().is_main_process:
                self._open(self._launch.output)
            PartialState().wait_for_everyone()

    def _open(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self._overwrite:
            output.clear(folder)
        output.write_config(folder, self._config)
        for path in self._launch.scratch.iterdir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        # They would count against save_total_limit, and push out a whole one.
        for _, path in checkpoints_in(folder):
            if not output.read_seal(path):
                shutil.rmtree(path)


@contextmanager
def _as_bad_input(opener: _Opener) -> Iterator[None]:
    """The engines check many of their settings only as they first use them."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunloreError(
            "the device ran out of memory. Lower recipe.per_device_train_batch_size or recipe.max_length, "
            "or set trainer.activation_checkpointing=true"
        ) from None
    except (ValueError, TypeError, ImportError, NotImplementedError) as error:
        if opener.opened:
            raise
        raise RunloreError(f"training cannot start with these settings: {first_line(error)}") from error


def _save(job: Job, folder: Path) -> dict[str, Any] | None:
    trainer, staging = job.trainer, folder / output.STAGING
    trainer.save_model(str(staging), _internal_call=True)
    trainer.accelerator.wait_for_everyone()
    held_out = _held_out(job)
    if trainer.is_world_process_zero():
        if held_out:
            write_text(staging / output.HELD_OUT_FILE, json.dumps(held_out, indent=2) + "\n")
        if job.save_more:
            job.save_more(staging)
        trainer.state.save_to_json(str(staging / output.STATE_FILE))
        output.publish(folder)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    return held_out


def _held_out(job: Job) -> dict[str, Any] | None:
    state, key = job.trainer.state, f"eval_{job.metric}"
    rows = {row["step"]: row for row in state.log_history if row.get(key) is not None}
    if not rows:
        return None
    reloaded = job.trainer.args.load_best_model_at_end and state.best_model_checkpoint
    before, after = rows[min(rows)], rows[state.best_global_step if reloaded else max(rows)]
    error = None
    if job.spread:
        name, samples = job.spread
        error = math.hypot(*(row.get(f"eval_{name}") or math.nan for row in (before, after))) / math.sqrt(
            samples
        )
    summary: dict[str, Any] = strict_json(
        {
            "schema_version": 1,
            "metric": job.metric,
            "greater_is_better": job.greater_is_better,
            "before": before[key],
            "after": after[key],
            "standard_error": error if error and math.isfinite(error) else None,
            "also": {name: after[f"eval_{name}"] for name in job.also if f"eval_{name}" in after},
            "baselines": job.baselines,
        }
    )
    return summary
