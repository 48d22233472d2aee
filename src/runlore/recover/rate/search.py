"""Finds the one schedule that gives a stretch of logged rates, trying likely shapes first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import shape_bits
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
    sample, fits = rates.sample(), []
    for shapes, with_skips in _rounds(sample):
        for shape in shapes:
            fits += solve(replace(shape, warmup=warmup_hint), sample, with_skips=with_skips)
        fits = sorted(
            (fit for fit in fits if fit.bits + _ENOUGH_BITS <= sample.evidence), key=lambda fit: fit.bits
        )
        if (
            fits
            and fits[0].bits + _DECISIVE_BITS <= sample.evidence
            and not (rates.rounded and fits[0].skips)
        ):
            break
    for fit in fits[:3]:
        if whole := fit if sample is rates else verify(fit.schedule, rates):
            return Match(whole, tuple(rival.schedule for rival in fits if rival.schedule != fit.schedule))
    return None


def _rounds(rates: Observed) -> Iterator[tuple[list[Schedule], bool]]:
    common, defaults = common_shapes(rates), default_shapes(rates)
    yield common, False
    yield defaults, False
    yield common, True
    if rates.changes.sum() < 3:
        return
    suggested = suggested_shapes(rates)
    yield suggested, False
    plainest = sorted(suggested, key=lambda shape: shape_bits(shape, rates.planned))
    yield [*plainest[:_MOST_SHAPES_WITH_SKIPS], *defaults], True
