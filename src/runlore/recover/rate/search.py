"""Finds the one schedule that gives a stretch of logged rates, trying likely shapes first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import FEW_SKIPS, shape_bits
from runlore.recover.rate.shapes import common_shapes, default_shapes, suggested_shapes
from runlore.recover.rate.solve import Fit, solve, verify
from runlore.schedules import Schedule

# A fit must save this many bits to count, and that many to end the search.
_ENOUGH_BITS = 4
_DECISIVE_BITS = 30
_MOST_SHAPES_WITH_SKIPS = 16


@dataclass(frozen=True)
class Match:
    fit: Fit
    # The other schedules found that also give every row.
    rivals: tuple[Schedule, ...]


def find_schedule(rates: Observed, warmup_hint: float = 0) -> Match | None:
    rates = rates.without_repeats()
    if not rates.changes.any():
        return None
    sample = rates.sample()
    fits: list[Fit] = []
    for attempts in _rounds(sample):
        for shape, with_skips in attempts:
            if fits and shape_bits(shape, rates.planned) > fits[0].bits and _decisive(fits[0], sample):
                continue
            found = solve(replace(shape, warmup=warmup_hint), sample, with_skips=with_skips)
            fits += [fit for fit in found if _credible(fit, sample)]
            fits.sort(key=lambda fit: fit.bits)
        if fits and _decisive(fits[0], sample):
            break
    for fit in fits[:3]:
        if whole := fit if sample is rates else verify(fit.schedule, rates):
            return Match(whole, tuple(rival.schedule for rival in fits if rival.schedule != fit.schedule))
    return None


def _credible(fit: Fit, rates: Observed) -> bool:
    # With enough skips, one or two rows lie on almost any schedule.
    strained = len(rates) < 3 and fit.skipped > FEW_SKIPS
    return fit.bits + _ENOUGH_BITS <= rates.evidence and not strained


def _decisive(fit: Fit, rates: Observed) -> bool:
    # Skips can stretch one curve into another, at once if rates are rounded and else by one in every row.
    stretched = len(fit.skips) > (0 if rates.rounded else 3 + len(rates) // 3)
    return fit.bits + _DECISIVE_BITS <= rates.evidence and not stretched


def _rounds(rates: Observed) -> Iterator[list[tuple[Schedule, bool]]]:
    """Shapes to try together, each with whether to allow for skips before the peak."""
    common, defaults = common_shapes(rates), default_shapes(rates)
    yield [(shape, False) for shape in common]
    yield [(shape, False) for shape in defaults] + [(shape, True) for shape in common]
    if rates.changes.sum() < 3 or rates.looks_rounded:
        return
    plainest = sorted(suggested_shapes(rates), key=lambda shape: shape_bits(shape, rates.planned))
    yield [(shape, False) for shape in plainest]
    yield [(shape, True) for shape in (*plainest[:_MOST_SHAPES_WITH_SKIPS], *defaults)]
