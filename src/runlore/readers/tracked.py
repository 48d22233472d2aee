"""Builds runs from what any engine or tracker recorded: its rows or single values, and its arguments."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from runlore.engines import TRANSFORMERS, Engine, recognise
from runlore.errors import RunloreError
from runlore.readers.arguments import given_by
from runlore.readers.clocks import TOTAL_EPOCHS, TOTAL_STEPS, clocked, epochs_done, leading_rows
from runlore.readers.columns import Table, stacked, table_of
from runlore.readers.limits import MAX_STEP, check_metric_count, check_run_count
from runlore.readers.names import RUN_LABELS, SPLIT_LABELS, folded, is_label, is_telling, usual_names
from runlore.readers.timeline import as_run, row_kind
from runlore.readers.trainer_state import state_from
from runlore.readers.trees import name_of
from runlore.roles import HELD_OUT_WORDS, TRAINING_ROLES, assign, direction_of, is_held_out, role_of, words
from runlore.run import Run, Source, State, numbered
from runlore.stats import Floats
from runlore.words import listing, shorten

Row = dict[str, Any]

# These come with every kind of row.
_COMPANIONS = ("epoch", "num_input_tokens_seen", "train_tokens_per_second")
_INTERVALS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
_RIVALS = {"d", "g", "dis", "disc", "discriminator", "gen", "generator", "adv", "gan", "critic", "actor", "q"}
# In console output, the line that a row was printed on.
LINE = "#line"


class Point(NamedTuple):
    step: float
    # Seconds since 1970, or NaN.
    time: float
    name: str
    value: float


@dataclass(frozen=True)
class Recording:
    """One launch, or all that a tracker keeps under one name."""

    table: Table
    arguments: dict[str, Any] = field(default_factory=dict)
    name: str | None = None
    # What its column `step` counts.
    unit: str = "step"


def recorded(rows: Sequence[Row], arguments: dict[str, Any], name: str | None = None) -> Recording:
    return Recording(table_of(rows, is_label), arguments, name)


def rows_of(points: Iterable[Point], started: float | None = None) -> list[Row]:
    """Values logged one by one, put back into the rows that they were logged in."""
    points = list(points)
    check_metric_count(len(logged := {point.name for point in points}))
    names = usual_names(logged)
    kinds = {
        name: None if new in _COMPANIONS else row_kind(new) for name, new in names.items() if new != "step"
    }
    origin = min((point.time for point in points), default=0) if started is None else started
    rows: list[Row] = []
    row: Row = {}
    kind = None
    for step, time, name, value in points:
        if name not in kinds:
            continue
        own = kinds[name]
        if name in row or step != row.get("step") or (own and kind and own != kind):
            rows.append(row := {"step": step})
            kind = None
        row[name], kind = value, kind or own
        if own == "training" and time >= origin:
            row.setdefault("elapsed_time", time - origin)
    return rows


@np.errstate(all="ignore")
def as_runs(recordings: Iterable[Recording], source: Source) -> list[Run]:
    """None, if they hold no key that has a role."""
    recordings = list(recordings)
    keys = dict.fromkeys(name for recording in recordings for name in recording.table.columns)
    is_trainers = any("logging_steps" in recording.arguments for recording in recordings)
    engine = TRANSFORMERS if is_trainers else recognise(keys, file=name_of(source.path))
    parts = [
        part for one in recordings for part in _separated(replace(one, table=standardised(one.table, engine)))
    ]
    runs = (run_of(launches, source, engine) for launches in grouped(parts, engine, is_printed=False))
    return numbered([run for run in runs if any(map(is_telling, run.metrics))])


def without_roles(keys: Iterable[str]) -> RunloreError:
    """For a log whose numbers were read, and mean nothing to runlore."""
    names = [shorten(key, 40) for key in keys]
    return RunloreError(
        f"no column named loss, and none of its keys ({listing(names, 8)}) tells what it measures. "
        f"Say which is which, as in --metric '{names[-1]}=loss'"
    )


def standardised(table: Table, engine: Engine) -> Table:
    """With the usual names, and with the total of a loss that is logged in parts."""
    parts = [name for name in table.columns if engine.parts and re.fullmatch(engine.parts, folded(name))]
    logged, table = table, table.renamed(usual_names(table.columns, engine))
    parts = parts or _terms_of_one_loss(table, engine)
    for total in ("loss", "eval_loss"):
        own = [name for name in parts if is_held_out(name) == is_held_out(total)]
        if own and total not in table:
            places = np.flatnonzero(np.all([logged.having([name]) for name in own], axis=0))
            column = (places, np.sum([logged.dense(name)[places] for name in own], axis=0))
            columns, logged_as = {**table.columns, total: column}, {**table.logged_as, total: " + ".join(own)}
            table = replace(table, columns=columns, logged_as=logged_as)
    # Printed with three decimals, any rate is 0.
    if (
        engine is not TRANSFORMERS
        and "learning_rate" in table
        and not table.columns["learning_rate"][1].any()
    ):
        return table.without("learning_rate")
    return table


def _terms_of_one_loss(table: Table, engine: Engine) -> list[str]:
    """Terms that are logged together and without a total, unless they pull against each other."""
    terms = [name for name in table.columns if "loss" in words(name) and role_of(name)]
    training = [table.columns[name][0] for name in terms if not is_held_out(name)]
    is_rival = any(_RIVALS.intersection(words(name)) for name in terms)
    if engine is TRANSFORMERS or is_rival or {"loss", "reward"} & assign(tuple(table.columns)).keys():
        return []
    are_together = all(np.array_equal(places, training[0]) for places in training)
    is_evaluated = sum(map(is_held_out, terms)) == len(training)
    kept = [name for name in terms if is_evaluated or not is_held_out(name)]
    return [table.logged_as.get(name, name) for name in kept] if len(training) > 1 and are_together else []


def _separated(recording: Recording) -> Iterator[Recording]:
    """One for each run that the rows name, with a held-out split's metrics named as evaluations."""
    table = recording.table
    for split in (name for name in SPLIT_LABELS if name in table.words and name in table):
        table = _with_evaluations(table, split)
    label = next((name for name in RUN_LABELS if name in table.words and name in table), None)
    codes, table = table.dense(label or ""), table.without(*table.words)
    if not label:
        yield replace(recording, table=table)
        return
    check_run_count(len(names := recording.table.words[label]))
    for code, name in enumerate(names):
        yield replace(recording, table=table.where(codes == code), name=name.strip() or None)


