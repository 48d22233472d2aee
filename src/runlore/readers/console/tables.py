"""The table that a Trainer draws in a notebook or writes into a model card, copied as text or Markdown."""

import math
import re

from runlore.errors import RunloreError
from runlore.readers.console.lines import Row

_HEADER = re.compile(
    r"(?im)^[ \t|]{0,40}(?:(?:step|epoch)[ \t|]+training loss|training loss[ \t|]+epoch)\b.*$"
)
_LINE = re.compile(r"\n(.*)")
_NAMES = {"step": "step", "epoch": "epoch", "training_loss": "loss", "validation_loss": "eval_loss"}
_TWO_WORD_CELLS = re.compile(r"(?i)\b(training|validation|no) (loss|log)\b")


def table_rows(text: str, repairs: list[str]) -> list[Row]:
    rows = []
    for header in _HEADER.finditer(text):
        names, above = _names(header[0]), ""
        for line in _LINE.finditer(text, header.end()):
            if not line[1].strip("|-: \t"):
                continue
            cells = _cells(line[1])
            if not re.fullmatch(r"(?i)[\d,.]+|no_log|nan", cells[0]):
                break
            if len(cells) > len(names) or (
                len(cells) < len(names) and text[line.end() : line.end() + 99].strip()
            ):
                number = text.count("\n", 0, line.start(1)) + 1
                raise RunloreError(
                    f"line {number:,} has {len(cells)} cells, but its table has {len(names)} columns"
                )
            if len(cells) < len(names) or (line.end() == len(text) and _is_cut(line[1], above)):
                repairs.append("truncated")
                break
            rows.append(Row(_values(names, cells), *line.span(1)))
            above = cells[-1]
    return rows


def _is_cut(last_line: str, cell_above: str) -> bool:
    """The Trainer prints every number of a column with the same decimals."""
    cell = _cells(last_line)[-1]
    numeric = cell[-1:] in "0123456789." and not last_line.rstrip().endswith("|")
    return numeric and len(cell.partition(".")[2]) < len(cell_above.partition(".")[2])


def _values(names: list[str], cells: list[str]) -> dict[str, float]:
    values = {
        name: value
        for name, cell in zip(names, cells, strict=True)
        if (value := _value(name, cell)) is not None
    }
    if "eval_loss" in names and "eval_loss" not in values:
        # An evaluation ran, for a time that the table does not show, and gave no loss.
        values["eval_runtime"] = math.nan
    return values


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
    return [_NAMES.get(name, "eval_" + name if name in ("wer", "cer") else prefix + name) for name in names]


def _value(name: str, cell: str) -> float | None:
    if "," in cell and name != "step" and re.fullmatch(r"-?\d+,\d+", cell):
        # The Trainer prints six decimals and no thousands, so a comma is a decimal comma.
        cell = cell.replace(",", ".")
    try:
        value = float(cell.replace(",", ""))
    except ValueError:
        return None
    return math.nan if value != value else value
