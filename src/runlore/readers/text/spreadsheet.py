"""CSV: from pandas, engines and the trackers' exports, and as a spreadsheet saves any of those."""

import copy
import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from runlore.engines import recognise
from runlore.errors import RunloreError
from runlore.readers.columns import Columns, Table
from runlore.readers.names import KEY_LABELS, is_counter, is_label, is_telling, usual_names
from runlore.readers.text.cells import EMPTY, column_of, decimal_mark, number_in
from runlore.readers.text.layouts import CHARTED, is_one_curve, one_curve, recordings_of
from runlore.readers.tracked import as_runs, without_roles
from runlore.roles import TRAINING_ROLES, role_of
from runlore.run import Run, Source
from runlore.words import shorten

_SEPARATORS = ",;\t"
_MOST_TITLE_LINES, _SAMPLE_LINES, _LONGEST_CELL = 20, 2000, 1 << 20
_NUMBER = re.compile(r"'?[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?%?|(?i:nan)|tensor\(.*")
_TOTALS = re.compile(r"(?i)(?:total|sum|mean|average|avg|best|min|max)\w*:?")
_PAIR = re.compile(r"[{}=]|[A-Za-z]: ?-?\d| -?\d+\.\d")

Line = tuple[int, list[str]]


def spreadsheet_of(sample: str) -> "Spreadsheet | None":
    """None, if no line near the top is a header."""
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            reader = _reader(sample, separator)
            lines = list(
                islice(((reader.line_num, cells) for cells in reader if _is_filled(cells)), _SAMPLE_LINES)
            )
            for place, (_, cells) in enumerate(lines[:_MOST_TITLE_LINES]):
                header = [cell.strip().removeprefix("'") for cell in cells]
                below = lines[place + 1 : place + 4]
                is_title = bool(below) and _is_header([cell.strip() for cell in below[0][1]])
                # Below other lines, a sentence with commas in it is a remark among a console's rows.
                is_title |= bool(place) and any(
                    cell.count(" ") > 6 and not CHARTED.fullmatch(cell) for cell in header
                )
                if _has_numbers(header, below, place, separator) and _is_header(header) and not is_title:
                    # What a notebook shows is copied with tabs, and is read as the console's tables are.
                    if separator == "\t" and "Training Loss" in header:
                        return None
                    return Spreadsheet(separator, header, lines[place][0], bool(place), lines[place + 1 :])
    return None


