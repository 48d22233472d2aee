"""Given the shape of a schedule, finds every warmup, peak and lag that reproduces the logged rates.

A row's lag is its step minus the updates that the scheduler had made: the logging offset, plus the
optimiser steps skipped so far. It never shrinks. For one warmup and lag the rate is linear in the peak,
so each row allows an interval of peaks, and a grid of warmups and lags is sieved by intersecting them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from runlore.recover.rate.observed import CLEAR, Observed
from runlore.recover.rate.plausibility import (
    FEW_SKIPS,
    roundest,
    shape_bits,
    skip_bits,
    tidy,
    warmup_bits,
    warmups_from_ratios,
)
from runlore.schedules import DEEPSPEED_KINDS, Schedule
from runlore.stats import Floats, spread_indices

_MOST_CELLS = 300_000
_MOST_SIFTED = 2000
_MOST_VERIFIED = 6
_MOST_SKIP_EVENTS = 5000
# A loss scaler halves its way down from 2**32 at worst, then overflows about once in 2,000 steps.
_EARLY_SKIPS = 36
_STEPS_PER_SKIP = 1000
_FP16_BITS = 3
# Rounding by less than this share of a value leaves it three digits or more.
_FINE = 1e-3
# A ratio given as `warmup_steps` before transformers 5 was used as a fraction of one step.
_MISPLACED_RATIOS = (0.01, 0.02, 0.03, 0.05, 0.06, 0.1, 0.15, 0.2)


@dataclass(frozen=True)
class Fit:
    schedule: Schedule
    offset: int
    # The first step that shows each group of skipped updates, and their number.
    skips: tuple[tuple[int, int], ...]
    bits: float
    # The width of the interval of peaks that fit, relative to the peak.
    peak_doubt: float
    # The skips that the rows prove. Rounded rates can need others only because the schedule is a little off.
    shown_skips: tuple[tuple[int, int], ...] = ()

    @property
    def skipped(self) -> int:
        return sum(count for _, count in self.skips)

    def updates(self, steps: Floats) -> Floats:
        """The scheduler's count at these logged steps."""
        places, counts = np.array([(-1, 0), *self.skips]).T
        lags = self.offset + counts.cumsum()[places.searchsorted(steps, side="right") - 1]
        updates: Floats = np.maximum(steps - lags, 0)
        return updates


@dataclass(frozen=True)
class _Cells:
    warmups: Floats
    lags: Floats
    low: Floats
    high: Floats

    def __len__(self) -> int:
        return len(self.warmups)

    def only(self, rows: np.ndarray | slice) -> "_Cells":
        return _Cells(self.warmups[rows], self.lags[rows], self.low[rows], self.high[rows])


def solve(shape: Schedule, rates: Observed, *, with_skips: bool) -> list[Fit]:
    """The likeliest few fits of this shape. `shape.warmup` is a hint, and `shape.peak` is ignored."""
    lags = _lags(rates) if with_skips else np.array(sorted(_offsets(shape, rates)), float)
    warmups = _warmups(shape, rates, lags)
    size = len(warmups) * len(lags)
    grid = _Cells(
        warmups.repeat(len(lags)), np.tile(lags, len(warmups)), np.zeros(size), np.full(size, np.inf)
    )
    for anchors in _windows(rates) if with_skips else [_spread(rates)]:
        cells = _sieve(shape, _sieve(shape, grid, anchors[:2]), anchors[2:])
        cells = _likeliest(shape, rates, cells.only((cells.low > 0) & (cells.high < np.inf)), lags)
        if rates.rounded and not with_skips:
            # Each rounded row narrows the peak a little more.
            cells = _sieve(shape, cells, rates)
        cells = cells.only(slice(_MOST_VERIFIED))
        peaks = roundest(cells.low, cells.high)[0].tolist() if len(cells) else []
        trials = dict.fromkeys(zip(map(tidy, peaks), cells.warmups.tolist(), strict=True))
        fits = [
            verify(replace(shape, peak=peak, warmup=warmup if warmup % 1 else int(warmup)), rates)
            for peak, warmup in trials
        ]
        if any(fits):
            return [fit for fit in fits if fit]
    return []


