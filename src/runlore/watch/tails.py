"""Keeps the bytes of the files being watched, so that only what is new is read from disk."""

import os
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from runlore.errors import RunloreError
from runlore.readers.folders import STATE_NAMES, Search
from runlore.readers.formats import is_plain_text
from runlore.readers.trees import Disk, name_of
from runlore.run import Run
from runlore.watch.followed import Followed

# A file that still has these many bytes at its old start and end has only been added to.
_PROOF_BYTES = 256


@dataclass(frozen=True)
class _Version:
    inode: int
    size: int
    written: float


class Tails(Disk):
    def __init__(self, path: str) -> None:
        self._path = path
        self._versions: dict[str, _Version] | None = None
        self._copies: dict[str, tuple[_Version, bytes]] = {}
        self._earlier: dict[str, tuple[_Version, bytes]] = {}
        self._checkpoints: dict[str, int] = {}
        self._followed: dict[str, Followed] = {}
        # Whether anything has changed since the first look.
        self.has_moved = False

    def changed(self) -> bool:
        """Whether any log has appeared, changed or gone since the last call."""
        versions = {}
        for path in self._logs():
            with suppress(OSError):
                versions[path] = _version(Path(path).stat())
        if versions == self._versions:
            return False
        self.has_moved, self._versions = self._versions is not None, versions
        # A copy that neither the last pass nor the coming one asks for is let go.
        self._earlier, self._copies = self._copies or self._earlier, {}
        return True

    def _logs(self) -> list[str]:
        try:
            if not self.is_folder(self._path):
                return [self._path, f"{self._path}-wal"]
            runs = list(Search(self).runs(self._path, loose=True))
            self._checkpoints = {path: step for run in runs for path, step in run.states if step is not None}
            return [
                path for run in runs for path in ([*run.files, *run.consoles] if run.files else run.loose)
            ]
        except (RunloreError, OSError):
            return []

    @property
    def last_written(self) -> float:
        return max((version.written for version in (self._versions or {}).values()), default=0)

    def checkpoint_times(self) -> list[tuple[float, int]]:
        versions = self._versions or {}
        return sorted(
            (versions[path].written, step) for path, step in self._checkpoints.items() if path in versions
        )

    def follow(self, path: str) -> list[Run] | None:
        """The runs in a text log, of which only what is new is read. None for any other file."""
        if name_of(path) in STATE_NAMES or not Path(path).is_file():
            return None
        with FileIO(path) as file:
            if not is_plain_text(file.read(_PROOF_BYTES)):
                return None
            return self._followed.setdefault(path, Followed(path)).runs(file)

    def read(self, path: str) -> bytes:
        if Path(path).exists() and not Path(path).is_file():
            raise RunloreError("only a file or a folder can be watched")
        known, data = self._copies.get(path) or self._earlier.get(path) or (None, b"")
        with FileIO(path) as file:
            if (version := _version(os.fstat(file.fileno()))) != known:
                grown = known and version.inode == known.inode and version.size > len(data)
                data = data if grown and _begins_with(file, data) else b""
                file.seek(len(data))
                data += file.readall()
        self._copies[path] = version, data
        return data

    def stream(self, path: str) -> None:
        return None


def _version(status: os.stat_result) -> _Version:
    return _Version(status.st_ino, status.st_size, status.st_mtime)


def _begins_with(file: FileIO, data: bytes) -> bool:
    for start in (0, max(0, len(data) - _PROOF_BYTES)):
        expected = data[start : start + _PROOF_BYTES]
        file.seek(start)
        if file.read(len(expected)) != expected:
            return False
    return True
