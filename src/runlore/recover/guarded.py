"""Takes a guard's work out of a log, so that what it undid is not diagnosed as if it had stood."""

from dataclasses import replace

import numpy as np

from runlore.report import Event
from runlore.roles import is_held_out
from runlore.run import Run
from runlore.series import Series

# These go on whatever the weights do.
_CLOCKS = ("epoch", "learning_rate", "num_tokens", "elapsed_time", "remaining_time", "step_time")


def as_it_stands(run: Run) -> Run:
    """Without the rows that average in skipped or undone steps, and with the rate as it was scheduled."""
    if not run.interventions or not run.has_steps:
        return run
    # A stop that the run went on from is history.
    overruled = [item for item in run.interventions if item.action == "stop" and item.step < run.last_step]
    run = replace(run, interventions=tuple(item for item in run.interventions if item not in overruled))
    undone = [(i.first_step, i.step) for i in run.interventions if i.action in ("skip", "rollback")]
    metrics = {
        name: series if name in _CLOCKS else _without(series, undone, averaged=not is_held_out(name))
        for name, series in run.metrics.items()
    }
    logged = run.signal("learning_rate")
    rate: Series = logged
    for item in run.interventions:
        if item.factor != 1 and len(rate):
            rate = Series(
                rate.steps, np.where(rate.steps > item.step, rate.values / item.factor, rate.values)
            )
            metrics[logged.name] = rate
    return replace(run, metrics={name: series for name, series in metrics.items() if len(series)})


def _without(series: Series, spans: list[tuple[int, int]], averaged: bool) -> Series:
    kept = np.ones(len(series), bool)
    for first, last in spans:
        # A training row is the mean of the steps since the row before it.
        kept[series.steps.searchsorted(first) : series.steps.searchsorted(last) + averaged] = False
    return series[kept]


def guard_events(run: Run) -> list[Event]:
    return [
        Event(f"guard-{item.action}", item.step, item.text, item.steps if item.action == "skip" else 1)
        for item in run.interventions
        if item.action != "preflight"
    ]