def verify(schedule: Schedule, rates: Observed) -> Fit | None:
    """The fit, if this schedule gives every row under some plausible skips."""
    if not 0 <= schedule.lowest < schedule.peak:
        return None
    best: Fit | None = None
    for offset, bits in _offsets(schedule, rates).items():
        if (skips := _follow(schedule, rates, offset)) is None:
            continue
        if skips:
            bits += _FP16_BITS + float(skip_bits(np.array([count for _, count in skips], float)).sum())
        if best is None or bits < best.bits:
            best = Fit(schedule, offset, skips, bits, 0.0)
        if not skips:
            break
    # Values that may be rounded prove a skip only when they are read so.
    if best is None or (best.skips and rates.coarse and not rates.rounded):
        return None
    shown = _shown_skips(best, rates)
    unshown = best.skipped - sum(count for _, count in shown)
    if unshown > FEW_SKIPS + rates.steps[-1] // _STEPS_PER_SKIP:
        return None
    sample = rates.sample()
    warmup = np.array([float(schedule.warmup)])
    low, high = _peak_bounds(schedule, best.updates(sample.steps), warmup, sample)
    low, high = np.array([max(low.max(), schedule.peak / 2)]), np.array([min(high.min(), 2 * schedule.peak)])
    bits = shape_bits(schedule, rates.planned) + float(
        (roundest(low, high)[1] + warmup_bits(warmup, rates.planned))[0]
    )
    doubt = float((high - low)[0]) / schedule.peak
    return replace(best, bits=best.bits + bits, peak_doubt=doubt, shown_skips=shown)


def _shown_skips(fit: Fit, rates: Observed) -> tuple[tuple[int, int], ...]:
    """Those where one step moves the rate by more than rounding could, or where the rate stands still."""
    if not fit.skips or not rates.coarse:
        return fit.skips
    steps, counts = np.array(fit.skips, float).T
    rows, last = rates.steps.searchsorted(steps), len(rates) - 1
    stuck = (rates.values[rows] == rates.values[rows - 1]) & (rows > 0)
    # Values of one or two digits repeat all the time, which is a stall only if every row should differ.
    stall = np.where(
        rates.blur[rows] < _FINE * rates.values[rows], counts, np.minimum(counts, rates.interval)
    )
    # Any schedule meets one row at some lag, so the next must bear it out.
    shown = stuck | (rows < last)
    for witnesses in (rows, np.minimum(rows + 1, last)):
        updates = fit.updates(rates.steps[witnesses])
        moves = fit.schedule.rates(updates + np.where(stuck, stall, 1)) - fit.schedule.rates(updates)
        shown &= np.abs(moves) > CLEAR * rates.blur[witnesses]
    return tuple(compress(fit.skips, shown))


def _offsets(shape: Schedule, rates: Observed) -> dict[int, float]:
    # DeepSpeed's own schedulers count from -1 in every release.
    return {1: 0} if shape.kind in DEEPSPEED_KINDS else dict(rates.offsets)


def _follow(schedule: Schedule, rates: Observed, lag: int) -> tuple[tuple[int, int], ...] | None:
    """Walk the rows, growing the lag by as little as each needs."""
    skips: list[tuple[int, int]] = []
    # Rounded rates can be met by skipping at nearly every row, whatever the schedule.
    most = 8 + len(rates) // 4 if rates.rounded else _MOST_SKIP_EVENTS
    row, block = 0, 256
    while row < len(rates):
        rows = slice(row, row + block)
        expected = schedule.rates(np.maximum(rates.steps[rows] - lag, 0))
        wrong = ~(np.abs(expected - rates.values[rows]) <= rates.slack[rows])
        if not wrong.any():
            row, block = row + block, min(4 * block, 1 << 16)
            continue
        row, block = row + int(wrong.argmax()), 256
        step = rates.steps[row]
        room = int(min(step - (rates.steps[row - 1] if row else lag), 100_000))
        expected = schedule.rates(np.maximum(step - lag - np.arange(1, room + 1), 0))
        right = np.abs(expected - rates.values[row]) <= rates.slack[row]
        if not right.any() or len(skips) >= most:
            return None
        skips.append((int(step), int(right.argmax()) + 1))
        lag, row = lag + skips[-1][1], row + 1
    return tuple(skips)


