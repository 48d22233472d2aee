"""From rows to the steps that a finding names."""

from runlore.recover import Facts
from runlore.report import Span
from runlore.series import Series
from runlore.stats import Flags, true_spans

_MOST_SPANS = 50


def steps_covered(facts: Facts, series: Series) -> int:
    """Steps that these rows account for. Without steps, each row counts as one."""
    start, end = series.span()
    return end - start + (series.interval if facts.run.has_steps and len(series) > 1 else 1)


def step_before(series: Series, row: int) -> int:
    return int(series.steps[row - 1]) if row else 0


def last_good(facts: Facts, series: Series, row: int) -> int | None:
    """The step before a fault from this row on, unless an excerpt opens with the fault."""
    return step_before(series, row) if row or facts.from_start else None


def step_before_bad_update(facts: Facts, series: Series, row: int) -> int:
    """A step's loss is measured before its update, so the update of the last good row may be the bad one."""
    step = step_before(series, row)
    held_out = facts.run.signal("eval_loss").between(0, step)
    is_shown = (
        len(held_out) > 1
        and held_out.steps[-1] == step
        and not held_out.values[-1] < 1.5 * held_out.values[-2]
    )
    is_likely = facts.run.has_steps and series.steps[row] == step + 1
    return max(step - bool(is_shown or is_likely), 0)


def spans_of(series: Series, flags: Flags, bridge: int = 0) -> list[Span]:
    """The stretches that are flagged; past a readable number, the last takes in all the rest."""
    spans = [series.span(first, last) for first, last in true_spans(flags, bridge)]
    rest = spans[_MOST_SPANS - 1 :]
    return spans[: _MOST_SPANS - 1] + ([(rest[0][0], rest[-1][1])] if rest else [])
