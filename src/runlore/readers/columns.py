"""Rows in, one array per metric out. Every reader ends here."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_STEP, check_metric_count
from runlore.readers.names import SPELLINGS
from runlore.roles import assign, direction_of, is_held_out, trains
from runlore.run import Run, Source, State
from runlore.series import Series
from runlore.stats import Flags, Floats, Ints

DURATIONS = ("elapsed_time", "remaining_time")
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
# `train_runtime` alone is no summary: transformers can add it to every training row.
_SPEEDS = ("train_samples_per_second", "train_steps_per_second")
SUMMARY_NAMES = (*_SPEEDS, "train_loss", "train_runtime", "total_flos")
_MOST_NESTED_SCORES = 20

_Column = tuple[Ints, Floats]


class Columns:
    """Collects rows in batches, so that a long log never exists as a list of dicts."""

    def __init__(self) -> None:
        self._parts: dict[str, list[_Column]] = defaultdict(list)
        self._rows = 0
        self._strays = False

    def add(self, rows: Sequence[Any]) -> None:
        if set(map(type, rows)) - {dict}:
            rows, self._strays = [row for row in rows if type(row) is dict], True
        shapes = list(map(tuple, rows))
        if rows and shapes.count(shapes[0]) == len(rows):
            self._add_alike(shapes[0], rows, np.arange(len(rows)))
        else:
            groups = defaultdict(list)
            for place, shape in enumerate(shapes):
                groups[shape].append(place)
            for shape, places in groups.items():
                self._add_alike(shape, [rows[place] for place in places], np.array(places))
        self._rows += len(rows)

    def _add_alike(self, names: tuple[str, ...], rows: Sequence[dict[str, Any]], places: Ints) -> None:
        places = places + self._rows
        try:
            flat = array("d", list(chain.from_iterable(map(dict.values, rows))))
        except (TypeError, OverflowError):
            rows = list(map(_flattened, rows))
            for name in dict.fromkeys(chain.from_iterable(rows)):
                numbers = [_as_number(name, row.get(name)) for row in rows]
                if kept := [index for index, value in enumerate(numbers) if value is not None]:
                    self._parts[name].append((places[kept], np.array([numbers[index] for index in kept])))
        else:
            table = np.array(flat).reshape(len(rows), len(names))
            for index, name in enumerate(names):
                self._parts[name].append((places, table[:, index].copy()))
        check_metric_count(len(self._parts))

    def as_run(self, source: Source, state: State) -> Run:
        columns = self._joined()
        for name, others in SPELLINGS.items():
            if name not in columns and (other := next((o for o in others if o in columns), None)):
                columns[name] = columns.pop(other)
        columns = _without_padding(columns, self._rows)
        roles = assign(tuple(columns))
        training = self._rows_with(
            columns, [name for name in columns if trains(name) and name != "train_loss"]
        )
        closing = self._rows_with(columns, ["train_runtime"]) & ~self._rows_with(columns, ["eval_runtime"])
        closing |= self._rows_with(columns, _SPEEDS)
        # `train_loss` is the Trainer's mean of a whole run, and the loss of many another loop.
        is_mean = "loss" in columns
        closing = (closing | self._rows_with(columns, ["train_loss"] * is_mean)) & ~training
        training |= self._rows_with(columns, roles.get("loss", [])[:1]) & ~closing
        if (training & (evaluating := self._rows_with(columns, roles.get("eval_loss", [])[:1]))).any():
            # In a notebook's table every line is a row, even one that reads "No log".
            training |= evaluating
        steps, has_steps = self._steps(columns.pop("step", None), training)
        live, restarts = _final_timeline(steps, training)
        summaries = tuple(_row(columns, place, steps) for place in np.flatnonzero(closing & live)[-100:])
        metrics = _as_series(columns, steps, live & ~closing)
        repairs = ("stray-entries",) * self._strays + ("superseded-rows",) * bool(restarts)
        source = replace(source, repairs=tuple(dict.fromkeys([*source.repairs, *repairs])))
        if not has_steps:
            state = State(fields=state.fields, epoch=state.epoch, num_train_epochs=state.num_train_epochs)
        return Run(source, metrics, self._rows, state, summaries, has_steps, restarts=restarts)

    def _joined(self) -> dict[str, _Column]:
        columns, everywhere = {}, np.arange(self._rows)
        for name in list(self._parts):
            parts = self._parts.pop(name)
            places, values = (np.concatenate(side) for side in zip(*parts, strict=True))
            if (places[1:] < places[:-1]).any():
                order = places.argsort()
                places, values = places[order], values[order]
            columns[name] = (everywhere if len(places) == self._rows else places, values)
        return columns

    def _rows_with(self, columns: dict[str, _Column], names: Sequence[str]) -> Flags:
        found = np.zeros(self._rows, bool)
        for name in columns.keys() & names:
            found[columns[name][0]] = True
        return found

    def _steps(self, column: _Column | None, training: Flags) -> tuple[Ints, bool]:
        """Each row's step. Where training rows have none, or all the same, their number stands in."""
        steps = np.full(self._rows, -1.0)
        if column:
            places, values = column
            if len(bad := values[~((values >= 0) & (values <= MAX_STEP))]):
                raise RunloreError(f"a row has step {bad[0]:g}, which is no step count")
            steps[places] = values
        counted = training if training.any() else np.ones(self._rows, bool)
        known = steps[counted]
        if not len(known) or (known.min() >= 0 and (len(known) < 3 or known.min() < known.max())):
            stated = np.maximum.accumulate(np.where(steps >= 0, np.arange(self._rows), 0))
            return np.maximum(steps[stated], 0).astype(np.int64), True
        return np.cumsum(counted), False


