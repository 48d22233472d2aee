"""Finds the trainer states under a folder, and the checkpoints that were really saved."""

import os
import re
from collections import defaultdict
from pathlib import Path

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_FOLDER_DEPTH, MAX_FOLDERS
from runlore.words import count, listing

_STATE_NAMES = ("trainer_state.json", "trainer_state.json.gz")
_CHECKPOINT = re.compile(r"(?:tmp-)?checkpoint-(\d{1,15})")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")


def checkpoint_step(folder: Path) -> int | None:
    found = _CHECKPOINT.fullmatch(folder.name)
    return int(found[1]) if found else None


def output_folder(state: Path) -> Path:
    """The folder of the run that a state file belongs to."""
    folder = state.absolute().parent
    is_checkpoint = checkpoint_step(folder) is not None or folder.name == "last-checkpoint"
    return folder.parent if is_checkpoint else folder


def states_of_one_run(folder: Path) -> list[Path]:
    """The top state of the one run under `folder`, if it has one, then its checkpoints', newest first."""
    runs = defaultdict(list)
    for state in _states_under(folder):
        runs[output_folder(state)].append(state)
    if not runs:
        raise RunloreError(
            "no trainer_state.json in this folder or below it. The Trainer writes one into each checkpoint, "
            "and into the output folder on trainer.save_state(); a saved console log works too"
        )
    if len(runs) > 1 and folder.absolute() not in runs:
        paths = sorted(str(folder / run.relative_to(folder.absolute())) for run in runs)
        raise RunloreError(
            f"it holds {count(len(runs), 'run')}: {listing(paths, 20)}. Name one, as in: runlore {paths[0]}"
        )
    states = runs.get(folder.absolute()) or next(iter(runs.values()))
    return sorted(states, key=lambda state: -(checkpoint_step(state.parent) or float("inf")))


def _states_under(root: Path) -> list[Path]:
    states, level, seen = [], [root], 0
    for _ in range(MAX_FOLDER_DEPTH + 1):
        seen += len(level)
        if seen > MAX_FOLDERS:
            raise RunloreError(f"it has more than the limit of {MAX_FOLDERS:,} folders; name a run inside it")
        below = []
        for folder in level:
            entries = _entries(folder)
            states += [folder / entry.name for entry in entries if entry.name in _STATE_NAMES]
            below += [folder / e.name for e in entries if not e.name.startswith(".") and os.path.isdir(e)]  # noqa: PTH112
        level = below
    return states


def saved_checkpoints(state: Path) -> tuple[int, ...] | None:
    """The steps of the run's checkpoints that hold weights; None if it has no such folder at all."""
    folders = [
        Path(entry.path) for entry in _entries(output_folder(state)) if entry.name.startswith("checkpoint-")
    ]
    steps = [checkpoint_step(folder) for folder in folders if any(map(_is_weights, _entries(folder)))]
    return tuple(sorted(step for step in steps if step is not None)) or None


def _is_weights(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    return (name.endswith(_WEIGHTS) and "model" in name) or name.startswith(("global_step", "pytorch_model"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
