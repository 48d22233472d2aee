"""Builds runs from what a tracker recorded: rows or single values, their times and the run's arguments."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from runlore.readers.arguments import given_by
from runlore.readers.columns import Columns, row_kind
from runlore.readers.limits import MAX_STEP, check_metric_count
from runlore.readers.names import MARKS, RUN_LABELS, SPLIT_LABELS, usual_names
from runlore.readers.trainer_state import state_from
from runlore.roles import TRAINING_ROLES, is_training_row
from runlore.run import Run, Source, State, numbered

Row = dict[str, Any]

_BATCH = 5000
# These come with every kind of row.
_COMPANIONS = ("epoch", "num_input_tokens_seen", "train_tokens_per_second")
_OF_ANY_SPLIT = ("step", "epoch", "elapsed_time")
_INTERVALS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")


class Point(NamedTuple):
    step: float
    # Seconds since 1970, or NaN.
    time: float
    name: str
    value: float


@dataclass
class Recording:
    """One launch, or all that a tracker keeps under one name. Its rows have the Trainer's names."""

    rows: list[Row]
    arguments: dict[str, Any] = field(default_factory=dict)
    name: str | None = None


def renamed(rows: list[Row]) -> list[Row]:
    logged = _names_in(rows)
    names = _usual_names(logged)
    if all(names.get(name) == name for name in logged):
        return rows
    return [{names[name]: value for name, value in row.items() if name in names} for row in rows]


def separated(rows: list[Row]) -> list[Recording]:
    """One recording for each run that the rows name, with a held-out split's metrics named as evaluations."""
    names = _names_in(rows)
    run, split = (
        next((name for name in labels if name in names), None) for labels in (RUN_LABELS, SPLIT_LABELS)
    )
    if not (run or split):
        return [Recording(rows)]
    runs = defaultdict(list)
    for row in rows:
        if str(row.pop(split or "", "")).lower().startswith(("val", "eval", "test", "dev")):
            row = {
                name if name in _OF_ANY_SPLIT or name == run else f"eval_{name.removeprefix('eval_')}": value
                for name, value in row.items()
                if name != "learning_rate"
            }
        runs[str(row.pop(run, "")) if run else ""].append(row)
    return [Recording(own, name=name or None) for name, own in runs.items()]


def rows_of(points: Iterable[Point], started: float | None = None) -> list[Row]:
    """Values logged one by one, put back into the rows that they were logged in."""
    points = list(points)
    names = _usual_names({point.name for point in points})
    kinds = {new: None if new in _COMPANIONS else row_kind(new) for new in names.values()}
    origin = min((point.time for point in points), default=0) if started is None else started
    rows: list[Row] = []
    row: Row = {}
    kind = None
    for step, time, logged, value in points:
        if (name := names.get(logged, "step")) == "step":
            continue
        own = kinds[name]
        if name in row or step != row.get("step") or (own and kind and own != kind):
            rows.append(row := {"step": step})
            kind = None
        row[name], kind = value, kind or own
        if own == "training" and time >= origin:
            row.setdefault("elapsed_time", time - origin)
    return rows


def _names_in(rows: list[Row]) -> set[str]:
    return {name for shape in set(map(tuple, rows)) for name in shape}


def _usual_names(names: set[str]) -> dict[str, str]:
    check_metric_count(len(names))
    return usual_names(names)


def as_runs(recordings: Iterable[Recording], source: Source) -> list[Run]:
    """A launch that starts part-way continues the run before it, if that has the same name."""
    groups: list[list[Recording]] = []
    for launch in (launch for recording in recordings for launch in _launches(recording)):
        if groups and groups[-1][0].name == launch.name and _continues(groups[-1], launch):
            groups[-1].append(launch)
        else:
            groups.append([launch])
    return numbered([run for group in groups if (run := _run(group, source)).metrics.keys() & MARKS])


def _training_steps(rows: list[Row]) -> Iterator[tuple[int, float]]:
    for place, row in enumerate(rows):
        if isinstance(step := row.get("step"), int | float) and is_training_row(tuple(row)):
            yield place, step


def _launches(recording: Recording) -> Iterator[Recording]:
    """Split wherever training starts over from its first step."""
    steps = [step for _, step in _training_steps(recording.rows)]
    # A resume runs steps again, so where none repeats the rows were only sorted by something else.
    if steps != sorted(steps) and len(set(steps)) == len(steps):
        rows = sorted(
            recording.rows,
            key=lambda row: step if isinstance(step := row.get("step"), int | float) else math.inf,
        )
        recording = replace(recording, rows=rows)
    starts, first, last = [0], math.inf, -math.inf
    for place, step in _training_steps(recording.rows):
        starts += [place] * (step <= first < last)
        first, last = min(first, step), step
    # Rows in no order, or newest first, are one run that needs sorting.
    if len(starts) > max(3, len(recording.rows) // 4):
        starts = [0]
    for start, end in zip(starts, [*starts[1:], len(recording.rows)], strict=True):
        yield replace(recording, rows=recording.rows[start:end])


def _first_step(launch: Recording) -> float | None:
    return next((step for _, step in _training_steps(launch.rows)), None)


def _continues(run: list[Recording], launch: Recording) -> bool:
    begun = next((step for earlier in run if (step := _first_step(earlier)) is not None), None)
    step = _first_step(launch)
    return begun is None or step is None or step > begun


def _run(launches: list[Recording], source: Source) -> Run:
    columns, arguments = Columns(), dict[str, Any]()
    for launch in launches:
        arguments |= launch.arguments
        for start in range(0, len(launch.rows), _BATCH):
            columns.add(launch.rows[start : start + _BATCH])
    stated = state_from({name: arguments.get(name) for name in _INTERVALS})
    # The number of epochs is only a default where the steps are given.
    state = replace(
        stated,
        stated={},
        fields=State.fields,
        num_train_epochs=None if stated.max_steps else stated.num_train_epochs,
    )
    run = columns.as_run(replace(source, name=launches[0].name), state)
    run = replace(run, given=given_by(arguments, "the logged arguments"), restarts=_restarts(run, launches))
    return _with_stated_plan(_without_epoch_index(run))


def _restarts(run: Run, launches: list[Recording]) -> tuple[int, ...]:
    steps = run.signal(*TRAINING_ROLES).steps
    firsts = [step for launch in launches if (step := _first_step(launch)) is not None][1:]
    places = [int(steps.searchsorted(step)) for step in firsts] if run.has_steps else []
    return tuple(sorted({*run.restarts, *(int(steps[place - 1]) for place in places if place)}))


def _with_stated_plan(run: Run) -> Run:
    """LLaMA-Factory and ms-swift state it in every row."""
    totals = run["total_steps"].finite.values
    if not len(totals) or not run.has_steps or not 1 <= totals[-1] <= MAX_STEP:
        return run
    metrics = {name: series for name, series in run.metrics.items() if name != "total_steps"}
    reached = int(run["total_steps"].steps[-1])
    return replace(
        run, metrics=metrics, state=replace(run.state, max_steps=int(totals[-1]), global_step=reached)
    )


def _without_epoch_index(run: Run) -> Run:
    """Lightning numbers the epoch that is under way, where the Trainer counts how much is done."""
    epochs = run["epoch"].finite.values
    if len(epochs) < 3 or (epochs % 1).any() or epochs[0] != 0 or epochs[1] != 0:
        return run
    return replace(run, metrics={"epoch_index" if n == "epoch" else n: s for n, s in run.metrics.items()})
