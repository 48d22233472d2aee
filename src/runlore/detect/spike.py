"""Jumps of a positive series far above its recent level."""

import math
from dataclasses import dataclass

import numpy as np

from runlore.stats import Flags, Floats, final_stretch, median, noise, trailing_median

_BASELINE_ROWS, _MOST_SPIKES = 31, 200
# A row this many times above both its neighbour and the start is a spike, however rough the series.
_GROSS = 10


@dataclass(frozen=True)
class Spike:
    # The rise begins at `onset`, and is far enough to count from `first`.
    onset: int
    first: int
    last: int
    level: float
    peak: float
    recovered: bool
    is_gross: bool


def far_above(values: Floats, ratio: float, rows: int = _BASELINE_ROWS) -> tuple[Flags, Floats]:
    """The rows that are `ratio` times above the median of those before them, and those medians."""
    levels = trailing_median(values, rows)
    return values > ratio * levels, levels


def spikes(values: Floats, min_ratio: float, min_score: float) -> list[Spike]:
    high, levels = far_above(values, min_ratio)
    before = np.append(values[0], values[:-1])
    gross = values > max(_GROSS, min_ratio) * np.maximum(before, values[:2].min())
    high[:4] = False
    if not (high | gross).any():
        return []
    # Noise grows with the level, so it is taken on the logarithm. A spike must show without that too.
    logs = np.log(values)
    scatter = noise(logs)
    high &= (logs - np.log(levels) > min_score * scatter / 2) & (values - levels > 0.15 * median(values[:5]))
    rows, found = np.flatnonzero(high | gross), list[Spike]()
    for _ in range(_MOST_SPIKES):
        if not len(rows):
            break
        first, rows = int(rows[0]), rows[1:]
        level = float(before[first] if gross[first] and levels[first] > 2 * before[first] else levels[first])
        local = max(scatter, noise(logs[max(0, first - _BASELINE_ROWS) : first]))
        later = values[first:]
        slack = level * max(0.15, math.expm1(min(local, 1)))
        back = later < level + np.maximum(slack, 0.05 * (np.maximum.accumulate(later) - level))
        # A climb that never ends is no spike.
        if not back.any() and len(later) > max(5, len(values) // 20):
            rows = rows[rows > first + _BASELINE_ROWS]
            continue
        last = first + max(int(back.argmax()) if back.any() else len(back), 1) - 1
        peak = float(values[first : last + 1].max())
        is_clear = (
            math.log(peak / level) > min_score * local and peak > values[:first][-_BASELINE_ROWS:].max()
        )
        if is_clear or gross[first]:
            rising = values[max(found[-1].last + 1 if found else 1, first - 3) : first] > level + slack
            onset = first - (len(rising) - final_stretch(rising))
            found.append(Spike(onset, first, last, level, peak, bool(back.any()), bool(gross[first])))
            rows = rows[rows > last]
    return found
