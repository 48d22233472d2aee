"""From a table to a `Run`: which rows train, at what steps, and which still stand. Every reader ends here."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.columns import Column, Table
from runlore.readers.limits import MAX_STEP
from runlore.readers.names import SPELLINGS
from runlore.roles import assign, is_held_out, trains
from runlore.run import Run, Source, State
from runlore.series import Series
from runlore.stats import Flags, Ints

# `train_runtime` alone is no summary: transformers can add it to every training row.
_SPEEDS = ("train_samples_per_second", "train_steps_per_second")
SUMMARY_NAMES = (*_SPEEDS, "train_loss", "train_runtime", "total_flos")


def as_run(table: Table, source: Source, state: State, unit: str = "step") -> Run:
    """`unit` is what the column `step` counts: steps, epochs or rows."""
    names = {name: name for name in table.columns}
    for name, others in SPELLINGS.items():
        if name not in table and (other := next((o for o in others if o in table), None)):
            names[other] = name
    table = _without_padding(table.renamed(names))
    training, closing = kinds_of_rows(table)
    steps, has_steps = _steps(table, training)
    table, counts_epochs, has_steps = (
        table.without("step"),
        has_steps and unit == "epoch",
        has_steps and unit == "step",
    )
    live, restarts = _final_timeline(steps, training)
    summaries = tuple(_row(table.columns, place, steps) for place in np.flatnonzero(closing & live)[-100:])
    repairs = dict.fromkeys([*source.repairs, *["superseded-rows"] * bool(restarts)])
    if not has_steps:
        state = State(fields=state.fields, epoch=state.epoch, num_train_epochs=state.num_train_epochs)
    return Run(
        replace(source, repairs=tuple(repairs)),
        _as_series(table.columns, steps, live & ~closing),
        table.rows,
        state,
        summaries,
        has_steps,
        restarts=restarts,
        counts_epochs=counts_epochs,
        logged_as=table.logged_as,
    )


def kinds_of_rows(table: Table) -> tuple[Flags, Flags]:
    """The rows of training, and those of a closing summary."""
    roles = assign(tuple(table.columns))
    training = table.having([name for name in table.columns if trains(name) and name != "train_loss"])
    closing = table.having(["train_runtime"]) & ~table.having(["eval_runtime"]) | table.having(_SPEEDS)
    # `train_loss` is the Trainer's mean of a whole run, and the loss of many another loop.
    closing = (closing | table.having(["train_loss"] * ("loss" in table))) & ~training
    training |= table.having(roles.get("loss", [])[:1]) & ~closing
    if (training & (evaluating := table.having(roles.get("eval_loss", [])[:1]))).any():
        # In a notebook's table every line is a row, even one that reads "No log".
        training |= evaluating
    return training, closing


def _steps(table: Table, training: Flags) -> tuple[Ints, bool]:
    """Each row's step. Where training rows have none, or all the same, their number stands in."""
    steps = np.full(table.rows, -1, np.int64)
    if "step" in table:
        places, values = table.columns["step"]
        if len(bad := values[~((values >= 0) & (values <= MAX_STEP))]):
            raise RunloreError(f"a row has step {bad[0]:g}, which is no step count")
        steps[slice(None) if len(places) == table.rows else places] = values
    counted = training if training.any() else np.ones(table.rows, bool)
    known = steps if counted.all() else steps[counted]
    if not len(known) or (known.min() >= 0 and (len(known) < 3 or known.min() < known.max())):
        if steps.min(initial=0) < 0:
            steps = np.maximum(
                steps[np.maximum.accumulate(np.where(steps >= 0, np.arange(table.rows), 0))], 0
            )
        return steps, True
    return np.cumsum(counted), False


def row_kind(name: str) -> str:
    """The kind of row that the Trainer logs a metric in."""
    return "summary" if name in SUMMARY_NAMES else "evaluation" if is_held_out(name) else "training"


def _without_padding(table: Table) -> Table:
    """A frame gives each row every name, with NaN for the names of the other kinds of row."""
    columns = table.columns
    # A rate is never really NaN.
    if (
        "learning_rate" not in table
        or any(len(values) < table.rows for _, values in columns.values())
        or not np.isnan(columns["learning_rate"][1]).any()
    ):
        return table
    kinds = {name: row_kind(name) for name in columns}
    kept = {kind: np.zeros(table.rows, bool) for kind in kinds.values()}
    for name, (_, values) in columns.items():
        kept[kinds[name]] |= ~np.isnan(values) & (kinds[name] != "training" or trains(name))
    real = {name: kept[kinds[name]] | ~np.isnan(values) for name, (_, values) in columns.items()}
    return replace(
        table, columns={n: (places[real[n]], values[real[n]]) for n, (places, values) in columns.items()}
    )


def _final_timeline(steps: Ints, training: Flags) -> tuple[Flags, tuple[int, ...]]:
    """Which rows still stand after training went back to an earlier step, and the steps it went on from."""
    live = np.ones(len(steps), bool)
    if not (steps[1:] < steps[:-1]).any():
        return live, ()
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


def _row(columns: Mapping[str, Column], place: int, steps: Ints) -> dict[str, float]:
    row = {"step": float(steps[place])}
    for name in columns.keys() & {*SUMMARY_NAMES, "epoch"}:
        places, values = columns[name]
        index = places.searchsorted(place)
        if index < len(places) and places[index] == place and math.isfinite(values[index]):
            row[name] = float(values[index])
    return row


def _as_series(columns: Mapping[str, Column], steps: Ints, kept: Flags) -> dict[str, Series]:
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
