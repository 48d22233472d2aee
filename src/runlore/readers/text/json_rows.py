"""JSON other than a trainer state: an object a line, a list of rows, or a list for each key."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jiter

from runlore.errors import RunloreError
from runlore.readers.columns import Columns, table_of
from runlore.readers.merge import is_same_run, merged
from runlore.readers.names import is_label
from runlore.readers.text.crashes import crash_in
from runlore.readers.text.layouts import one_curve, recordings_of
from runlore.readers.tracked import Row, as_runs
from runlore.readers.trainer_state import read_fields
from runlore.run import Run, Source

_STEP_OF_PLAN = re.compile(r"(\d{1,15})/(\d{1,15})")
_WRAPPERS = ("data", "metrics", "logs", "history")
_NEEDS_CARE = re.compile(rf'"(?:{"|".join(_WRAPPERS)}|global_step/max_steps|log_history)"')
_NO_ROWS = ("#", "//", "```")
_MOST_STRAY_LINES = 2000


def is_json_lines(sample: str) -> bool:
    """Not where many lines are no JSON before the last row: that is console output which opens with one."""
    lines = [line for line in _lines(sample[:200_000]) if not line.startswith(_NO_ROWS)][:200]
    objects = [_parsed(line) for line in lines] if lines and lines[0].startswith("{") else [None]
    rows = [place for place, fields in enumerate(objects) if fields is not None]
    is_state = bool(objects[0]) and "log_history" in (objects[0] or ())
    return objects[0] is not None and not is_state and rows[-1] + 1 - len(rows) <= max(1, len(rows) // 4)


class JsonLines:
    def __init__(self) -> None:
        self._columns, self._is_damaged = Columns(is_label), False
        # The lines since the last row, and ms-swift's closing history.
        self._strays: list[str] = []
        self._history: list[Any] | None = None

    def feed(self, text: str) -> None:
        rows: list[Any] | None = None
        with suppress(ValueError):
            rows = jiter.from_json(b"[%b]" % text.strip().replace("\n", ",").encode(), cache_mode="keys")
        if rows is None:
            rows = self._line_by_line(text)
        elif rows:
            self._is_damaged, self._strays = self._is_damaged or bool(self._strays), []
        if rows:
            self._history = rows[-1].get("log_history") if isinstance(rows[-1], dict) else None
        if _NEEDS_CARE.search(text):
            rows = [
                _row(fields) for fields in rows if isinstance(fields, dict) and "log_history" not in fields
            ]
        self._columns.add(rows)

    def _line_by_line(self, text: str) -> list[Row]:
        rows = []
        for line in _lines(text):
            if (fields := _parsed(line)) is not None:
                rows.append(fields)
                self._is_damaged, self._strays = self._is_damaged or bool(self._strays), []
            elif not line.startswith(_NO_ROWS) and len(self._strays) < _MOST_STRAY_LINES:
                self._strays.append(line[:4000])
        return rows

    def runs(self, rest: str, source: Source) -> list[Run]:
        whole = JsonLines()
        vars(whole).update(vars(self), _columns=self._columns.copy(), _strays=list(self._strays))
        whole.feed(rest)
        is_cut = [line[0] for line in whole._strays] == ["{"]
        crash = crash_in("\n".join(whole._strays))
        is_damaged = whole._is_damaged or (bool(whole._strays) and not is_cut and not crash)
        repairs = source.repairs + ("truncated",) * is_cut + ("damaged-lines",) * is_damaged
        runs = as_runs(
            recordings_of(whole._columns.table()), replace(source, format="jsonl", repairs=repairs)
        )
        # ms-swift rounds its rows, and closes with all of them again at full precision.
        if runs and isinstance(whole._history, list):
            exact = read_fields({"log_history": whole._history}, source.path)
            if is_same_run(exact, runs[-1]):
                runs[-1] = replace(merged(exact, runs[-1]), source=runs[-1].source, state=runs[-1].state)
        return [*runs[:-1], *(replace(last, crash=crash) for last in runs[-1:])]


def read_document(text: str, source: Source) -> list[Run]:
    """Nothing, unless the whole text is one JSON value that holds rows.

    It may be spelt as Python prints it.
    """
    text = text.rstrip().removesuffix("```")
    if re.match(r"\s*\{'", text):
        text = text.replace("'", '"').replace("nan", "NaN").replace("inf,", "Infinity,")
    document = _loaded(text)
    return [] if document is None else runs_in(document, source)


def _loaded(text: str) -> Any:
    """None if it is no JSON, even without the commas that an editor leaves before a closing bracket."""
    with suppress(ValueError):
        return jiter.from_json(text.encode(), cache_mode="keys")
    with suppress(ValueError):
        return jiter.from_json(re.sub(r",(\s{0,200}[}\]])", r"\1", text).encode())
    return None


def runs_in(document: Any, source: Source) -> list[Run]:
    if isinstance(document, list) and document and all(_is_point(item) for item in document[:100]):
        points = [{"step": item[1], "Value": item[2]} for item in document if _is_point(item)]
        return as_runs(
            recordings_of(one_curve(table_of(points), source.path)), replace(source, format="json")
        )
    rows = [_row(fields) for fields in _rows_in(document) if isinstance(fields, dict)]
    form = "jsonl" if isinstance(document, list) else "json"
    return as_runs(recordings_of(table_of(rows, is_label)), replace(source, format=form)) if rows else []


def _is_point(item: Any) -> bool:
    """TensorBoard's page saves a curve as a list of times, steps and values."""
    return isinstance(item, list) and len(item) == 3 and isinstance(item[0], float) and item[0] > 1e9


