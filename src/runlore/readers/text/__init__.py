"""Any log that is text.

It is read as it comes, so a long one is never in memory and a growing one only once.
"""

import codecs
import json
import re
from typing import Protocol

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.decode import straightened
from runlore.readers.limits import MAX_DOCUMENT_BYTES, mebibytes
from runlore.readers.no_log import is_web_page, not_a_log, refuse_binary
from runlore.readers.trainer_state import looks_like_state, read_state
from runlore.run import Run, Source

CHUNK = 1 << 18
# A log is first held whole, and tried as each format. Past this size, its opening decides.
_SAMPLE = 1 << 20
_LONGEST_LINE = 1 << 22
_REMARKS = re.compile(r"\A(?:\s{0,200}(?:#|//|```).*\n){1,20}")
_KEY = re.compile(r'"([^"\\]{1,100})"\s*:')


class _Reader(Protocol):
    def feed(self, text: str) -> None:
        """Whole lines."""

    def runs(self, rest: str, source: Source) -> list[Run]:
        """With the text that is still unfed, which leaves the reader as it was."""


class TextLog:
    def __init__(self, path: str, repairs: list[str]) -> None:
        self._path, self._repairs = path, dict.fromkeys(repairs)
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._reader: _Reader | None = None
        # Text that no reader has taken: all of a short log or of one JSON value, or else the last line.
        self._held: list[str] = []
        self._size, self._is_document = 0, False

    def feed(self, data: bytes) -> None:
        if not self._decoder:
            refuse_binary(data)
            encoding = json.detect_encoding(data)
            self._head, self._decoder = data[:16_384], codecs.getincrementaldecoder(encoding)("replace")
            self._repairs |= dict.fromkeys(
                {"utf-8": [], "utf-8-sig": ["byte-order-mark"]}.get(encoding, [encoding[:6]])
            )
        for start in range(0, len(data), CHUNK):
            self._take(self._decoder.decode(data[start : start + CHUNK]))

    def _take(self, text: str) -> None:
        if not text.isascii():
            self._repairs |= dict.fromkeys(["not-utf-8"] * ("\ufffd" in text))
            text = straightened(text, self._repairs)
        self._held.append(text)
        self._size += len(text)
        if not (self._reader or self._is_document) and self._size > _SAMPLE:
            sample = "".join(self._held)
            self._refuse_page(sample)
            self._is_document = _is_state(sample) or (_opens_json(sample) and not _is_json_lines(sample))
            self._reader = None if self._is_document else _reader_of(sample)
        if self._reader:
            text = "".join(self._held)
            # A return that ends the text may be half of a line's end.
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            self._reader.feed(text[:end])
            self._held = [text[end:][-_LONGEST_LINE:]]
        elif self._size > MAX_DOCUMENT_BYTES:
            raise RunloreError(
                f"it is one JSON value of more than the limit of {mebibytes(MAX_DOCUMENT_BYTES)}; "
                "save its rows as JSON lines or CSV"
            )

    @np.errstate(all="ignore")
    def runs(self) -> list[Run]:
        """Every run in what has been fed so far."""
        text, source = "".join(self._held), Source(self._path, "", tuple(self._repairs))
        if not (runs := self._reader.runs(text, source) if self._reader else self._read_whole(text, source)):
            raise not_a_log(text[:16_384].encode() if not self._reader else self._head)
        return runs

    def _read_whole(self, text: str, source: Source) -> list[Run]:
        if not re.search(r"[^\s\0]", text):
            raise RunloreError(
                "it holds only zero bytes: its write never reached the disk"
                if "\0" in text
                else "it is empty"
            )
        self._refuse_page(text)
        is_state = _is_state(text)
        if is_state and re.match(r"\s*\{\s*\n", text):
            return [read_state(text.encode(), self._path, list(source.repairs))]
        if _opens_json(bare := _REMARKS.sub("", text, count=1)) and not is_state:
            from runlore.readers.text.json_rows import read_document

            if runs := read_document(bare, source):
                return runs
        if is_state and not _is_json_lines(text):
            return [read_state(text.encode(), self._path, list(source.repairs))]
        if self._is_document and not text.lstrip().startswith("[{'"):
            return []
        reader, end = _reader_of(text), text.rfind("\n") + 1
        reader.feed(text[:end])
        return reader.runs(text[end:], source)

    def _refuse_page(self, text: str) -> None:
        if is_web_page(opening := text[:16_384].encode()):
            raise not_a_log(opening)


def _opens_json(text: str) -> bool:
    """Not a line that opens with a time or a rank in brackets."""
    return re.match(r"""\s*(?:\{\s*"|\{'[^']*': \[|\[\s*(?:\{\s*"|\[\s*\d))""", text) is not None


def _is_state(text: str) -> bool:
    """A bare list of rows is a Trainer's history if it has a step, as all of those do."""
    opening = text[: 1 << 17]
    if not looks_like_state(opening.encode()):
        return False
    keys = set(_KEY.findall(opening[:70_000]))
    is_tracked = any(
        key.startswith("train/") or key in ("current_steps", "global_step/max_steps") for key in keys
    )
    return "log_history" in keys or (bool(keys & {"step", "learning_rate"}) and not is_tracked)


# Each reader is imported only for its own format, since start-up is most of the cost of a small log.
def _is_json_lines(sample: str) -> bool:
    from runlore.readers.text.json_rows import is_json_lines

    return is_json_lines(sample)


def _reader_of(sample: str) -> _Reader:
    from runlore.readers.text.json_rows import JsonLines
    from runlore.readers.text.spreadsheet import spreadsheet_of

    if reader := JsonLines() if _is_json_lines(sample) else spreadsheet_of(sample):
        return reader
    from runlore.readers.text.console import Console

    return Console()
