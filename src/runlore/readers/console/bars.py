"""Progress bars, which hold the steps and times that printed rows lack."""

import re
from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from runlore.readers.columns import parse_duration
from runlore.readers.console.lines import Row

# tqdm's "12/300 [00:05<02:00" and the notebook's "[ 12/300 00:05 < 02:00".
_BAR = re.compile(r"(?<![\d/])(\d{1,12})/(\d{1,12}) \[?(\d[\d:]{3,12}) ?(?:<|, Epoch)")


class Bar(NamedTuple):
    place: int
    done: int
    total: int
    seconds: float
    # A description ("Map:", "Loading checkpoint shards:") marks a bar that is not the Trainer's.
    titled: bool


class Bars:
    def __init__(self, text: str) -> None:
        self._bars = [
            Bar(
                found.start(),
                int(found[1]),
                int(found[2]),
                parse_duration(found[3]) or 0.0,
                _titled(text, found.start()),
            )
            for found in _BAR.finditer(text)
        ]
        self._places = [bar.place for bar in self._bars]

    def training(self, rows: list[Row], start: int, end: int) -> list[Bar]:
        """The training bar's updates between two places: the bar that is redrawn around the rows."""
        bars = self._bars[bisect_left(self._places, start) : bisect_left(self._places, end)]
        bars = [bar for bar in bars if not bar.titled] or bars
        places = [bar.place for bar in bars]
        votes: Counter[int] = Counter()
        for row in [row for row in rows if row.trains] or rows:
            index = bisect_left(places, row.start)
            votes.update(bar.total for bar in bars[max(0, index - 1) : index + 1])
        total = max(votes, key=lambda total: (votes[total], total), default=0)
        return _outermost([bar for bar in bars if bar.total == total])


def _outermost(bars: list[Bar]) -> list[Bar]:
    """Without the bars of evaluations that happen to have as many batches as the run has steps."""
    kept, inner = bars[:1], None
    for bar in bars[1:]:
        outer = kept[-1]
        starts_over = bar.done < outer.done or bar.seconds < outer.seconds
        # The training clock runs on through an evaluation, so its next step comes later than both together.
        if starts_over or (
            inner and bar.done != outer.done and bar.seconds < outer.seconds + inner.seconds - 1
        ):
            inner = bar
        else:
            kept.append(bar)
            inner = inner if bar.done == outer.done and bar.seconds == outer.seconds else None
    return kept


def _titled(text: str, place: int) -> bool:
    line = text[max(0, place - 300) : place].rpartition("\n")[2]
    return re.search(r"[A-Za-z)]: +\d+%\|[^|]*\| *$", line) is not None


def stamp_steps(rows: list[Row], bars: list[Bar]) -> bool:
    """Give each row the step and time of its bar, if that makes the rows evenly spaced.

    The redraw after a row is up to date, where the one before can lag. Neither is any use when standard
    output was buffered and its rows came in bursts.
    """
    places = [bar.place for bar in bars]
    for side in (0, -1) if bars else ():
        chosen = [bars[min(max(bisect_left(places, row.start) + side, 0), len(bars) - 1)] for row in rows]
        steps = [bar.done for row, bar in zip(rows, chosen, strict=True) if row.trains]
        if _evenly_spaced(steps):
            for row, bar in zip(rows, chosen, strict=True):
                row.values["step"] = bar.done
                if row.trains:
                    row.values.setdefault("elapsed_time", bar.seconds)
            return True
    return False


def _evenly_spaced(steps: list[int]) -> bool:
    gaps = [after - before for before, after in pairwise(steps)]
    if not gaps:
        return bool(steps) and steps[0] > 0
    usual, times = Counter(gaps).most_common(1)[0]
    on_grid = sum(step % usual == 0 for step in steps) if usual > 0 else 0
    return min(gaps) > 0 and times >= 0.6 * len(gaps) and on_grid >= 0.6 * len(steps)
