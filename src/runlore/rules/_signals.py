"""Measurements that several rules share."""

import math
from dataclasses import dataclass

import numpy as np

from runlore.recover import Facts
from runlore.recover.selection import evaluation_scores
from runlore.report import Span
from runlore.roles import direction_of
from runlore.series import Series
from runlore.stats import (
    Flags,
    Floats,
    Ints,
    head,
    mean,
    mean_error,
    tail,
    trend,
    true_spans,
)

_MOST_SPANS = 50


def live_loss(facts: Facts) -> Series:
    """The training loss without the zeros that stand for NaN or for a batch with no labels."""
    loss = facts.run["loss"].finite
    return loss if loss.values.all() else loss[loss.values != 0]


def not_finite_at(series: Series, steps: Ints) -> Flags:
    """Where the series logs NaN or infinity, as opposed to nothing."""
    logged: Flags = Series(series.steps, (~np.isfinite(series.values)).astype(float)).at(steps) == 1
    return logged


def steps_covered(facts: Facts, series: Series, first: int = 0, last: int = -1) -> int:
    """Steps that these rows account for. Without steps, each row counts as one."""
    start, end = series.span(first, last)
    return end - start + (series.interval if facts.run.has_steps and len(series) > 1 else 1)


def too_soon_to_tell(facts: Facts) -> bool:
    """Whether so little of a long plan has run that slow progress would not show yet."""
    return facts.run.last_step < min(0.5 * (facts.progress.planned_steps or 0), 5000)


def step_before(series: Series, row: int) -> int:
    return int(series.steps[row - 1]) if row else 0


def step_before_bad_update(facts: Facts, series: Series, row: int) -> int:
    """A step's loss is measured before its update, so the update of the last good row may be the bad one."""
    step = step_before(series, row)
    held_out = facts.run["eval_loss"].between(0, step)
    is_shown = (
        len(held_out) > 1
        and held_out.steps[-1] == step
        and not held_out.values[-1] < 1.5 * held_out.values[-2]
    )
    is_likely = facts.run.has_steps and series.steps[row] == step + 1
    return max(step - bool(is_shown or is_likely), 0)


def spans_of(series: Series, flags: Flags, bridge: int = 0) -> tuple[Span, ...]:
    """The stretches that are flagged; past a readable number, the last takes in all the rest."""
    spans = [series.span(first, last) for first, last in true_spans(flags, bridge)]
    return (
        tuple(spans)
        if len(spans) <= _MOST_SPANS
        else (*spans[: _MOST_SPANS - 1], (spans[_MOST_SPANS - 1][0], spans[-1][1]))
    )


@dataclass(frozen=True)
class Shift:
    """The mean of a series early and late, and the standard error of their difference."""

    early: float
    late: float
    error: float

    @property
    def change(self) -> float:
        return self.late - self.early

    def rose(self, errors: float = 3) -> bool:
        return self.change > errors * self.error

    def fell(self, errors: float = 3) -> bool:
        return self.change < -errors * self.error


def shift(values: Floats, share: float = 0.2) -> Shift:
    if len(values) < 2:
        return Shift(mean(values), mean(values), math.inf)
    early, late = head(values, share), tail(values, share)
    return Shift(mean(early), mean(late), mean_error(values, len(early)) * math.sqrt(2))


def improves(values: Floats, sign: int = 1) -> bool:
    """Whether a series moves this way beyond its noise, steadily or in a quick start."""
    change, error = trend(sign * values)
    if change > 2.5 * error:
        return True
    rest = sign * mean(tail(values, 0.7))
    starts = {max(1, len(values) // part) for part in (5, 10, 25, 100)}
    return any(rest - sign * mean(values[:rows]) > 3 * mean_error(values[rows:], rows) for rows in starts)


def evaluation_improves(facts: Facts, since: int = 0, fall: float = 0.01) -> bool:
    """Whether held-out loss fell by this share from `since` on and ended near its best."""
    for name in facts.eval_loss_names:
        values = facts.run[name].finite.between(since).values
        if len(values) > 1 and values[-1] < (1 - fall) * values[0] and values[-1] <= 1.02 * values.min():
            return True
    return False


def task_scores(facts: Facts) -> dict[str, int]:
    """Held-out metrics of the task itself, each with the direction in which it is better."""
    names = [
        n for n in evaluation_scores(facts.run) if not n.endswith(("loss", "perplexity", "token_accuracy"))
    ]
    return {
        name: sign for name in names[:200] if (sign := direction_of(name)) and len(facts.run[name].finite)
    }
