"""Abrupt shifts of level that last."""

import math
from dataclasses import replace

import numpy as np

from runlore.detect.trend import Setback, Trend
from runlore.series import Series
from runlore.stats import bin_means, bin_starts, copies_of_each, median, noise, row_medians, true_spans

_MOST_CLOSING_ROWS, _BASELINE_ROWS, _MOST_BINS = 200, 31, 400


def closing_jump(trend: Trend, least: float, fewest_rows: int = 2) -> Setback | None:
    """A jump that the last rows have all made, of which a mean over more of them would show little."""
    curve = trend.curve
    heights, count = curve.heights, len(curve)
    backwards = heights[: -_MOST_CLOSING_ROWS - 2 : -1]
    for rows in (np.flatnonzero(np.minimum.accumulate(backwards)[:-1] > backwards[1:]) + 1).tolist():
        onset = count - rows
        before, later = heights[:onset][-_BASELINE_ROWS:], heights[onset:]
        if rows < fewest_rows or onset < curve.fewest_opening_rows:
            continue
        # The fewer the rows on either side, the further apart they must lie.
        size = least * (1 if min(rows, onset) >= 5 else 2.5)
        level, gap = median(before[-10:]), later.min() - before[-10:].max()
        if median(later) - level > size and gap > size - least * 1.5 and gap > 0:
            copies = copies_of_each(heights)
            error = max(noise(before[::copies]), 1e-9) * math.sqrt(copies / min(rows, onset, 4))
            if (
                later[0] - before[-1] < 0.6 * (median(later) - level)
                and (slow := trend.setback).onset < onset
            ):
                # It is the end of a climb, which began earlier.
                return replace(slow, best=replace(slow.best, error=error), end=replace(slow.end, error=0))
            best = replace(curve.level(max(0, onset - 10), onset), height=level, error=error)
            end = replace(curve.level(onset, count), height=median(later), error=0)
            return Setback(trend.start_before(onset), best, end, onset)
    return None


def shifts(series: Series, least: float, min_score: float) -> tuple[dict[int, float], int]:
    """The steps at which the level moves by the share `least`, each with its size; and their resolution."""
    binned = Series(series.steps[bin_starts(len(series), _MOST_BINS)], bin_means(series.values, _MOST_BINS))
    values, width = binned.values, max(5, len(binned) // 50)
    levels = row_medians(np.lib.stride_tricks.sliding_window_view(values, width))
    before, after = levels[:-width], levels[width:]
    change = after - before
    # Abrupt: most of the change comes within two rows.
    sudden = values[width + 1 : len(change) + width + 1] - values[width - 1 : len(change) + width - 1]
    floor = max(min_score * noise(values) * math.sqrt(2 / width), 0.05 * median(values))
    found = np.abs(change) > np.maximum(least * np.minimum(before, after), floor)
    found &= sudden * np.sign(change) > 0.7 * np.abs(change)
    # The opening descent is steep without being a shift.
    found[:width] &= change[:width] > 0
    rows = [
        first + int(np.abs(sudden[first : last + 1]).argmax()) for first, last in true_spans(found, width)
    ]
    return {int(binned.steps[row + width]): float(change[row]) for row in rows}, binned.interval


def rise_after(series: Series, step: int, least: float, min_score: float) -> tuple[float, float] | None:
    """The levels on either side of a step, if the later is higher by the share `least` and the noise."""
    before, after = series.between(0, step).values[-20:], series.between(step + 1).values[:3]
    if len(before) < 3 or not len(after):
        return None
    level, raised = median(before[-7:]), median(after) if series.interval < 10 else float(after[0])
    scatter = max(noise(before), noise(series.values))
    return (level, raised) if raised - level >= max(least * abs(level), min_score * scatter) else None
