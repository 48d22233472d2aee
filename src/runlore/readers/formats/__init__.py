"""Tells a log's format from its content, and hands it to that format's reader."""

from collections.abc import Callable

from runlore.errors import RunloreError
from runlore.readers.decode import GZIP, gunzipped
from runlore.readers.text import TextLog
from runlore.run import Run

_WANDB, _SQLITE = b":W&B\xe1\xbe", b"SQLite format 3\0"


def is_plain_text(opening: bytes) -> bool:
    """Whether a file that opens so can be read as it comes."""
    return not (is_events(opening) or opening.startswith((_WANDB, _SQLITE, GZIP)))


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
    log = TextLog(path, repairs)
    log.feed(data)
    return log.runs()


# Each reader is imported only for its own format, since start-up is most of the cost of a small log.
def _read_binary(
    data: bytes, path: str, repairs: list[str], journal: Callable[[], bytes]
) -> list[Run] | None:
    if is_events(data):
        from runlore.readers.formats.tensorboard import read_events

        return read_events([data], path, repairs)
    if data.startswith(_WANDB):
        from runlore.readers.formats.wandb import read_wandb

        return read_wandb(data, path, repairs)
    if data.startswith(_SQLITE):
        from runlore.readers.formats.databases import read_database

        return read_database(data, journal(), path, repairs)
    return None
