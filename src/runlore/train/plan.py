"""Settles what a launch will do to its output folder, before any slow import."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runlore.errors import RunloreError
from runlore.readers import load
from runlore.train import output
from runlore.train.settings import Config, Request, Say, resolve, stored
from runlore.train.settings.layers import local_inputs


def plan(request: Request, folder: Path, say: Say, *, resume: bool, overwrite: bool) -> Config:
    if resume and overwrite:
        raise RunloreError("--resume and --overwrite contradict each other")
    output.check_free(folder, resume=resume, overwrite=overwrite)
    path = folder / output.CONFIG_FILE
    earlier = stored(path, request.kind) if resume and path.exists() else None
    if request.is_bare and not request.fix:
        if earlier and earlier.code():
            # Nothing that a run's folder names is ever imported unasked.
            raise RunloreError(
                f"the run uses the code {earlier.code()[0]}; if you trust it, add --config {path}"
            )
        if earlier:
            return earlier
        cause = f"{folder} holds no run to resume" if resume else "there is nothing to train"
        raise RunloreError(f"{cause}: give --preset tiny, --config FILE, or --model and --data")
    config = resolve(request, say)
    if earlier and (change := next(_differences(earlier.model_dump(), config.model_dump()), None)):
        raise RunloreError(
            f"--resume needs the run's own settings, but {change}. Pass --resume alone to use them"
        )
    _check_inputs_are_safe(config, request, folder, overwrite)
    return config


def is_finished(folder: Path) -> bool:
    if not (folder / output.STATE_FILE).exists():
        return False
    run = load(folder / output.STATE_FILE)
    return run.last_step == run.state.max_steps


def _differences(before: dict[str, Any], after: dict[str, Any], place: str = "") -> Iterator[str]:
    for name in sorted((before.keys() | after.keys()) - {"hub_token", "guard"}):
        old, new = before.get(name), after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{place}{name}.")
        elif old != new:
            yield f"{place}{name} was {old!r} and is now {new!r}"


def _check_inputs_are_safe(config: Config, request: Request, folder: Path, overwrite: bool) -> None:
    inputs: dict[str, Any] = {
        **local_inputs(config.model_dump()),
        "--like": [request.like],
        "--config": [request.config],
    }
    for field, path in (
        (field, Path(name).resolve()) for field, names in inputs.items() for name in names if name
    ):
        is_data = field.startswith("data.")
        if is_data and path.is_dir() and folder.resolve().is_relative_to(path):
            raise RunloreError(f"{field}: the output folder is inside {path}, and would be read as data")
        if overwrite and path.exists() and output.would_clear(folder, path):
            raise RunloreError(f"--overwrite would destroy {field} ({path}); name another output folder")
