"""The numbers in a table's cells, in whichever way the program that saved it spells them."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.columns import DURATIONS, Column, parse_duration
from runlore.words import shorten

EMPTY = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none", "<na>", "no log"}
_NOT_A_NUMBER = {"#num!", "#div/0!"}
_SPACES = re.compile(r"(?<=\d)[ \u202f'\u2019](?=\d{3})")
_DIGITS = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
_WRAPPED = re.compile(r"(?:tensor\(|np\.float\d+\(|\[)([^,()\]]+)[,)\]].*")
# By decimal mark: whole numbers may be grouped with the other one.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def column_of(name: str, cells: Sequence[str], lines: Sequence[int], mark: str, matters: bool) -> Column:
    """Text is passed over, unless the diagnosis rests on the column."""
    with suppress(ValueError):
        if mark == "." and "_" not in "".join(cells):
            places = (
                np.arange(len(cells))
                if "" not in cells
                else np.fromiter(compress(range(len(cells)), cells), np.int64)
            )
            return places, np.fromiter(map(float, filter(None, cells)), float, len(places))
    known: dict[str, float | None] = {}
    for cell, line in zip(cells, lines, strict=True):
        if cell not in known:
            known[cell] = number_in(cell, mark)
            if known[cell] is None and name in DURATIONS:
                known[cell] = parse_duration(cell.strip())
            elif known[cell] is None and matters and _bare(cell).lower() not in EMPTY:
                raise RunloreError(
                    f"line {line:,} has {shorten(cell, 30)!r} under {shorten(name, 40)}, which is no number"
                )
    kept = [place for place, cell in enumerate(cells) if known[cell] is not None]
    return np.array(kept, np.int64), np.array([known[cells[place]] for place in kept], float)


def number_in(cell: str, mark: str) -> float | None:
    text, other = _bare(cell), "," if mark == "." else "."
    if text.lower() in _NOT_A_NUMBER:
        return math.nan
    if _GROUPED[mark].fullmatch(text):
        text = text.replace(other, "")
    with suppress(ValueError):
        if other not in text and "_" not in text:
            return float(text.replace(",", ".")) / (100 if cell.strip().endswith("%") else 1)
    return None


def decimal_mark(cells: Iterable[tuple[int, bool, str]]) -> str:
    """Told by the first number that can be read only one way.

    Each comes with its line, and whether it is a step.
    """
    doubtful = None
    for line, is_step, cell in cells:
        text = _bare(cell)
        if not _DIGITS.fullmatch(text) or not ("." in text or "," in text):
            continue
        if _EITHER.fullmatch(text):
            # A step is whole, so the mark in it groups digits, unless it pads with zeros.
            if is_step and not text.endswith("000"):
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


def _bare(cell: str) -> str:
    text = cell.strip().removeprefix("'").removesuffix("%").strip()
    return _SPACES.sub("", wrapped[1] if (wrapped := _WRAPPED.fullmatch(text)) else text)
