"""verl's console output: `step:12 - actor/lr:1e-06 - ...`."""

import re
from contextlib import suppress
from dataclasses import replace

from runlore.readers.console import notices, plain_text
from runlore.readers.tracked import Recording, Row, as_runs, renamed
from runlore.run import Run, Source

_LINE = re.compile(r"\bstep:(\d{1,15}) - (.*)(\n?)")
_WRAPPED = re.compile(r"(?:np\.\w+|tensor)\(([^,()]*)")
_PLAN = re.compile(r"Total training steps: (\d{1,15})|Training Progress:[^\n/]{0,200}?\d/(\d{1,15}) \[")


def read_verl(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    text, rows, end = plain_text(data, repairs), [], 0
    for line in _LINE.finditer(text):
        pairs, end = line[2].split(" - "), line.end()
        if not line[3]:
            repairs.append("truncated")
            pairs.pop()
        rows.append({"step": int(line[1]), **_values(pairs)})
    plans = _PLAN.findall(text)
    arguments = {"max_steps": int("".join(plans[-1]))} if plans else {}
    recording = Recording(without_rounded_rate(renamed(rows)), arguments)
    runs = as_runs([recording], Source(path, "verl", tuple(repairs)))
    return [*runs[:-1], *(replace(last, crash=notices.crash(text[end:])) for last in runs[-1:])]


def _values(pairs: list[str]) -> Row:
    values = {}
    for name, _, cell in (pair.rpartition(":") for pair in pairs):
        with suppress(ValueError):
            values[name] = float(wrapped[1] if (wrapped := _WRAPPED.match(cell)) else cell)
    return values


def without_rounded_rate(rows: list[Row]) -> list[Row]:
    """Older releases print three decimals, which leaves any rate 0.000."""
    if not any("actor/pg_loss" in row for row in rows[:10]) or any(row.get("learning_rate") for row in rows):
        return rows
    return [{name: value for name, value in row.items() if name != "learning_rate"} for row in rows]
