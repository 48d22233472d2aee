"""The numbers in a table's cells, in whichever way the program that saved it spells them."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from runlore.errors import RunloreError
from runlore.readers.columns import DURATIONS, parse_duration
from runlore.readers.names import MARKS, RUN_LABELS, SPLIT_LABELS, usual_names
from runlore.words import shorten

_EMPTY = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none", "<na>", "no log"}
_NOT_A_NUMBER = {"#num!", "#div/0!"}
_SPACES = re.compile(r"(?<=\d)[ \u202f'\u2019](?=\d{3})")
_DIGITS = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
# By decimal mark: whole numbers may be grouped with the other one.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Cells:
    def __init__(self, header: list[str], lines: list[tuple[int, list[str]]]) -> None:
        self._header, self._lines = header, lines
        self._usual = usual_names(header)
        self._mark = self._decimal_mark()

    @property
    def has_decimal_commas(self) -> bool:
        return self._mark == ","

    def rows(self, labels: Collection[str] = ()) -> list[dict[str, Any]]:
        """Text is kept in labels, and passed over elsewhere unless the diagnosis rests on its column."""
        texts = {*labels, *(old for old, new in self._usual.items() if new in (*RUN_LABELS, *SPLIT_LABELS))}
        rows = []
        for number, cells in self._lines:
            row: dict[str, Any] = {}
            for name, cell in zip(self._header, cells, strict=False):
                if name in texts:
                    row[name] = cell.strip()
                elif cell and (value := self._number(name, cell, number)) is not None:
                    row[name] = value
            rows.append(row)
        return rows

    def _number(self, name: str, cell: str, line: int) -> float | None:
        if self._mark == "." and "_" not in cell:
            try:
                return float(cell)
            except ValueError:
                pass
        text, other = _bare(cell), "," if self._mark == "." else "."
        if text.lower() in _EMPTY:
            return None
        if text.lower() in _NOT_A_NUMBER:
            return math.nan
        if _GROUPED[self._mark].fullmatch(text):
            text = text.replace(other, "")
        try:
            if other not in text and "_" not in text:
                return float(text.replace(",", ".")) / (100 if cell.strip().endswith("%") else 1)
        except ValueError:
            pass
        usual = self._usual.get(name, name)
        if usual in (*MARKS, "step", "epoch", "value") or _DIGITS.fullmatch(text):
            raise RunloreError(
                f"line {line:,} has {shorten(cell, 30)!r} under {shorten(name, 40)}, which is no number"
            )
        return parse_duration(text) if usual in DURATIONS else None

    def _decimal_mark(self) -> str:
        """Told by the first number that can be read only one way."""
        doubtful = None
        for line, name, text in self._marked():
            if _EITHER.fullmatch(text):
                # A step is whole, so the mark in it groups digits, unless it pads with zeros.
                if self._usual.get(name) == "step" and not text.endswith("000"):
                    return "," if "." in text else "."
                doubtful = doubtful or ((line, text) if "," in text else None)
            else:
                return next(
                    (mark for mark in ".," if _GROUPED[mark].fullmatch(text)), "," if "," in text else "."
                )
        if doubtful:
            raise RunloreError(
                f"line {doubtful[0]:,} has {doubtful[1]}, and no other number shows whether that comma is a "
                "decimal one; save the table with decimal points"
            )
        return "."

    def _marked(self) -> Iterator[tuple[int, str, str]]:
        for line, cells in self._lines:
            for name, text in zip(self._header, map(_bare, cells), strict=False):
                if ("." in text or "," in text) and _DIGITS.fullmatch(text):
                    yield line, name, text


def _bare(cell: str) -> str:
    return _SPACES.sub("", cell.strip().removeprefix("'").removesuffix("%").strip())
