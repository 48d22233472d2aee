"""Rows in, one array per key out."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from runlore.readers.limits import check_metric_count, check_size
from runlore.roles import TRAINING_WORDS, direction_of, is_held_out
from runlore.stats import Flags, Floats, Ints

DURATIONS = ("elapsed_time", "remaining_time")
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MOST_NESTED_SCORES = 20
_BATCH = 5000

# The rows that have a key, in order, and its value in each.
Column = tuple[Ints, Floats]


@dataclass(frozen=True, eq=False)
class Table:
    """Rows in the order of the log, held by column."""

    rows: int
    columns: Mapping[str, Column]
    # For a column of labels, the word that each of its numbers stands for.
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)
    logged_as: Mapping[str, str] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def having(self, names: Iterable[str]) -> Flags:
        found = np.zeros(self.rows, bool)
        for name in self.columns.keys() & names:
            places = self.columns[name][0]
            found[slice(None) if len(places) == self.rows else places] = True
        return found

    def dense(self, name: str) -> Floats:
        """A value for each row, NaN where it has none."""
        places, values = self.columns.get(name, (np.empty(0, np.int64), np.empty(0)))
        if len(places) == self.rows:
            return values
        full = np.full(self.rows, np.nan)
        full[places] = values
        return full

    def with_column(self, name: str, values: Floats) -> "Table":
        """From a value for each row, where NaN is none."""
        places = np.flatnonzero(values == values)
        column = {name: (places, values if len(places) == self.rows else values[places])}
        return replace(self, columns={**self.columns, **column}) if len(places) else self.without(name)

    def without(self, *names: str) -> "Table":
        return replace(self, columns={name: own for name, own in self.columns.items() if name not in names})

    def renamed(self, names: Mapping[str, str]) -> "Table":
        """Only the columns that are named."""
        origins = {new: self.logged_as.get(old, old) for old, new in names.items() if old in self.columns}
        return Table(
            self.rows,
            {names[old]: column for old, column in self.columns.items() if old in names},
            {names[old]: words for old, words in self.words.items() if old in names},
            {new: logged for new, logged in origins.items() if new != logged},
        )

    def between(self, start: int, end: int) -> "Table":
        if not start and end == self.rows:
            return self
        cuts = {name: places.searchsorted([start, end]) for name, (places, _) in self.columns.items()}
        columns = {
            name: (self.columns[name][0][first:last] - start, self.columns[name][1][first:last])
            for name, (first, last) in cuts.items()
            if last > first
        }
        return replace(self, rows=end - start, columns=columns)

    def where(self, kept: Flags) -> "Table":
        return self if kept.all() else self.moved(np.where(kept, kept.cumsum() - 1, -1))

    def moved(self, targets: Ints) -> "Table":
        """With each row at its target, or dropped for -1. Of rows that meet, the later one's values win."""
        columns = {}
        for name, (places, values) in self.columns.items():
            if (kept := (places := targets[places]) >= 0).any():
                places, values = _in_order(places[kept], values[kept])
                last = np.append(places[1:] != places[:-1], True)
                columns[name] = (places, values) if last.all() else (places[last], values[last])
        return replace(self, rows=int(targets.max(initial=-1)) + 1, columns=columns)


