"""Splits console rows into launches of the job, and joins resumed launches into runs."""

from dataclasses import dataclass
from itertools import pairwise

from runlore.readers.console import notices
from runlore.readers.console.bars import Bars, stamp_steps
from runlore.readers.console.lines import Row
from runlore.readers.limits import MAX_STEP


@dataclass
class Launch:
    rows: list[Row]
    # Everything that this launch printed, and the part after its last row.
    text: str
    aftermath: str
    planned_steps: int | None = None
    reached: int | None = None
    steps_inferred: bool = False


def split_runs(rows: list[Row], text: str, bars: Bars | None) -> list[list[Launch]]:
    if bars is None:
        return []
    groups = _split(rows, text)
    # A launch's preamble starts at its banner; what lies before that is the last one's crash.
    cuts = [notices.launch_start(text, before[-1].end, after[0].start) for before, after in pairwise(groups)]
    runs: list[list[Launch]] = []
    for group, start, end in zip(groups, [0, *cuts], [*cuts, len(text)], strict=True):
        launch = Launch(group, text[start:end], text[group[-1].end : end])
        _find_steps(launch, bars, start, end)
        if runs and _continues(runs[-1], launch):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    return runs


def _split(rows: list[Row], text: str) -> list[list[Row]]:
    groups: list[list[Row]] = [[]]
    previous: Row | None = None
    closed = False
    for row in rows:
        if (
            row.trains
            and previous
            and (closed or _went_back(previous, row) or notices.has_banner(text, previous.end, row.start))
        ):
            groups.append([])
        if row.trains:
            previous = row
        closed = row.closes or (closed and not row.trains)
        groups[-1].append(row)
    return groups


def _went_back(before: Row, after: Row) -> bool:
    if "step" in before.values and "step" in after.values:
        return after.values["step"] < before.values["step"]
    # Under accumulation the epoch can slip back by a rounding step at an epoch's end.
    return after.values.get("epoch", float("inf")) < before.values.get("epoch", 0) - 0.025


def _continues(run: list[Launch], launch: Launch) -> bool:
    """A launch that starts well past the run's own start was resumed from a checkpoint."""
    if notices.resumed_from(launch.text):
        return True
    first, later = (next((row.values for row in part.rows if row.trains), {}) for part in (run[0], launch))
    clock = "step" if "step" in first and "step" in later else "epoch"
    marks = [row.values[clock] for row in launch.rows if row.trains and clock in row.values][:20]
    if len(marks) < 2 or clock not in first:
        return clock in first and bool(marks) and marks[0] > first[clock] + 0.015
    gap = (marks[-1] - marks[0]) / (len(marks) - 1)
    return marks[0] > max(first[clock], 1.5 * gap + 0.015)


def _find_steps(launch: Launch, bars: Bars, start: int, end: int) -> None:
    rows = launch.rows
    own = bars.training(rows, start, end)
    stated = [row.values.pop("total_steps") for row in rows if "total_steps" in row.values]
    stated = [total for total in stated if 1 <= total <= MAX_STEP]
    launch.planned_steps = int(stated[-1]) if stated else notices.planned_steps(launch.text)
    if all("step" in row.values for row in rows if row.trains) or stamp_steps(rows, own):
        if own and own[-1].total >= max(row.values.get("step", 0) for row in rows):
            launch.planned_steps = launch.planned_steps or own[-1].total
            launch.reached = own[-1].done if own[-1].total == launch.planned_steps else None
        return
    launch.planned_steps = launch.planned_steps or (own[-1].total if own else None)
    launch.steps_inferred = _steps_from_epochs(launch)


def _steps_from_epochs(launch: Launch) -> bool:
    """Number evenly spaced rows by the logging interval, where the plan gives the steps in an epoch."""
    training = [row for row in launch.rows if row.trains]
    closing = next((row.values for row in launch.rows if row.closes), {})
    # A summary's speed is computed from the planned steps.
    planned = launch.planned_steps or closing.get("train_runtime", 0) * closing.get(
        "train_steps_per_second", 0
    )
    epochs = closing.get("epoch") or notices.planned_epochs(launch.text)
    asked = notices.planned_epochs(launch.text)
    if closing and epochs and ((asked and epochs < asked - 1) or (not asked and -epochs % 1 > 0.1)):
        return False
    marks = [row.values.get("epoch", -1.0) for row in training]
    if not (epochs and 1 <= planned <= MAX_STEP and len(marks) >= 3 and 0 <= marks[0] < marks[-1] <= epochs):
        return False
    per_epoch = planned / epochs
    gap = marks[-1] * per_epoch / len(marks)
    interval = round(gap) if gap <= MAX_STEP else 0
    slack = 0.006 * per_epoch + 1
    even = all(
        abs(mark * per_epoch - number * interval) <= slack + 0.01 * number * interval
        for number, mark in enumerate(marks, 1)
    )
    if not interval or not even or abs(gap - interval) > 0.02 * interval:
        return False
    step = 0
    for row in launch.rows:
        step += interval * row.trains
        estimate = row.values.get("epoch", 0) * per_epoch
        row.values["step"] = (
            step if row.trains or not step + slack < estimate <= MAX_STEP else round(estimate)
        )
        if row.closes:
            launch.planned_steps = launch.planned_steps or max(step, round(planned))
            row.values["step"] = launch.planned_steps
    return True
