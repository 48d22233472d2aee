"""The `run-<id>.wandb` file that Weights & Biases keeps on disk, online or offline."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import jiter

from runlore.errors import RunloreError
from runlore.readers.formats.protobuf import fields, parts
from runlore.readers.timeline import SUMMARY_NAMES
from runlore.readers.tracked import as_runs, recorded
from runlore.run import Run, Source

_BLOCK, _HEAD = 32_768, 7
_WHOLE, _LAST = 1, 4
# Field numbers of Record, RunRecord and an item.
_HISTORY, _SUMMARY, _CONFIG, _RUN = 2, 3, 5, 17
_RUN_CONFIG, _RUN_NAME = 4, 8
_KEY, _NESTED_KEY, _JSON = 1, 2, 16


def read_wandb(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    rows, summary, arguments, name = [], dict[str, Any](), dict[str, Any](), None
    for place, record in _records(data, repairs):
        try:
            for kind, message in fields(record):
                if kind == _HISTORY:
                    rows.append(_items(message))
                elif kind == _SUMMARY:
                    summary |= _items(message)
                elif kind == _CONFIG:
                    arguments |= _items(message)
                elif kind == _RUN:
                    arguments |= _items(next(parts(message, _RUN_CONFIG), b""))
                    name = next(parts(message, _RUN_NAME), b"").decode(errors="replace") or name
        except (ValueError, TypeError):
            raise _damaged(place) from None
    # The Trainer's closing summary is kept apart from its history, where only a row with the step is left.
    if rows and "train_runtime" in summary:
        ending = {key: rows[-1][key] for key in ("train/global_step", "train/epoch") if key in rows[-1]}
        rows.append(ending | {key: summary[key] for key in SUMMARY_NAMES if key in summary})
    return as_runs([recorded(rows, arguments, name)], Source(path, "wandb", tuple(repairs)))


def _items(message: bytes) -> dict[str, Any]:
    items = {}
    for item in parts(message, 1):
        key = b"/".join([*parts(item, _KEY), *parts(item, _NESTED_KEY)]).decode(errors="replace")
        items[key] = jiter.from_json(next(parts(item, _JSON), b"null"))
    return items


def _records(data: bytes, repairs: list[str]) -> Iterator[tuple[int, bytes]]:
    place, chunks, end = _HEAD, [], len(data.rstrip(b"\0"))
    while place < end:
        if (room := _BLOCK - place % _BLOCK) < _HEAD:
            place += room
            continue
        checksum, size, kind = struct.unpack("<IHB", data[place : place + _HEAD].ljust(_HEAD, b"\0"))
        chunk = data[place + _HEAD : place + _HEAD + size]
        if not kind or zlib.crc32(chunk, zlib.crc32(bytes([kind]))) != checksum:
            if place + _HEAD + size < end or _HEAD + size > room:
                raise _damaged(place)
            break
        chunks.append(chunk)
        if kind in (_WHOLE, _LAST):
            yield place, b"".join(chunks)
            chunks = []
        place += _HEAD + size
    if chunks or place < end:
        repairs.append("truncated")


def _damaged(place: int) -> RunloreError:
    return RunloreError(f"its records are damaged at byte {place:,}")
