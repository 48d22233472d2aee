"""Robust statistics on bare arrays. Inputs are finite; nothing grows faster than n log n.

numpy's own median and quantile are avoided: they import `numpy.ma`, a tenth of runlore's start-up.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

MAD_TO_SIGMA = 1.4826


def quantile(values: Floats | Ints, share: float) -> float:
    if not len(values):
        return math.nan
    place = share * (len(values) - 1)
    below, above = math.floor(place), math.ceil(place)
    ordered = np.partition(values, above)
    low = ordered[below] if below == above else ordered[:above].max()
    return float(low + (ordered[above] - low) * (place - below))


def median(values: Floats | Ints) -> float:
    return quantile(values, 0.5)


def mean(values: Floats | Flags) -> float:
    return float(values.mean()) if len(values) else math.nan


def ratio(top: float, bottom: float) -> float:
    """Division that gives inf or NaN where Python's would raise."""
    if bottom:
        return top / bottom
    return math.copysign(math.inf, top) if top else math.nan


def row_medians(table: Floats) -> Floats:
    ordered, width = np.sort(table, axis=1), table.shape[1]
    return (ordered[:, (width - 1) // 2] + ordered[:, width // 2]) / 2


def noise(values: Floats) -> float:
    """The scatter of one value about a slowly moving level, as a standard deviation."""
    if len(values) < 3:
        return 0.0
    changes = np.diff(values[-20_000:])
    return MAD_TO_SIGMA * median(np.abs(changes - median(changes))) / math.sqrt(2)


def head(values: Floats, share: float, least: int = 1) -> Floats:
    return values[: max(least, int(len(values) * share))]


def tail(values: Floats, share: float, least: int = 1) -> Floats:
    return values[-max(least, int(len(values) * share)) :]


def spread_indices(length: int, most: int) -> Ints:
    """At most `most` evenly spaced indices, with the first and the last."""
    if length <= most:
        return np.arange(length)
    return np.linspace(0, length - 1, most).round().astype(np.int64)


def bin_starts(length: int, most: int) -> Ints:
    """The first index of each of at most `most` bins of nearly equal size."""
    bins = min(length, most)
    return np.arange(bins) * length // max(bins, 1)


def bin_means(values: Floats, most: int) -> Floats:
    if len(values) <= most:
        return values
    starts = bin_starts(len(values), most)
    means: Floats = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return means


def copies_of_each(values: Floats) -> int:
    """PPO logs one batch's reward at each step that trains on it, and copies are no more evidence."""
    gaps = np.diff(np.flatnonzero(np.diff(values[:2000])))
    return min(int(gaps.min()), 16) if len(gaps) > 2 else 1


def mean_error(values: Floats, rows: int) -> float:
    """The standard error of a mean of this many neighbouring rows, allowing for heavy tails and drift."""
    if len(values) < 3:
        return math.inf
    scatter = copies_of_each(values) * float(np.diff(values).std()) / math.sqrt(2)
    blocks = bin_means(values, 40)
    drift = noise(blocks) * math.sqrt(min(1.0, len(values) / len(blocks) / rows))
    return max(scatter / math.sqrt(rows), drift)


def running_median(values: Floats, window: int) -> Floats:
    """A centred median; the ends repeat the nearest whole window."""
    window = min(window, len(values))
    if window < 2:
        return values
    medians, stride = _window_medians(values, window)
    times = np.full(len(medians), stride)
    times[0] += (window - stride) // 2
    times[-1] += len(values) - times.sum()
    return np.repeat(medians, times)


def trailing_median(values: Floats, window: int) -> Floats:
    """The median of the `window` values before each one, or of all before it near the start."""
    result = values.copy()
    for index in range(1, min(window, len(values))):
        ordered = sorted(values[:index].tolist())
        result[index] = (ordered[(index - 1) // 2] + ordered[index // 2]) / 2
    if len(values) > window:
        medians, stride = _window_medians(values[:-1], window)
        result[window:] = np.repeat(medians, stride)[: len(values) - window]
    return result


def _window_medians(values: Floats, window: int) -> tuple[Floats, int]:
    # A long series gets windows that do not overlap, which keeps time and memory linear.
    stride = 1 if len(values) * window <= 200_000 else window
    return row_medians(np.lib.stride_tricks.sliding_window_view(values, window)[::stride]), stride


def true_spans(flags: Flags, bridge: int = 0) -> list[tuple[int, int]]:
    """First and last index of each stretch of True, joined across gaps of up to `bridge`."""
    places = np.flatnonzero(flags)
    if not len(places):
        return []
    breaks = np.flatnonzero(np.diff(places) > bridge + 1)
    firsts, lasts = np.append(places[0], places[breaks + 1]), np.append(places[breaks], places[-1])
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def final_stretch(flags: Flags) -> int:
    """The index from which every flag is True; the length if the last is False."""
    misses = np.flatnonzero(~flags)
    return int(misses[-1]) + 1 if len(misses) else 0


def line(x: Floats, y: Floats) -> tuple[float, float]:
    """Least-squares slope and intercept."""
    centred = x - x.mean()
    scatter = float((centred * centred).sum())
    slope = float((centred * (y - y.mean())).sum()) / scatter if scatter else 0.0
    return slope, float(y.mean() - slope * x.mean())


def trend(values: Floats) -> tuple[float, float]:
    """The change along a fitted line from first value to last, and its standard error.

    The line goes through bin means, since neighbouring rows are not independent.
    """
    means = bin_means(values, 40)
    if len(means) < 3:
        return 0.0, math.inf
    x = np.linspace(0, 1, len(means))
    slope, intercept = line(x, means)
    left = means - (intercept + slope * x)
    return slope, math.sqrt(float((left * left).sum()) / (len(means) - 2) / (x.var() * len(x)))


def least_squares(misfit: Callable[[Floats], Floats], start: Floats, rounds: int = 40) -> Floats:
    """Levenberg-Marquardt for parameters of order 1.

    `misfit` maps a stack of parameter rows to a stack of residual rows, so that one call gives the
    whole Jacobian.
    """
    nudge, size = 1e-7, len(start)
    nudges = np.vstack([np.zeros(size), nudge * np.eye(size), -nudge * np.eye(size)])
    dampings = np.array([0, 1e-10, 1e-7, 1e-5, 1e-3, 1e-1, 10])[:, None]
    best = start
    for _ in range(rounds):
        table = misfit(best + nudges)
        if not np.isfinite(table).all():
            break
        slopes = (table[1 : size + 1] - table[size + 1 :]).T / (2 * nudge)
        left, singular, right = np.linalg.svd(slopes, full_matrices=False)
        gains = singular / (singular**2 + dampings * singular[0] ** 2 + 1e-300)
        trials = best - (gains * (table[0] @ left)) @ right
        errors = np.nan_to_num((misfit(trials) ** 2).sum(axis=1), nan=np.inf)
        before = float((table[0] ** 2).sum())
        if errors.min() < before:
            best = trials[errors.argmin()]
        if not errors.min() < 0.999 * before:
            break
    return best


def t_quantile(normal: float, freedom: float) -> float:
    """Student's quantile where the normal one is given, by Fisher's series. At 1 degree it is low."""
    z = normal
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's, of 95%."""
    z, share = 1.96, hits / count
    middle = share + z * z / (2 * count)
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    low, high = ((middle + side * half) / (1 + z * z / count) for side in (-1, 1))
    return low if hits else 0.0, min(1.0, high)
