"""`trainer_state.json`, whole or as people paste it."""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import jiter

from runlore.errors import RunloreError
from runlore.readers.columns import Columns
from runlore.readers.guard_record import RECORD_KEY, from_record
from runlore.readers.limits import MAX_NESTING, MAX_STEP
from runlore.readers.names import as_asked
from runlore.readers.salvage import salvage_history, salvage_state
from runlore.readers.timeline import as_run
from runlore.run import Run, Source, State

_SLICE = 1 << 17
_AS_LIST = bytes.maketrans(b"{}:", b"  ,")
_HISTORY = re.compile(rb'"log_history"\s*:\s*\[')
_BARE_HISTORY = re.compile(rb'\[(?=[\s|>]{0,200}\{[^{}]{0,20000}?"(?:step|[\w/ ]{0,20}[lL]oss)"\s*:)')
_STATE_START = re.compile(
    rb'\{\s*(?="(?:best_\w+|epoch|eval_steps|global_step|is_\w+|log_history|max_steps)")'
)
_ROW_GAP = re.compile(rb"\}\s*(,)\s*\{")
_LINE_WRAPPERS = {b"|": "table-pipes", b">": "quoted-lines"}


def looks_like_state(data: bytes) -> bool:
    if found := _HISTORY.search(data):
        return found.start() < 1 << 16
    # Console logs print lists of dicts too, so a bare history has to open the text.
    found = _BARE_HISTORY.search(data, 0, 1 << 16)
    return found is not None and b"{" not in data[: found.start()]


def stream_state(file: IO[bytes], path: str) -> Run | None:
    """A state that is never in memory whole. None unless it is as a Trainer wrote it, or only cut short."""
    pending = file.read(_SLICE)
    if not (_STATE_START.match(pending) and (history := _HISTORY.search(pending, 0, 1 << 16))):
        return None
    opening, pending, columns = pending[: history.end()], pending[history.end() :], Columns()
    while (more := file.read(2 * _SLICE)) and len(pending) < 16 * _SLICE:
        pending += more
        pending = pending[_read_slices(pending, 0, columns) :]
    if more or not (rest := opening + pending).isascii():
        return None
    try:
        return read_state(rest, path, [], columns)
    except RunloreError:
        # Only the whole file gives the error its line number.
        return None


def read_state(data: bytes, path: str, repairs: list[str], columns: Columns | None = None) -> Run:
    """`columns` holds any rows that have been taken out of the data already."""
    data = _unwrap(data, repairs)
    history = _HISTORY.search(data) or _BARE_HISTORY.search(data)
    if history is None:
        raise RunloreError("zero bytes begin before its first row: its write never reached the disk")
    bare = history.re is _BARE_HISTORY
    start = history.start() if bare else _state_start(data, history.start())
    if bare:
        repairs.append("history-only")
    if data[:start].strip():
        repairs.append("surrounding-text")
    columns = columns or Columns()
    resume = _read_slices(data, history.end(), columns)
    rest = data[start : history.end()] + data[resume:]
    try:
        document = jiter.from_json(rest)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep() from None
        lines_before = data.count(b"\n", 0, start) + data.count(b"\n", history.end(), resume)
        salvage = salvage_history if bare else salvage_state
        document = salvage(rest.decode(errors="replace"), lines_before, repairs)
    fields = {"log_history": document} if bare else document
    if not isinstance(rows := fields.get("log_history"), list):
        raise RunloreError("not a training log: log_history is not among its top-level keys")
    _check_nesting(fields)
    columns.add(rows)
    return _run(columns, Source(path, "trainer_state", tuple(repairs)), {} if bare else fields)


def read_fields(fields: dict[str, Any], name: str) -> Run:
    """A state, or only its `log_history`, that is already in memory."""
    columns = Columns()
    columns.add(fields["log_history"])
    bare = fields.keys() == {"log_history"}
    return _run(columns, Source(name, "trainer_state", ("history-only",) * bare), {} if bare else fields)


def _run(columns: Columns, source: Source, fields: dict[str, Any]) -> Run:
    record = _mapping(_mapping(fields.get("stateful_callbacks")).get(RECORD_KEY))
    table, source = (
        columns.table(),
        replace(source, repairs=source.repairs + ("stray-entries",) * columns.has_strays),
    )
    table = table.renamed(as_asked({name: name for name in table.columns}))
    return replace(as_run(table, source, state_from(fields)), interventions=from_record(record))


def too_deep() -> RunloreError:
    return RunloreError(f"its JSON is nested deeper than the limit of {MAX_NESTING} levels")