def _rows_in(document: Any, depth: int = 0) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if isinstance(names := document.get("columns"), list) and isinstance(document.get("data"), list):
        return [
            dict(zip(map(str, names), row, strict=False)) for row in document["data"] if isinstance(row, list)
        ]
    if len(document) > 1 and all(key.isdigit() for key in document):
        return list(document.values())
    columns = _columns_in(document)
    lists = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if max(map(len, lists), default=0) >= max(map(len, columns.values()), default=0):
        inner = [document[name] for name in _WRAPPERS if name in document and depth < 2]
        return max(lists, key=len) if lists else _rows_in(inner[0], depth + 1) if inner else []
    lengths = {name: len(column) for name, column in columns.items() if isinstance(column, list)}
    if len({length for name, length in lengths.items() if "loss" in name.lower()}) > 1:
        told = ", ".join(f"{length:,} of {name[:40]}" for name, length in list(lengths.items())[:5])
        raise RunloreError(
            f"its lists differ in length ({told}), so it does not show which values go together"
        )
    rows: dict[Any, Row] = {}
    for name, column in columns.items():
        for index, value in enumerate(column) if isinstance(column, list) else column.items():
            rows.setdefault(str(index), {})[name] = value
    # Keras keeps a value for each epoch.
    is_keras = {"loss", "val_loss"} <= columns.keys() and not {"epoch", "step"} & columns.keys()
    return [row | {"epoch": place} if is_keras else row for place, row in enumerate(rows.values(), 1)]


def _columns_in(document: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Lists of values, or pandas' values by row number. A dict of such is one split's."""
    columns = {}
    for name, value in document.items():
        is_numbered = isinstance(value, dict) and value and all(str(key).isdigit() for key in value)
        if is_numbered or (isinstance(value, list) and value and not isinstance(value[0], dict | list)):
            columns[prefix + name] = value
        elif isinstance(value, dict) and not prefix:
            columns |= _columns_in(value, " " if name in _WRAPPERS else f"{name}/")
    return {name.lstrip(): column for name, column in columns.items()}


def _lines(text: str) -> list[str]:
    lines = (line.strip(" \t,\0\r") for line in text.replace("\r", "\n").split("\n"))
    return [line for line in lines if line not in ("", "[", "]")]


def _parsed(line: str) -> Row | None:
    return fields if line.startswith("{") and isinstance(fields := _loaded(line), dict) else None


def _row(fields: Row) -> Row:
    for name in _WRAPPERS:
        if isinstance(fields.get(name), dict):
            fields = {**fields.pop(name), **fields}
    if counts := _STEP_OF_PLAN.fullmatch(str(fields.get("global_step/max_steps", ""))):
        fields |= {"step": int(counts[1]), "total_steps": int(counts[2])}
    return fields
