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
    # The rows hold too little to tell this schedule from chance.
    is_guess: bool = False


def find_schedule(rates: Observed, warmup_hint: float = 0, *, may_skip: bool = True) -> Match | None:
    rates = rates.without_repeats()
    if not rates.changes.any():
        return None
    sample = rates.sample()
    fits: list[Fit] = []
    for attempts in _rounds(sample):
        for shape, with_skips in attempts:
            if with_skips and not may_skip:
                continue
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
    return _usual_guess(rates) if rates.rounded and not rates.values[-1] else None


def _usual_guess(rates: Observed) -> Match | None:
    """Too few digits to prove a schedule can still show that a usual one would read 0 that early."""
    found = (fit for shape in common_shapes(rates) for fit in solve(shape, rates, with_skips=False))
    best = min((fit for fit in found if not fit.skips), key=lambda fit: fit.bits, default=None)
    return Match(best, (), is_guess=True) if best else None


def _credible(fit: Fit, rates: Observed) -> bool:
    # With enough skips, one or two rows lie on almost any schedule.
    strained = len(rates) < 3 and fit.skipped > FEW_SKIPS
    return fit.bits + _ENOUGH_BITS <= rates.evidence and not strained and _shows_its_end(fit.schedule, rates)


def _shows_its_end(schedule: Schedule, rates: Observed) -> bool:
    """With few digits, the start of any decay looks like another that ends off the plan."""
    hurried = schedule.cycles > 0.5 and schedule.kind != "cosine_with_restarts"
    if not (rates.coarse and rates.planned) or (schedule.length in (0, rates.planned) and not hurried):
        return True
    one_digit = rates.blur.max() > 0.04 * schedule.peak
    return bool(rates.values[rates.top :].min() <= (0.2 if one_digit else 0.8) * schedule.peak)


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
