"""What keeps runs from being a fair match: other held-out data, or another amount of training data."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from runlore.compare.entry import Entry
from runlore.report import Report
from runlore.roles import is_held_out
from runlore.stats import median
from runlore.words import number

Span = tuple[float, float]

# The Trainer rounds an evaluation's time to four decimals and its speed to three.
_TIME_ROUNDING, _SPEED_ROUNDING = 5e-5, 5e-4
_SAME_AMOUNT = 0.05
_OTHER_DATA = "it was scored on other data"


def caveats(reports: Sequence[Report], metric: str, step: int) -> list[tuple[str, ...]]:
    """For each run, how it differs from most. Where runs split evenly, the first sets the norm."""
    found: list[list[str]] = [[] for _ in reports]
    if is_held_out(metric):
        for place, own, usual in _odd(reports, lambda report: _held_out_rows(report, metric)):
            found[place].append(f"{_OTHER_DATA}: {own} rows, not {usual}")
    measures: dict[str, Callable[[Report], Span | None]] = {
        "examples": lambda report: _about(step * _batch(report)),
        "tokens": lambda report: _at(
            report, report.run.first_of("num_input_tokens_seen", "num_tokens"), step
        ),
        "epochs": lambda report: _at(report, "epoch", step),
    }
    # A policy's tokens are its own doing, and epochs count only where nothing surer does.
    if any(report.objective != "supervised" for report in reports):
        del measures["tokens"]
    differs = set()
    for unit, measure in measures.items():
        for place, own, usual in _odd(reports, measure):
            if place not in differs:
                differs.add(place)
                is_other_set = unit == "epochs" and all(math.isfinite(_batch(report)) for report in reports)
                how = "trains on a set of another size" if is_other_set else "had seen another amount of data"
                found[place].append(f"it {how}: {own} {unit} by then, not {usual}")
    return list(map(tuple, found))


def by_ends(entries: Sequence[Entry], higher: bool) -> list[Entry]:
    """The finished runs, best first, each at its own end. That is fair to a smaller batch."""
    over = [entry for entry in entries if entry.final_value is not None and math.isfinite(entry.final_value)]
    alike = [entry for entry in over if not any(text.startswith(_OTHER_DATA) for text in entry.caveats)]
    return sorted(alike, key=lambda entry: entry.final_value or 0, reverse=higher)


def _odd(reports: Sequence[Report], measure: Callable[[Report], Span | None]) -> list[tuple[int, str, str]]:
    spans = {place: span for place, report in enumerate(reports) if (span := measure(report))}
    if len(spans) < 2:
        return []
    lows, highs = np.array(list(spans.values())).T
    low, high = max(spans.values(), key=lambda span: ((lows <= span[1]) & (highs >= span[0])).sum())
    return [
        (place, _text(span), _text((low, high)))
        for place, span in spans.items()
        if span[0] > high or span[1] < low
    ]


def _text(span: Span) -> str:
    return f"{round(sum(span) / 2):,}" if span[1] > 100 else number(sum(span) / 2)


def _about(amount: float, rounding: float = 0) -> Span | None:
    slack = _SAME_AMOUNT * amount + rounding
    return (amount - slack, amount + slack) if math.isfinite(amount) and amount > 0 else None


def _batch(report: Report) -> float:
    setting = report.recipe.get("effective_batch_size")
    return (
        float(setting.value)
        if setting and setting.certainty != "estimate" and report.run.has_steps
        else math.nan
    )


def _at(report: Report, name: str, step: int) -> Span | None:
    series = report.run[name].finite
    if not len(series) or not report.run.has_steps or step > series.steps[-1] + 2 * series.interval:
        return None
    # Older releases round the epoch to two decimals.
    return _about(float(np.interp(step, series.steps, series.values)), 0.005)


def _held_out_rows(report: Report, metric: str) -> Span | None:
    """An evaluation's time by its speed."""
    prefixes = [name.removesuffix("runtime") for name in report.run.metrics if name.endswith("runtime")]
    prefix = max((prefix for prefix in prefixes if prefix and metric.startswith(prefix)), key=len, default="")
    times = report.run[f"{prefix}runtime"].finite
    speeds = report.run[f"{prefix}samples_per_second"].finite.at(times.steps)
    if not (known := np.isfinite(speeds)).any():
        return None
    rows = median((times.values * speeds)[known])
    slack = median((_TIME_ROUNDING * speeds + _SPEED_ROUNDING * times.values)[known]) + 0.01 * rows
    return rows - slack, rows + slack
