"""Turns whatever a user has into a `Run`. The format is told from the content."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from runlore.errors import RunloreError
from runlore.readers import folders
from runlore.readers.decode import read_stream
from runlore.readers.folders import RunFolder, Search
from runlore.readers.formats import read_bytes
from runlore.readers.names import asked_roles, plain
from runlore.readers.sources import read_file, read_loose_logs, read_run_folder, with_surroundings
from runlore.readers.trainer_state import read_fields
from runlore.readers.trees import Disk, Refusal, Tree, cause_of, name_of, noted, parent_of
from runlore.run import Run, Source
from runlore.words import count, listing, printable, suggestion

_MOST_LISTED = 200


class _HasHistory(Protocol):
    @property
    def log_history(self) -> list[dict[str, Any]]: ...


Loadable = str | os.PathLike[str] | _HasHistory | list[dict[str, Any]] | dict[str, Any]


def load(path: Loadable, *, run: int | None = None) -> Run:
    """One run. `run` picks among several in a file, counting from 1; the default is the last."""
    if not isinstance(path, str | os.PathLike):
        return _from_memory(path)
    name = os.fspath(path)
    with naming(name):
        runs = read_path(*locate(name))
        if run is not None and not 1 <= run <= len(runs):
            raise RunloreError(f"there is no run {run}: it holds {count(len(runs), 'run')}")
        return _with_asked_keys(runs[(run or 0) - 1])


def _with_asked_keys(run: Run) -> Run:
    keys = [*run.logged_as.values(), *run.metrics]
    for key in asked_roles():
        if plain(key) not in {"step", *map(plain, keys)}:
            raise RunloreError(
                f"it has no key {key!r}.{suggestion(key, keys) or f' It has {listing(keys, 12)}.'}"
            )
    return run


def _from_memory(state: object) -> Run:
    if isinstance(state, list):
        if state and not any(isinstance(row, dict) for row in state):
            raise RunloreError("expected a log_history, which is a list of dicts")
        return read_fields({"log_history": state}, "log_history")
    fields = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    if isinstance(history := fields.get("history", fields), dict) and "log_history" not in fields:
        from runlore.readers.text.json_rows import runs_in

        if all(isinstance(key, str) for key in history) and (
            runs := runs_in(history, Source("history", "json"))
        ):
            return runs[-1]
    if not isinstance(fields.get("log_history"), list):
        raise RunloreError(
            f"expected the path of a log, a trainer's state or its log_history, not a {type(state).__name__}"
        )
    return read_fields(dict(fields), "trainer.state")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the input's name before the cause of any error."""
    try:
        yield
    except (RunloreError, Refusal, OSError) as error:
        raise RunloreError(
            printable(f"{'standard input' if name == '-' else name}: {cause_of(error)}")
        ) from None


def locate(name: str) -> tuple[Tree, str]:
    """The tree that a path is in, and the path as that tree spells it."""
    if not name or "\0" in name:
        raise RunloreError("that is not a path")
    if name.startswith("hf://"):
        from runlore.readers.hub import Hub

        return Hub(name), name.rstrip("/")
    if "://" in name and not Path(name).exists():
        raise RunloreError("runlore reads local files and hf:// repositories; download it first")
    return Disk(), name if name == "-" else str(Path(name))


def read_path(tree: Tree, path: str) -> list[Run]:
    """The runs in one file, or the one run in a folder."""
    if path == "-":
        if sys.stdin is None:
            raise RunloreError("it is closed")
        return read_bytes(read_stream(noted(sys.stdin.buffer)), path)
    if tree.is_folder(path):
        return _read_folder(tree, path)
    if isinstance(tree, Disk) and Path(path).exists() and not Path(path).is_file():
        return read_bytes(tree.read(path), path)
    return _in_their_folder(tree, path, read_file(tree, path))


def _in_their_folder(tree: Tree, log: str, runs: list[Run]) -> list[Run]:
    """A trainer's own log takes in the output folder that it lies in, perhaps by way of a checkpoint."""
    *earlier, last = runs
    if last.is_trainers and last.source.format != "trainer_state" and name_of(log) not in folders.OWN_LOGS:
        return runs
    home = folders.outside_checkpoint(parent_of(_absolute(log)))
    return [
        *earlier,
        with_surroundings(tree, last, Search(tree).alone(home) if last.is_trainers else RunFolder(home)),
    ]


def _absolute(path: str) -> str:
    return path if "://" in path else str(Path(path).absolute())


def _read_folder(tree: Tree, folder: str) -> list[Run]:
    if folders.is_checkpoint(name_of(_absolute(folder))) and (states := Search(tree).alone(folder).states):
        return read_path(tree, states[0][0])
    found = list(Search(tree).runs(folder))
    own = [run for run in found if run.path == folder and (run.is_output_folder or run.error)]
    found = own or [run for run in found if not run.error]
    if len(found) > 1:
        raise _several(folder, sorted(run.files[0] if run.path == folder else run.path for run in found))
    return read_run_folder(tree, found[0]) if found else _read_loose_log(tree, folder)


def _read_loose_log(tree: Tree, folder: str) -> list[Run]:
    """The one log in a folder, or else below it. Only local files are tried: each must be read."""
    logs = read_loose_logs(tree, Search(tree).alone(folder)) if isinstance(tree, Disk) else []
    if not logs and isinstance(tree, Disk):
        below = (inner for inner in Search(tree).runs(folder, loose=True) if inner.path != folder)
        logs = list(islice((runs for inner in below for runs in read_loose_logs(tree, inner)), _MOST_LISTED))
    if len(logs) > 1:
        raise _several(folder, [runs[-1].source.path for runs in logs])
    if not logs:
        raise RunloreError(
            "no trainer_state.json or other log in this folder or below it. The Trainer writes one into each "
            "checkpoint, and into the output folder on trainer.save_state(); a saved console log works too"
        )
    return logs[0]


def _several(folder: str, paths: list[str]) -> RunloreError:
    return RunloreError(
        f"it holds {count(len(paths), 'run')}: {listing(paths, 20)}. "
        f"Name one, as in: runlore {paths[0]}; or rank them all: runlore compare {folder}"
    )