def _with_evaluations(table: Table, label: str) -> Table:
    splits = [word.strip().lower() for word in table.words[label]]
    held_out = [code for code, word in enumerate(splits) if word in HELD_OUT_WORDS]
    # A column with one value describes the data, and parts no rows.
    if len(splits) < 2 or not held_out:
        return table
    columns, codes = dict(table.columns), table.dense(label)
    for code in held_out:
        prefix = "test_" if splits[code].startswith("test") and len(held_out) > 1 else "eval_"
        for name, (places, values) in list(columns.items()):
            if (direction_of(name) or role_of(name)) and not is_held_out(name) and name not in table.words:
                own = codes[places] == code
                columns[name] = (places[~own], values[~own])
                if name != "learning_rate" and own.any():
                    columns[prefix + name] = (places[own], values[own])
    return replace(table, columns={name: column for name, column in columns.items() if len(column[0])})


def grouped(recordings: Iterable[Recording], engine: Engine, is_printed: bool) -> list[list[Recording]]:
    """The launches of each run. One that starts part-way continues the run before it, if of the same name."""
    groups: list[list[Recording]] = []
    begun = np.nan
    for recording in recordings:
        table, unit = clocked(recording.table, engine, is_printed)
        for launch, first in _launches(replace(recording, table=table, unit=unit), is_printed):
            # A loop that logs every tenth epoch begins at 10.
            opening = np.nanmax([begun, _interval(launch)]) if begun == begun else begun
            if groups and groups[-1][0].name == launch.name and not first <= opening:
                groups[-1].append(launch)
                begun = first if np.isnan(begun) else begun
            else:
                groups.append([launch])
                begun = first
    check_run_count(len(groups))
    return groups


