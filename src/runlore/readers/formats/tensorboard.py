"""TensorBoard event files: scalars with their steps and times, and the arguments that a Trainer adds."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.arguments import json_fields
from runlore.readers.formats.protobuf import fields, parts
from runlore.readers.tracked import Point, Recording, as_runs, recorded, rows_of
from runlore.run import Run, Source

_HEAD, _CHECKSUM = 12, 4
# Longer records are pictures, histograms or text, and their checksums are not worth the time.
_LONGEST_CHECKED = 1024
# Field numbers of Event, Summary.Value and TensorProto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_TYPE, _CONTENT, _FLOATS, _DOUBLES, _STRINGS = 1, 4, 5, 6, 8
_FLOAT_TYPES = {1: "<f", 2: "<d"}


def read_events(files: Sequence[bytes], path: str, repairs: list[str]) -> list[Run]:
    """`files` are those of one folder: the Trainer starts a new one at each launch."""
    launches = sorted((_launch(data, repairs) for data in files), key=lambda launch: launch[0])
    return as_runs((recording for _, recording in launches), Source(path, "tensorboard", tuple(repairs)))


def _launch(data: bytes, repairs: list[str]) -> tuple[float, Recording]:
    points, arguments, started = [], {}, None
    for place, record in _records(data, repairs):
        try:
            event = dict(fields(record))
            time = struct.unpack("<d", event[_WALL_TIME])[0] if _WALL_TIME in event else math.nan
            started = time if started is None else started
            for value in map(dict, map(fields, parts(event.get(_SUMMARY, b""), 1))):
                tag = value.get(_TAG, b"").decode(errors="replace")
                if tag == "args/text_summary":
                    arguments = json_fields(next(parts(value.get(_TENSOR, b""), _STRINGS), b"{}"))
                elif (number := _scalar(value)) is not None:
                    points.append(Point(float(event.get(_STEP, 0)), time, tag, number))
        except (ValueError, TypeError, AttributeError, struct.error):
            raise _damaged(place) from None
    return started or 0, recorded(rows_of(points, started), arguments)


def _scalar(value: dict[int, bytes]) -> float | None:
    if _SIMPLE_VALUE in value:
        return float(struct.unpack("<f", value[_SIMPLE_VALUE])[0])
    tensor = dict(fields(value.get(_TENSOR, b"")))
    layout = _FLOAT_TYPES.get(tensor.get(_TYPE, 0))
    content = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES) or b""
    return (
        float(struct.unpack(layout, content)[0])
        if layout and len(content) == struct.calcsize(layout)
        else None
    )


def _records(data: bytes, repairs: list[str]) -> Iterator[tuple[int, bytes]]:
    starts, sizes, place = [], [], 0
    while place + _HEAD <= len(data) and (size := struct.unpack_from("<Q", data, place)[0]):
        if place + _HEAD + size + _CHECKSUM > len(data):
            break
        starts.append(place)
        sizes.append(size)
        place += _HEAD + size + _CHECKSUM
    # A record that was cut still has a whole length, where its length is there at all.
    unread = data[place:].rstrip(b"\0")
    heads = [*starts, *[place] * (len(unread) >= _HEAD)]
    by_size = defaultdict(list)
    for start, size in zip(starts, sizes, strict=True):
        by_size[size].append(start + _HEAD)
    bad = _failing(data, heads, 8)
    for size in (size for size in by_size if size <= _LONGEST_CHECKED):
        bad += [start - _HEAD for start in _failing(data, by_size[size], size)]
    if starts and sizes[-1] > _LONGEST_CHECKED and not any(data[place - _CHECKSUM : place]):
        bad.append(starts[-1])
    # Zeros that fill a file up from the middle of its last record are a cut too.
    if bad and starts and min(bad) == starts[-1] and not unread and data[place - 1] == 0:
        place, bad = starts.pop(), []
    if bad:
        raise _damaged(min(bad))
    if place < len(data):
        repairs.append("truncated")
    return (
        (start, data[start + _HEAD : start + _HEAD + size])
        for start, size in zip(starts, sizes, strict=False)
    )


def _failing(data: bytes, starts: list[int], size: int) -> list[int]:
    """Of these stretches of one size, those that are not followed by their masked CRC-32C."""
    every, places = np.frombuffer(data, np.uint8), np.array(starts, np.int64)
    crc, table = np.full(len(places), 0xFFFFFFFF, np.uint32), _crc_table()
    for offset in range(size):
        crc = table[(crc ^ every[places + offset]) & 0xFF] ^ (crc >> 8)
    masked = ((~crc >> 15) | (~crc << 17)) + np.uint32(0xA282EAD8)
    stored = every[places[:, None] + size + np.arange(_CHECKSUM)].view("<u4")[:, 0]
    return [int(place) for place in places[masked != stored]]


@cache
def _crc_table() -> np.ndarray:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (np.uint32(0x82F63B78) * (table & 1))
    return table


def _damaged(place: int) -> RunloreError:
    return RunloreError(f"its events are damaged at byte {place:,}")
