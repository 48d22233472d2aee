"""A run's rows so far, in bounded memory: the latest as they came, and all of them averaged."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runlore.roles import is_held_out, is_training_row

Row = dict[str, float]

_OPENING_ROWS, _RECENT_ROWS = 16, 240
_MOST_AVERAGED_ROWS, _MOST_EVALUATIONS = 256, 128
# The Trainer logs these as they are at a row's last step, and averages the rest.
_NOT_AVERAGED = ("step", "epoch", "learning_rate", "grad_norm", "num_tokens", "num_input_tokens_seen")


def as_row(logged: Mapping[str, Any]) -> Row:
    return {name: float(value) for name, value in logged.items() if isinstance(value, int | float)}


def trains(row: Row) -> bool:
    return is_training_row(tuple(name for name in row if name != "train_loss"))


def evaluates(row: Row) -> bool:
    return any(map(is_held_out, row))


@dataclass
class History:
    """Plain lists throughout, so that it is stored as JSON."""

    # The run's first rows, which rules weigh a rise against, and then its last.
    recent: list[Row] = field(default_factory=list)
    # What the run would have logged with `stride` times the `logging_steps`.
    averaged: list[Row] = field(default_factory=list)
    stride: int = 1
    pending: list[Row] = field(default_factory=list)
    evaluations: list[Row] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.recent.append(row)
        if len(self.recent) > _OPENING_ROWS + _RECENT_ROWS:
            del self.recent[_OPENING_ROWS]
        self._average_in(row)
        if len(self.averaged) == _MOST_AVERAGED_ROWS:
            self.averaged = [_mean(self.averaged[i : i + 2]) for i in range(0, len(self.averaged), 2)]
            self.stride *= 2

    def _average_in(self, row: Row) -> None:
        # Rows of equal weight are paired at once, so `pending` grows with the logarithm of the stride.
        row = {**row, "rows": 1}
        while self.pending and self.pending[-1]["rows"] == row["rows"]:
            row = {**_mean([self.pending.pop(), row]), "rows": 2 * row["rows"]}
        if row["rows"] < self.stride:
            self.pending.append(row)
        else:
            del row["rows"]
            self.averaged.append(row)

    def add_evaluation(self, row: Row) -> None:
        self.evaluations.append(row)
        if len(self.evaluations) > _MOST_EVALUATIONS:
            # Whole evaluations go, since one with several sets is several rows.
            steps = sorted({row["step"] for row in self.evaluations})
            dropped = set(steps[1 : len(steps) // 2 : 2] or steps[:1])
            self.evaluations = [row for row in self.evaluations if row["step"] not in dropped]

    def forget_after(self, step: int) -> None:
        for rows in (self.recent, self.averaged, self.pending, self.evaluations):
            rows[:] = [row for row in rows if row["step"] <= step]


def _mean(rows: list[Row]) -> Row:
    cells = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            cells[name].append(value)
    return {
        name: values[-1] if name in _NOT_AVERAGED else finite_mean(values) for name, values in cells.items()
    }


def finite_mean(values: list[float]) -> float:
    """NaN only if all are."""
    finite = [value for value in values if math.isfinite(value)]
    return sum(finite) / len(finite) if finite else values[-1]