class Spreadsheet:
    def __init__(
        self, separator: str, header: list[str], header_line: int, has_titles: bool, sample: list[Line]
    ) -> None:
        if twice := [name for name, times in Counter(header).items() if name and times > 1]:
            raise RunloreError(f"it has two columns named {shorten(twice[0])!r}")
        self._separator, self._header, self._header_line = separator, header, header_line
        names = _usual(header)
        self._counters = [place for place, name in enumerate(names) if name in ("step", "epoch")]
        self._matters = [name in ("step", "epoch", "value") or _is_main(name) for name in names]
        # A date or a version in another column says nothing of the numbers.
        self._mark = decimal_mark(
            (line, names[place] == "step", cell)
            for matters in (True, False)
            for line, cells in sample
            for place, cell in enumerate(cells[: len(header)])
            if self._matters[place] == matters and (matters or len(re.findall(r"[.,]", cell)) == 1)
        )
        self._repairs = ["title-rows"] * has_titles + ["decimal-commas"] * (self._mark == ",")
        self._columns, self._lines, self._open = Columns(), 0, ""
        self._last: list[str] = []
        # Lines that are no rows, held until it shows whether they end the table.
        self._odd: list[Line] = []

    def feed(self, text: str) -> None:
        text, self._open = self._open + text, ""
        if text.count('"') % 2 and len(text) < 4 * _LONGEST_CELL:
            # A quoted cell goes on in the next lines.
            self._open = text
        else:
            self._read(text)

    def _read(self, text: str) -> None:
        reader = _reader(text.replace("\0", ""), self._separator)
        try:
            rows = list(reader)
        except csv.Error as error:
            raise RunloreError(
                f"its table is damaged at line {self._lines + reader.line_num:,}: {error}"
            ) from None
        first, self._lines = self._lines + 1, self._lines + reader.line_num
        if (
            first > self._header_line
            and rows
            and not self._odd
            and set(map(len, rows)) == {len(self._header)}
        ):
            with suppress(RunloreError):
                if self._counters and all(rows[-1][place] for place in self._counters):
                    self._add(range(first, first + len(rows)), rows)
                    return
        if lines := self._rows_among(
            [line for line in enumerate(rows, first) if line[0] > self._header_line]
        ):
            self._add([number for number, _ in lines], [cells for _, cells in lines])

    def _rows_among(self, lines: list[Line]) -> list[Line]:
        """Without empty lines, repeated headers, stray remarks and a footer."""
        rows: list[Line] = []
        for number, cells in lines:
            if not _is_filled(cells):
                continue
            if [cell.strip() for cell in cells] == self._header:
                # What stands above it is the next table's title.
                self._odd = []
                continue
            if self._is_remark(cells):
                self._odd = [*self._odd[:50], (number, cells)]
                continue
            for odd in self._odd:
                # Amid the rows, only a line without cells can be passed over.
                is_stray = len(odd[1]) < len(self._header) or sum(bool(cell.strip()) for cell in odd[1]) == 1
                rows += [odd] * (not is_stray)
                self._repairs += ["damaged-lines"] * is_stray
            self._odd = []
            if len(cells) > len(self._header) and _is_filled(cells[len(self._header) :]):
                raise RunloreError(
                    f"line {number:,} has {len(cells)} cells, but its table has {len(self._header)} columns"
                )
            rows.append((number, cells))
        return rows

    def _is_remark(self, cells: list[str]) -> bool:
        """Words where a count should be, as in a row of totals, or a line that has no other cell."""
        for place in self._counters[:1] or [0]:
            cell = cells[place].strip() if place < len(cells) else ""
            is_text = (
                cell.lower() not in EMPTY
                and re.match(r"\W*[^\W\d]", cell)
                and number_in(cell, self._mark) is None
            )
            if is_text and (
                self._matters[place] or not self._header[place] or len(cells) < len(self._header)
            ):
                return True
        is_alone = not _is_filled(cells[1:] or [""]) and len(self._header) > 1
        is_labelled = (
            not self._matters[0] and not is_label(self._header[0]) and _TOTALS.fullmatch(cells[0].strip())
        )
        return bool(is_labelled or (is_alone and number_in(cells[0], self._mark) is None))

    def _add(self, lines: "range | list[int]", rows: list[list[str]]) -> None:
        columns = {}
        for name, matters, cells in zip(
            self._header, self._matters, zip_longest(*rows, fillvalue=""), strict=False
        ):
            if is_label(name):
                columns[name] = np.arange(len(rows)), self._columns.coded(name, cells)
            elif len((column := column_of(name, cells, lines, self._mark, matters))[0]):
                columns[name] = column
        self._columns.add_table(Table(len(rows), columns))
        self._last = rows[-1]

    def runs(self, rest: str, source: Source) -> list[Run]:
        whole = copy.copy(self)
        whole._columns, whole._repairs = self._columns.copy(), list(self._repairs)
        before, _, last = (self._open + rest).rstrip("\0").rpartition("\n")
        whole._read(before + "\n" * bool(before))
        if last.strip() and whole._last and _is_cut(last, whole._last, self._separator):
            whole._repairs.append("truncated")
        else:
            whole._read(last)
        table = whole._columns.table()
        table = one_curve(table, source.path) if is_one_curve(self._header) else table
        repairs = dict.fromkeys([*source.repairs, *whole._repairs, *["footer-rows"] * bool(whole._odd)])
        if runs := as_runs(recordings_of(table), replace(source, format="csv", repairs=tuple(repairs))):
            return runs
        keys = [name for name in table.columns if not is_counter(name) and name not in table.words]
        if keys and not any(map(is_telling, _usual(self._header))):
            raise without_roles(keys)
        raise RunloreError("its table has a header, but no loss, reward or learning rate under it")


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _usual(header: list[str]) -> list[str]:
    keys = [found[2] if (found := CHARTED.fullmatch(name)) else name for name in header]
    names = usual_names(keys, recognise(keys))
    return [names.get(key, "") for key in keys]


def _is_main(name: str) -> bool:
    return (role_of(name) or [None])[0] in (*TRAINING_ROLES, "eval_loss")


def _is_header(cells: list[str]) -> bool:
    if any(
        _NUMBER.fullmatch(c) or (_PAIR.search(c) and not CHARTED.fullmatch(c))
        for c in cells
        if "tensor" not in c
    ):
        return False
    names = {*_usual(cells)}
    is_long = names >= {"step", "value"} and bool(names & {*KEY_LABELS})
    return is_long or any(map(is_telling, names)) or (len(cells) > 1 and bool(names & {"step", "epoch"}))


def _has_numbers(header: list[str], below: list[Line], titles: int, separator: str) -> bool:
    """Prose and console output can have "loss" between two commas too."""
    if len(header) == 1:
        is_alone = (
            separator == _SEPARATORS[1]
            and len(header[0].split()) <= 3
            and not re.search(r"[,\t|]|  ", header[0])
        )
        return (
            is_alone
            and len(below) > 1
            and all(len(c) == 1 and _NUMBER.fullmatch(c[0].strip()) for _, c in below)
        )
    if not below:
        return not titles
    return any(
        sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in line) > bool(titles) for _, line in below
    )


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells) and not cells[0].startswith("```")


def _is_cut(line: str, above: list[str], separator: str) -> bool:
    """A last line without its end may be whole, so its last value must also look wrong."""
    try:
        last = next(_reader(line, separator), [""])
    except csv.Error:
        return True
    if len(last) != len(above) or not last[-1] or not above[-1]:
        return len(last) < len(above) and not line.startswith("```") and not line[:1].isalpha()
    try:
        value, usual = (float(cells[-1].replace(",", ".")) for cells in (last, above))
    except ValueError:
        return re.fullmatch(r"-|[-\d.,]+[eE][-+]?", last[-1]) is not None
    return len(last[-1]) < len(above[-1]) and bool(value) and not 0.2 < value / (usual or value) < 5
