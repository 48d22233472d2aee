"""How the loss, the reward and the evaluations moved. Each trend word comes from a detector."""

from collections.abc import Iterator, Sequence

import numpy as np

from runlore.detect.level import Level
from runlore.outcomes import best_row, improves
from runlore.recover import Facts
from runlore.report import Finding
from runlore.roles import Signal, is_loss_term
from runlore.rules import voids_loss
from runlore.stats import (
    bin_means,
    bin_starts,
    final_stretch,
    mean,
    median,
    noise,
    running_median,
    tail,
    true_spans,
)
from runlore.words import count, listing, number

_BINS = 40
_MOST_COMPONENTS = 6


def main_metric(facts: Facts, findings: Sequence[Finding]) -> Iterator[str]:
    logged = (facts.is_reinforcement and facts.run.signal("reward")) or facts.run.signal("loss")
    if not logged and (terms := [name for name in facts.run.metrics if is_loss_term(name)]):
        keys = listing([facts.run.logged_as.get(name, name) for name in terms])
        yield f"The loss is logged as {keys}, with no total to judge it by."
        return
    if not logged:
        interval = facts.run.state.logging_steps or 0
        why = f": `logging_steps` is {interval:,}, beyond its last step" * (
            interval > facts.run.last_step > 0
        )
        yield f"No training loss was logged{why}."
        if facts.run.summaries and "train_loss" in facts.run.summaries[-1]:
            yield f"Its mean over the run was {number(facts.run.summaries[-1]['train_loss'])}."
        return
    subject, series = f"The {logged.role}", logged.finite
    if logged.role == "loss" and any(map(voids_loss, findings)):
        series = series[: final_stretch(series.values == 0)]
    if not len(series):
        yield f"{subject} is {number(logged.values[-1])} throughout."
        return
    is_cut = series.steps[-1] < logged.steps[-1]
    until = f", and after {facts.at(series.steps[-1])} it is {number(logged.values[-1])}" * bool(is_cut)
    if len(series) == 1:
        yield f"{subject} is {number(series.values[0])} at {facts.at(series.steps[0])}{until}."
        return
    signal = next(
        (s for s in (facts.loss, facts.reward) if s.name == logged.name and len(s) == len(series)),
        logged.only(series),
    )
    yield f"{subject} {_course(facts, signal)}{until}."
    if facts.trend(signal).is_better and all(finding.rule != "epoch-staircase" for finding in findings):
        yield from _second_wind(facts, signal)


def _course(facts: Facts, signal: Signal) -> str:
    trend, values = facts.trend(signal), signal.values
    first, last = trend.first, trend.latest
    start, end = _quoted(first, "first"), _quoted(last, "last")
    moves, back = np.diff(values), trend.setback
    went_back = back.size > 0.2 and back.score > 5 and back.size > 0.1 * back.gain
    if not moves.any():
        return f"is {number(values[0])} in every row"
    if went_back and back.gain > 0.2 and trend.was_better:
        down, up = ("falls", "climbs") if signal.direction < 0 else ("rises", "falls")
        # After a blow-up it may be on its way back.
        up = (
            up
            if abs(values - back.best.value)[back.onset :].argmax() >= (len(values) - back.onset) // 2
            else "jumps back, and comes"
        )
        return f"{down} from {start} to about {number(back.best.value)}, then {up} to {end}"
    is_monotone = ((moves >= 0).all() or (moves <= 0).all()) and np.ptp(values) > 0.01 * abs(values[0])
    is_better = signal.direction * (last.value - first.value) > 0
    if number(first.value) != number(last.value) and (
        is_monotone or (trend.is_better if is_better else went_back)
    ):
        return f"{'falls' if last.value < first.value else 'rises'} from {start} to {end}"
    if number(values.min(), 4) == number(values.max(), 4):
        return f"stays at {number(values[0], 4)}"
    if np.ptp(values) < 0.1 * abs(mean(values)) and abs(last.value / (first.value or 1) - 1) < 0.04:
        return f"stays between {number(values.min(), 4)} and {number(values.max(), 4)}"
    spread = f"with rows between {number(values.min())} and {number(values.max())}"
    if first.rows > 1:
        # Noise that hides any trend would make up one between two short stretches.
        early, late = (number(level.value) for level in trend.thirds)
        return f"averages {early} over the first third of its rows and {late} over the last, {spread}"
    return f"goes from {start} to {end}, {spread}"


def _quoted(level: Level, side: str) -> str:
    return number(level.value) + f" (mean of the {side} {level.rows:,} rows)" * (level.rows > 1)


