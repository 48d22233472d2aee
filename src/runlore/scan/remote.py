"""Any fsspec file system as a tree. Its paths are the root's URL with the rest added."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from runlore.readers.trees import Entry, Stamp
from runlore.words import first_line

# What the stores call whatever changes with a file's content.
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")


class Remote:
    def __init__(self, root: str) -> None:
        self._root = root

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # Each worker makes its own connection, with its own credentials.
        return Remote, (self._root,)

    def is_folder(self, path: str) -> bool:
        with _as_os_error():
            return bool(self._opened[0].isdir(self._inner(path)))

    def entries(self, folder: str) -> list[Entry]:
        inner = self._inner(folder)
        with _as_os_error():
            listed = self._opened[0].ls(inner, detail=True)
        # An object store lists a folder's own marker too.
        items = [item for item in listed if item["name"].strip("/") != inner.strip("/")]
        names = [item["name"].rstrip("/").rpartition("/")[2] for item in items]
        return [
            Entry(f"{folder.removesuffix('/')}/{name}", name, item["type"] == "directory")
            for name, item in zip(names, items, strict=True)
            if name not in ("", ".", "..")
        ]

    def stamp(self, path: str) -> Stamp:
        with _as_os_error():
            facts = self._opened[0].info(self._inner(path))
        return Stamp(facts.get("size") or 0, str([facts.get(name) for name in _VERSIONS]))

    def read(self, path: str) -> bytes:
        with _as_os_error():
            return bytes(self._opened[0].cat_file(self._inner(path)))

    def stream(self, path: str) -> None:
        return None

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        with _as_os_error():
            system, base = url_to_fs(self._root)
        return system, base

    def _inner(self, path: str) -> str:
        base, rest = self._opened[1], path.removeprefix(self._root.removesuffix("/")).strip("/")
        return f"{base.removesuffix('/')}/{rest}" if base and rest else base or rest


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each backend has errors of its own."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file or directory") from None
    except Exception as error:
        raise OSError(first_line(error)) from None
