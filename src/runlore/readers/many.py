"""Every run that some paths name, with each run's checkpoints as one, and the ones that cannot be read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from runlore.errors import RunloreError
from runlore.readers import folders, locate, read_path
from runlore.readers.folders import RunFolder, Search
from runlore.readers.merge import is_same_run
from runlore.readers.sources import read_run_folder
from runlore.readers.stated import numbers_of, seed_of
from runlore.readers.trees import Disk, Refusal, Tree, cause_of, name_of, parent_of
from runlore.run import Run


@dataclass(frozen=True)
class Found:
    path: str
    run: Run | None = None
    error: str | None = None
    seed: int | None = None
    # Settings that files in its folder state.
    numbers: dict[str, float] = field(default_factory=dict)


# By path: the stamps of a run's files, and what was read from them.
Memory = dict[str, tuple[object, list[Found]]]


def load_many(paths: Sequence[str], disk: Disk | None = None, memory: Memory | None = None) -> list[Found]:
    """With a `memory` of the last call, only runs whose files have changed are read again."""
    by_run: dict[tuple[str, int], Found] = {}
    for found in (found for path in paths for found in _under(path, disk, memory)):
        key = (home_of(found.path), found.run.source.position[0] if found.run else 1)
        by_run[key] = max(by_run.get(key, found), found, key=lambda one: one.run.last_step if one.run else -1)
    return list(by_run.values())


def home_of(path: str) -> str:
    """The same for all checkpoints of a run, however they are spelt."""
    path = path if "://" in path else os.path.realpath(path)
    path = parent_of(path) if name_of(path) in folders.STATE_NAMES else path
    return folders.outside_checkpoint(path)


def _under(name: str, disk: Disk | None, memory: Memory | None) -> Iterator[Found]:
    try:
        tree, path = locate(name)
        tree = disk or tree
        is_sweep = path != "-" and tree.is_folder(path) and not folders.is_checkpoint(name_of(path))
        runs = sorted(Search(tree).runs(path), key=lambda run: run.path) if is_sweep else []
        files, inner = _others(tree, path, runs) if is_sweep else ([], [])
    except (RunloreError, Refusal, OSError) as error:
        yield Found(name, error=cause_of(error))
        return
    tried = partial(_tried, tree, memory)
    known = [
        one
        for run in runs
        for one in tried(
            run.path, [*run.files, *run.side_files, *run.consoles], partial(read_run_folder, tree, run)
        )
    ]
    yield from known
    for other in [*files, *inner] or [path] * (not runs):
        for one in tried(other, [other], partial(read_path, tree, other)):
            # Beside runs, a loose file is often no log at all, or the console output of one of them.
            is_copy = one.run and any(old.run and is_same_run(old.run, one.run) for old in known)
            if not (known and other in files and (one.error or is_copy)):
                yield one


def _tried(
    tree: Tree, memory: Memory | None, path: str, files: list[str], read: Callable[[], list[Run]]
) -> list[Found]:
    stamps = None
    with suppress(OSError):
        stamps = None if memory is None else {file: tree.stamp(file) for file in files}
    before, known = (memory or {}).get(path, (None, []))
    if stamps and stamps == before:
        return known
    try:
        runs = read()
    except (RunloreError, Refusal, OSError) as error:
        # A log that was sound a moment ago may be half written.
        return known if stamps and known else [Found(path, error=cause_of(error))]
    numbers = numbers_of(tree, path)
    found = [Found(path, run, seed=seed_of(tree, path, run), numbers=numbers) for run in runs]
    if memory is not None:
        memory[path] = stamps, found
    return found


def _others(tree: Tree, folder: str, runs: list[RunFolder]) -> tuple[list[str], list[str]]:
    """The files and folders in a sweep that may be runs, though no log in them has a usual name."""
    if not isinstance(tree, Disk) or any(
        run.path == folder and (run.is_output_folder or run.error) for run in runs
    ):
        return [], []
    taken = {Path(path).relative_to(folder).parts[:1] for run in runs for path in (run.path, *run.files)}
    inner = []
    for entry in sorted(tree.entries(folder)):
        if entry.is_folder and not entry.is_link and entry.name[0] != "." and (entry.name,) not in taken:
            below = [one.path for one in Search(tree).runs(entry.path, loose=True)]
            is_run = entry.path in below or folders.checkpoints_in(Path(entry.path))
            inner += [entry.path] if is_run else below
    return Search(tree).alone(folder).loose, inner
