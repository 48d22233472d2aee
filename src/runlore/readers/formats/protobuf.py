"""Just enough of the protocol-buffer wire format to read a few known fields without their schema."""

from collections.abc import Iterator
from typing import Any

_FIXED_SIZES = {1: 8, 5: 4}


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an integer for a varint, and otherwise bytes. Raises ValueError."""
    place, end = 0, len(message)
    while place < end:
        key, place = _varint(message, place)
        if key & 7 == 0:
            value, place = _varint(message, place)
            yield key >> 3, value
            continue
        size, place = _varint(message, place) if key & 7 == 2 else (_FIXED_SIZES.get(key & 7, end), place)
        if place + size > end:
            raise ValueError("a field runs past the end of its message")
        yield key >> 3, message[place : place + size]
        place += size


def parts(message: bytes, number: int) -> Iterator[bytes]:
    """The nested messages or strings of one field."""
    return (value for found, value in fields(message) if found == number and isinstance(value, bytes))


def _varint(message: bytes, place: int) -> tuple[int, int]:
    if place < len(message) and message[place] < 0x80:
        return message[place], place + 1
    value = 0
    for count, byte in enumerate(message[place : place + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, place + count + 1
    raise ValueError("a number has no end")
