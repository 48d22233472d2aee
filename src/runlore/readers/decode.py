"""From the bytes of a file, however it was saved or pasted, to plain UTF-8."""

import codecs
import re
import zlib
from collections.abc import Iterator
from typing import IO

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_BYTES, MAX_DECOMPRESSED_BYTES, mebibytes

_CHUNK = 1 << 22
_GZIP = b"\x1f\x8b"
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a zip archive (a weights file or training_args.bin is one; save a workbook as CSV)",
    b"\x80": "a pickle, which runlore never loads",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet table",
    b"BZh9": "bzip2-compressed; unpack it first",
    b"\xfd7zXZ": "xz-compressed; unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd-compressed; unpack it first",
}
_TYPOGRAPHY = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u00a0": " ", "\u2212": "-"}
_CURLY_KEY = re.compile("(?:\u201d|\u2019) ?:".encode())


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


def to_utf8(data: bytes, repairs: list[str]) -> bytes:
    """UTF-8 without a byte-order mark or typographic quotes. Adds to `repairs`."""
    for magic, what in _BINARY.items():
        if data.startswith(magic):
            raise RunloreError(f"not a training log: it is {what}")
    if encoding := _wide_encoding(data):
        data = data.decode(encoding, "replace").removesuffix("\ufffd").encode()
        repairs.append(encoding[:6])
    if data.startswith(codecs.BOM_UTF8):
        data = data[3:]
        repairs.append("byte-order-mark")
    if not data.isascii():
        data = _plain_text(data, repairs)
    if re.search(rb"[^\s\0]", data) is None:
        zeros = b"\0" in data
        raise RunloreError(
            "it holds only zero bytes: its write never reached the disk" if zeros else "it is empty"
        )
    return data


def gunzipped(data: bytes, repairs: list[str]) -> bytes:
    if not data.startswith(_GZIP):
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
    while data.startswith(_GZIP, place):
        member = zlib.decompressobj(wbits=31)
        while place < len(data) and not member.eof:
            packed = data[place : place + 16_384]
            try:
                yield member.decompress(packed)
            except zlib.error as error:
                raise RunloreError(f"its gzip stream is damaged ({error})") from None
            place += len(packed) - len(member.unused_data)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:64:2], data[1:64:2]
    if odd and not odd.strip(b"\0") and b"\0" not in even:
        return "utf-16-le"
    if odd and not even.strip(b"\0") and b"\0" not in odd:
        return "utf-16-be"
    return None


def _plain_text(data: bytes, repairs: list[str]) -> bytes:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        # A character cut in half at the very end is no reason to doubt the encoding.
        if error.end < len(data):
            repairs.append("not-utf-8")
        text = data.decode(errors="replace")
        legacy = text.count("\ufffd") > len(re.findall("[^\0-\x7f\ufffd]", text)) and error.end < len(data)
        data = (data.decode("cp1252", "replace") if legacy else text).encode()
    curly = _CURLY_KEY.search(data) is not None
    if curly:
        repairs.append("curly-quotes")
    for fancy, plain in _TYPOGRAPHY.items():
        if curly or plain not in "'\"":
            data = data.replace(fancy.encode(), plain.encode())
    return data
