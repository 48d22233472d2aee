"""One JSON object a line: LLaMA-Factory's, ms-swift's, verl's, W&B's history and anyone's own."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jiter

from runlore.readers.formats.verl import without_rounded_rate
from runlore.readers.merge import is_same_run, merged
from runlore.readers.tracked import Row, as_runs, renamed, separated
from runlore.readers.trainer_state import read_fields
from runlore.run import Run, Source

_STEP_OF_PLAN = re.compile(r"(\d{1,15})/(\d{1,15})")


def read_json_lines(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    """Nothing, if most lines are not JSON: it may then be console output that opens with a row."""
    objects = _objects(data)
    broken = objects.count(None)
    if broken > max(1, len(objects) // 5) or not objects:
        return []
    cut = objects[-1] is None
    mended = [*repairs, *["truncated"] * cut, *["damaged-lines"] * (broken > cut)]
    found = [fields for fields in objects if fields]
    rows = [_row(fields) for fields in found if "log_history" not in fields]
    runs = as_runs(separated(without_rounded_rate(renamed(rows))), Source(path, "jsonl", tuple(mended)))
    # ms-swift rounds its rows, and closes with all of them again at full precision.
    if runs and isinstance(found[-1].get("log_history"), list):
        exact = read_fields({"log_history": found[-1]["log_history"]}, path)
        if is_same_run(exact, runs[-1]):
            runs[-1] = replace(merged(exact, runs[-1]), source=runs[-1].source, state=runs[-1].state)
    return runs


def _objects(data: bytes) -> list[dict[str, Any] | None]:
    """None stands for a line that is no JSON object."""
    if data.lstrip().startswith(b"["):
        with suppress(ValueError):
            return [item if isinstance(item, dict) else None for item in jiter.from_json(data)]
    lines = (line.strip(b" \t,\0") for line in data.splitlines())
    return [
        _parsed(line)
        for line in lines
        if line not in (b"", b"[", b"]") and not line.startswith((b"#", b"//", b"```"))
    ]


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        fields = jiter.from_json(line, cache_mode="keys")
    except ValueError:
        return None
    return fields if isinstance(fields, dict) else None


def _row(fields: dict[str, Any]) -> Row:
    for name in ("data", "metrics", "logs"):
        if isinstance(fields.get(name), dict):
            fields = {**fields.pop(name), **fields}
    if counts := _STEP_OF_PLAN.fullmatch(str(fields.pop("global_step/max_steps", ""))):
        fields |= {"step": int(counts[1]), "total_steps": int(counts[2])}
    # Early LLaMA-Factory wrote every key in every row.
    return (
        {name: value for name, value in fields.items() if value is not None}
        if None in fields.values()
        else fields
    )
