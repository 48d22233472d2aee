"""The schedule shapes worth solving for: the usual ones, and those that the rates themselves suggest."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from runlore.recover.rate.curves import Curve, first_guess, refine
from runlore.recover.rate.observed import Observed
from runlore.schedules import Schedule
from runlore.stats import line

# Skipped steps bend a curve a little; a curve further off than this is of another kind.
_NEAR = 0.04


def _run_lengths(rates: Observed) -> list[int]:
    """The planned length, or else the log's own where rounding hides the step at which a decay ends."""
    if rates.planned:
        return [rates.planned]
    return [int(rates.steps[-1])] if rates.rounded and rates.values[-1] < 0.2 * rates.values.max() else []


def common_shapes(rates: Observed) -> list[Schedule]:
    decaying = [
        Schedule(kind, length=length) for length in _run_lengths(rates) for kind in ("linear", "cosine")
    ]
    return decaying if rates.last_top < len(rates) - 1 else [*decaying, Schedule("constant")]


def default_shapes(rates: Observed) -> list[Schedule]:
    """The rarer types, with their default options."""
    if rates.last_top == len(rates) - 1:
        return [Schedule("WarmupLR", warmup_curve="log")] if len(rates.warming) else []
    if not (length := rates.planned):
        return [Schedule("inverse_sqrt")]
    return [
        Schedule("inverse_sqrt"),
        Schedule("polynomial", length=length, floor=1e-7),
        # With its warmup unseen, this is a plain linear schedule.
        *([Schedule("WarmupDecayLR", length=length, warmup_curve="log")] if len(rates.warming) else []),
        Schedule("WarmupCosineLR", length=length, warmup_curve="log", floor_ratio=1e-4),
        Schedule("WarmupCosineLR", length=length, floor_ratio=1e-4),
    ]


def suggested_shapes(rates: Observed) -> list[Schedule]:
    suggesters = (
        _lines,
        _cosines,
        _floored_cosines,
        _restarts,
        _powers,
        _roots,
        _stable_decays,
        _raised_starts,
    )
    return list(dict.fromkeys(shape for suggest in suggesters for shape in suggest(rates)))


def _roundings(value: float, within: float = 0.06) -> list[float]:
    """What a person may have typed to get about this positive value."""
    typed = dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 6, 12))
    return [number for number in typed if 0 < number < np.inf and abs(number - value) <= within * value]


def _lengths(rates: Observed, end: float) -> list[int]:
    """Schedule lengths that reach their floor at about this logged step."""
    lags = {-1, 0, 1, 2} if rates.rounded else {0, 1}
    if len(warming := rates.warming) > 1:
        slope = (np.diff(warming.values) / np.diff(warming.steps)).max()
        lags |= {round(warming.steps[-1] - warming.values[-1] / slope)} if slope > 0 else set()
    typed = _roundings(end, 0.01)[:2]
    return [
        length
        for length in dict.fromkeys([*(round(end) - lag for lag in lags), *map(round, typed)])
        if length > 0
    ]


def _planned_or(rates: Observed, end: float) -> list[int]:
    planned = rates.planned
    return [planned] if planned and abs(end - planned) <= 0.02 * planned + 40 else _lengths(rates, end)


def _strides(kind: str, rates: Observed, end: float) -> Iterator[Schedule]:
    if rates.planned and end > 0 and (stride := round(rates.planned / end)) > 1 and stride <= 1024:
        yield from (Schedule(kind, length=rates.planned + extra, stride=stride) for extra in (0, 1))


def _floors(curve: Curve) -> list[dict[str, Any]]:
    if curve.floor < 1e-7 * curve.peak:
        return []
    ratios = [{"floor_ratio": ratio} for ratio in _roundings(curve.floor / curve.peak) if ratio < 1]
    return ratios + [{"floor": floor} for floor in _roundings(curve.floor)]


def _start_rate(rates: Observed, curve: str, lag: int = 1) -> float:
    """Where the warmup would begin, or 0."""
    if len(warming := rates.warming[:8]) < 2:
        return 0.0
    updates = np.maximum(warming.steps - lag, 0)
    start = line(np.log(updates + 1) if curve == "log" else updates, warming.values)[1]
    return start if start > 1e-6 * warming.values[0] else 0.0


