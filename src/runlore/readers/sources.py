"""Reads the files of one run's folder, and makes one `Run` of them."""

from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from math import isclose

import numpy as np

from runlore.engines import engine_named
from runlore.errors import RunloreError
from runlore.readers.arguments import joined, read_beside
from runlore.readers.folders import RunFolder, is_checkpoint
from runlore.readers.formats import is_events, is_plain_text, read_bytes
from runlore.readers.limits import MAX_BYTES, MAX_SIDE_FILE_BYTES
from runlore.readers.merge import is_same_run, merged, with_ending
from runlore.readers.text import CHUNK, TextLog
from runlore.readers.trainer_state import stream_state
from runlore.readers.trees import Tree, cause_of, name_of, parent_of, read_within_limit
from runlore.run import Run, numbered

_LONG_FILE = 1 << 22
# Events hold single precision, and a table whatever it was saved with.
_MOST_PRECISE_FIRST = (
    "trainer_state",
    "wandb",
    "mlflow",
    "trackio",
    "jsonl",
    "json",
    "tensorboard",
    "csv",
    "verl",
    "console",
)


def read_file(tree: Tree, path: str) -> list[Run]:
    if (follow := getattr(tree, "follow", None)) and (followed := follow(path)):
        return list(followed)
    if _LONG_FILE < tree.stamp(path).size <= MAX_BYTES and (file := tree.stream(path)):
        with file:
            if run := stream_state(file, path):
                return [run]
            file.seek(0)
            if is_plain_text(data := file.read(CHUNK)):
                log = TextLog(path, [])
                while data:
                    log.feed(data)
                    data = file.read(CHUNK)
                return log.runs()
    return read_bytes(read_within_limit(tree, path), path, lambda: _journal(tree, path))


def _journal(tree: Tree, path: str) -> bytes:
    try:
        return read_within_limit(tree, f"{path}-wal")
    except OSError:
        return b""


def with_surroundings(tree: Tree, run: Run, folder: RunFolder) -> Run:
    """Adds the settings in the files beside the log, and the checkpoints that are there."""
    if not run.is_trainers:
        return _with_plan_beside(tree, run)
    beside = name_of(parent_of(run.source.path))
    own = [path for path in folder.side_files if is_checkpoint(beside) and name_of(parent_of(path)) == beside]
    shared = [path for path in folder.side_files if name_of(parent_of(path)) == name_of(folder.path)]
    given, unread = read_beside(tree, [*own, *shared])
    checkpoints = tuple(folder.checkpoints) or run.checkpoints
    return replace(
        run, given=joined(given, run.given), unread=(*run.unread, *unread), checkpoints=checkpoints
    )


def _with_plan_beside(tree: Tree, run: Run) -> Run:
    engine, path = engine_named(run.source.engine), f"{parent_of(run.source.path)}/args.yaml"
    with suppress(OSError, RunloreError):
        if engine.planned_epochs and tree.stamp(path).size <= MAX_SIDE_FILE_BYTES:
            from runlore.readers.text.notices import with_plan

            return with_plan(run, engine, tree.read(path).decode(errors="replace"))
    return run


def read_run_folder(tree: Tree, folder: RunFolder) -> list[Run]:
    """One run, unless the folder has nothing but a store or a table of several."""
    if folder.error:
        raise RunloreError(folder.error)
    if not folder.files:
        return [run for runs in read_loose_logs(tree, folder) for run in runs]
    reading = _Reading(tree, folder)
    state, others = reading.fullest_state(), reading.other_logs()
    if not state and not others:
        raise RunloreError(reading.unread[0])
    others.sort(key=lambda runs: _MOST_PRECISE_FIRST.index(runs[0].source.format))
    runs = [state] if state else others.pop(0)
    if others:
        for candidates in others:
            same = next((run for run in reversed(candidates) if is_same_run(runs[-1], run)), None)
            last = merged(runs[-1], same) if same else runs[-1]
            # In an output folder, any other run is a leftover of an earlier launch.
            strangers = [run for run in candidates if run is not same and not folder.is_output_folder]
            runs = [*strangers, *runs[:-1], last]
    last = _with_console(tree, replace(runs[-1], unread=tuple(reading.unread)), folder)
    return numbered([*runs[:-1], with_surroundings(tree, last, folder)])


def read_loose_logs(tree: Tree, folder: RunFolder) -> list[list[Run]]:
    """The runs of each file that turns out to be a log. Where two tell of one run, the finer is kept."""
    found = _tried(tree, folder.loose)
    logs = [runs for runs in found if runs[-1].metrics]
    kept: list[list[Run]] = []
    for runs in sorted(logs, key=lambda runs: _MOST_PRECISE_FIRST.index(runs[-1].source.format)):
        if same := next((own for own in kept if _tell_of_one_run(own[-1], runs[-1])), None):
            same[-1] = with_ending(same[-1], runs[-1])
        else:
            kept.append([*runs[:-1], with_surroundings(tree, runs[-1], folder)])
    # A job's errors often go to a file of their own.
    for runs in (runs for runs in found if runs[-1].crash and not runs[-1].metrics):
        stem = runs[-1].source.path.rpartition(".")[0]
        owners = [own for own in kept if own[-1].source.path.rpartition(".")[0] == stem]
        owners = owners or [own for own in kept if len(kept) == 1 and _is_later(tree, runs[-1], own[-1])]
        if owners:
            owners[0][-1] = with_ending(owners[0][-1], runs[-1])
        elif not logs:
            kept.append(runs)
    return sorted(kept, key=lambda runs: runs[-1].source.path)


