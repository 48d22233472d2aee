"""A scan's rows so far, on disk beside its table: what lets it resume, and keeps its memory flat."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from types import TracebackType

from runlore.errors import RunloreError
from runlore.scan.rows import Result, Row
from runlore.words import encodable

_VERSION = 1


class Journal:
    def __init__(self, table: Path) -> None:
        self._path = table.with_name(f".{table.name}.progress")

    def __enter__(self) -> "Journal":
        # Raises the plain error for a folder that is missing or cannot be written to.
        self._path.touch()
        self._database = sqlite3.connect(self._path, timeout=0)
        try:
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL;"
                "CREATE TABLE IF NOT EXISTS folders (path TEXT PRIMARY KEY, fingerprint TEXT, rows TEXT);"
                "CREATE TEMP TABLE seen (path TEXT PRIMARY KEY);"
            )
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            self._database.close()
            if "locked" in str(error):
                raise RunloreError("another scan is writing it") from None
            raise RunloreError(f"{self._path} is damaged ({error}); delete it") from None
        self.is_new: bool = version != _VERSION
        if self.is_new:
            self._database.executescript(f"DELETE FROM folders; PRAGMA user_version = {_VERSION};")
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        self._database.close()
        if isinstance(error, sqlite3.Error):
            raise RunloreError(f"{self._path} cannot be written ({error})") from None

    def remember(self, rows: Iterable[Row]) -> None:
        """Take in the table of the last scan."""
        try:
            with self._database:
                for (path, fingerprint), own in groupby(rows, lambda row: (row["path"], row["fingerprint"])):
                    self._store(path, fingerprint, list(own))
        except BaseException:
            self.discard()
            raise

    def fingerprint(self, path: str) -> str | None:
        found = self._database.execute("SELECT fingerprint FROM folders WHERE path = ?", [encodable(path)])
        return next((fingerprint for (fingerprint,) in found), None)

    def record(self, results: list[Result]) -> None:
        with self._database:
            for result in results:
                self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [encodable(result.path)])
                if result.rows is not None:
                    self._store(encodable(result.path), result.fingerprint, result.rows)

    def rows(self) -> Iterator[Row]:
        """Those of the folders that this scan has seen, in the order of their paths."""
        query = "SELECT path, fingerprint, rows FROM seen JOIN folders USING (path) ORDER BY path"
        for path, fingerprint, rows in self._database.execute(query):
            yield from ({**row, "path": path, "fingerprint": fingerprint} for row in json.loads(rows))

    def discard(self) -> None:
        self._database.close()
        self._path.unlink()

    def _store(self, path: str, fingerprint: str | None, rows: list[Row]) -> None:
        # A file's name need not be valid text.
        text = json.dumps(rows, ensure_ascii=False).encode(errors="replace").decode()
        self._database.execute("INSERT OR REPLACE INTO folders VALUES (?, ?, ?)", [path, fingerprint, text])
