"""Makes a long, wild series fit to draw."""

from collections.abc import Iterable, Sequence

import numpy as np

from runlore.series import Series
from runlore.stats import bin_means, bin_starts, noise, quantile

_DETAIL_ROWS = 60


def thinned(series: Series, bins: int, detail_at: Sequence[int] = ()) -> Series:
    """The lowest and highest row of each bin, so that no spike is lost, and every row near some steps."""
    if len(series) <= 2 * bins:
        return series
    width, broken = -(-len(series) // bins), ~np.isfinite(series.values)
    kept = np.zeros(len(series), bool)
    for sign in (1, -1):
        padded = np.pad(
            np.where(broken, -np.inf, sign * series.values),
            (0, -len(series) % width),
            constant_values=-np.inf,
        )
        kept[padded.reshape(-1, width).argmax(axis=1) + np.arange(0, len(series), width)] = True
    kept[[0, -1]] = True
    for row in series.steps.searchsorted(np.array(detail_at, np.int64)).tolist():
        kept[max(0, row - _DETAIL_ROWS) : row + _DETAIL_ROWS] = True
    return series[kept]


def averaged(series: Series, bins: int) -> Series:
    """What smoothing starts from, since the extremes of a bin say little about its level."""
    middles = (starts := bin_starts(len(series), bins)) + np.diff(starts, append=len(series)) // 2
    return Series(series.steps[middles], bin_means(series.values, bins))


def limits(several: Iterable[Series]) -> tuple[float, float]:
    """A range that holds all but the outliers of each series."""
    lows, highs = [], []
    for values in (series.finite.values for series in several if len(series.finite)):
        low, high = quantile(values, 0.08), quantile(values, 0.92)
        if len(values) < 13:
            # Of so few, only the single most extreme can be an outlier.
            low, high = np.sort(values)[[1, -2]] if len(values) > 4 else (values.min(), values.max())
        reach = max(4 * (high - low), abs(high)) or np.inf
        inside = values[(values >= low - reach) & (values <= high + reach)]
        # Cutting off is worth it only where the rest would be squeezed.
        inside = inside if np.ptp(values) > 2.5 * np.ptp(inside) else values
        lows.append(float(inside.min()))
        highs.append(float(inside.max()))
    return min(lows, default=0), max(highs, default=1)


def is_noisy(series: Series) -> bool:
    low, high = limits([series])
    return len(series) >= 30 and noise(series.finite.values) > 0.012 * (high - low)