def _tried(tree: Tree, paths: list[str]) -> list[list[Run]]:
    """A large file is read whole only if its opening is a log: data sets lie in such folders too."""
    found = []
    for path in paths:
        with suppress(RunloreError, OSError):
            if tree.stamp(path).size > _LONG_FILE and not path.endswith(
                (".out", ".err", ".log", ".gz", ".db")
            ):
                with tree.stream(path) or BytesIO(read_within_limit(tree, path)) as file:
                    read_bytes(file.read(_LONG_FILE // 4).rpartition(b"\n")[0], path)
            found.append(read_file(tree, path))
    return found


def _tell_of_one_run(run: Run, other: Run) -> bool:
    """Two runs with one seed open alike too, but are then saved in one format."""
    ours, theirs = (one.signal("reward", "loss").values for one in (run, other))
    is_copy = len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-6, equal_nan=True)
    is_twin = run.source.format != other.source.format or run.source.engine == "mmengine" or is_copy
    if run.source.engine == other.source.engine == "stable-baselines3" and "step" not in other.logged_as:
        # Its monitor.csv holds the episodes whose means are in progress.csv.
        return "step" in run.logged_as
    ends = [
        (one[place], two[place])
        for one, two in [(ours, theirs)]
        for place in (0, -1)
        if len(one) and len(two)
    ]
    return is_twin and (
        is_same_run(run, other) or (bool(ends) and all(isclose(*pair, rel_tol=0.01) for pair in ends))
    )


def _with_console(tree: Tree, run: Run, folder: RunFolder) -> Run:
    """The job's output shows what came after the last checkpoint, and how the job ended."""
    for *_, other in _tried(tree, folder.consoles):
        if is_same_run(run, other):
            run = merged(run, other)
        elif other.crash and not other.metrics and _is_later(tree, other, run):
            run = with_ending(run, other)
    return run


def _is_later(tree: Tree, run: Run, other: Run) -> bool:
    """A local file's version is the time of its last write."""
    with suppress(OSError, ValueError):
        return int(tree.stamp(run.source.path).version) >= int(tree.stamp(other.source.path).version)
    return False


class _Reading:
    def __init__(self, tree: Tree, folder: RunFolder) -> None:
        self._tree, self._folder = tree, folder
        self.unread: list[str] = []

    def fullest_state(self) -> Run | None:
        """The top one may be stale, and the newest checkpoint's half-written."""
        best: Run | None = None
        cut = []
        for path, step in self._folder.states:
            if best and step is not None and _fullness(best)[:2] >= (step, True):
                break
            try:
                run = read_file(self._tree, path)[-1]
            except (RunloreError, OSError) as error:
                self._note(path, error)
                continue
            cut += [path] * ("truncated" in run.source.repairs)
            best = max(best or run, run, key=_fullness)
        for path in (path for path in cut if best and path != best.source.path):
            self._note(path, RunloreError("it is cut short"))
        return best

    def other_logs(self) -> list[list[Run]]:
        """The runs in each log, with all event files as one log."""
        found, events = [], {}
        for path in self._folder.logs:
            try:
                if "tfevents" in name_of(path) and is_events(data := read_within_limit(self._tree, path)):
                    events[path] = data
                else:
                    found.append(read_file(self._tree, path))
            except (RunloreError, OSError) as error:
                self._note(path, error)
        found += [self._events(events)] if events else []
        for store, files in self._folder.stores:
            from runlore.readers.formats.mlflow import read_file_store

            try:
                found.append(read_file_store(self._tree, store, files))
            except (RunloreError, OSError) as error:
                self._note(store, error)
        return [runs for runs in found if runs]

    def _events(self, files: dict[str, bytes]) -> list[Run]:
        from runlore.readers.formats.tensorboard import read_events

        newest = max(files, key=name_of)
        try:
            runs = read_events(list(files.values()), newest, [])
        except RunloreError as error:
            self._note(newest if len(files) == 1 else "one of the event files", error)
            return []
        if not runs and not self._folder.is_output_folder:
            self._note(newest, RunloreError("it holds no loss, reward or learning rate yet"))
        return runs

    def _note(self, path: str, error: Exception) -> None:
        inside = path.removeprefix(self._folder.path).lstrip("/\\")
        self.unread.append(f"{inside}: {cause_of(error)}" if inside else cause_of(error))


def _fullness(run: Run) -> tuple[int, bool, int]:
    whole = "truncated" not in run.source.repairs
    logged = max((int(series.steps[-1]) for series in run.metrics.values()), default=0)
    return run.last_step if whole else logged, whole, run.records
