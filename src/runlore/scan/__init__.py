"""One row for each run under a root, in a Parquet table. Needs the `scan` extra."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from runlore.config import Config
from runlore.errors import RunloreError
from runlore.readers import naming
from runlore.readers.folders import Search
from runlore.readers.trees import Disk, Tree
from runlore.scan import table
from runlore.scan.journal import Journal
from runlore.scan.pools import Pool, results_of
from runlore.scan.rows import Batch, Task
from runlore.scan.summary import Summary

_MOST_LEVELS = 100
# Enough runs for a task to outweigh its trip to a worker.
_BATCH = 16


def scan(root: str, output: Path, config: Config, pool: Pool, advance: Callable[[int], object]) -> Summary:
    """`advance` is told of each few folders that are done."""
    with naming(root):
        tree, top = _open(root)
        if not tree.is_folder(top):
            tree.stamp(top)
            raise RunloreError("it is a file, and scan takes a folder")
        tree.entries(top)
    summary = Summary()
    with naming(str(output)), Journal(output) as journal:
        if journal.is_new and output.exists():
            journal.remember(table.read(output))
        for results in results_of(_batches(tree, top, config, journal), pool):
            journal.record(results)
            summary.read += sum(bool(result.rows) for result in results)
            summary.unchanged += sum(result.rows is None for result in results)
            advance(len(results))
        if not summary.read + summary.unchanged:
            journal.discard()
            raise RunloreError(f"nothing was written, since there is no run under {root}")
        table.write(output, map(summary.count, journal.rows()))
        journal.discard()
    return summary


def _open(root: str) -> tuple[Tree, str]:
    if "://" in root and not root.startswith("file://"):
        from runlore.scan.remote import Remote

        return Remote(root), root
    # Absolute, since a cluster's workers have working folders of their own.
    return Disk(), str(Path(root.removeprefix("file://")).resolve())


def _batches(tree: Tree, top: str, config: Config, journal: Journal) -> Iterator[Batch]:
    folders = Search(tree, _MOST_LEVELS, math.inf).runs(top, loose=True)
    while some := list(islice(folders, _BATCH)):
        yield Batch(tree, config, [Task(folder, journal.fingerprint(folder.path)) for folder in some])
