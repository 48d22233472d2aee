"""The table that a Trainer draws in a notebook, copied as text or Markdown."""

import math
import re

from runlore.errors import RunloreError
from runlore.readers.console.lines import Row

_HEADER = re.compile(r"(?im)^[ \t|]{0,40}(?:step|epoch)[ \t|]+training loss\b.*$")
_LINE = re.compile(r"\n(.*)")
_NAMES = {"step": "step", "epoch": "epoch", "training_loss": "loss", "validation_loss": "eval_loss"}
_TWO_WORD_CELLS = re.compile(r"(?i)\b(training|validation|no) (loss|log)\b")


def table_rows(text: str) -> list[Row]:
    rows = []
    for header in _HEADER.finditer(text):
        names = _names(header[0])
        for line in _LINE.finditer(text, header.end()):
            if not line[1].strip("|-: \t"):
                continue
            cells = _cells(line[1])
            if not cells[0].replace(",", "").replace(".", "", 1).isdecimal():
                break
            if len(cells) > len(names) or (
                len(cells) < len(names) and text[line.end() : line.end() + 99].strip()
            ):
                number = text.count("\n", 0, line.start(1)) + 1
                raise RunloreError(
                    f"line {number:,} has {len(cells)} cells, but its table has {len(names)} columns"
                )
            # A short last line was cut, and its last number may be too.
            if len(cells) == len(names):
                values = {
                    name: v
                    for name, cell in zip(names, cells, strict=True)
                    if (v := _value(name, cell)) is not None
                }
                rows.append(Row(values, *line.span(1)))
    return rows


def _cells(line: str) -> list[str]:
    line = _TWO_WORD_CELLS.sub(r"\1_\2", line.strip().strip("|")).replace(" / ", "/")
    separator = next((s for s in ("|", "\t") if s in line), None)
    if separator is None and "  " in line:
        return re.split(r" {2,}", line)
    return [cell.strip() for cell in line.split(separator)] or [""]


def _names(header: str) -> list[str]:
    names = [cell.lower().replace(" ", "_") for cell in _cells(header)]
    # Beside a validation loss, the Trainer shows the other evaluation metrics without their prefix.
    prefix = "eval_" if "validation_loss" in names else ""
    return [_NAMES.get(name, prefix + name) for name in names]


def _value(name: str, cell: str) -> float | None:
    if "," in cell and name != "step" and re.fullmatch(r"-?\d+,\d+", cell):
        # The Trainer prints six decimals and no thousands, so a comma is a decimal comma.
        cell = cell.replace(",", ".")
    try:
        value = float(cell.replace(",", ""))
    except ValueError:
        return None
    return math.nan if value != value else value
