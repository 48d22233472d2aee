"""Repeats of one value."""

import math

from runlore.series import Series
from runlore.stats import final_stretch


def frozen(series: Series, value: float | None = None) -> Series:
    """The closing rows that all hold this value, or else the last one."""
    return series[final_stretch(series.values == (series.values[-1:] if value is None else value)) :]


def is_rounded(value: float) -> bool:
    """Whether it has so few digits, or half precision's 11 bits, that it may repeat by chance."""
    return float(f"{value:.5g}") == value or (math.frexp(value)[0] * 2**11).is_integer()
