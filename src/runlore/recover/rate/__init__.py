"""Recovers the learning-rate schedule from the logged rates."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from runlore.recover.rate import settings
from runlore.recover.rate.curves import Curve, closest_curve
from runlore.recover.rate.observed import Observed, observe
from runlore.recover.rate.pieces import Piece, split
from runlore.recover.rate.ramp import find_ramp
from runlore.recover.rate.reactive import reactive_recipe
from runlore.recover.rate.search import find_schedule
from runlore.recover.rate.solve import Fit, verify
from runlore.report import Recipe
from runlore.run import Run
from runlore.schedules import Schedule
from runlore.stats import Floats


@dataclass(frozen=True)
class Change:
    """The rate left its curve after `step`."""

    step: int
    rate_before: float
    rate_after: float
    afresh: bool


@dataclass(frozen=True)
class RateHistory:
    """What is known of a run's learning rate."""

    recipe: Recipe = field(default_factory=dict)
    # The schedule in force at the end of the log, counted from step `origin`.
    fit: Fit | None = None
    origin: int = 0
    # What stands in for it where no schedule is exact.
    curve: Curve | None = None
    skips: tuple[tuple[int, int], ...] = ()
    changes: tuple[Change, ...] = ()
    in_warmup: bool = False
    # The rates in words, where no schedule gives them.
    shape: str | None = None

    @property
    def schedule(self) -> Schedule | None:
        return self.fit.schedule if self.fit else None

    def future(self, steps: Floats) -> Floats | None:
        """The rates at steps after the log's end, if they can be told."""
        if self.fit:
            return self.fit.schedule.rates(self.fit.updates(steps - self.origin))
        return np.maximum(self.curve.rates(steps), 0) if self.curve else None


def recover_rates(run: Run, from_start: bool) -> RateHistory:
    readings = list(observe(run))
    if not readings:
        return RateHistory()
    rates = readings[0]
    if len(rates) > 1 and not np.ptp(rates.values):
        recipe = settings.from_constant(rates, run, from_start)
        fit = Fit(Schedule("constant", float(rates.values[0])), 0, (), 0, 0)
        return RateHistory(recipe, fit if "lr_scheduler_type" in recipe else None)
    # Another loop's rate drops by design, so its pieces would tell of no change of plan.
    ways = (_as_ramp, _as_schedule, _as_reactive, *[_as_pieces] * run.is_trainers)
    for explain in ways if run.has_steps else ():
        for reading in readings:
            if history := explain(reading, run):
                return history
    curve = closest_curve(rates)
    return RateHistory(
        settings.from_loose_fit(curve, rates, run, from_start),
        curve=curve if run.has_steps else None,
        in_warmup=0 < rates.top == len(rates) - 1,
        shape=settings.describe_shape(rates, run.unit) if len(rates) > 1 else None,
    )


def reproduces(schedule: Schedule, run: Run) -> Fit | None:
    """The fit, if this schedule gives the run's rates."""
    fits = (verify(schedule, rates.without_repeats()) for rates in observe(run))
    return next((fit for fit in fits if fit), None)


def _as_ramp(rates: Observed, run: Run) -> RateHistory | None:
    if not (ramp := find_ramp(rates)):
        return None
    # Two rising rows are also what one row of warmup and one of decay look like.
    if rates.changes.sum() == 2 and ramp.fit.skips and (history := _as_schedule(rates, run)):
        return history
    return RateHistory(settings.from_ramp(ramp, rates), skips=ramp.fit.shown_skips, in_warmup=True)


def _as_schedule(rates: Observed, run: Run) -> RateHistory | None:
    # Most other loops step their scheduler even after a skipped update, and the search for skips is slow.
    if not (match := find_schedule(rates, may_skip=run.is_trainers)):
        return None
    return RateHistory(settings.from_match(match, rates), match.fit, skips=match.fit.shown_skips)


def _as_reactive(rates: Observed, run: Run) -> RateHistory | None:
    recipe = reactive_recipe(rates, run)
    return RateHistory(recipe) if recipe else None


def _as_pieces(rates: Observed, run: Run) -> RateHistory | None:
    if not (pieces := split(rates)):
        return None
    changes = tuple(
        Change(
            int(old.rates.steps[-1]),
            float(old.rates.values[-1]),
            float(new.rates.values[0]),
            bool(new.origin),
        )
        for old, new in pairwise(pieces)
    )
    last = pieces[-1]
    known = next(piece for piece in reversed(pieces) if piece.match)
    return RateHistory(
        _piece_recipe(known),
        last.match.fit if last.match else None,
        last.origin,
        skips=_skips(pieces),
        changes=changes,
    )


def _piece_recipe(piece: Piece) -> Recipe:
    assert piece.match is not None
    first, last = piece.rates.steps[[0, -1]]
    rates = replace(piece.rates, steps=piece.rates.steps - piece.origin)
    recipe = settings.from_match(piece.match, rates, alone=False)
    recipe["lr_scheduler_type"] = replace(
        recipe["lr_scheduler_type"], why=f"gives the rates of steps {first:,.0f}-{last:,.0f}"
    )
    return recipe


def _skips(pieces: list[Piece]) -> tuple[tuple[int, int], ...]:
    skips: list[tuple[int, int]] = []
    for piece in pieces:
        own = [
            (step + piece.origin, count)
            for step, count in (piece.match.fit.shown_skips if piece.match else ())
        ]
        # A resumed scheduler keeps its lag, so a later piece opens by showing the earlier skips again.
        skips += [(step, count) for step, count in own if piece is pieces[0] or step > piece.rates.steps[0]]
    return tuple(skips)