def _early(rows: Observed) -> Observed:
    """A stretch short enough to have a good chance of holding no skipped step."""
    return rows[: max(5, len(rows) // 8)]


def _lines(rates: Observed) -> Iterator[Schedule]:
    rows = rates.decaying
    whole = refine(first_guess("linear", rates), rows, "peak", "end")
    if whole.misfit > _NEAR:
        return
    slope = (np.diff(rows.values) / np.diff(rows.steps)).min()
    ends = [whole.end, *([rows.steps[0] - rows.values[0] / slope] if slope < 0 and not rates.rounded else [])]
    for length in (length for end in ends for length in _lengths(rates, end)):
        yield Schedule("linear", length=length)
        if rates.top > 1:
            yield Schedule("WarmupDecayLR", length=length, warmup_curve="log")
    yield from _strides("linear", rates, whole.end)


def _cosines(rates: Observed) -> Iterator[Schedule]:
    rows, free = rates.decaying, ("peak", "start", "end")
    whole = refine(first_guess("cosine", rates), rows, *free)
    if whole.misfit > _NEAR:
        return
    for curve in (whole, refine(whole, _early(rows), *free)):
        yield from (Schedule("cosine", length=length) for length in _lengths(rates, curve.end))
        yield from _strides("cosine", rates, curve.end)
        yield from (Schedule("cosine", length=rates.planned or 0, cycles=c) for c in _cycles(rates, curve))


def _cycles(rates: Observed, curve: Curve) -> list[float]:
    if not rates.planned or curve.misfit > _NEAR:
        return []
    return _roundings((rates.planned + 1 - curve.start) / (2 * (curve.end - curve.start)), 0.02)[:3]


def _floored_cosines(rates: Observed) -> Iterator[Schedule]:
    rows, guess = rates.decaying, first_guess("cosine", rates)
    curves = [refine(guess, rows, "peak", "start", "end", "floor")]
    for lag in (0, 1) if rates.planned else ():
        curves.append(refine(replace(guess, end=(rates.planned or 0) + lag), rows, "peak", "start", "floor"))
    for curve in (curve for curve in curves if curve.misfit <= _NEAR):
        spans = [(length, 0.5) for length in _planned_or(rates, curve.end)]
        spans += [(rates.planned or 0, cycles) for cycles in _cycles(rates, curve)[:2]]
        for floor, (length, cycles) in product(_floors(curve), dict.fromkeys(spans)):
            shape = Schedule("cosine_with_min_lr", length=length, cycles=cycles, **floor)
            yield shape
            yield replace(shape, kind="cosine_warmup_with_min_lr")
        if curve is curves[0]:
            yield from _raised_cosines(rates, curve)


def _raised_cosines(rates: Observed, curve: Curve) -> Iterator[Schedule]:
    """The cosines whose warmup need not be a line from zero."""
    for floor, length in product(_floors(curve) or [{}], _planned_or(rates, curve.end)):
        shape = Schedule("cosine_warmup_with_min_lr", length=length, **floor)
        for lag in rates.offsets:
            starts = _roundings(_start_rate(rates, "linear", lag) / curve.peak)[:2]
            yield from (replace(shape, start_ratio=start) for start in starts)
        for warmup_curve in ("log", "linear") if "floor" not in floor and rates.top else ():
            for start in (0.0, *_roundings(_start_rate(rates, warmup_curve) / curve.peak)[:2]):
                raised = replace(shape, kind="WarmupCosineLR", warmup_curve=warmup_curve, start_ratio=start)
                yield raised
                if length < rates.steps[-1]:
                    yield replace(raised, unclamped=True)


def _restarts(rates: Observed) -> Iterator[Schedule]:
    rows = rates.decaying
    jumps = np.flatnonzero(np.diff(rows.values) > 0.3 * rates.values.max())
    first = rates[: rates.last_top + 2 + jumps[0]] if len(jumps) else rates
    curve = refine(first_guess("cosine", first), first.decaying, "peak", "start", "end")
    if rates.planned:
        cycles = {len(jumps) + 1, *(round(2 * cycles) for cycles in _cycles(rates, curve))} - {0, 1}
        yield from (Schedule("cosine_with_restarts", length=rates.planned, cycles=c) for c in sorted(cycles))
    elif len(jumps) and curve.misfit <= _NEAR:
        count = len(jumps) + 1
        end = curve.start + count * (curve.end - curve.start)
        for length in (*_lengths(rates, end), *_run_lengths(rates)):
            yield Schedule("cosine_with_restarts", length=length, cycles=count)


def _powers(rates: Observed) -> Iterator[Schedule]:
    rows = rates.decaying
    for lag in rates.offsets if rates.planned else ():
        guess = replace(first_guess("linear", rates), end=(rates.planned or 0) + lag)
        straight = refine(guess, rows, "peak", "floor")
        for curve in (straight, refine(guess, rows, "peak", "floor", "power")):
            floors = (1e-7, 0.0, *_roundings(curve.floor))
            for power, floor in product(_roundings(curve.power)[:3], floors) if curve.misfit <= _NEAR else ():
                if power != 1 or floor:
                    yield Schedule("polynomial", length=rates.planned or 0, floor=floor, power=power)


def _roots(rates: Observed) -> Iterator[Schedule]:
    rows = rates.decaying
    if len(rows) < 3 or rows.values.min() <= 0:
        return
    # For this type 1 / rate**2 is a line that is zero at minus the shift.
    slope, intercept = line(rows.steps, (rows.values.max() / rows.values) ** 2)
    if slope > 0 and abs(intercept / slope) < 1e12:
        yield from (
            Schedule("inverse_sqrt", timescale_shift=round(intercept / slope) + lag) for lag in (0, 1)
        )


def _stable_decays(rates: Observed) -> Iterator[Schedule]:
    rows, last = rates.decaying, float(rates.values[-1])
    if rates.last_top == rates.top or rates.last_top == len(rates) - 1:
        return
    for name in ("cosine", "linear", "1-sqrt"):
        guess = first_guess(name, rates)
        curves = [refine(guess, part, "start", "end") for part in (rows, _early(rows))]
        if rates.steps[-1] > (rows.steps[-1] if len(rows) else 0):
            curves.append(refine(replace(guess, floor=last), rows, "start", "end"))
        for lag in rates.offsets if rates.planned else ():
            pinned = replace(guess, end=(rates.planned or 0) + lag)
            curves += [refine(pinned, rows, "start", "floor"), refine(pinned, rows, "start")]
        close = [curve for curve in curves if curve.misfit <= _NEAR]
        for curve in sorted(close, key=lambda curve: curve.misfit)[:3]:
            yield from _stable_decay_variants(rates, curve)
    yield from _stable_cycles(rates)


def _stable_cycles(rates: Observed) -> Iterator[Schedule]:
    """A closing cosine that the planned end cuts off before or after its trough."""
    # At that end the rate drops to the floor, wherever the cosine is.
    before = rates[rates.steps < (rates.planned or 0)]
    if len(before) < rates.last_top + 4:
        return
    guess = first_guess("cosine", before)
    for free in (("start", "end"), ("start", "end", "floor")):
        curve = refine(guess, before.decaying, *free)
        for cycles in set(_cycles(rates, curve)) - {0.5}:
            for lag in rates.offsets:
                cut = replace(curve, end=(rates.planned or 0) + lag)
                shapes = _stable_decay_variants(rates, cut)
                yield from (
                    replace(shape, cycles=cycles) for shape in shapes if shape.length == rates.planned
                )


def _stable_decay_variants(rates: Observed, curve: Curve) -> Iterator[Schedule]:
    steps = dict.fromkeys(
        [round(curve.end - curve.start), *map(round, _roundings(curve.end - curve.start, 0.04)[:2])]
    )
    ratios = [floor["floor_ratio"] for floor in _floors(curve) if "floor_ratio" in floor][:3]
    lengths = dict.fromkeys([*_planned_or(rates, curve.end), *_lengths(rates, curve.end)[:2]])
    warmup_curves = ("linear", "cosine", "1-sqrt") if rates.top > 1 else ("linear",)
    for length, decay_steps, ratio, warmup_curve in product(lengths, steps, [*ratios, 0.0], warmup_curves):
        shape = Schedule(
            "warmup_stable_decay",
            length=length,
            floor_ratio=ratio,
            start_ratio=ratio,
            warmup_curve=warmup_curve,
            decay_steps=decay_steps,
            stable_decay_curve=curve.name,
        )
        yield shape
        if ratio and warmup_curve == "linear":
            # Before transformers 4.49 the warmup began at zero whatever the floor.
            yield replace(shape, start_ratio=0.0)


def _raised_starts(rates: Observed) -> Iterator[Schedule]:
    """DeepSpeed's `warmup_min_lr`, which is both the start and the floor."""
    for curve in ("log", "linear"):
        for floor in _roundings(_start_rate(rates, curve)):
            if rates.last_top == len(rates) - 1:
                yield Schedule("WarmupLR", warmup_curve=curve, floor=floor)
            elif rates.planned:
                yield Schedule("WarmupDecayLR", length=rates.planned, warmup_curve=curve, floor=floor)
