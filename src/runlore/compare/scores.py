"""A run's value of a metric at a step, how noisy that is, and where two runs part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from runlore.errors import RunloreError
from runlore.recover.objective import PREFERENCE, REINFORCEMENT
from runlore.report import Report
from runlore.roles import Role, direction_of, is_held_out, role_of
from runlore.rules import voids_loss
from runlore.series import Series
from runlore.stats import Floats, mean, mean_error, noise, tail

# A preference loss depends on beta, and accuracy does not.
_ACCURACIES = ("eval_rewards/accuracies", "eval_accuracy", "rewards/accuracies", "accuracy")
_BLOW_UPS = ("divergence", "reward-collapse", "kl-explosion", "uniform-output", "fp16-overflow-stall")
_WINDOW, _BINS = 0.1, 60


@dataclass(frozen=True)
class Score:
    value: float
    error: float | None = None

    def ties(self, other: "Score") -> bool | None:
        if self.error is None or other.error is None:
            return self.value == other.value or None
        return abs(self.value - other.value) <= 2 * math.hypot(self.error, other.error)


def as_loss(value: float, higher: bool) -> float:
    """The lower the better, with NaN the worst."""
    return math.inf if math.isnan(value) else -value if higher else value


def blew_up(report: Report | None) -> bool:
    """Its result then says only that its settings were too bold."""
    faults = report.faults if report else []
    return any(
        voids_loss(fault) or (fault.rule in _BLOW_UPS and fault.severity == "error") for fault in faults
    )


def fitting_metric(reports: Sequence[Report]) -> str | None:
    """The most telling one that all log, or else the one that most do."""
    # A run that has only just begun, or died at once, has no say.
    usual = float(np.median([report.run.last_step for report in reports]))
    reports = [r for r in reports if len(reports) < 3 or r.run.last_step >= usual / 4]
    objective = reports[0].objective
    roles: tuple[Role, ...] = ("reward",) if objective in REINFORCEMENT else ("eval_loss", "loss")
    names = tuple(report.run.signal(role).name for role in roles for report in reports)
    names = ("eval_reward", *names) if objective in REINFORCEMENT else names
    names = (*_ACCURACIES, *names) if objective in PREFERENCE else names
    logged = {name: sum(name in report.run for report in reports) for name in names}
    return max(names, key=logged.__getitem__) if any(logged.values()) else None


def is_higher_better(metric: str) -> bool:
    direction = direction_of(metric) or (
        "reward" in (role_of(metric) or ()) or metric.removeprefix("eval_").startswith("rewards/")
    )
    if not direction:
        raise RunloreError(
            f"the name {metric!r} does not say which way is better; add --best min or --best max"
        )
    return direction > 0


def common_step(series: Sequence[Series], metric: str) -> int:
    reached = min(one.span()[1] for one in series)
    if not is_held_out(metric):
        return reached
    # A step at which all were evaluated needs no interpolation.
    shared = reduce(lambda steps, one: steps[np.isin(steps, one.steps)], series, series[0].steps)
    return int(shared[-1]) if len(shared) and shared[-1] >= 0.8 * reached else reached


def score(report: Report, metric: str, step: int) -> Score:
    series = report.run[metric]
    so_far = series.between(0, step)
    died = any(voids_loss(f) and f.spans and f.spans[0][0] <= step <= f.spans[-1][1] for f in report.findings)
    if (
        (died and not is_held_out(metric))
        or died_by(report, metric, step)
        or not np.isfinite(so_far.values[-1])
    ):
        return Score(math.nan)
    values = so_far.finite.values
    if is_held_out(metric):
        value = float(np.interp(step, series.finite.steps, series.finite.values))
        return Score(value, _scatter(so_far.finite) if len(values) >= 5 else None)
    window = so_far.finite.between((1 - _WINDOW) * step + 1).values
    window = window if len(window) else values[-1:]
    error = mean_error(tail(values, 0.3, 6), len(window)) if len(values) >= 6 else None
    return Score(mean(window), error)


def _scatter(evaluations: Series) -> float:
    """Among few evaluations the curve's bend passes for noise, so they are also set against a fit."""
    plain, last = noise(tail(evaluations.values, 0.5, 5)), evaluations.between(1)[-10:]
    if len(last) < 5:
        return plain
    places = np.log(last.steps / last.steps[-1])
    misfit = last.values - np.polyval(np.polyfit(places, last.values, 2), places)
    # So few values can fit well by luck.
    fitted = max(1.5 * math.sqrt(misfit @ misfit / (len(last) - 3)), 0.003 * abs(float(last.values[-1])))
    return min(plain, fitted)


def final_value(report: Report, metric: str) -> float | None:
    """Of a run that is over."""
    is_over = report.progress.status in ("finished", "stopped-early")
    return score(report, metric, report.run[metric].span()[1]).value if is_over else None


def died_by(report: Report, metric: str, step: float) -> bool:
    """Whether it blew up, and its log ends before this step."""
    return blew_up(report) and report.run[metric].span()[1] < step


def parting_step(leader: Report, other: Report, metric: str, step: int) -> int | None:
    """From where on their curves stay apart beyond the noise. None if they do not."""
    # Training rows are closer together than evaluations.
    finer = metric.removeprefix("eval_")
    for name in dict.fromkeys((finer, metric)):
        ours, theirs = (report.run[name].finite.between(0, step) for report in (leader, other))
        if (bins := min(len(ours), len(theirs), _BINS)) < 4:
            continue
        first, last = max(ours.span()[0], theirs.span()[0]), min(ours.span()[1], theirs.span()[1])
        edges = np.linspace(first, last, bins + 1)
        levels, others = _levels(ours, edges), _levels(theirs, edges)
        gap, scatter = others - levels, noise(others - levels)
        late = tail(gap, 0.15, 2)
        apart, floor = abs(mean(late)), 0.01 * abs(float(levels[-1]))
        if last > first and apart > max(2.5 * scatter / math.sqrt(len(late)), floor):
            # The start of the closing stretch that is, summed up, furthest beyond the noise.
            excess = gap * np.sign(mean(late)) - min(apart / 2, max(scatter, floor))
            onset = int(excess[::-1].cumsum()[::-1].argmax())
            return round(mean(edges[onset : onset + 2])) if onset else 0
    return None


def _levels(series: Series, edges: Floats) -> Floats:
    """The mean of the curve between each two edges."""
    sums = np.append(0, ((series.values[1:] + series.values[:-1]) / 2 * np.diff(series.steps)).cumsum())
    levels: Floats = np.diff(np.interp(edges, series.steps, sums)) / np.maximum(np.diff(edges), 1e-9)
    return levels
