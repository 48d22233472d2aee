"""Where a series is NaN or infinite."""

import numpy as np

from runlore.series import Series
from runlore.stats import Flags, Ints


def non_finite(series: Series, steps: Ints | None = None) -> Flags:
    """For each of its rows, or of these steps, whether it logs NaN or infinity as opposed to nothing."""
    broken: Flags = ~np.isfinite(series.values)
    return broken if steps is None else Series(series.steps, broken.astype(float)).at(steps) == 1
