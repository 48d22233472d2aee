"""The level of a signal over any stretch of its rows, with the error of that level."""

import math
from dataclasses import dataclass

import numpy as np

from runlore.roles import Signal
from runlore.stats import Floats, bin_means, copies_of_each, median

# The mean distance of normal noise from its running median of three, in standard deviations.
_ZIGZAG = 0.564
# The noise to assume where a few rows cannot show it. It is less where each row covers the same data.
_WIDE_NOISE, _WIDE_STEADY_NOISE = 0.1, 0.02
# A loss this far below its start can triple and mean nothing.
_NEGLIGIBLE = 0.02
_BINS = 30


@dataclass(frozen=True)
class Level:
    """The rows from `first` up to `end`: their mean as logged, and their height."""

    first: int
    end: int
    value: float
    height: float
    error: float

    @property
    def rows(self) -> int:
        return self.end - self.first

    def above(self, other: "Level") -> float:
        """How many errors worse than the other level this one is."""
        return (self.height - other.height) / math.hypot(self.error, other.error)


class Curve:
    """A signal's finite rows as heights: lower is better, and a difference of 0.1 is a tenth of its size.

    A loss is taken by its logarithm, a share by its full scale, and anything else by its largest level.
    """

    def __init__(self, signal: Signal, sees_same_data: bool = False) -> None:
        self.series, self.is_held_out = signal.finite, signal.is_held_out
        self.direction = signal.direction or -1
        # `unit` is a height of 1 as logged, where that is one number.
        self.heights, self.unit = _heights(signal)
        # Two lucky rows of a sparse reward are common, and show no level.
        self.fewest_opening_rows = 4 if signal.role == "reward" and len(self) >= 20 else 2
        self._sums = np.append(0, self.heights.cumsum())
        self._noise = self._row_noise(
            _WIDE_STEADY_NOISE if sees_same_data or self.is_held_out else _WIDE_NOISE
        )
        self._bin_rows = len(self) / _BINS
        # Easy and hard stretches of data move many rows together, which no mean of them averages out.
        self._swell = _zigzag(bin_means(self.heights, _BINS)) if self._bin_rows >= 2 else 0

    def __len__(self) -> int:
        return len(self.heights)

    def rows_in_last(self, share: float) -> int:
        """The number of rows in that share of the step range."""
        first, last = self.series.span()
        return (
            min(len(self.series.between(math.floor(last - share * (last - first)) + 1)), len(self) // 3) or 1
        )

    def error(self, rows: int) -> float:
        swell = self._swell * math.sqrt(min(1, self._bin_rows / rows))
        return max(self._noise / math.sqrt(rows), swell, 1e-9)

    def level(self, first: int, end: int) -> Level:
        rows = end - first
        height = float(self._sums[end] - self._sums[first]) / rows
        return Level(first, end, float(self.series.values[first:end].mean()), height, self.error(rows))

    def lowest(self, rows: int) -> Level:
        """The best stretch of this many rows."""
        first = int((self._sums[rows:] - self._sums[:-rows]).argmin())
        return self.level(first, first + rows)

    def _row_noise(self, wide: float) -> float:
        copies = copies_of_each(self.heights)
        heights = self.heights[::copies]
        rows = len(heights)
        wide *= min(1, 5 / rows)
        if rows > 2:
            # A curve that is smooth beyond chance needs no such allowance.
            bend = math.sqrt(float((np.diff(heights[:20], 2) ** 2).mean()) / 6)
            wide = min(wide, bend * (1 + 30 / (rows - 2) ** 2))
        # Rows that alternate zigzag more than they scatter.
        scatter = min(_zigzag(heights), float(heights[rows // 3 :].std()) if rows >= 20 else math.inf)
        return max(wide, scatter * (1 + 10 / rows)) * math.sqrt(copies)


def _heights(signal: Signal) -> tuple[Floats, float]:
    values, sign = signal.finite.values, -signal.direction or 1
    if scale := signal.full_scale:
        return sign * values / scale, scale
    if sign > 0 and values.min() >= 0 < values.max():
        start = min(median(values[:3]), float(values[0])) or float(values.max())
        return np.log(values + _NEGLIGIBLE * start), math.nan
    unit = float(np.abs(bin_means(values, 10)).max()) or 1
    return sign * values / unit, unit


def _zigzag(heights: Floats) -> float:
    """The noise, from how much a curve goes back and forth. A slope, a step or one turn adds nothing."""
    moves = np.diff(heights)
    turns = np.minimum(np.abs(moves[1:]), np.abs(moves[:-1])) * (moves[1:] * moves[:-1] < 0)
    if not len(turns):
        return 0.0
    at_lowest = turns[lowest - 1] if 0 < (lowest := int(heights.argmin())) <= len(turns) else 0
    return float(turns.sum() - at_lowest) / max(len(turns) - 1, 1) / _ZIGZAG
