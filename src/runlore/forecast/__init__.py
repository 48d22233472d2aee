"""Forecasts the loss of an unfinished run at its planned end."""

import math
from collections.abc import Sequence

import numpy as np

from runlore.forecast.model import Features, predict
from runlore.recover import Facts
from runlore.report import Finding, Forecast
from runlore.series import Series
from runlore.stats import Floats, bin_means, mean, noise, spread_indices, tail
from runlore.words import percent

_FEWEST_ROWS = 5
_BINS = 32
# The opening rows follow no law that the rest does.
_OPENING_SHARE = 0.08
# Deviations to each end of the interval. Errors have heavy tails, and surprises are mostly downward.
_BELOW, _ABOVE = 2.4, 1.8
_GUESSED_RATES_DOUBT = 1.3
_WORTHWHILE_GAIN = 0.01


class Declined(Exception):
    """No forecast is made. The message says why."""


def forecast_loss(facts: Facts, findings: Sequence[Finding]) -> Forecast:
    loss, planned = _usable_loss(facts, findings)
    # The model works on logarithms, so a loss that reaches below zero is lifted clear of it.
    lift = max(float(np.ptp(loss.values)), 1e-6) - float(loss.values.min()) if loss.values.min() < 0 else 0.0
    clock = _Clock(facts, loss, planned)
    middles = loss.steps.astype(float) - loss.interval / 2
    first = min(int(middles.searchsorted(clock.step_of(_OPENING_SHARE))), len(loss) - 4)
    logs = np.log(bin_means(loss.values[first:] + lift, _BINS))
    seen = clock.features(middles[first:][spread_indices(len(loss) - first, 200 * _BINS)])
    target = clock.features(np.linspace(0.901, 0.999, 50) * planned)
    features = Features(
        *(np.append(bin_means(past, _BINS), future.mean()) for past, future in zip(seen, target, strict=True))
    )
    try:
        centre, doubt = predict(
            features, logs, 0.1 * planned * len(logs) / float(loss.steps[-1] - middles[first])
        )
    except np.linalg.LinAlgError:
        centre = doubt = math.nan
    doubt *= _GUESSED_RATES_DOUBT if clock.guessed else 1
    if not abs(centre) + _BELOW * doubt < 500:
        raise Declined("the loss is too erratic to extrapolate")
    now = float(np.log(mean(np.exp(tail(logs, 0.1)))))
    # However wide the doubt, a sound run does not end far above where it is now.
    ceiling = max(now, centre) + _ABOVE * math.hypot(2 * noise(logs), 0.2 * doubt)
    ends = centre, centre - _BELOW * doubt, min(centre + _ABOVE * doubt, ceiling)
    value, low, high = (math.exp(end) - lift for end in ends)
    worth, verdict = _verdict(facts, findings, math.exp(now) - lift, value, high, planned)
    return Forecast("loss", value, low, high, worth, verdict)


def _usable_loss(facts: Facts, findings: Sequence[Finding]) -> tuple[Series, int]:
    loss, planned = facts.run.signal("loss").finite, facts.progress.planned_steps
    loss = loss if loss.values.all() and loss.steps.all() else loss[(loss.values != 0) & (loss.steps > 0)]
    if facts.progress.status in ("finished", "stopped-early"):
        raise Declined("the run is over")
    if not planned:
        raise Declined("the log does not give the planned length")
    if facts.is_reinforcement:
        raise Declined("the loss of reinforcement learning does not measure progress")
    if broken := [f.rule for f in findings if f.severity == "error" and f.rule != "run-ended-early"]:
        raise Declined(f"the run is broken ({broken[0]})")
    if len(loss) < _FEWEST_ROWS or loss.steps[-1] == loss.steps[-4]:
        raise Declined(f"it takes {_FEWEST_ROWS} logged losses")
    return loss, planned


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


def _verdict(
    facts: Facts, findings: Sequence[Finding], now: float, value: float, high: float, planned: int
) -> tuple[bool, str]:
    gain, left = (now - value) / max(abs(now), 1e-12), percent(1 - facts.run.last_step / planned)
    if any(finding.rule == "overfitting" and finding.reaches("warning") for finding in findings):
        return False, "Going on is not worth it: held-out loss is already rising."
    if gain < _WORTHWHILE_GAIN:
        return (
            False,
            "Going on is hardly worth it: "
            f"the last {left} of the run should gain under {percent(_WORTHWHILE_GAIN)}.",
        )
    return (
        True,
        f"Going on is {'' if high < now else 'probably '}worth it: "
        f"that is {percent(gain)} below the present level.",
    )