def _second_wind(facts: Facts, series: Signal) -> Iterator[str]:
    """A plateau, and then a second descent (or, for a reward, ascent)."""
    if len(series) < _BINS:
        return
    sign = -series.direction
    levels, steps = sign * bin_means(series.values, _BINS), series.steps[bin_starts(len(series), _BINS)]
    gains = levels[:-2] - levels[2:]
    for first, last in true_spans(np.abs(gains) < 0.3 * gains[_BINS // 5 :].max()):
        level, later = levels[last + 1], levels[last + 1] - levels[-1]
        epoch = float(facts.epochs_at(steps[last + 2 : last + 3])[0])
        # A plateau that ends with its epoch is a step of the usual staircase.
        is_flat = abs(levels[first] - level) < 0.4 * later and not (
            epoch > 0.8 and min(epoch % 1, -epoch % 1) < 0.15
        )
        is_large = later > max(0.2 * (levels[0] - levels[-1]), 10 * noise(levels), 0.1 * abs(level))
        is_slower = (levels[first] - level) / (last + 1 - first) < 0.5 * later / (_BINS - 2 - last or 1)
        if last - first >= 4 and last < len(gains) - 3 and is_flat and is_large and is_slower:
            yield (
                f"It lingers near {number(sign * median(levels[first : last + 2]), 2)} from about "
                f"{facts.at(_round(steps[first]))} to {_round(steps[last + 2]):,}, "
                f"then {'climbs' if sign < 0 else 'descends'}."
            )
            return


def _round(step: int) -> int:
    return int(float(f"{step:.2g}"))


def action_and_video(facts: Facts) -> Iterator[str]:
    """A world-action model's total can fall while one of its two terms does not."""
    clauses, terms = [], [name for name in facts.run.metrics if is_loss_term(name)]
    for kind, words in (("action", ("action",)), ("video", ("dynamics", "video"))):
        name = next((name for name in terms if any(word in name for word in words)), None)
        if name and len(series := facts.run[name].finite) > 2:
            term = Signal(series.steps, series.values, name=name, role="loss")
            clauses.append(f"{kind} loss, {facts.run.logged_as.get(name, name)}, {_course(facts, term)}")
    if len(clauses) == 2:
        yield f"The {clauses[0]}. The {clauses[1]}."


def held_out(facts: Facts) -> Iterator[str]:
    for signal in (*facts.eval_losses[: not facts.is_reinforcement], *facts.scores[:1]):
        if not len(rows := signal.finite):
            continue
        row = best_row(signal)
        picked = rows.values[[0, row, -1]].tolist()
        # As many digits as it takes for different values to read differently.
        apart = {*picked, signal.full_scale or picked[0]}
        digits = next((d for d in range(3, 8) if len({number(v, d) for v in apart}) == len(apart)), 8)
        first, best, last = (number(value, digits) for value in picked)
        subject, missing = signal.name, len(signal) - len(rows)
        is_stale = bool(rows.steps[-1] < 0.9 * facts.run.last_step and not missing)
        if missing:
            subject += f" is not finite at {missing:,} of {count(len(signal), 'evaluation')}. Otherwise it"
        if len(rows) == 1:
            yield f"{subject} is {last} at {facts.at(rows.steps[0])}."
        elif not np.ptp(rows.values):
            yield f"{subject} is {last}{' at every evaluation' * (not missing)}."
        elif row and picked[1] == picked[2]:
            when = f", at its last evaluation, {facts.at(rows.steps[-1])}" * is_stale
            yield f"{subject} goes from {first} to {last}, its best{when}."
        else:
            where = (
                f"starts at {first}, is best at {facts.at(rows.steps[row])}"
                if row
                else "is best at its first evaluation"
            )
            end = (
                f"is {last} at its last evaluation, {facts.at(rows.steps[-1])}"
                if is_stale
                else f"ends at {last}"
            )
            yield f"{subject} {where}, {best}, and {end}."


def components(facts: Facts) -> Iterator[str]:
    parts = [part for part in facts.components.values() if len(part) >= 10]
    if len(parts) > 1:
        clauses = [f"{part.name} {_component_course(facts, part)}" for part in parts[:_MOST_COMPONENTS]]
        more = f"; and {len(parts) - len(clauses)} more" if len(parts) > len(clauses) else ""
        yield f"Of its parts, {'; '.join(clauses)}{more}."


def _component_course(facts: Facts, part: Signal) -> str:
    values, trend = part.values, facts.trend(part)
    first, last, ceiling = trend.start.value, trend.end.value, values.max()
    if not np.ptp(values):
        return f"is always {number(values[0])}"
    if not trend.is_better:
        early, late = trend.thirds
        if late.above(early) > 4 and trend.change > 0.05:
            return f"falls from about {number(early.value, 2)} to {number(late.value, 2)}"
        return f"averages {number(mean(values), 2)}"

    def reaches(level: float, window: int) -> int:
        return int((running_median(values, max(3, window)) >= level - 0.1 * (level - first)).argmax())

    # Its maximum is not logged, but a value that many rows reach and none passes is one.
    if mean(tail(values, 0.3) == ceiling) > 0.3 and last >= ceiling - 0.05 * (ceiling - first):
        return f"saturates at {number(ceiling, 2)} by {facts.at(part.steps[reaches(ceiling, 3)])}"
    row = reaches(last, len(values) // 10)
    if row < 0.7 * len(values) and not improves(facts, part, part.steps[row]):
        return (
            f"rises from {number(first, 2)} and stalls near {number(mean(values[row:]), 2)} from "
            f"{facts.at(_round(part.steps[row]))}"
        )
    return f"rises from about {number(first, 2)} to {number(last, 2)}"
