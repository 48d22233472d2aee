"""Whether a signal got better, got worse or stayed flat. "Unknown" is an answer too."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from runlore.detect.level import Curve, Level
from runlore.stats import Floats, final_stretch, running_median

# Errors by which a gain must stand clear. The best of several stretches is taken, hence so many.
_CLEAR = 3.8
# However much evaluations scatter, each is the true score of its checkpoint.
_MOST_HELD_OUT_ERROR = 0.1


@dataclass(frozen=True)
class Setback:
    """A signal went from `start` to `best`, got worse from row `onset` on, and stayed so to its `end`."""

    start: Level
    best: Level
    end: Level
    onset: int

    @property
    def gain(self) -> float:
        return max(0.0, self.start.height - self.best.height)

    @property
    def size(self) -> float:
        return self.end.height - self.best.height

    @property
    def score(self) -> float:
        return self.end.above(self.best)


class Trend:
    def __init__(self, curve: Curve) -> None:
        self.curve, rows = curve, len(curve)
        self.end = curve.level(rows - curve.rows_in_last(0.05 if curve.is_held_out else 0.1), rows)
        # A quick start shows only in the first rows, and a slow gain only in long stretches.
        third = max(1, rows // 3)
        self._openings = [self._opening(n) for n in (*(2**k for k in range(17) if 2**k < third), third)]
        self.thirds = self._openings[-1], curve.level(rows - third, rows)
        self._closings = [self.end, self.thirds[1], curve.level(min(third, rows - 1), rows)]
        self.start = self.start_before(rows)
        # A blow-up in the first steps leaves only those to show what the level was.
        later = curve.heights[rows // 2 :].min()
        early = [
            x
            for x in self._openings
            if curve.fewest_opening_rows <= x.rows < self.end.rows and curve.heights[: x.end].max() < later
        ]
        self.best = min(curve.lowest(self.end.rows), *early, self.end, key=lambda x: x.height + 2 * x.error)
        # From the first third to the last; above zero is worse.
        self.change = self.thirds[1].height - self.thirds[0].height
        # The levels to quote: the fewest rows that give the present to within 1.5%, and a start to match.
        latest = min(self.end.rows, math.ceil(min(curve.error(1) / 0.015, 1e4) ** 2))
        latest = 1 if curve.is_held_out else latest
        self.latest = curve.level(rows - latest, rows)
        self.first = curve.level(0, min(self.start.rows, latest))

    def _opening(self, rows: int) -> Level:
        level, series = self.curve.level(0, rows), self.curve.series
        if rows <= 2 and 4 * series.steps[0] <= series.interval and not self.curve.is_held_out:
            # A row logged at the very first step is one batch, where the others are means of many.
            return replace(level, error=max(level.error, min(5 * level.error, 0.1 / rows)))
        return level

    def start_before(self, row: int) -> Level:
        """The worst that it surely was in its opening rows, before this one."""
        openings = [level for level in self._openings if level.end <= max(row, 1)]
        return max(openings, key=lambda level: level.height - 2 * level.error)

    def _gains_on(self, levels: list[Level], least: float) -> bool:
        pairs = ((start, later) for start in self._openings for later in levels)
        return any(
            start.above(later) > _CLEAR and start.height - later.height > least for start, later in pairs
        )

    @property
    def is_better(self) -> bool:
        """Whether it ends better than it began, beyond its noise."""
        least = 0.01 if self.curve.is_held_out else 0.02
        is_lost = any(self.end.above(level) > _CLEAR for level in self._openings)
        return (
            self.start.height - self.end.height > least
            and not is_lost
            and (self._gains_on(self._closings, least) or _plainly_falls(self.curve))
        )

    @property
    def was_better(self) -> bool:
        """Whether it was, at any time, better than it began."""
        best = replace(self.best, error=1.5 * self.best.error)
        return self.is_better or (best.first > 0 and self._gains_on([best], 0.02))

    def is_flat(self, within: float) -> bool:
        """Whether it gained less than that share, and the error could not hide three times as much."""
        error = math.hypot(*(level.error for level in self.thirds))
        last = self.thirds[1]
        quick = max(x.height - last.height - 2 * math.hypot(x.error, last.error) for x in self._openings)
        return max(-self.change, quick) < within and 2 * error - min(self.change, within) < 3 * within

    def ending(self, setback: Setback) -> float:
        """The present level as logged, from the rows since the onset."""
        return self.curve.level(max(self.latest.first, setback.onset), len(self.curve)).value

    @cached_property
    def setback(self) -> Setback:
        """However small; a rule says how large it must be."""
        best, end, heights = self.best, self.end, self.curve.heights
        if self.curve.is_held_out:
            best, end = (replace(x, error=min(x.error, _MOST_HELD_OUT_ERROR)) for x in (best, end))
        rise = end.height - best.height
        bar = best.height + min(0.25 * rise, max(0.1 * rise, 4 * self.curve.error(1)))
        onset = min(final_stretch(running_median(heights, (end.rows // 4) | 1) > bar), end.first)
        # Smoothing blurs a sudden onset, which the rows themselves show.
        onset = max(onset, best.first + 1)
        near = np.flatnonzero(heights[onset : onset + 2 * end.rows] > bar)
        onset = min(onset + int(near[0]) if len(near) else onset, len(heights) - 1)
        return Setback(self.start_before(best.first), best, end, onset)


def _plainly_falls(curve: Curve) -> bool:
    """By the order of its rows, for where they are too few or too odd to show their noise."""
    heights, rows = curve.heights, len(curve)
    if rows > 11 and heights[:3].min() > heights[rows // 3 :].max():
        # Under 1% of shuffles put the three worst rows first, however the rest scatter.
        return True
    if rows < 3 or heights[0] < heights.max():
        return falls_in_order(heights)
    lead = heights[0] - heights[rows // 2 :].max()
    # However a loss near zero scatters, it is a small part of where it began.
    rebound = min(float((heights - np.minimum.accumulate(heights)).max()), 1)
    # An evaluation is the true score of its checkpoint, where a row of training is a mean of samples.
    least = 0.035 if curve.is_held_out else max(0.1, 0.5 / rows, 0.8 / math.sqrt(curve.series.interval or 1))
    return bool(lead > max(least, 2 * rebound)) or falls_in_order(heights)


def falls_in_order(heights: Floats) -> bool:
    """Kendall's test, for a few rows. Under 1% of shuffles pass it."""
    if not 5 <= (rows := len(heights)) <= 30:
        return False
    falls = np.triu(np.sign(heights[:, None] - heights)).sum()
    return bool(falls / math.sqrt(rows * (rows - 1) * (2 * rows + 5) / 18) > (2.4 if rows < 7 else 2.8))
