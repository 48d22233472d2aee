"""Finds the runs under a folder: for each, its logs, the files beside them and its checkpoints."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from runlore.errors import RunloreError
from runlore.readers.arguments import SIDE_FILES
from runlore.readers.limits import MAX_FOLDER_DEPTH, MAX_FOLDERS
from runlore.readers.trees import Entry, Tree, cause_of, name_of, parent_of, read_within_limit

STATE_NAMES = ("trainer_state.json", "trainer_state.json.gz")
# Logs that lie in the output folder itself, and logs that a tracker keeps somewhere.
OWN_LOGS = ("trainer_log.jsonl", "logging.jsonl")
_TRACKED = re.compile(r"events\.out\.tfevents\..*|run-.*\.wandb|metrics\.csv|mlflow\.db")
_TRACKER_FOLDERS = ("runs", "logs", "tensorboard", "wandb", "mlruns", "trackio")
# The Trainer gives each launch a folder of events named for its date and host.
_LAUNCH = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_CHECKPOINT = re.compile(r"(?:tmp-|_?ruined-(?:\d+-)?)?checkpoint-(\d{1,15})")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".ckpt")
_LOOSE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".log", ".out", ".err", ".txt", ".gz", ".db")
_MOST_LOOSE_FILES, _MOST_CONSOLES = 200, 4
_MOST_METRIC_LEVELS = 6


@dataclass
class RunFolder:
    path: str
    # The top state first, then the checkpoints', newest first; each with its checkpoint's step.
    states: list[tuple[str, int | None]] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    # For each run of an MLflow file store: its folder, and the files of its metrics and parameters.
    stores: list[tuple[str, list[str]]] = field(default_factory=list)
    side_files: list[str] = field(default_factory=list)
    # Files that may be logs, though no trainer or tracker is known to name its own so.
    loose: list[str] = field(default_factory=list)
    # The steps of the checkpoints that hold weights.
    checkpoints: list[int] = field(default_factory=list)
    # Why the folder could not be listed.
    error: str | None = None

    @property
    def files(self) -> list[str]:
        stored = (path for _, paths in self.stores for path in paths)
        return [*(path for path, _ in self.states), *self.logs, *stored]

    @property
    def consoles(self) -> list[str]:
        """The last few of the files that look like a job's output."""
        return [path for path in self.loose if path.endswith((".out", ".err", ".log"))][-_MOST_CONSOLES:]

    @property
    def is_output_folder(self) -> bool:
        return bool(self.states) or any(path.endswith(OWN_LOGS) for path in self.logs)


def checkpoint_step(name: str) -> int | None:
    found = _CHECKPOINT.fullmatch(name)
    return int(found[1]) if found else None