def row_kind(name: str) -> str:
    """The kind of row that the Trainer logs a metric in."""
    return "summary" if name in SUMMARY_NAMES else "evaluation" if is_held_out(name) else "training"


def _without_padding(columns: dict[str, _Column], rows: int) -> dict[str, _Column]:
    """A frame gives each row every name, with NaN for the names of the other kinds of row."""
    rate = columns.get("learning_rate", (None, np.empty(0)))[1]
    # A rate is never really NaN.
    if (
        len(rate) < rows
        or not np.isnan(rate).any()
        or any(len(values) < rows for _, values in columns.values())
    ):
        return columns
    kinds = {name: row_kind(name) for name in columns}
    kept = {kind: np.zeros(rows, bool) for kind in kinds.values()}
    for name, (_, values) in columns.items():
        kept[kinds[name]] |= ~np.isnan(values) & (kinds[name] != "training" or trains(name))
    real = {name: kept[kinds[name]] | ~np.isnan(values) for name, (_, values) in columns.items()}
    return {name: (places[real[name]], values[real[name]]) for name, (places, values) in columns.items()}


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A metric library gives each score in a dict, which is often logged as it came."""
    for name in [name for name, value in row.items() if type(value) is dict and is_held_out(str(name))]:
        if len(scores := row[name]) <= _MOST_NESTED_SCORES:
            is_named = len(scores) == 1 and direction_of(name)
            row = row | {name if is_named else f"{name}/{key}": value for key, value in scores.items()}
    return row


def _as_number(name: str, value: Any) -> float | None:
    """The number that a cell holds, however it is spelt. None for text, nulls and structures."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and name in DURATIONS:
        return parse_duration(value)
    # numpy's and torch's scalars come with a live history.
    if not isinstance(value, int | float | str) and getattr(value, "shape", None) != ():
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        return None


def parse_duration(text: str) -> float | None:
    """Seconds in "1:02:03", "2 days, 1:02:03" or "1d 2h 3m 4s"."""
    if clock := re.fullmatch(r"(?:(\d{1,5}) days?, )?(?:(\d{1,6}):)?(\d{1,2}):(\d\d)", text):
        return float(
            sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86_400, 3600, 60, 1), strict=True))
        )
    parts = re.findall(r"(\d{1,9}(?:\.\d+)?)([dhms])", text[:40])
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in parts) if parts else None


def _final_timeline(steps: Ints, training: Flags) -> tuple[Flags, tuple[int, ...]]:
    """Which rows still stand after training went back to an earlier step, and the steps it went on from."""
    live = np.ones(len(steps), bool)
    places = np.flatnonzero(training)
    trained = steps[places]
    rewinds = np.flatnonzero(trained[1:] < trained[:-1]) + 1
    if not len(rewinds):
        return live, ()
    if len(rewinds) > max(3, len(places) // 4):
        # Rows in no order (or newest first) are sorted, not taken for a string of resumes.
        return live, ()
    ceiling = np.full(len(steps), np.inf)
    ceiling[places[rewinds] - 1] = trained[rewinds]
    live = steps < np.minimum.accumulate(ceiling[::-1])[::-1]
    kept = steps[live & training]
    before = kept.searchsorted(trained[rewinds][live[places[rewinds]]]) - 1
    return live, tuple(sorted({int(kept[index]) if index >= 0 else 0 for index in before}))


def _row(columns: dict[str, _Column], place: int, steps: Ints) -> dict[str, float]:
    row = {"step": float(steps[place])}
    for name in columns.keys() & {*SUMMARY_NAMES, "epoch"}:
        places, values = columns[name]
        index = places.searchsorted(place)
        if index < len(places) and places[index] == place and math.isfinite(values[index]):
            row[name] = float(values[index])
    return row


def _as_series(columns: dict[str, _Column], steps: Ints, kept: Flags) -> dict[str, Series]:
    metrics = {}
    in_order = not (steps[1:] < steps[:-1]).any()
    for name, (places, values) in columns.items():
        series = Series(steps if len(places) == len(steps) else steps[places], values)
        if not kept.all():
            series = series[kept[places]]
        if not in_order:
            series = series[series.steps.argsort(kind="stable")]
        if len(series):
            series.steps.flags.writeable = series.values.flags.writeable = False
            metrics[name] = series
    return metrics
