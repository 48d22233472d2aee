"""What a worker does: the rows of a few run folders. It imports nothing heavier than `explain` does."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

from runlore import plugins
from runlore.config import Config
from runlore.diagnose import explain
from runlore.errors import RunloreError
from runlore.readers.folders import RunFolder
from runlore.readers.names import taking
from runlore.readers.sources import read_run_folder
from runlore.readers.trees import Entry, Stamp, Tree
from runlore.report import Report, strict_json
from runlore.roles import is_held_out
from runlore.series import Series
from runlore.stats import mean, tail
from runlore.words import first_line

Row = dict[str, Any]
_Answer = TypeVar("_Answer")

_OWN_COLUMNS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "effective_batch_size")
_NOT_NOISY = ("epoch", "learning_rate", "elapsed_time", "num_tokens")
_MOST_METRICS = 200


@dataclass(frozen=True)
class Task:
    folder: RunFolder
    # As of the last scan.
    fingerprint: str | None


@dataclass(frozen=True)
class Batch:
    tree: Tree
    config: Config
    tasks: list[Task]


@dataclass(frozen=True)
class Result:
    path: str
    # None where the folder is to be tried again next time.
    fingerprint: str | None
    # None if the folder has not changed.
    rows: list[Row] | None


def work(batch: Batch) -> list[Result]:
    for name in batch.config.plugins:
        plugins.load(name)
    with taking(batch.config.roles):
        return [_result(batch, task) for task in batch.tasks]


def failure(folder: RunFolder, cause: str) -> Result:
    return Result(folder.path, None, [{"run": 1, "error": cause}])


class _Attempt:
    """A tree that remembers whether a file could not be had, which says nothing of what is in it."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self.was_refused = tree, False

    def is_folder(self, path: str) -> bool:
        return self._noted(self._tree.is_folder, path)

    def entries(self, folder: str) -> list[Entry]:
        return self._noted(self._tree.entries, folder)

    def stamp(self, path: str) -> Stamp:
        return self._noted(self._tree.stamp, path)

    def read(self, path: str) -> bytes:
        return self._noted(self._tree.read, path)

    def stream(self, path: str) -> IO[bytes] | None:
        return self._noted(self._tree.stream, path)

    def _noted(self, ask: Callable[[str], _Answer], path: str) -> _Answer:
        try:
            return ask(path)
        except OSError as error:
            # The fingerprint shows a missing file, such as a database's write-ahead log.
            self.was_refused |= not isinstance(error, FileNotFoundError)
            raise


def _result(batch: Batch, task: Task) -> Result:
    folder, config, attempt = task.folder, batch.config, _Attempt(batch.tree)
    # Taken before reading, so that a file that changes meanwhile is read again next time.
    fingerprint = _fingerprint(batch.tree, folder, config)
    # A plugin's code may have changed.
    if fingerprint == task.fingerprint and not config.plugins:
        return Result(folder.path, fingerprint, None)
    try:
        runs = read_run_folder(attempt, folder)
        reports = (explain(run, ignore=config.ignore, options=config.options) for run in runs)
        rows = [{"run": place, **_row(report)} for place, report in enumerate(reports, 1)]
    except RunloreError as error:
        rows = [{"run": 1, "error": str(error)}]
    except Exception as error:
        # One run must not cost the table of all the others.
        return failure(folder, f"runlore failed on it ({type(error).__name__}: {first_line(error)})")
    return Result(folder.path, None if attempt.was_refused else fingerprint, rows)


def _fingerprint(tree: Tree, folder: RunFolder, config: Config) -> str:
    parts = (
        _code_digest(),
        config,
        folder,
        list(
            _stamps(
                tree,
                [*folder.files, *folder.side_files, *(folder.consoles if folder.files else folder.loose)],
            )
        ),
    )
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _stamps(tree: Tree, paths: list[str]) -> Iterator[object]:
    for path in [*paths, *(f"{path}-wal" for path in paths if path.endswith(".db"))]:
        try:
            yield tree.stamp(path)
        except OSError:
            yield None


@cache
def _code_digest() -> str:
    """Another runlore may judge otherwise, whatever its version number."""
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _row(report: Report) -> Row:
    run, progress, salvage = report.run, report.progress, report.salvage
    wasted = max(0, progress.last_step - salvage.last_good_step) if salvage else 0
    recipe = {name: {"value": s.value, "certainty": s.certainty} for name, s in report.recipe.items()}
    finals = {name: _final(name, run[name]) for name in list(run.metrics)[:_MOST_METRICS]}
    held_out = run.signal("eval_loss").finite.values
    return {
        "name": run.source.name,
        "log": run.source.path,
        "format": run.source.format,
        "objective": report.objective,
        "status": progress.status,
        "outcome": report.outcome,
        "verdict": report.verdict,
        "severity": report.severity,
        "findings": [finding.rule for finding in report.faults],
        "causes": [finding.rule for finding in report.faults if not finding.caused_by],
        "notes": [finding.rule for finding in report.notes],
        "last_step": progress.last_step,
        "planned_steps": progress.planned_steps,
        "epochs": progress.epochs,
        "steps_per_second": progress.steps_per_second,
        "wasted_steps": wasted,
        "wasted_seconds": wasted / progress.steps_per_second if progress.steps_per_second else None,
        "checkpoint_to_keep": salvage and salvage.checkpoint,
        **{name: recipe[name]["value"] for name in _OWN_COLUMNS if name in recipe},
        "recipe": json.dumps(strict_json(recipe)),
        "metric": report.main_metric,
        "final_value": finals.get(report.main_metric or ""),
        "best_eval_loss": float(held_out.min()) if len(held_out) else None,
        "final_metrics": list(finals.items()),
        "unread": list(run.unread),
    }


def _final(name: str, series: Series) -> float:
    """A training metric is noisy, so its last twentieth is averaged. Others are taken as they end."""
    last = float(series.values[-1])
    is_noisy = not is_held_out(name) and name not in _NOT_NOISY
    return mean(tail(series.finite.values, 0.05)) if is_noisy and math.isfinite(last) else last