def checkpoints_in(folder: Path) -> list[tuple[int, Path]]:
    """Each with its step, oldest first."""
    found = ((checkpoint_step(path.name), path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return sorted((step, path) for step, path in found if step is not None)


def is_checkpoint(name: str) -> bool:
    return name == "last-checkpoint" or checkpoint_step(name) is not None


def outside_checkpoint(path: str) -> str:
    """The folder that a checkpoint is in. Any other path stays as it is."""
    return parent_of(path) if is_checkpoint(name_of(path)) else path


class Search:
    """One walk, which yields runs as it goes and holds only the folders that it is in."""

    def __init__(self, tree: Tree, depth: int = MAX_FOLDER_DEPTH, most_folders: float = MAX_FOLDERS) -> None:
        self._tree, self._depth, self._folders_left = tree, depth, most_folders
        self._walked: list[Path] = []

    def runs(self, root: str, loose: bool = False) -> Iterator[RunFolder]:
        """With `loose`, also each folder outside a run that has files which may be logs."""
        self._walked = [Path(root).resolve()] if "://" not in root else []
        return self._visit(root, 0, loose)

    def alone(self, folder: str) -> RunFolder:
        """What is in this very folder and its checkpoints."""
        return self._own(folder)[0]

    def _visit(self, folder: str, depth: int, loose: bool) -> Iterator[RunFolder]:
        run, below = self._own(folder)
        if depth and run.stores and self._is_deleted(folder):
            return
        is_output_folder = run.is_output_folder
        for entry in below if depth < self._depth else ():
            if entry.is_link and not self._is_new_ground(entry):
                continue
            # MMEngine keeps a second log of the same run there.
            is_apart = not run.files and not (entry.name == "vis_data" and run.loose)
            for inner in self._visit(entry.path, depth + 1, loose and is_apart):
                is_tracked = entry.name in _TRACKER_FOLDERS and not inner.is_output_folder and not inner.error
                # A walk that starts inside `runs` has no output folder to give its launches to.
                is_tracked |= (
                    not depth
                    and inner.path == entry.path
                    and not (inner.is_output_folder or inner.error or is_output_folder)
                )
                if (
                    is_tracked
                    and inner.files
                    and (is_output_folder or _LAUNCH.fullmatch(name_of(inner.path)))
                ):
                    run.logs += inner.logs
                    run.stores += inner.stores
                else:
                    yield inner
        if run.files or run.error or (loose and run.loose):
            yield run

    def _own(self, folder: str) -> tuple[RunFolder, list[Entry]]:
        """The run in a folder, and the folders in it that are no part of that run."""
        run, below = RunFolder(folder), []
        try:
            entries = self._entries(folder)
        except OSError as error:
            run.error = cause_of(error)
            return run, []
        if {"meta.yaml", "metrics"} <= {entry.name for entry in entries}:
            parts = [entry for entry in entries if entry.name in ("metrics", "params", "tags")]
            run.stores.append((folder, self._files_under(parts, _MOST_METRIC_LEVELS)))
            return run, []
        for entry in entries:
            if not entry.is_folder:
                self._note_file(run, entry, None)
                in_trackio = entry.name.endswith(".db") and name_of(folder) == "trackio"
                if entry.name in OWN_LOGS or _TRACKED.fullmatch(entry.name) or in_trackio:
                    run.logs.append(entry.path)
                elif _is_loose(entry) and len(run.loose) < _MOST_LOOSE_FILES:
                    run.loose.append(entry.path)
            elif is_checkpoint(entry.name):
                if not entry.name.startswith(("ruined-", "_ruined-")):
                    self._note_checkpoint(run, entry)
            elif not entry.name.startswith("."):
                below.append(entry)
        run.states.sort(key=lambda state: -math.inf if state[1] is None else -state[1])
        return run, below

    def _is_deleted(self, folder: str) -> bool:
        """MLflow only marks a deleted run, and keeps its files until `mlflow gc`."""
        try:
            return b"\nlifecycle_stage: deleted" in read_within_limit(self._tree, f"{folder}/meta.yaml")
        except (RunloreError, OSError):
            return False

    def _note_checkpoint(self, run: RunFolder, checkpoint: Entry) -> None:
        step, inside = checkpoint_step(checkpoint.name), self._entries_if_any(checkpoint.path)
        for entry in inside:
            self._note_file(run, entry, step)
        if step is not None and checkpoint.name.startswith("checkpoint-") and any(map(_is_weights, inside)):
            run.checkpoints = sorted([*run.checkpoints, step])

    def _note_file(self, run: RunFolder, entry: Entry, step: int | None) -> None:
        if entry.name in STATE_NAMES:
            run.states.append((entry.path, step))
        elif entry.name in SIDE_FILES:
            run.side_files.append(entry.path)

    def _files_under(self, entries: list[Entry], levels: int) -> list[str]:
        folders = [entry for entry in entries if entry.is_folder and not entry.is_link and levels]
        inner = (
            path for e in folders for path in self._files_under(self._entries_if_any(e.path), levels - 1)
        )
        return [*(entry.path for entry in entries if not entry.is_folder), *inner]

    def _is_new_ground(self, link: Entry) -> bool:
        """A link into or above what is walked anyway would give runs twice, or for ever."""
        target = Path(link.path).resolve()
        if any(target.is_relative_to(known) or known.is_relative_to(target) for known in self._walked):
            return False
        self._walked.append(target)
        return True

    def _entries(self, folder: str) -> list[Entry]:
        self._folders_left -= 1
        if self._folders_left < 0:
            raise RunloreError(f"it has more than the limit of {MAX_FOLDERS:,} folders; name a run inside it")
        return sorted(self._tree.entries(folder))

    def _entries_if_any(self, folder: str) -> list[Entry]:
        """A checkpoint can be rotated away while it is being looked at."""
        try:
            return self._entries(folder)
        except OSError:
            return []


def _is_loose(entry: Entry) -> bool:
    name = entry.name
    return (
        name.lower().endswith(_LOOSE_SUFFIXES) and name not in (*STATE_NAMES, *SIDE_FILES) and name[0] != "."
    )


def _is_weights(entry: Entry) -> bool:
    name = entry.name
    return (name.endswith(_WEIGHTS) and "model" in name) or name.startswith(("global_step", "pytorch_model"))
