"""One text log that grows, and may be truncated, rotated or written anew."""

import os
from io import FileIO

from runlore.errors import RunloreError
from runlore.readers.text import CHUNK, TextLog
from runlore.run import Run

# A file that still has these many bytes at its old start and end has only been added to.
_PROOF_BYTES = 256


class Followed:
    def __init__(self, path: str) -> None:
        self._path = path
        self._start_over()

    def _start_over(self) -> None:
        self._log, self._format, self._header = TextLog(self._path, []), "", b""
        self._size, self._opening, self._ending = 0, b"", b""
        # A reader that has refused a line cannot go on past it.
        self._refusal: RunloreError | None = None

    def runs(self, file: FileIO) -> list[Run]:
        opening, size = _bytes_at(file, 0, _PROOF_BYTES), os.fstat(file.fileno()).st_size
        ending = _bytes_at(file, self._size - len(self._ending), len(self._ending))
        if not (opening.startswith(self._opening) and ending == self._ending) or 0 < self._size < 4:
            if self._opening.startswith(opening) and size < _PROOF_BYTES:
                raise RunloreError("it has been emptied")
            if self._goes_on_in(opening):
                # What was read stays, so a job that starts over reads as a second run in one file.
                self._log.feed(b"\n" * (not self._ending.endswith(b"\n")))
                self._size, self._ending = 0, b""
            else:
                self._start_over()
        self._opening, self._header = opening, self._header or opening.partition(b"\n")[0]
        file.seek(self._size)
        while data := file.read(CHUNK):
            self._size, self._ending = self._size + len(data), (self._ending + data)[-_PROOF_BYTES:]
            try:
                self._log.feed(data * (not self._refusal))
            except RunloreError as error:
                self._refusal = error
        if self._refusal:
            raise self._refusal
        runs = self._log.runs()
        self._format = runs[-1].source.format
        return runs

    def _goes_on_in(self, opening: bytes) -> bool:
        """After a rotation or a truncation the file has other rows. One that is written anew has the same."""
        if opening.startswith(self._opening) or self._refusal:
            return False
        has_our_columns = (
            opening.partition(b"\n")[0] == self._header or opening.lstrip(b"\0")[:1] in b"0123456789,"
        )
        return self._format in ("console", "verl", "jsonl") or (self._format == "csv" and has_our_columns)


def _bytes_at(file: FileIO, place: int, size: int) -> bytes:
    file.seek(place)
    return file.read(size) or b""
