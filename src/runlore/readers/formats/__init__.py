"""Tells a log's format from its content, and hands it to that format's reader."""

import re
from collections.abc import Callable

from runlore.errors import RunloreError
from runlore.readers.decode import gunzipped, to_utf8
from runlore.readers.no_log import is_web_page, not_a_log
from runlore.readers.trainer_state import looks_like_state, read_state
from runlore.run import Run

_JSON_LINE = re.compile(
    rb'(?:\s*(?:#|//|```)[^\r\n]*[\r\n]){0,20}\s*\{\s*"[^\r\n]{1,100000}\}[ \t,]*(?:[\r\n]|\Z)'
)
# A list of rows under other names than a state's history has.
_TRACKED_LIST = re.compile(rb'\s*\[\s*\{[^{}]{0,20000}?"(?:current_steps|global_step/max_steps|train/\w+)"')
_VERL_LINE = re.compile(rb"\bstep:\d+ - [\w./@-]+:")


def is_events(data: bytes) -> bool:
    return b"brain.Event:" in data[12:80]


def read_bytes(data: bytes, path: str, journal: Callable[[], bytes] = bytes) -> list[Run]:
    """Every run in a file, in order. `journal` gives the write-ahead log of a database."""
    repairs: list[str] = []
    data = gunzipped(data, repairs)
    if (runs := _read_binary(data, path, repairs, journal)) is not None:
        if not runs:
            raise RunloreError("it holds no loss, reward or learning rate yet")
        return runs
    data = to_utf8(data, repairs)
    if is_web_page(data) or not (runs := _read_text(data, path, repairs)):
        raise not_a_log(data)
    return runs


# Each reader is imported only for its own format, since start-up is most of the cost of a small log.
def _read_binary(
    data: bytes, path: str, repairs: list[str], journal: Callable[[], bytes]
) -> list[Run] | None:
    if is_events(data):
        from runlore.readers.formats.tensorboard import read_events

        return read_events([data], path, repairs)
    if data.startswith(b":W&B\xe1\xbe"):
        from runlore.readers.formats.wandb import read_wandb

        return read_wandb(data, path, repairs)
    if data.startswith(b"SQLite format 3\0"):
        from runlore.readers.formats.databases import read_database

        return read_database(data, journal(), path, repairs)
    return None


def _read_text(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    if ((line := _JSON_LINE.match(data)) and b'"log_history"' not in line[0]) or _TRACKED_LIST.match(data):
        from runlore.readers.formats.json_lines import read_json_lines

        if runs := read_json_lines(data, path, repairs):
            return runs
    if looks_like_state(data):
        return [read_state(data, path, repairs)]
    if b"step:" in data and _VERL_LINE.search(data):
        from runlore.readers.formats.verl import read_verl

        return read_verl(data, path, repairs)
    from runlore.readers.console import read_console
    from runlore.readers.formats.spreadsheet import read_spreadsheet

    return read_spreadsheet(data, path, repairs) or read_console(data, path, repairs)
