"""One metric as a column."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runlore.stats import Flags, Floats, Ints, median

# Sums of squares of values up to this stay finite.
_HUGE = 1e100


@dataclass(frozen=True, eq=False)
class Series:
    """One metric: its values and the steps they were logged at, in step order."""

    steps: Ints
    values: Floats

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, selection: slice | Flags | Ints) -> "Series":
        return Series(self.steps[selection], self.values[selection])

    @cached_property
    def finite(self) -> "Series":
        """Without NaN and infinities, and safe to square."""
        if not len(self) or (self.values.min() >= -_HUGE and self.values.max() <= _HUGE):
            return self
        kept = self[np.isfinite(self.values)]
        return Series(kept.steps, np.clip(kept.values, -_HUGE, _HUGE))

    @cached_property
    def interval(self) -> int:
        """The usual number of steps between two values."""
        if len(self) < 2:
            return max(1, int(self.steps[0])) if len(self) else 1
        return max(1, round(median(np.diff(self.steps[:2000]))))

    def between(self, first: float, last: float = np.inf) -> "Series":
        """The values from step `first` to step `last`, both included."""
        return self[self.steps.searchsorted(first) : self.steps.searchsorted(last, side="right")]

    def at(self, steps: Ints) -> Floats:
        """The values logged at these steps, NaN where there is none."""
        if steps is self.steps:
            return self.values
        if not len(self):
            return np.full(len(steps), np.nan)
        places = np.minimum(self.steps.searchsorted(steps), len(self) - 1)
        return np.where(self.steps[places] == steps, self.values[places], np.nan)

    def span(self, first: int = 0, last: int = -1) -> tuple[int, int]:
        """The steps of two positions."""
        return int(self.steps[first]), int(self.steps[last])


NO_SERIES = Series(np.empty(0, np.int64), np.empty(0))
