"""A schedule that changes part-way, as the pieces between the jumps in its rates."""

from dataclasses import dataclass, replace

import numpy as np

from runlore.recover.rate.observed import CLEAR, Observed
from runlore.recover.rate.ramp import find_ramp
from runlore.recover.rate.search import Match, find_schedule

_MOST_JUMPS = 6


@dataclass(frozen=True)
class Piece:
    rates: Observed
    match: Match | None
    # The step that its scheduler counts from: above 0 if it began afresh.
    origin: int = 0


def jumps(rates: Observed) -> list[int]:
    """Rows that leave the curve. A turn or a skipped step stays between its neighbours' slopes and 0."""
    if len(rates) < 4:
        return []
    gaps = np.diff(rates.steps)
    slopes = np.diff(rates.values) / gaps
    before, after = np.append(slopes[1], slopes[:-1]), np.append(slopes[1:], slopes[-2])
    low, high = np.minimum(np.minimum(before, after), 0), np.maximum(np.maximum(before, after), 0)
    excess = np.maximum(slopes - high, low - slopes) - 0.25 * (high - low)
    # The first and last slopes have only one neighbour to be judged by.
    excess[[0, -1]] = 0
    doubt = np.maximum(rates.slack, rates.blur)
    least = np.maximum(CLEAR * np.maximum(doubt[1:], doubt[:-1]), 1e-4 * rates.values[1:])
    found = np.flatnonzero(excess * gaps > least) + 1
    return [int(row) for row in found[: _MOST_JUMPS + 1]]


def split(rates: Observed) -> list[Piece]:
    """The pieces, if known schedules give most of the rows; else nothing."""
    cuts = jumps(rates)
    if not 0 < len(cuts) <= _MOST_JUMPS:
        return []
    pieces: list[Piece] = []
    unexplained = 0
    for first, end in zip([0, *cuts], [*cuts, len(rates)], strict=True):
        hint = next((piece.match.fit.schedule.warmup for piece in pieces if piece.match), 0)
        pieces.append(_piece(rates[first:end], int(rates.steps[first - 1]) if first else 0, hint))
        if not (pieces[-1].match or find_ramp(pieces[-1].rates)):
            unexplained += end - first
        if 2 * unexplained >= len(rates):
            return []
    return pieces if any(piece.match for piece in pieces) else []


def _piece(rates: Observed, previous_step: int, warmup_hint: float) -> Piece:
    if rates.changes.sum() < 2:
        return Piece(rates, None)
    going_on = Piece(rates, None if previous_step and rates.top else find_schedule(rates, warmup_hint))
    if not previous_step or (going_on.match and going_on.match.fit.schedule.length == rates.planned):
        return going_on
    options = [going_on]
    for planned in dict.fromkeys([rates.planned, rates.planned and rates.planned - previous_step]):
        afresh = replace(
            rates, steps=rates.steps - previous_step, planned=planned if planned and planned > 0 else None
        )
        options.append(Piece(rates, find_schedule(afresh, warmup_hint), previous_step))
    return min(options, key=lambda piece: piece.match.fit.bits if piece.match else np.inf)
