"""Writes a file so that it is either whole or as it was."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well.

    As with a plain write, a link leads to the new content, and the file keeps its mode and owner.
    """
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        # A pipe or a device has no content to keep, and must stay what it is.
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:200]}.{os.getpid()}.draft")
    try:
        if old:
            # The file may be private.
            draft.touch(0o600)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if old:
            _inherit(draft, old)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _inherit(draft: Path, old: os.stat_result) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner in (-1, old.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(draft, owner, old.st_gid)
    with suppress(OSError):
        draft.chmod(stat.S_IMODE(old.st_mode))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
