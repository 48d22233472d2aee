"""The latest page of some paths. Only what has changed is read and judged again."""

import time
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

from runlore.compare import Terms, compare
from runlore.errors import RunloreError
from runlore.readers.many import Found, Memory, load_many
from runlore.readers.trees import Confined
from runlore.render.page import Page, key_of, live_page, waiting_page
from runlore.report import Report
from runlore.run import Run

# However many tabs ask.
_SECONDS_BETWEEN_LOOKS = 0.3


class Board:
    def __init__(self, paths: Sequence[str], terms: Terms) -> None:
        for path in paths:
            if not (Path(path).is_dir() or Path(path).is_file()):
                is_local = path != "-" and "://" not in path and not Path(path).exists()
                raise RunloreError(
                    f"{path}: "
                    + (
                        "no such file or folder"
                        if is_local
                        else "only local files and folders can be followed"
                    )
                )
        self._paths, self._terms, self._lock = paths, terms, Lock()
        self._disk, self._memory = Confined(paths), Memory()
        self._found: list[Found] | None = None
        self._reports: dict[Run, Report] = {}
        # Runs in the order in which they were first seen, so that each keeps its colour.
        self._seen: dict[str, None] = {}
        self._page, self._looked = waiting_page(""), -_SECONDS_BETWEEN_LOOKS

    def latest(self) -> Page:
        with self._lock:
            if time.monotonic() - self._looked >= _SECONDS_BETWEEN_LOOKS:
                if (found := load_many(self._paths, self._disk, self._memory)) != self._found:
                    self._found, self._page = found, self._drawn(found)
                self._looked = time.monotonic()
            return self._page

    def _drawn(self, found: list[Found]) -> Page:
        try:
            comparison = compare(found, *self._terms, self._reports)
        except RunloreError as error:
            return waiting_page(str(error))
        reports = {e.report.run: e for e in (*comparison.ranked, *comparison.unranked) if e.report}
        self._reports = {run: entry.report for run, entry in reports.items() if entry.report}
        self._seen |= {key_of(entry): None for entry in reports.values()}
        return live_page(comparison, list(self._seen))
