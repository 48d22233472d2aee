"""How many bits it takes to name a schedule: the fewer, the likelier that a person chose it.

Of the schedules that reproduce a log, the cheapest is reported. One that costs as much as the rates
themselves explains nothing, and is rejected.
"""

import math
from functools import lru_cache

import numpy as np

from runlore.schedules import ENDLESS_KINDS, Schedule
from runlore.stats import Floats

_KIND_BITS = {"linear": 1.0, "cosine": 1.5, "constant": 3.0, "cosine_warmup_with_min_lr": 8.0}
_RARE_KIND_BITS = 6.0
_WARMUP_RATIOS = {
    0.1: 4,
    0.03: 4.5,
    0.05: 4.5,
    0.01: 5,
    0.06: 6,
    0.02: 6,
    0.2: 6,
    0.15: 7,
    0.04: 7,
    0.08: 8,
    0.25: 8,
    0.3: 8,
    0.005: 8,
    0.001: 9,
    0.5: 9,
}
_MOST_DIGITS = 13
# The most skipped steps that one or two rows are allowed to claim.
FEW_SKIPS = 8


def roundest(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """For each interval of positive numbers, the one in it with the fewest digits, and its bits."""
    middle = (low + high) / 2
    digits = np.arange(1, _MOST_DIGITS + 1)
    units = 10.0 ** (np.floor(np.log10(middle))[:, None] + 1 - digits)
    mantissas = np.rint(middle[:, None] / units)
    inside = (low[:, None] <= mantissas * units) & (mantissas * units <= high[:, None])
    inside[:, -1] = True
    rows, first = np.arange(len(middle)), inside.argmax(axis=1)
    mantissa = mantissas[rows, first]
    longer = np.where(mantissa % 5 == 0, -1.0, 1.0) + 3.3 * (first + 1)
    single = np.where((mantissa <= 3) | (mantissa == 5) | (mantissa == 10), 2.5, 4.5)
    return mantissa * units[rows, first], np.where(first == 0, single, longer)


def tidy(value: float) -> float:
    """The float nearest to the decimal that `value` was computed to be."""
    return float(f"{value:.{_MOST_DIGITS}g}")


@lru_cache(maxsize=4096)
def number_bits(value: float) -> float:
    if value <= 0:
        return 0.0
    return float(roundest(np.array([value * (1 - 1e-12)]), np.array([value * (1 + 1e-12)]))[1][0])


def warmups_from_ratios(length: int) -> dict[int, float]:
    """Warmups that a usual ratio gives, with their bits. The Trainer rounds up; scripts round down."""
    bits: dict[int, float] = {}
    for ratio, cost in _WARMUP_RATIOS.items():
        for steps, extra in ((math.ceil(length * ratio), 0), (int(length * ratio), 2)):
            bits[steps] = min(bits.get(steps, math.inf), cost + extra)
    return bits


def warmup_bits(warmups: Floats, length: int | None) -> Floats:
    counts = np.maximum(warmups, 1)
    leading = counts / 10.0 ** np.floor(np.log10(counts))
    bits = 6 + np.log2(counts)
    bits = np.where(10 * leading % 1 == 0, np.minimum(bits, 10), bits)
    bits = np.where(2 * leading % 1 == 0, np.minimum(bits, 7), bits)
    bits = np.where((leading == 1) | (leading == 2) | (leading == 5), 4.5, bits)
    if length:
        usual = warmups_from_ratios(length)
        matches = warmups[:, None] == np.array(list(usual))
        bits = np.minimum(bits, np.where(matches, np.array(list(usual.values())), np.inf).min(axis=1))
    return np.where(warmups == 0, 1.0, np.where(warmups < 1, 12.0, bits))


def skip_bits(counts: Floats) -> Floats:
    """For each count of steps skipped at one place."""
    return np.where(counts > 0, 3 + 1.5 * np.log2(np.maximum(counts, 1)), 0.0)


def shape_bits(schedule: Schedule, planned: int | None) -> float:
    """For everything but the peak and the warmup."""
    bits = _KIND_BITS.get(schedule.kind, _RARE_KIND_BITS)
    for value in schedule.options().values():
        bits += 1 + (number_bits(value) if isinstance(value, int | float) else 1)
    if schedule.kind == "cosine" and schedule.cycles != 0.5:
        bits += 8
    bits += schedule.unclamped
    if schedule.stride > 1:
        return bits + 5 + 2 * (schedule.length != planned)
    if schedule.kind in ENDLESS_KINDS or schedule.length == planned:
        return bits
    related = planned and schedule.length and not (schedule.length % planned and planned % schedule.length)
    return bits + (8 if related else (7 if planned else 0) + number_bits(schedule.length))
