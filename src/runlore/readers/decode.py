"""The bytes of a file or a stream, unpacked and within their limits."""

import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import IO

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_BYTES, MAX_DECOMPRESSED_BYTES, mebibytes

_CHUNK = 1 << 22
GZIP = b"\x1f\x8b"
_TYPOGRAPHY = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u00a0": " ", "\u2212": "-"}
_FULL_WIDTH = re.compile("[\uff01-\uff5e]+")
_CURLY_KEY = re.compile("[\u201d\u2019] ?:")


def too_large() -> RunloreError:
    return RunloreError(f"it is larger than the limit of {mebibytes(MAX_BYTES)}")


def read_stream(stream: IO[bytes]) -> bytes:
    """All of a stream whose size is not known beforehand."""
    data = bytearray()
    while chunk := stream.read(_CHUNK):
        data += chunk
        if len(data) > MAX_BYTES:
            raise too_large()
        if len(data) == _CHUNK and not data.strip(b"\0"):
            break
    return bytes(data)


def gunzipped(data: bytes, repairs: list[str]) -> bytes:
    if not data.startswith(GZIP):
        return data
    repairs.append("gzip")
    # Measured first and kept second, so that a bomb costs no memory.
    size = 0
    for part in _unpacked(data):
        if (size := size + len(part)) > MAX_DECOMPRESSED_BYTES:
            raise RunloreError(f"it unpacks to more than the limit of {mebibytes(MAX_DECOMPRESSED_BYTES)}")
    return b"".join(_unpacked(data))


def _unpacked(data: bytes) -> Iterator[bytes]:
    """Every member, and as much as there is of one that was cut."""
    place = 0
    while data.startswith(GZIP, place):
        member = zlib.decompressobj(wbits=31)
        while place < len(data) and not member.eof:
            packed = data[place : place + 16_384]
            try:
                yield member.decompress(packed)
            except zlib.error as error:
                raise RunloreError(f"its gzip stream is damaged ({error})") from None
            place += len(packed) - len(member.unused_data)


def straightened(text: str, repairs: dict[str, None]) -> str:
    """Without what an editor makes of pasted quotes, spaces and minus signs."""
    if is_curly := _CURLY_KEY.search(text) is not None:
        repairs["curly-quotes"] = None
    for fancy, plain in _TYPOGRAPHY.items():
        if is_curly or plain not in "'\"":
            text = text.replace(fancy, plain)
    return _FULL_WIDTH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
