"""The logged learning rates, with the precision and logging convention they were written under."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from runlore.run import Run
from runlore.stats import Flags, Floats, Ints, spread_indices

_SEARCH_ROWS = 1500
_LARGEST_RATE = 1e6
_MOST_ROUNDED_DIGITS = 10
# A float32 still pins a round peak this closely; four digits do not.
PINNED = 1e-6
# A difference of this many times the blur is no work of rounding.
CLEAR = 4


@dataclass(frozen=True, eq=False)
class Observed:
    steps: Floats
    values: Floats
    # How far a true rate may lie from each logged one.
    slack: Floats
    rounded: bool
    # Row s shows the rate after s - offset updates. Each offset that the writer may use has a cost in bits.
    offsets: Mapping[int, float]
    planned: int | None
    # How far rounding may have moved each value, even where this reading takes them at their word.
    blur: Floats
    # Read at full precision, though the values have few digits: a coarser reading follows this one.
    looks_rounded: bool = False

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | Ints | Flags) -> "Observed":
        return replace(
            self,
            steps=self.steps[rows],
            values=self.values[rows],
            slack=self.slack[rows],
            blur=self.blur[rows],
        )

    @property
    def coarse(self) -> bool:
        """Whether the values have so few digits that other schedules would print the same."""
        return bool(self.blur.max() > PINNED * self.values.max())

    @property
    def interval(self) -> float:
        return float(np.diff(self.steps).min() if len(self) > 1 else self.steps[0])

    @property
    def reaches_end(self) -> bool:
        """Whether too little of the plan comes after the last row to hide a closing decay."""
        return self.planned is not None and bool(self.steps[-1] >= 0.98 * self.planned)

    @cached_property
    def last_top(self) -> int:
        """The last row before the rate first falls."""
        falls = self.values[1:] < self.values[:-1] - self.slack[1:]
        return int(falls.argmax()) if falls.any() else len(self) - 1

    @cached_property
    def top(self) -> int:
        """The first row at the first peak: every row before it is in warmup."""
        return int((self.values >= self.values[self.last_top] - self.slack[self.last_top] / 2).argmax())

    @cached_property
    def warming(self) -> "Observed":
        rows = self[: self.top]
        return rows[rows.values > 0]

    @cached_property
    def decaying(self) -> "Observed":
        """The rows after the first peak, without a closing stretch at a constant floor."""
        rows = self[self.last_top + 1 :]
        moving = np.flatnonzero(rows.values != self.values[-1])
        at_floor = len(rows) > 1 and (rows.values[-1] == 0 or rows.values[-2] == rows.values[-1])
        return rows[: moving[-1] + 1 if len(moving) else 0] if at_floor else rows

    @cached_property
    def changes(self) -> Flags:
        """Rows whose value is new and above zero."""
        new: Flags = np.append(True, self.values[1:] != self.values[:-1])[: len(self)]
        return new & (self.values > 0)

    @cached_property
    def evidence(self) -> float:
        """Bits that it takes to write these rates down without a formula."""
        bits = np.log2(np.maximum(self.values / self.slack, 1))
        return float(np.where(self.changes, bits, np.minimum(bits, 8)).sum())

    def without_repeats(self) -> "Observed":
        """Of a stretch of equal values, only the first two rows and the last."""
        same = self.values[1:] == self.values[:-1]
        if not same.any():
            return self
        inner = np.zeros(len(self), bool)
        inner[2:-1] = same[:-2] & same[1:-1] & same[2:]
        return self[~inner]

    def sample(self) -> "Observed":
        """Few enough rows to search on, dense where the schedule turns."""
        if len(self) <= _SEARCH_ROWS:
            return self
        kept = np.zeros(len(self), bool)
        kept[spread_indices(len(self), _SEARCH_ROWS - 500)] = True
        for turn in (0, self.top, self.last_top, len(self)):
            kept[max(0, turn - 60) : turn + 60] = True
        return self[kept]


def observe(run: Run) -> Iterator[Observed]:
    """The rates at full precision and then, if they look rounded, at the precision they seem to have."""
    series = run.signal("learning_rate").finite
    usable = (
        (series.values >= 0)
        & (series.values < _LARGEST_RATE)
        & np.append(True, series.steps[1:] > series.steps[:-1])[: len(series)]
    )
    series = series if usable.all() else series[usable]
    if not len(series) or not series.values.max() > 1e-30:
        return
    values = series.values
    # The second term is the cancellation in 1 + cos near the end of a cosine.
    fine = 2e-12 * values + 4e-15 * values.max()
    steps, blur = series.steps.astype(float), np.zeros(len(values))
    exact = Observed(steps, values, fine, False, _offsets(run), run.state.max_steps, blur)
    probe = np.append(values[:30], values[spread_indices(len(values), 200)])
    rounding = _rounding(values, probe[probe > 0], run.digits)
    if rounding is None:
        yield exact
        return
    if run.digits is None:
        yield replace(exact, looks_rounded=True, blur=blur if _has_arithmetic_noise(probe) else rounding)
    yield replace(exact, slack=fine + rounding, rounded=True, blur=rounding)


def _offsets(run: Run) -> dict[int, float]:
    fields = run.state.fields
    if "objective/kl" in run:
        return {1: 0, 0: 2}
    if "best_global_step" in fields:
        # 4.50 has the field and the old convention, which ms-swift keeps in every release.
        return {1: 0, 0: 4}
    if fields >= {"best_metric", "is_world_process_zero"}:
        return {0: 0}
    return {1: 0, 0: 0}


def _rounding(values: Floats, probe: Floats, digits: int | None) -> Floats | None:
    """The most that rounding can have moved each value, going by the digits of those in `probe`."""
    if not len(probe):
        return None
    if digits is None and _is_float32(probe):
        return values * 2.0**-23
    parts = [f"{value:.14e}".split("e") for value in probe.tolist()]
    lengths = np.array([len(mantissa.rstrip("0")) - 1 for mantissa, _ in parts])
    decimals = lengths - 1 - np.array([int(exponent) for _, exponent in parts])
    significant = digits or int(lengths.max())
    if significant > _MOST_ROUNDED_DIGITS:
        return None
    units: Floats = 10.0 ** (np.floor(np.log10(np.maximum(values, 1e-300))) + 1 - significant)
    # The writer kept a number of digits or a number of decimals. The larger unit covers both.
    return 0.5001 * (units if digits else np.maximum(units, 10.0 ** -float(decimals.max())))


def _is_float32(values: Floats) -> bool:
    return bool((values.astype(np.float32) == values).all())


def _has_arithmetic_noise(values: Floats) -> bool:
    """A value such as 3.0000000000000004e-05 is round, and yet was never rounded."""
    return not _is_float32(values) and any(float(f"{value:.14e}") != value for value in values.tolist())
