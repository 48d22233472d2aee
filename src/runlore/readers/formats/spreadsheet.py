"""CSV: from pandas, Lightning and the trackers' exports, and as a spreadsheet saves any of those."""

import csv
import io
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice

from runlore.errors import RunloreError
from runlore.readers.formats.cells import Cells
from runlore.readers.names import MARKS, usual_names
from runlore.readers.tracked import Point, Recording, Row, as_runs, renamed, rows_of, separated
from runlore.run import Run, Source
from runlore.words import shorten

_SEPARATORS = ",;\t"
_MOST_TITLE_LINES, _MOST_HEADER_BYTES = 20, 1 << 20
# A W&B chart names its columns "<run> - <metric>", each with a minimum and a maximum.
_CHARTED = re.compile(r"(?:Group: )?(.+) - (\S+?)(__MIN|__MAX)?", re.I)
_NUMBER = re.compile(r"'?[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?|(?i:nan)")
_NAME_COLUMNS = {"key", "tag", "metric", "name"}

Line = tuple[int, list[str]]


def read_spreadsheet(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    """Nothing, if no line near the top is a header."""
    if not (layout := _layout(data[:_MOST_HEADER_BYTES].decode(errors="replace"))):
        return []
    separator, titles = layout
    text = data.decode(errors="replace").rstrip("\0")
    (_, header), *lines = _lines(text, separator)[titles:]
    header = [cell.strip().removeprefix("'") for cell in header]
    if twice := [name for name, times in Counter(header).items() if name and times > 1]:
        raise RunloreError(f"it has two columns named {shorten(twice[0])!r}")
    # Files that were joined repeat their header.
    lines = [line for line in lines if [cell.strip() for cell in line[1]] != header]
    repairs += ["title-rows"] * bool(titles)
    if lines and not text.endswith(("\n", "\r")) and _is_cut(lines, len(header)):
        repairs.append("truncated")
        lines.pop()
    _check_widths(lines, header)
    cells = Cells(header, lines)
    repairs += ["decimal-commas"] * cells.has_decimal_commas
    if not (runs := as_runs(_recordings(header, cells), Source(path, "csv", tuple(repairs)))):
        raise RunloreError("its table has a header, but no loss, reward or learning rate under it")
    return runs


def _layout(opening: str) -> tuple[str, int] | None:
    """The separator, and the number of lines above the header."""
    for separator in _SEPARATORS:
        try:
            reader = csv.reader(
                io.StringIO(opening, newline=None), delimiter=separator, skipinitialspace=True
            )
            top = list(islice(filter(_is_filled, reader), _MOST_TITLE_LINES))
        except csv.Error:
            continue
        for place, cells in enumerate(top):
            if _has_numbers(top[place + 1 : place + 3], place) and _is_header(
                [cell.strip() for cell in cells]
            ):
                # What a notebook shows is copied with tabs, and has its own reader.
                return None if separator == "\t" and "Training Loss" in cells else (separator, place)
    return None


def _is_header(cells: list[str]) -> bool:
    if len(cells) < 2 or any(mark in cell for cell in cells for mark in "{}="):
        return False
    names = set(usual_names([found[2] if (found := _CHARTED.fullmatch(c)) else c for c in cells]).values())
    if names == {"wall_time", "step", "value"}:
        raise RunloreError(
            "it is one TensorBoard curve without its name; rename the column Value to loss, say"
        )
    return bool(names & {*MARKS}) or (names >= {"step", "value"} and bool(names & _NAME_COLUMNS))


def _has_numbers(below: list[list[str]], titles: int) -> bool:
    """Prose and console output can have "loss" between two commas too."""
    if not below:
        return not titles
    return any(sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in line) > bool(titles) for line in below)


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells) and not cells[0].startswith("```")


def _lines(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if _is_filled(cells)]
    except csv.Error as error:
        raise RunloreError(f"its table is damaged at line {reader.line_num:,}: {error}") from None


def _is_cut(lines: list[Line], width: int) -> bool:
    """A last line without its end may be whole, so its last value must also look wrong."""
    last, above = lines[-1][1], lines[max(len(lines) - 2, 0)][1]
    if len(last) != len(above) or not last[-1] or not above[-1]:
        return len(last) < min(width, len(above))
    try:
        value, usual = (float(cells[-1].replace(",", ".")) for cells in (last, above))
    except ValueError:
        return re.fullmatch(r"-|[-\d.,]+[eE][-+]?", last[-1]) is not None
    return len(last[-1]) < len(above[-1]) and bool(value) and not 0.2 < value / (usual or value) < 5


def _check_widths(lines: list[Line], header: list[str]) -> None:
    for number, cells in lines:
        if len(cells) > len(header) and _is_filled(cells[len(header) :]):
            raise RunloreError(
                f"line {number:,} has {len(cells)} cells, but its table has {len(header)} columns"
            )


def _points(rows: list[Row], label: str) -> list[Point]:
    whole = (row for row in rows if row.keys() >= {"step", "value", label})
    points = (Point(row["step"], math.nan, row[label], row["value"]) for row in whole)
    return sorted(points, key=lambda point: (point.step, point.name.startswith("eval")))


def _recordings(header: list[str], cells: Cells) -> list[Recording]:
    plain = {new: old for old, new in usual_names(header).items()}
    if plain.keys() >= {"step", "value"} and (named := sorted(plain.keys() & _NAME_COLUMNS)):
        # One value a line, as MLflow and tbparse export them.
        recordings = separated(renamed(cells.rows(labels=[plain[named[0]]])))
        return [replace(one, rows=rows_of(_points(one.rows, named[0]))) for one in recordings]
    charted: dict[str, dict[str, str]] = defaultdict(dict)
    for name in header:
        if (found := _CHARTED.fullmatch(name)) and not found[3]:
            charted[found[1]][name] = found[2]
    table = cells.rows()
    if not charted:
        return separated(renamed(table))
    axis = {
        name: "_step" if name.lower() == "step" else name for name in header if not _CHARTED.fullmatch(name)
    }
    return [
        Recording(
            renamed(
                [
                    {new: r[old] for old, new in (axis | own).items() if old in r}
                    for r in table
                    if own.keys() & r
                ]
            ),
            name=run,
        )
        for run, own in charted.items()
    ]