def stacked(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    columns = Columns()
    for table in tables:
        columns.add_table(table)
    return replace(columns.table(), logged_as=dict(chain.from_iterable(t.logged_as.items() for t in tables)))


def table_of(rows: Sequence[Any], is_label: Callable[[str], bool] | None = None) -> Table:
    columns = Columns(is_label)
    for start in range(0, len(rows), _BATCH):
        columns.add(rows[start : start + _BATCH])
    return columns.table()


@dataclass
class _Growing:
    """One column. It grows in place, since joining its pieces afterwards would take twice the memory."""

    values: bytearray = field(default_factory=bytearray)
    # Empty for as long as every row has had a value.
    places: bytearray = field(default_factory=bytearray)
    # Whether an array or a copy shares the bytes.
    is_lent: bool = False

    def append(self, places: Ints, values: Floats) -> None:
        if self.is_lent:
            self.values, self.places, self.is_lent = bytearray(self.values), bytearray(self.places), False
        had = len(self.values) // 8
        if self.places or (places[0], places[-1]) != (had, had + len(places) - 1):
            self.places += b"" if self.places else np.arange(had, dtype=np.int64).tobytes()
            self.places += places.astype(np.int64, copy=False).tobytes()
        self.values += values.astype(float, copy=False).tobytes()

    def lent(self) -> "_Growing":
        self.is_lent = True
        return replace(self)

    def column(self, everywhere: Ints) -> Column:
        values = np.frombuffer(self.lent().values)
        if not self.places:
            return everywhere if len(values) == len(everywhere) else everywhere[: len(values)], values
        places, values = _in_order(np.frombuffer(self.places, np.int64), values)
        return everywhere if len(places) == len(everywhere) else places, values


class Columns:
    """Collects rows in batches, so that a long log never exists as a list of dicts."""

    def __init__(self, is_label: Callable[[str], bool] | None = None) -> None:
        self._parts: dict[str, _Growing] = defaultdict(_Growing)
        self._is_label, self._words = is_label, defaultdict[str, dict[str, int]](dict)
        self._rows = self._values = 0
        self.has_strays = False

    def copy(self) -> "Columns":
        twin = Columns(self._is_label)
        twin._parts.update({name: parts.lent() for name, parts in self._parts.items()})
        twin._words.update({name: dict(words) for name, words in self._words.items()})
        twin._rows, twin._values, twin.has_strays = self._rows, self._values, self.has_strays
        return twin

    def add(self, rows: Sequence[Any]) -> None:
        try:
            shapes = list(map(tuple, map(dict.keys, rows)))
        except TypeError:
            rows, self.has_strays = [row for row in rows if isinstance(row, dict)], True
            shapes = list(map(tuple, rows))
        if rows and shapes.count(shapes[0]) == len(rows):
            self._add_alike(shapes[0], rows, np.arange(len(rows)))
        else:
            groups = defaultdict(list)
            for place, shape in enumerate(shapes):
                groups[shape].append(place)
            for shape, places in groups.items():
                self._add_alike(shape, [rows[place] for place in places], np.array(places))
        self._advance(len(rows))

    def add_flat(self, names: Sequence[str], cells: list[Any]) -> bool:
        """The values of rows that all have these keys. False, and nothing added, unless all are numbers."""
        if (table := _floats(cells)) is None:
            return False
        places = np.arange(self._rows, self._rows + len(cells) // len(names))
        for index, name in enumerate(names):
            self._append(name, places, table[index :: len(names)])
        self._advance(len(places))
        return True

    def add_table(self, table: Table) -> None:
        everywhere = np.arange(self._rows, self._rows + table.rows)
        for name, (places, values) in table.columns.items():
            self._append(name, everywhere if len(places) == table.rows else places + self._rows, values)
        self._advance(table.rows)

    def coded(self, name: str, labels: Iterable[str]) -> Floats:
        """A number for each label, the same whenever it comes."""
        words = self._words[name]
        return np.array([words.setdefault(label, len(words)) for label in labels], float)

    def _add_alike(self, names: tuple[str, ...], rows: Sequence[dict[str, Any]], places: Ints) -> None:
        places, cells = places + self._rows, list(chain.from_iterable(map(dict.values, rows)))
        labels = [name for name in names if self._is_label and self._is_label(name)]
        if not labels and (table := _floats(cells)) is not None:
            for index, name in enumerate(names):
                self._append(name, places, table[index :: len(names)])
            return
        for index, name in enumerate(names):
            own = cells[index :: len(names)]
            if name in labels:
                self._append(name, places, self.coded(name, map(str, own)))
            elif (values := _floats(own)) is not None:
                self._append(name, places, values)
            else:
                self._add_mixed(name, places, own)

    def _add_mixed(self, name: str, places: Ints, cells: list[Any]) -> None:
        found = defaultdict(list)
        for index, cell in enumerate(cells):
            for key, value in _flattened(name, cell).items() if type(cell) is dict else ((name, cell),):
                if (number := _as_number(key, value)) is not None:
                    found[key].append((index, number))
        for key, pairs in found.items():
            kept, numbers = zip(*pairs, strict=True)
            self._append(key, places[list(kept)], np.array(numbers))

    def _append(self, name: str, places: Ints, values: Floats) -> None:
        if len(places):
            self._parts[name].append(places, values)
        self._values += len(values)
        check_metric_count(len(self._parts))

    def _advance(self, rows: int) -> None:
        self._rows += rows
        check_size(self._rows, self._values)

    def table(self) -> Table:
        """More rows can still be added afterwards."""
        everywhere = np.arange(self._rows)
        columns = {name: parts.column(everywhere) for name, parts in self._parts.items()}
        return Table(self._rows, columns, {name: list(words) for name, words in self._words.items()})


def _in_order(places: Ints, values: Floats) -> Column:
    if (places[1:] < places[:-1]).any():
        order = places.argsort(kind="stable")
        return places[order], values[order]
    return places, values


def _floats(cells: list[Any]) -> Floats | None:
    try:
        return np.frombuffer(struct.pack(f"{len(cells)}d", *cells))
    except (struct.error, OverflowError):
        return None


def _flattened(name: str, scores: dict[str, Any]) -> dict[str, Any]:
    """A metric library gives each score in a dict, which is often logged as it came."""
    if len(scores) > _MOST_NESTED_SCORES or not (
        is_held_out(str(name)) or name in TRAINING_WORDS or direction_of(str(name))
    ):
        return {}
    is_named = len(scores) == 1 and direction_of(name)
    return {name if is_named else f"{name}/{key}": value for key, value in scores.items()}


def _as_number(name: str, value: Any) -> float | None:
    """The number that a cell holds, however it is spelt. None for text, nulls and structures."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and name in DURATIONS:
        return parse_duration(value)
    # numpy's and torch's scalars come with a live history.
    if not isinstance(value, int | float | str) and getattr(value, "shape", None) != ():
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        return None


def parse_duration(text: str) -> float | None:
    """Seconds in "1:02:03", "2 days, 1:02:03" or "1d 2h 3m 4s"."""
    if clock := re.fullmatch(r"(?:(\d{1,5}) days?, )?(?:(\d{1,6}):)?(\d{1,2}):(\d\d)", text):
        return float(
            sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86_400, 3600, 60, 1), strict=True))
        )
    parts = re.findall(r"(\d{1,9}(?:\.\d+)?)([dhms])", text[:40])
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in parts) if parts else None
