"""Where files are listed and read: the local disk, or anything else that can do those things."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from runlore.readers.decode import read_stream, too_large
from runlore.readers.limits import MAX_BYTES

_read: ContextVar[set[tuple[int, int]]] = ContextVar("read")


class Entry(NamedTuple):
    path: str
    name: str
    is_folder: bool
    is_link: bool = False


class Stamp(NamedTuple):
    """Changes whenever a file does."""

    size: int
    version: str


class Refusal(Exception):
    """Holds for a whole tree, so that no other file in it is worth trying."""


class Tree(Protocol):
    """Each method raises OSError where it cannot."""

    def is_folder(self, path: str) -> bool: ...

    def entries(self, folder: str) -> list[Entry]: ...

    def stamp(self, path: str) -> Stamp: ...

    def read(self, path: str) -> bytes: ...

    def stream(self, path: str) -> IO[bytes] | None:
        """The open file, or None if it is to be read whole: a reader that gives up on it starts again."""


class Disk:
    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def entries(self, folder: str) -> list[Entry]:
        with os.scandir(folder) as found:
            return [Entry(e.path, e.name, _is_folder(e), e.is_symlink()) for e in found]

    def stamp(self, path: str) -> Stamp:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            # Opening a pipe that happens to lie in a folder would wait for ever.
            raise OSError(0, "not a regular file")
        return Stamp(status.st_size, str(status.st_mtime_ns))

    def read(self, path: str) -> bytes:
        with noted(Path(path).open("rb")) as file:
            status = os.fstat(file.fileno())
            return file.read() if stat.S_ISREG(status.st_mode) else read_stream(file)

    def stream(self, path: str) -> IO[bytes] | None:
        return noted(Path(path).open("rb"))


class Confined(Disk):
    """Only what lies under these paths, wherever a link may lead."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._roots = [Path(os.path.realpath(path)) for path in paths]

    def entries(self, folder: str) -> list[Entry]:
        return [e for e in super().entries(self._allowed(folder)) if not e.is_link or self._holds(e.path)]

    def stamp(self, path: str) -> Stamp:
        return super().stamp(self._allowed(path))

    def read(self, path: str) -> bytes:
        self.stamp(path)
        return super().read(path)

    def stream(self, path: str) -> IO[bytes] | None:
        self.stamp(path)
        return super().stream(path)

    def _holds(self, path: str) -> bool:
        real = Path(os.path.realpath(path))
        return any(map(real.is_relative_to, self._roots))

    def _allowed(self, path: str) -> str:
        if not self._holds(path):
            raise PermissionError(0, "it is outside the paths that were named")
        return path


@contextmanager
def noting_reads() -> Iterator[None]:
    """So that no output replaces an input."""
    token = _read.set(set())
    try:
        yield
    finally:
        _read.reset(token)


def noted(file: IO[bytes]) -> IO[bytes]:
    with suppress(OSError):
        status = os.fstat(file.fileno())
        _read.get(set()).add((status.st_dev, status.st_ino))
    return file


def was_read(path: Path) -> bool:
    """Whether that file has been read as input, under any name."""
    return path.is_file() and ((status := path.stat()).st_dev, status.st_ino) in _read.get(set())


def name_of(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def parent_of(path: str) -> str:
    return path.rstrip("/").rpartition("/")[0] if "://" in path else str(Path(path).parent)


def read_within_limit(tree: Tree, path: str) -> bytes:
    if tree.stamp(path).size > MAX_BYTES:
        raise too_large()
    return tree.read(path)


def cause_of(error: Exception) -> str:
    return (
        (error.strerror or str(error) or "unreadable").lower() if isinstance(error, OSError) else str(error)
    )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False