def _lags(rates: Observed) -> Floats:
    """Every lag worth trying just after the peak: the usual few, and as many again after a stall."""
    early = rates[: rates.last_top + 3]
    usual = np.arange(min(_EARLY_SKIPS + early.steps[-1] // _STEPS_PER_SKIP, early.steps[-1] + 1, 200))
    gaps = np.diff(early.steps, prepend=0)
    stuck = ~early.changes & (early.values < early.values.max())
    if (stalled := gaps[stuck].sum()) < 8:
        return usual
    return np.array(
        sorted({*usual.tolist(), *(stalled + np.arange(-2, min(gaps.min(), 100) + len(usual))).tolist()})
    )


def _warmups(shape: Schedule, rates: Observed, lags: Floats) -> Floats:
    """Warmup ends between the last row that rises and the first that falls."""
    first = max(0, rates.steps[rates.top - 1] - lags[-1] - 1) if rates.top else 0
    flat_top = shape.kind in ("constant", "WarmupLR", "warmup_stable_decay")
    last = (
        rates.steps[rates.top if flat_top and not rates.rounded else min(rates.last_top + 1, len(rates) - 1)]
        + 1
    )
    if flat_top and rates.rounded:
        doubt = 0.01 + CLEAR * rates.slack[rates.top] / rates.values[rates.top]
        last = min(last, (1 + doubt) * rates.steps[min(rates.top + 1, len(rates) - 1)] + 1)
    first, last = int(first) * shape.stride, int(last) * shape.stride
    usual_shape = shape.kind in ("linear", "cosine", "constant") and shape.length in (0, rates.planned)
    most = (_MOST_CELLS if usual_shape or len(lags) < 3 else _MOST_CELLS // 10) // len(lags)
    if last - first <= most:
        whole = np.arange(max(first, 2 * (shape.kind in DEEPSPEED_KINDS)), last + 1, dtype=float)
        plain = first == 0 and shape.kind in ("linear", "cosine")
        return np.append(whole, _MISPLACED_RATIOS) if plain else whole
    # Too many to try each: rows this sparse get only the warmups that people choose.
    usual = {0, shape.warmup, *warmups_from_ratios(shape.length)}
    usual |= {digits * 10**power for digits in range(1, 100) for power in range(7)}
    warmups = np.array(sorted(warmup for warmup in usual if first <= warmup <= last), float)
    return warmups[warmup_bits(warmups, rates.planned).argsort(kind="stable")[:200]]


def _spread(rates: Observed) -> Observed:
    """Rows from the whole log, the two that tell most first."""
    moving = np.flatnonzero(rates.changes)
    rows = [
        moving[0],
        moving[-1],
        *spread_indices(len(rates), 48),
        *range(max(0, rates.top - 2), rates.last_top + 3)[:6],
    ]
    return rates[np.array([row for row in dict.fromkeys(rows) if row < len(rates)])]


def _windows(rates: Observed) -> Iterator[Observed]:
    """Small groups of rows near the peak, of which one should have no skip inside it."""
    moving = np.flatnonzero(rates.changes)
    after = moving[moving > rates.last_top]
    around = np.append(moving[moving <= rates.last_top][-2:], after[:1])
    if len(after) > 12:
        yield rates[after[[0, 12, 6]]]
    for rows in (after[:3], after[1:3], after[:2], around[-2:], around[:2]):
        if len(rows) > 1:
            yield rates[rows]
    # Sparse logging can put a skip between every two rows.
    pair = rates[after[:2] if len(after) > 1 else around[-2:]]
    for skipped in (1, 2, 3) if len(pair) > 1 else ():
        yield replace(pair, steps=pair.steps - np.array([0, skipped]))
    if len(moving) == 1 or len(after) == 1:
        yield rates[moving[-1:]]


def _peak_bounds(shape: Schedule, updates: Floats, warmups: Floats, rows: Observed) -> tuple[Floats, Floats]:
    scale, rest = shape.terms(np.maximum(updates, 0), warmups)
    # A zero scale allows every peak or none, which is what dividing by almost zero gives.
    scale = np.maximum(scale, 1e-200)
    return (rows.values - rows.slack - rest) / scale, (rows.values + rows.slack - rest) / scale


def _sieve(shape: Schedule, cells: _Cells, rows: Observed) -> _Cells:
    while len(cells) and len(rows):
        width = max(2, _MOST_CELLS // (10 * len(cells)))
        some, rows = rows[:width], rows[width:]
        # Rows run down the first axis, since numpy reduces that one fastest.
        column = replace(some, values=some.values[:, None], slack=some.slack[:, None])
        low, high = _peak_bounds(shape, some.steps[:, None] - cells.lags, cells.warmups, column)
        cells = replace(
            cells, low=np.maximum(cells.low, low.max(axis=0)), high=np.minimum(cells.high, high.min(axis=0))
        )
        cells = cells.only(cells.low <= cells.high)
    return cells


def _likeliest(shape: Schedule, rates: Observed, cells: _Cells, lags: Floats) -> _Cells:
    """The cheapest cells that can also give a warmup row, at that lag or a smaller one."""
    if len(cells) < 2:
        return cells
    bits = warmup_bits(cells.warmups, rates.planned) + skip_bits(cells.lags - max(rates.offsets))
    kept = bits.argsort(kind="stable")[: 10 * _MOST_SIFTED]
    cells, bits = cells.only(kept), bits[kept]
    cells = cells.only((bits + roundest(cells.low, cells.high)[1]).argsort(kind="stable")[:_MOST_SIFTED])
    if len(probe := rates.warming[-1:]):
        low, high = _peak_bounds(shape, probe.steps - lags[:, None], cells.warmups, probe)
        possible = (low <= cells.high) & (cells.low <= high) & (lags[:, None] <= cells.lags)
        cells = cells.only(np.flatnonzero(possible.any(axis=0)))
    return cells.only(slice(5 * _MOST_VERIFIED))
