"""What to run next: the value of a swept setting at which a fit puts the best result."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runlore.compare import fairness, repeats, scores, settings
from runlore.compare.entry import Entry
from runlore.report import Report
from runlore.stats import Floats, mean, median, tail
from runlore.words import number

_SWEPT = ("learning_rate", "beta", "kl_coef", "weight_decay", "warmup_steps")
# How far to go past the edge. Results can improve in a straight line right up to a cliff, so never far.
_SHORTEST_STRIDE, _LONGEST_STRIDE = 1.15, 3
# A value this near to another is much the same.
_NEAR = 1.3


@dataclass(frozen=True)
class Suggestion:
    setting: str
    value: float
    at_edge: bool
    why: str


def suggest(entries: Sequence[Entry], metric: str, higher: bool, step: int | None) -> Suggestion | None:
    """`entries` are the ranked runs, best first, and then any that blew up before they could be ranked."""
    # In a grid over batches, the runs that count are those alike to the one that ends best.
    ender = next(iter(fairness.by_ends(entries, higher) if not step else ()), None)
    usual = ender.caveats if ender else ()
    fair = [entry for entry in entries if entry.report and (entry.caveats == usual or entry.why)]
    sound = [entry for entry in fair if entry.is_finite and not scores.blew_up(entry.report)]
    if not sound:
        return None
    # Early steps favour a high rate, so runs that have not got far stay out where the rest are enough.
    reach = median(np.array([entry.report.run.last_step for entry in sound if entry.report]))
    short = [e for e in sound if e.report and e.report.run.last_step < reach / 2 and e.final_value is None]
    if not step and len(sound) - len(short) >= 3:
        fair, sound = ([entry for entry in runs if entry not in short] for runs in (fair, sound))
    varied = [name for name in settings.differing([e.report for e in fair if e.report]) if name != "seed"]
    for name in (name for name in _SWEPT if name in varied):
        others = [other for other in varied if other != name]
        swept = [
            e for e in fair if _value(e, name) > 0 and all(_same(e, sound[0], other) for other in others)
        ]
        if found := _along(name, swept, [entry for entry in swept if entry in sound], metric, higher, step):
            return found
    return None


def _value(entry: Entry, name: str) -> float:
    value = settings.value_of(entry.report, name) if entry.report else None
    if value is None and name == "learning_rate" and entry.report and scores.blew_up(entry.report):
        # One that died in its warmup blew up by the highest rate that it reached.
        value = float(entry.report.run.signal("learning_rate").finite.values.max(initial=0))
    return float(f"{value:.3g}") if isinstance(value, int | float) else 0


def _same(entry: Entry, best: Entry, name: str) -> bool:
    ours, theirs = (settings.value_of(one.report, name) for one in (entry, best) if one.report)
    return ours is None or theirs is None or bool(ours == theirs)


def _along(
    name: str, swept: list[Entry], sound: list[Entry], metric: str, higher: bool, step: int | None
) -> Suggestion | None:
    if len({_value(entry, name) for entry in swept}) < 3 or len({_value(entry, name) for entry in sound}) < 2:
        return None
    # A run that blew up early must not have the rest judged on their first steps, which favour a high rate.
    step = step or scores.common_step([entry.report.run[metric] for entry in sound if entry.report], metric)
    results = defaultdict(list)
    for entry in sound:
        assert entry.report is not None
        results[_value(entry, name)].append(scores.score(entry.report, metric, step))
    tried = np.array(sorted(results))
    losses = np.array([np.mean([scores.as_loss(s.value, higher) for s in results[value]]) for value in tried])
    counts, best = np.array([len(results[value]) for value in tried]), int(losses.argmin())
    between_seeds = repeats.noise_of(repeats.sets_of(sound))
    errors = np.array([score.error or 0 for group in results.values() for score in group])
    noise = between_seeds.spread if between_seeds else median(errors)
    if not np.isfinite(losses).all() or np.ptp(losses) <= (2.5 + 0.2 * len(tried)) * noise / math.sqrt(
        counts.mean()
    ):
        return None
    lowest = _lowest(np.log(tried), losses, counts, noise)
    blown = {_value(entry, name) for entry in swept if entry not in sound} - set(results)
    above = min((value for value in blown if value > tried[best]), default=math.inf)
    # Too high a rate blows up. A lower one that did says nothing of its neighbours.
    below = max((value for value in blown if value < tried[best] and name != "learning_rate"), default=0)
    value, at_edge, why = _placed(tried, best, lowest, below, above)
    value = max(1, round(value)) if name == "warmup_steps" else float(f"{value:.2g}")
    if np.abs(np.log(tried / value)).min() < math.log(1.1) and not at_edge:
        why += " That is about what was tried, so vary something else."
    return Suggestion(name, value, at_edge, why)


def _lowest(places: Floats, losses: Floats, counts: Floats, noise: float) -> float | None:
    """The foot of a parabola through the widest stretch around the best that one fits, if it has a foot."""
    if len(places) < 3:
        return None
    first, last, best = 0, len(places), int(losses.argmin())
    while True:
        x, y, weights = places[first:last] - places[best], losses[first:last], np.sqrt(counts[first:last])
        bend, slope, _ = fitted = np.polyfit(x, y, 2, w=weights)
        misfit = float((((np.polyval(fitted, x) - y) * weights) ** 2).sum())
        if len(x) == 3 or (bend > 0 and misfit <= 2.5 * (len(x) - 3) * noise**2):
            return math.exp(np.clip(-slope / (2 * bend), -20, 20) + places[best]) if bend > 0 else None
        # The farther end goes, or of two as far the worse, but the best keeps a neighbour on each side.
        ends = [(best - first > 1, round(-x[0], 1), y[0]), (last - best > 2, round(x[-1], 1), y[-1])]
        first, last = (first + 1, last) if ends[0] > ends[1] else (first, last - 1)


def _placed(
    tried: Floats, best: int, foot: float | None, below: float, above: float
) -> tuple[float, bool, str]:
    own, side = float(tried[best]), 1 if best == len(tried) - 1 else -1 if not best else 0
    fitted = (
        f"A parabola through the results, on a log scale, is best there; the best tried is {number(own)}."
    )
    if not side:
        value = float(np.clip(foot or own, tried[best - 1], tried[best + 1]))
        return min(max(value, math.sqrt(own * below)), math.sqrt(own * above)), False, fitted
    # How many times further out the foot lies.
    reach = (foot / own) ** side if foot else _LONGEST_STRIDE
    if 0 < (bound := above if side > 0 else below) < math.inf:
        halfway = math.sqrt(bound / own) ** side
        why = f"The best tried is {number(own)}, and the run at {number(bound)} blew up."
        how = "A parabola through the rest is best there" if reach < halfway else "This lies halfway"
        return own * min(reach, halfway) ** side, False, f"{why} {how}, on a log scale."
    edge = f"The best run has the {'highest' if side > 0 else 'lowest'} value tried, {number(own)}"
    if reach < 1 / _NEAR:
        return own * reach**side, True, f"{edge}, but a parabola through the results turns just inside it."
    stride = min(max(reach, _SHORTEST_STRIDE), _LONGEST_STRIDE)
    return own * stride**side, True, f"{edge}, so the best may lie beyond the sweep's edge."


def cannot_win(reports: Sequence[Report]) -> list[str | None]:
    """For each run, why not: its forecast at best is worse than another run's result at worst."""
    ends = list(map(_end_at_worst, reports))
    bar = min(ends, default=math.inf)
    does = "is expected to get below" if reports and reports[ends.index(bar)].forecast else "ended at"
    return [
        f"its training loss should end above {number(forecast.low)}, and another run {does} {number(bar)}"
        if (forecast := report.forecast) and forecast.low > bar
        else None
        for report in reports
    ]


def _end_at_worst(report: Report) -> float:
    loss = report.run.signal("loss")
    if report.faults or not len(loss.finite):
        return math.inf
    if report.forecast:
        return report.forecast.high
    return mean(tail(loss.finite.values, 0.1)) if report.progress.status == "finished" else math.inf
