"""Splits console rows into launches of the job, and joins resumed launches into runs."""

from dataclasses import dataclass
from itertools import pairwise

from runlore.readers.console import notices
from runlore.readers.console.bars import Bar, Bars, stamp_steps
from runlore.readers.console.lines import Row
from runlore.readers.limits import MAX_STEP


@dataclass
class Launch:
    rows: list[Row]
    # Everything that this launch printed, and the part after its last progress.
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
        own = bars.training(group, start, end)
        launch = Launch(group, text[start:end], text[_last_progress(group, own) : end])
        _find_steps(launch, own)
        if runs and _continues(runs[-1], launch):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    return runs


def _last_progress(rows: list[Row], bars: list[Bar]) -> int:
    """An error that training outlived is not what ended it."""
    return max([rows[-1].end, *[bar.place for bar in bars if bar.done == bars[-1].done][:1]])


def _split(rows: list[Row], text: str) -> list[list[Row]]:
    groups: list[list[Row]] = [[]]
    previous: Row | None = None
    closed = False
    for row in rows:
        if (
            row.trains
            and previous
            and (closed or _went_back(previous, row) or notices.relaunches(text, previous.end, row.start))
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


def _find_steps(launch: Launch, own: list[Bar]) -> None:
    rows = launch.rows
    stated = [row.values.pop("total_steps") for row in rows if "total_steps" in row.values]
    stated = [total for total in stated if 1 <= total <= MAX_STEP]
    launch.planned_steps = int(stated[-1]) if stated else notices.planned_steps(launch.text)
    if all("step" in row.values for row in rows if row.trains) or stamp_steps(rows, own):
        if own and own[-1].total >= max(row.values.get("step", 0) for row in rows):
            launch.planned_steps = launch.planned_steps or own[-1].total
            launch.reached = own[-1].done if own[-1].total == launch.planned_steps else None
        return
    launch.planned_steps = launch.planned_steps or (own[-1].total if own else None)
    launch.steps_inferred = _steps_from_epochs(launch, bool(own) and own[-1].done == own[-1].total)


def _steps_from_epochs(launch: Launch, bar_is_full: bool) -> bool:
    """Number evenly spaced rows by the logging interval, where the steps in an epoch can be told."""
    marks = [row.values.get("epoch", -1.0) for row in launch.rows if row.trains]
    per_epoch = _steps_per_epoch(launch, bar_is_full)
    if not (per_epoch and len(marks) >= 3 and 0 <= marks[0] < marks[-1] < MAX_STEP / per_epoch):
        return False
    gap, slack = marks[-1] * per_epoch / len(marks), 0.006 * per_epoch + 1
    interval = round(gap)
    even = all(
        abs(mark * per_epoch - n * interval) <= slack + 0.01 * n * interval for n, mark in enumerate(marks, 1)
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
        if row.closes and (planned := launch.planned_steps or max(step, round(_summary_steps(row)))):
            launch.planned_steps = planned
            row.values["step"] = planned if estimate > 0.98 * planned else row.values["step"]
    return True


def _summary_steps(closing: Row) -> float:
    steps = closing.values.get("train_runtime", 0) * closing.values.get("train_steps_per_second", 0)
    return steps if 0 < steps <= MAX_STEP else 0


def _steps_per_epoch(launch: Launch, bar_is_full: bool) -> float | None:
    banner = notices.banner(launch.text)
    if banner.keys() >= {"dataset_size", "effective_batch_size"}:
        return float(banner["dataset_size"].value / banner["effective_batch_size"].value)
    closing = next((row for row in launch.rows if row.closes), None)
    rates = [row.values["learning_rate"] for row in launch.rows if "learning_rate" in row.values]
    # The summary's speed counts the planned steps, which are those run only if nothing stopped it early.
    ran_to_plan = bar_is_full or (
        len(rates) > 2 and rates[-1] <= min(0.1 * max(rates), rates[-2] - rates[-1])
    )
    if not (closing and ran_to_plan and closing.values.get("epoch", 0) > 0.01):
        return None
    return (launch.planned_steps or _summary_steps(closing)) / closing.values["epoch"]
