"""A run's metrics as one table, and that table as a frame, CSV, Parquet or a trainer state."""

import csv
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.report import strict_json
from runlore.run import Run
from runlore.stats import Flags, Floats, Ints
from runlore.words import encodable, printable

_MOST_CELLS = 300_000_000
_ROWS_AT_ONCE = 5000


@dataclass(frozen=True)
class _Table:
    """A row for each step, or several where a metric was logged several times at one."""

    unit: str
    steps: Ints
    # Each metric's values, and where it was not logged: which is not the same as NaN.
    columns: dict[str, tuple[Floats, Flags]]

    def rows(self) -> Iterator[tuple[int, list[float | None]]]:
        for start in range(0, len(self.steps), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            cells = [
                np.where(gaps[part], np.array(None), values[part]).tolist()
                for values, gaps in self.columns.values()
            ]
            yield from zip(self.steps[part].tolist(), map(list, zip(*cells, strict=True)), strict=True)


def _table(run: Run) -> _Table:
    every = np.sort(
        np.concatenate([np.empty(0, np.int64), *(series.steps for series in run.metrics.values())])
    )
    steps = every[np.diff(every, prepend=-1) > 0]
    places = {name: steps.searchsorted(series.steps) for name, series in run.metrics.items()}
    # An evaluation repeats the epoch of the training row before it, which is no reason for a second row.
    counted = [
        own for name, own in places.items() if name not in ("epoch", "num_input_tokens_seen", "elapsed_time")
    ]
    depths = np.ones(len(steps), np.int64)
    for own in counted:
        depths = np.maximum(depths, np.bincount(own, minlength=len(steps)))
    if depths.sum() * len(places) > _MOST_CELLS:
        raise RunloreError(f"its table would have more than the limit of {_MOST_CELLS:,} cells")
    firsts, columns, unit = depths.cumsum() - depths, {}, "step" if run.has_steps else "row"
    for name, own in places.items():
        rows = firsts[own] + np.minimum(np.arange(len(own)) - own.searchsorted(own), depths[own] - 1)
        values, gaps = np.full(depths.sum(), np.nan), np.ones(depths.sum(), bool)
        values[rows], gaps[rows] = run[name].values, False
        columns[encodable(name) + "_" * (name == unit)] = values, gaps
    # An epoch's own number is in its column.
    return _Table(unit, (np.arange(len(steps)) + 1 if run.counts_epochs else steps).repeat(depths), columns)


def to_pandas(run: Run) -> Any:
    _need("pandas")
    import pandas

    table = _table(run)
    return pandas.DataFrame(
        {table.unit: table.steps, **{name: values for name, (values, _) in table.columns.items()}}
    )


def to_polars(run: Run) -> Any:
    _need("polars")
    import polars

    table = _table(run)
    columns = [
        polars.Series(name, values).scatter(np.flatnonzero(gaps), None)
        for name, (values, gaps) in table.columns.items()
    ]
    return polars.DataFrame([polars.Series(table.unit, table.steps), *columns])


def _need(library: str) -> None:
    if not find_spec(library):
        raise RunloreError(f"that needs {library}: pip install {library}")


def _write_csv(run: Run, path: Path) -> None:
    table = _table(run)
    with path.open("w", encoding="utf-8", newline="") as file:
        # Every name is quoted, so that no spreadsheet splits one at a semicolon and runs the rest.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(map(_inert, [table.unit, *table.columns]))
        csv.writer(file).writerows([step, *map(_cell, cells)] for step, cells in table.rows())


def _inert(name: str) -> str:
    """A spreadsheet takes these openings for a formula, and an apostrophe for "text follows"."""
    name = printable(name)
    return f"'{name}" if name.lstrip()[:1] in tuple("=+-@'\uff1d\uff0b\uff0d\uff20") else name


def _cell(value: float | None) -> float | str | None:
    # "-inf" would be a formula too.
    return "-1e999" if value == -math.inf else "NaN" if value != value else value


def _write_parquet(run: Run, path: Path) -> None:
    require("Parquet", "scan", "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = _table(run)
    columns = {name: pa.array(values, mask=gaps) for name, (values, gaps) in table.columns.items()}
    pq.write_table(pa.table({table.unit: table.steps, **columns}), path, compression="zstd")


def _write_state(run: Run, path: Path) -> None:
    plan = {"global_step": run.last_step if run.has_steps else None, "max_steps": run.state.max_steps}
    fields = {name: value for name, value in plan.items() if value} | dict(run.state.stated)
    if fields.get("global_step"):
        fields["global_step"] = run.last_step
    state = strict_json(fields | {"log_history": list(_history(run))})
    with path.open("w", encoding="utf-8") as file:
        json.dump(state, file, indent=2, sort_keys=True, allow_nan=False)
        file.write("\n")


def _history(run: Run) -> Iterator[dict[str, float]]:
    """Training rows, evaluation rows and summaries apart, as the Trainer logs them."""
    table = _table(run)
    summaries = [{**summary, "step": int(summary["step"])} for summary in run.summaries]
    for step, cells in table.rows():
        while summaries and summaries[0]["step"] < step:
            yield summaries.pop(0)
        row = {name: cell for name, cell in zip(table.columns, cells, strict=True) if cell is not None}
        place = ({"epoch": row.pop("epoch")} if "epoch" in row else {}) | (
            {"step": step} if run.has_steps else {}
        )
        evaluation = {name: row.pop(name) for name in list(row) if name.startswith("eval_")}
        yield from (part | place for part in (row, evaluation) if part)
    yield from summaries


WRITERS: dict[str, Callable[[Run, Path], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".json": _write_state,
}
