"""Forecasts the loss of an unfinished run at its planned end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runlore.forecast.model import Features, predict
from runlore.forecast.priors import Priors
from runlore.recover import Facts
from runlore.report import Finding, Forecast
from runlore.roles import Signal
from runlore.rules import RULES
from runlore.series import Series
from runlore.stats import Floats, bin_means, mean, noise, spread_indices, tail
from runlore.words import number, percent

_FEWEST_ROWS = 5
_BINS = 32
# The opening rows follow no law that the rest does.
_OPENING_SHARE = 0.08
_GUESSED_RATES_DOUBT = 1.3
_WORTHWHILE_GAIN = 0.01
# The largest ratio of an interval's ends that is worth giving.
_WIDEST = 1000


class Declined(Exception):
    """No forecast is made. The message says why."""


@dataclass(frozen=True)
class Problem:
    """A loss curve as the model takes it."""

    features: Features
    logs: Floats
    bins_in_target: float
    # The model works on logarithms, so a loss that reaches below zero is lifted clear of it.
    lift: float
    rates_are_guessed: bool


def forecast_loss(facts: Facts, findings: Sequence[Finding]) -> Forecast:
    if facts.progress.status in ("finished", "stopped-early"):
        raise Declined("the run is over")
    if facts.is_reinforcement:
        raise Declined("the loss of reinforcement learning does not measure progress")
    if broken := [finding.rule for finding in findings if _spoils_forecast(finding)]:
        raise Declined(f"a forecast assumes sound training, and this run has {broken[0]}")
    value, low, high = solve(pose(facts), Priors())
    if low > 0 and high > _WIDEST * low:
        raise Declined("too little of the plan has run to say anything of use")
    return Forecast(facts.loss.name, value, low, high, *_verdict(facts, findings, value, high))


def pose(facts: Facts) -> Problem:
    loss, planned = facts.loss.between(1), facts.progress.planned_steps
    if facts.run.counts_epochs:
        raise Declined("it takes rows that count steps, and these count epochs")
    if not planned:
        raise Declined("the log does not give the planned length")
    if len(loss) < _FEWEST_ROWS or loss.steps[-1] == loss.steps[-4]:
        raise Declined(f"it takes {_FEWEST_ROWS} logged losses")
    if loss.steps[-1] - loss.steps[0] < 0.1 * loss.steps[-1]:
        raise Declined("its rows cover too little of the run so far")
    lift = max(float(np.ptp(loss.values)), 1e-6) - float(loss.values.min()) if loss.values.min() < 0 else 0.0
    clock, middles = _Clock(facts, loss, planned), loss.steps.astype(float) - loss.interval / 2
    first = min(int(middles.searchsorted(clock.step_of(_OPENING_SHARE))), len(loss) - 4)
    logs = np.log(bin_means(loss.values[first:] + lift, _BINS))
    seen = clock.features(middles[first:][spread_indices(len(loss) - first, 200 * _BINS)])
    target = clock.features(np.linspace(0.901, 0.999, 50) * planned)
    features = Features(
        *(np.append(bin_means(past, _BINS), future.mean()) for past, future in zip(seen, target, strict=True))
    )
    bins_in_target = 0.1 * planned * len(logs) / float(loss.steps[-1] - middles[first])
    return Problem(features, logs, bins_in_target, lift, clock.guessed)


def solve(problem: Problem, priors: Priors) -> tuple[float, float, float]:
    """The forecast, and the ends of its interval."""
    try:
        ends = predict(problem.features, problem.logs, problem.bins_in_target, priors)
    except np.linalg.LinAlgError:
        ends = np.full(3, np.nan)
    ends = ends[0] + (ends - ends[0]) * (_GUESSED_RATES_DOUBT if problem.rates_are_guessed else 1)
    if not np.abs(ends).max() < 500:
        raise Declined("the loss is too erratic to extrapolate")
    # However wide the doubt, a sound run does not end far above where it is now.
    now = max(float(np.log(mean(np.exp(tail(problem.logs, 0.1))))), ends[0])
    ends[2] = min(ends[2], now + math.hypot(3.6 * noise(problem.logs), 0.2 * (ends[2] - ends[0])))
    value, low, high = (np.exp(ends) - problem.lift).tolist()
    return value, low, high


def _spoils_forecast(finding: Finding) -> bool:
    """The model is one of sound training, which a fault of the evaluation or of the job leaves sound."""
    rule = RULES[finding.rule]
    is_of_evaluation = rule.name == "overfitting" or rule.name.startswith("eval-loss")
    is_grave = finding.severity == "error" or (finding.reaches("warning") and bool(rule.shows))
    return is_grave and not (rule.afterwards or is_of_evaluation)


class _Clock:
    """Turns steps into the model's measures of progress, with the rates to come."""

    def __init__(self, facts: Facts, loss: Series, planned: int) -> None:
        now, logged = float(loss.steps[-1]), facts.run.signal("learning_rate").finite
        self._steps = np.concatenate(
            [np.linspace(0, now, 1000, endpoint=False), np.linspace(now, planned, 1000)]
        )
        rates = facts.rates.future(self._steps)
        self.guessed = rates is None
        if rates is None:
            # Trainer's default, a line down to zero; but a rate that is not falling is held.
            falling = len(logged) < 2 or logged.values[-1] < logged.values[-2]
            ahead = (
                np.minimum((planned - self._steps) / max(planned - now, 1), 1) if falling else np.ones(2000)
            )
            rates = ahead * (logged.values[-1] if len(logged) else 1)
        if len(logged) and (facts.rates.fit is None or facts.rates.changes):
            rates = np.where(
                self._steps < logged.steps[-1], np.interp(self._steps, logged.steps, logged.values), rates
            )
        rates = np.maximum(rates, 0) / rates.max() if rates[:1000].max() > 0 else np.ones(2000)
        summed = np.append(0, ((rates[1:] + rates[:-1]) / 2 * np.diff(self._steps)).cumsum())
        self._summed = summed / summed[1000]
        self._annealed = np.maximum.accumulate(rates) - rates
        epochs = float(facts.epochs_at(loss.steps[-1:])[0])
        self._epoch = facts.setting("steps_per_epoch") or (now / epochs if epochs > 0 else 2.0 * planned)

    def step_of(self, summed: float) -> float:
        return float(np.interp(summed, self._summed, self._steps))

    def features(self, steps: Floats) -> list[Floats]:
        """In the order of the fields of `Features`."""
        summed = np.maximum(np.interp(steps, self._steps, self._summed), 1e-4)
        earlier_epochs = np.interp(steps // self._epoch * self._epoch, self._steps, self._summed)
        return [
            summed,
            np.log(summed),
            summed**-0.5,
            earlier_epochs,
            np.interp(steps, self._steps, self._annealed),
        ]


def _verdict(facts: Facts, findings: Sequence[Finding], value: float, high: float) -> tuple[bool, str]:
    """Held-out data has the first word. The present level is the one that the story quotes."""
    now, held_out = facts.trend(facts.loss).latest.value, [facts.score, *facts.eval_losses[:1]]
    gain = (now - value) / max(abs(now), 1e-12)
    if any(finding.rule == "overfitting" and finding.reaches("warning") for finding in findings):
        return False, "Going on is not worth it: held-out loss is already past its best."
    since = int(0.65 * facts.run.last_step)
    judged = [
        one for one in held_out if min(len(one.finite.between(since)), len(one.finite.between(0, since))) > 1
    ]
    if judged and all(_late_gain(facts, signal, since) < 1.5 * _WORTHWHILE_GAIN for signal in judged):
        return (
            False,
            f"Going on may not be worth it: the best {judged[0].name} has moved little since "
            f"{facts.at(judged[0].between(0, since).steps[-1])}.",
        )
    if gain < _WORTHWHILE_GAIN:
        return False, f"That is little or no gain on the present {number(now)}."
    below = f"That is {percent(gain)} below the present {number(now)}"
    if high < now:
        return True, f"{below}, so the training loss has more to gain."
    return gain > 5 * _WORTHWHILE_GAIN, f"{below}, though the interval allows for no gain."


def _late_gain(facts: Facts, signal: Signal, since: int) -> float:
    heights, rows = facts.trend(signal).curve.heights, len(signal.finite.between(0, since))
    return float(heights[:rows].min() - heights.min())
