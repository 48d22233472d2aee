"""What a bad step was traced to, in words."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from runlore.live.referee import Trace
from runlore.run import OF_THE_DATA
from runlore.words import listing, number


def named_rows(rows: Sequence[int]) -> str:
    return f"row{'s' * (len(rows) > 1)} {listing([str(row) for row in rows], 12)}{OF_THE_DATA}"


def of_nan(broken_at: Mapping[int, str | None]) -> Trace | None:
    """From where each row of the batch first broke, when it was tried alone."""
    guilty = sorted(row for row, place in broken_at.items() if place)
    if not guilty:
        return None
    place = broken_at[guilty[0]]
    if len(guilty) == len(broken_at) > 1:
        text = f"Every row of the batch breaks alone, first in {place}, so the model or its loss is to blame."
        return Trace(text, {"broken_at": place})
    text = f"The cause is {named_rows(guilty)}, and the first value that is not finite is {place}."
    return Trace(text, {"rows": guilty, "broken_at": place})


def of_spike(row_losses: Mapping[int, float], usual: float) -> Trace | None:
    """A few rows of a sound model, against all rows of one that an update has harmed."""
    losses = {row: loss for row, loss in row_losses.items() if math.isfinite(loss)}
    if len(losses) < 3:
        return None
    if (middle := median(losses.values())) > 2 * usual:
        text = f"Most rows of the batch have a high loss, about {number(middle)}, so no one row is to blame."
        return Trace(text, {})
    worst = max(losses.values())
    if guilty := sorted(row for row, loss in losses.items() if loss > max(10 * usual, worst / 5)):
        text = f"The spike comes from {named_rows(guilty)}, at a loss of {number(worst)}"
        return Trace(f"{text} against {number(middle)} for the others.", {"rows": guilty})
    return None
