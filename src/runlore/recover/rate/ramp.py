"""A run that never left warmup. Its log fixes the slope, peak / warmup, but neither of the two."""

from dataclasses import dataclass

import numpy as np

from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import FEW_SKIPS, roundest, tidy, warmup_bits, warmups_from_ratios
from runlore.recover.rate.solve import Fit, verify
from runlore.schedules import Schedule

# A pair of peak and warmup is named only if it is 16 times likelier than the next.
_CLEAR_LEAD_BITS = 4
_ENDLESS = 10**15


@dataclass(frozen=True)
class Ramp:
    slope: float
    fit: Fit
    # Pairs of peak and warmup with this slope, likeliest first.
    guesses: tuple[tuple[float, int], ...]
    clear: bool


def find_ramp(rates: Observed) -> Ramp | None:
    if rates.last_top < len(rates) - 1:
        return None
    rates = rates.without_repeats()
    if len(rising := rates[rates.changes]) < 2:
        return None
    if rates.rounded and (ramp := _without_skips(rates)):
        return ramp
    if rates.values[-1] == rates.values[-2]:
        return None
    last, slack = rising.values[-1], rising.slack[-1]
    steepest = (np.diff(rising.values) / np.diff(rising.steps)).max()
    counts = [*(rising.steps[-1] - offset for offset in rates.offsets), round(min(last / steepest, 1e18))]
    for updates in (updates for updates in counts if updates > 0):
        low, high = np.array([last - slack]) / updates, np.array([last + slack]) / updates
        slope = tidy(roundest(low, high)[0][0]) if rates.rounded else last / updates
        fit = verify(Schedule("constant", slope * _ENDLESS, _ENDLESS), rates)
        if fit and (len(rising) > 2 or fit.skipped <= FEW_SKIPS):
            return _guess(tidy(slope), fit, float(low[0]), float(high[0]), int(updates), rates.planned)
    return None


def _without_skips(rates: Observed) -> Ramp | None:
    """Each rounded row narrows the slope a little more."""
    for offset in rates.offsets:
        rows = rates[rates.steps > offset]
        if not len(rows):
            continue
        updates = rows.steps - offset
        low, high = ((rows.values - rows.slack) / updates).max(), ((rows.values + rows.slack) / updates).min()
        if 0 < low <= high:
            slope = tidy(roundest(np.array([low]), np.array([high]))[0][0])
            if fit := verify(Schedule("constant", slope * _ENDLESS, _ENDLESS), rates):
                return _guess(slope, fit, float(low), float(high), int(updates[-1]), rates.planned)
    return None


def _guess(slope: float, fit: Fit, low: float, high: float, updates: int, planned: int | None) -> Ramp:
    usual = {digits * 10**power for digits in range(1, 100) for power in range(16)}
    usual |= warmups_from_ratios(planned or 0).keys() | {updates}
    warmups = np.array(
        sorted(warmup for warmup in usual if updates <= warmup <= 100 * updates + 10_000), float
    )
    peaks, bits = roundest(low * warmups, high * warmups)
    bits = bits + warmup_bits(warmups, planned)
    order = bits.argsort(kind="stable")[:3]
    guesses = tuple((tidy(peaks[index]), int(warmups[index])) for index in order if bits[index] < 20)
    return Ramp(slope, fit, guesses, bool(guesses) and bits[order[1]] - bits[order[0]] >= _CLEAR_LEAD_BITS)
