"""Loose least-squares fits of a decay, which suggest exact shapes and stand in where none fits."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from runlore.recover.rate.observed import Observed
from runlore.schedules import decay_curve
from runlore.stats import Floats, least_squares, spread_indices


@dataclass(frozen=True)
class Curve:
    """From `peak` at step `start` to `floor` at step `end`, in the log's own steps."""

    name: str
    peak: float
    start: float
    end: float
    floor: float = 0.0
    power: float = 1.0
    # The largest distance from a fitted row beyond its slack, relative to the highest of them.
    misfit: float = np.inf

    def rates(self, steps: Floats) -> Floats:
        progress = np.maximum(steps - self.start, 0) / (self.end - self.start)
        return self.floor + (self.peak - self.floor) * decay_curve(self.name, progress, self.power)


def refine(curve: Curve, rows: Observed, *free: str) -> Curve:
    """Fit the named fields of `curve` to the rows."""
    if len(rows) < len(free) or not curve.end > curve.start:
        return replace(curve, misfit=np.inf)
    rows = rows[spread_indices(len(rows), 60)]
    height, width = float(rows.values.max()), curve.end - curve.start
    units = np.array([{"start": width, "end": width, "power": 1.0}.get(name, height) for name in free])
    fixed = asdict(curve)

    def misfit(table: Floats) -> Floats:
        at = fixed | {name: column[:, None] for name, column in zip(free, (table * units).T, strict=True)}
        progress = (rows.steps - at["start"]) / (at["end"] - at["start"])
        rates: Floats = at["floor"] + (at["peak"] - at["floor"]) * decay_curve(
            curve.name, progress, at["power"]
        )
        return (rates - rows.values) / height

    # Rounded to a number of digits, the low rows are the precise ones.
    weights = 1 / np.maximum(rows.slack / rows.slack.max(), 0.01) if rows.rounded and rows.coarse else 1
    best = least_squares(
        lambda table: misfit(table) * weights, np.array([fixed[name] for name in free]) / units
    )
    fitted = Curve(**fixed | dict(zip(free, (best * units).tolist(), strict=True)))
    worst = float(np.maximum(np.abs(misfit(best[None])) - rows.slack / height, 0).max())
    sane = (
        np.isfinite(best).all()
        and np.isfinite(worst)
        and fitted.start < fitted.end < 1e12
        and fitted.peak > 0
    )
    return replace(fitted, misfit=worst) if sane else replace(curve, misfit=np.inf)


def first_guess(name: str, rates: Observed) -> Curve:
    """A curve from the first peak through the first trough, or else through the last row."""
    rows = rates.decaying
    peak, start = float(rates.values[rates.last_top]), float(rates.steps[rates.last_top])
    if not len(rows):
        return Curve(name, peak, start, start)
    rises = np.flatnonzero(np.diff(rows.values) > rows.slack[1:])
    low = rises[0] if len(rises) else len(rows) - 1
    share = float(rows.values[low]) / peak
    progress = (
        1.0 if len(rises) else float(np.arccos(2 * share - 1) / np.pi) if name == "cosine" else 1 - share
    )
    return Curve(name, peak, start, start + (float(rows.steps[low]) - start) / max(progress, 1e-9))


def closest_curve(rates: Observed) -> Curve | None:
    """A plain line or cosine that stays within 1% of the peak from every row after it."""
    rows = rates.decaying
    if len(rows) < 4:
        return None
    linear, cosine = first_guess("linear", rates), first_guess("cosine", rates)
    curves = [refine(linear, rows, "peak", "end"), refine(cosine, rows, "peak", "start", "end")]
    best = min(curves, key=lambda curve: curve.misfit * (1 if curve.name == "linear" else 3))
    if best.misfit > 0.01 and len(rows) > 6:
        best = refine(cosine, rows, "peak", "start", "end", "floor")
    if not best.misfit <= 0.01 or best.floor < -0.01 * best.peak:
        return None
    everywhere = np.abs(best.rates(rows.steps) - rows.values).max() <= 0.02 * best.peak
    return best if everywhere else None