def _interval(launch: Recording) -> float:
    steps = launch.table.dense("step")[leading_rows(launch.table)][:2]
    return float(steps[1] - steps[0]) if len(steps) > 1 and launch.unit != "row" else np.nan


def _launches(recording: Recording, is_printed: bool) -> Iterator[tuple[Recording, float]]:
    """Split wherever training starts over, or is printed to go back. Each comes with its first step."""
    table = recording.table
    clock = "step" if "step" in table and recording.unit != "row" else "epoch"
    places = np.flatnonzero(leading_rows(table) & table.having([clock]))
    steps = table.dense(clock)[places]
    # A resume runs steps again, so where none repeats the rows were only sorted by something else.
    if (steps[1:] < steps[:-1]).any() and not is_printed and len(np.unique(steps)) == len(steps):
        order = np.nan_to_num(table.dense(clock), nan=np.inf).argsort(kind="stable")
        yield replace(recording, table=table.moved(order.argsort())), steps.min()
        return
    starts = _starts(steps, is_printed and recording.unit != "row")
    if recording.unit == "epoch":
        # A first epoch that comes twice was a false start.
        again = np.flatnonzero((steps[1:] == steps[:-1]) & (steps[1:] == steps.min())) + 1
        starts = sorted({*starts, *again.tolist()})
    else:
        # Rows in no order, or newest first, are one run that needs sorting.
        starts = [0] if len(starts) > max(3, table.rows // 4) else starts
    for start, end in pairwise([*starts, len(steps)]):
        rows = table.between(
            int(places[start]) if start else 0, int(places[end]) if end < len(steps) else table.rows
        )
        if start and recording.unit == "row":
            rows = rows.with_column("step", rows.dense("step") - rows.dense("step")[0] + 1)
        yield replace(recording, table=rows), steps[start] if len(steps) else np.nan


def _starts(steps: Floats, at_any_rewind: bool) -> list[int]:
    rewinds = steps[1:] < steps[:-1]
    if not at_any_rewind:
        rewinds &= steps[1:] <= np.minimum.accumulate(steps)[:-1]
    return [0, *(np.flatnonzero(rewinds) + 1).tolist()]


def run_of(launches: list[Recording], source: Source, engine: Engine) -> Run:
    arguments = {name: value for launch in launches for name, value in launch.arguments.items()}
    table, unit = stacked([launch.table for launch in launches]), launches[-1].unit
    steps, epochs = (_last_count(table, name) for name in (TOTAL_STEPS, TOTAL_EPOCHS))
    reached = (
        _last_count(table.where(table.having([TOTAL_STEPS])), "step")
        if steps and engine is TRANSFORMERS
        else None
    )
    table, done = epochs_done(table.without(TOTAL_STEPS, TOTAL_EPOCHS, LINE), engine, unit)
    stated = state_from({name: arguments.get(name) for name in _INTERVALS})
    state = replace(
        stated,
        stated={},
        fields=State.fields,
        max_steps=steps or stated.max_steps,
        global_step=reached,
        epoch=done,
        # The number of epochs is only a default where the steps are given.
        num_train_epochs=epochs or (None if stated.max_steps else stated.num_train_epochs),
    )
    repairs = source.repairs + ("steps-inferred",) * (unit == "inferred step")
    source = replace(source, name=launches[0].name, engine=engine.name, repairs=repairs)
    run = as_run(table, source, state, unit.removeprefix("inferred "))
    given = given_by(arguments, "the logged arguments")
    return replace(run, given=given, restarts=_restarts(run, launches))


def _last_count(table: Table, name: str) -> int | None:
    last = table.columns[name][1][-1] if name in table else 0
    return int(last) if 1 <= last <= MAX_STEP else None


def _restarts(run: Run, launches: list[Recording]) -> tuple[int, ...]:
    steps = run.signal(*TRAINING_ROLES).steps
    firsts = [
        first for one in launches if len(first := one.table.dense("step")[leading_rows(one.table)][:1])
    ][1:]
    places = [int(steps.searchsorted(first[0])) for first in firsts] if run.has_steps else []
    return tuple(sorted({*run.restarts, *(int(steps[place - 1]) for place in places if place)}))