def _check_nesting(fields: dict[str, Any]) -> None:
    """A cheap look at a sample: the parser's own, looser, limit guards the rest."""
    level: list[Any] = [*fields.values()]
    for _ in range(MAX_NESTING):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [item for items in inner for item in list(items)[:50]]):
            return
    raise too_deep()


def _unwrap(data: bytes, repairs: list[str]) -> bytes:
    if (zero := data.find(b"\0")) >= 0:
        data = data[:zero]
        repairs.append("zero-filled")
    if anchor := _HISTORY.search(data) or _BARE_HISTORY.search(data):
        line = data[data.rfind(b"\n", 0, anchor.start()) + 1 : anchor.start()].lstrip()
        if repair := _LINE_WRAPPERS.get(line[:1]):
            lines = (line.strip(b"|> \t") for line in data.splitlines())
            # A table's rule lines become blank, so that line numbers in errors stay true.
            data = b"\n".join(line if line.strip(b"-:| ") else b"" for line in lines)
            repairs.append(repair)
    return data


def _state_start(data: bytes, history: int) -> int:
    """Where the object that holds the history opens, skipping any prose before it."""
    text = data[:history].decode("latin-1")
    known = [found.start() for found in _STATE_START.finditer(data, 0, history + 20)]
    for start in [*known[:20], *(found.start() for found in re.finditer(r"\{", text))][:100]:
        try:
            json.loads(text[start:] + '"":0}')
        except ValueError:
            continue
        except RecursionError:
            raise too_deep() from None
        return start
    if known or "{" in text:
        return known[0] if known else text.index("{")
    raise RunloreError(
        "its opening lines are missing: paste the file from its first '{', or only the list of rows"
    )


def _read_slices(data: bytes, start: int, columns: Columns) -> int:
    """Parse the history a slice at a time, for as long as that works. Returns where it stopped."""
    reach = start + _SLICE
    while (gap := _ROW_GAP.search(data, reach)) and reach - start < 8 * _SLICE:
        try:
            _add_slice(b"".join((b"[", memoryview(data)[start : gap.start(1)], b"]")), columns)
        except ValueError:
            # The gap was inside a row, or the slice is damaged: try a later one, a few times.
            reach = gap.end() + _SLICE
            continue
        start = gap.end(1)
        reach = start + _SLICE
    return start


def _add_slice(rows: bytes, columns: Columns) -> None:
    """Most of the cost is in making dicts, so rows that are all alike are parsed as one flat list."""
    with suppress(ValueError, TypeError):
        names = list(jiter.from_json(rows[1 : rows.index(b"}") + 1]))
        flat = jiter.from_json(rows.translate(_AS_LIST))
        is_alike = names and not len(flat) % 2 and flat[::2] == names * (len(flat) // 2 // len(names))
        if is_alike and columns.add_flat(names, flat[1::2]):
            return
    columns.add(jiter.from_json(rows, cache_mode="keys"))


def state_from(fields: dict[str, Any]) -> State:
    callbacks = _mapping(fields.get("stateful_callbacks"))
    stopper = _mapping(callbacks.get("EarlyStoppingCallback"))
    control = _mapping(_mapping(callbacks.get("TrainerControl")).get("args"))
    best = re.search(r"checkpoint-(\d{1,15})[/\\]?$", str(fields.get("best_model_checkpoint"))[-200:])
    max_steps = _whole(fields.get("max_steps"))

    def interval(name: str) -> int | None:
        value = _real(fields.get(name))
        if value and 0 < value < 1:
            return math.ceil(value * max_steps) if max_steps else None
        return _whole(value)

    return State(
        stated={name: value for name, value in fields.items() if name != "log_history"},
        fields=frozenset(fields),
        global_step=_whole(fields.get("global_step")),
        max_steps=max_steps,
        epoch=_real(fields.get("epoch")),
        num_train_epochs=_real(fields.get("num_train_epochs")),
        logging_steps=interval("logging_steps"),
        eval_steps=interval("eval_steps"),
        save_steps=interval("save_steps"),
        train_batch_size=_whole(fields.get("train_batch_size")),
        best_metric=_real(fields.get("best_metric")),
        best_checkpoint_step=int(best[1]) if best else None,
        told_to_stop=control.get("should_training_stop") is True,
        early_stopping_patience=_whole(_mapping(stopper.get("args")).get("early_stopping_patience")),
        early_stopping_count=_whole(
            _mapping(stopper.get("attributes")).get("early_stopping_patience_counter")
        ),
    )


def _mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, dict) else {}


def _real(value: Any) -> float | None:
    """A finite number, or None."""
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", value):
        value = float(value)
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def _whole(value: Any) -> int | None:
    """A count of at least 1, or None: the Trainer leaves 0 in a field that it never set."""
    real = _real(value)
    return int(real) if real is not None and 1 <= real <= MAX_STEP else None
