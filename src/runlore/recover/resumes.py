"""Finds resumes. A trainer state has no marker for one, so each kind of clue is looked for."""

from collections.abc import Iterator

import numpy as np

from runlore.recover.rate import RateHistory
from runlore.report import Event
from runlore.run import Run, Series
from runlore.words import number

_MOST_RESUMES = 200


def find_resumes(run: Run, rates: RateHistory) -> list[Event]:
    if not run.has_steps:
        return []
    found: list[Event] = []
    reach = run["loss"].interval if len(run["loss"]) > 1 else 1
    for step, why in _clues(run, rates):
        # Two clues to one resume can differ by a logging interval.
        if all(abs(step - event.step) > reach for event in found) and len(found) < _MOST_RESUMES:
            found.append(Event("resume", step, why))
    return sorted(found, key=lambda event: event.step)


def _clues(run: Run, rates: RateHistory) -> Iterator[tuple[int, str]]:
    for step in run.restarts:
        yield step, "the log goes on again from there"
    last_trained = int(run["loss"].steps[-1]) if "loss" in run else 0
    for summary in run.summaries:
        if 0 < summary["step"] < last_trained:
            yield int(summary["step"]), "training goes on after a closing summary"
    for name, why in (
        ("epoch", "the epoch counter goes back there"),
        ("num_tokens", "the token counter restarts there"),
    ):
        series = run[name].finite
        if name == "epoch" and "loss" in run:
            steps = run["loss"].steps
            series = Series(steps, series.at(steps)).finite
        before, after = series.values[:-1], series.values[1:]
        # Under accumulation the epoch can slip back a little at an epoch's end.
        drops = np.flatnonzero(
            after < before - np.minimum(0.3 * before, 0.1 if name == "epoch" else np.inf) - 1e-300
        )
        for row in drops.tolist() if len(drops) <= max(3, len(series) // 10) else ():
            yield _checkpoint_between(run, *series.span(row, row + 1)), why
    for change in rates.changes:
        save = run.state.save_steps
        if not save or change.afresh or change.step % save < run["learning_rate"].interval + 1:
            yield change.step, "the learning rate leaves its curve there"
    if start := launch_start(run):
        yield (
            start,
            f"train_loss ({number(run.summaries[-1]['train_loss'])}) sums only the losses after about there",
        )


def _checkpoint_between(run: Run, before: int, after: int) -> int:
    save = run.state.save_steps
    saved = (after - 1) // save * save if save else 0
    return max(saved, before)


def launch_start(run: Run) -> int | None:
    """Where the last launch began, if its `train_loss` is too low to cover the whole run.

    Before transformers 5.19 that figure is the launch's summed loss over all steps since step 0.
    """
    loss, summary = run["loss"], run.summaries[-1] if run.summaries else {}
    if not (summary.get("train_loss", 0) > 0 and len(loss) > 2 and len(loss.finite) == len(loss)):
        return None
    values, widths = loss.finite.values, np.diff(loss.steps, prepend=0)
    # Rows must tile the run: each is the mean of the steps since the one before.
    if values.min() < 0 or summary["step"] < loss.steps[-1] or widths.max() > 2 * loss.interval:
        return None
    unlogged = (summary["step"] - loss.steps[-1]) * values[-1]
    remaining = (values * widths)[::-1].cumsum()[::-1] + unlogged
    claimed = summary["train_loss"] * summary["step"]
    doubt = unlogged + 1e-3 * remaining[0] + 1e-4 * summary["step"]
    if claimed > remaining[0] - 2 * doubt - 0.01 * remaining[0]:
        return None
    starts = loss.steps - widths
    start = float(np.interp(-claimed, -np.append(remaining, 0), np.append(starts, summary["step"])))
    # A subclass can log a loss on another scale, so the step must also be one that was saved.
    for grid in (
        run.state.save_steps,
        round(summary["step"] / summary["epoch"]) if summary.get("epoch", 0) > 1 else None,
    ):
        saved = round(start / grid) * grid if grid and grid >= 2.5 * loss.interval else 0
        if (
            0 < saved < summary["step"]
            and abs(np.interp(saved, starts, remaining) - claimed) <= doubt + 0.005 * claimed
        ):
            return saved
    return None
