"""What a lead wants to know of a scan, gathered as its rows go by."""

from collections import Counter
from dataclasses import dataclass, field

from runlore.scan.rows import Row

_LISTED = 5


@dataclass
class Summary:
    # Folders that this scan read, and that it found as they were.
    read: int = 0
    unchanged: int = 0
    # Runs by their gravest finding: `error`, `warning`, `healthy` or `unreadable`.
    runs: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    wasted_steps: int = 0
    wasted_seconds: float = 0
    # Runs with wasted steps whose logs have no clock.
    untimed: int = 0
    worst: list[Row] = field(default_factory=list)
    unreadable: list[Row] = field(default_factory=list)

    def count(self, row: Row) -> Row:
        if row.get("error"):
            self.runs["unreadable"] += 1
            self.unreadable = [*self.unreadable, row][:_LISTED]
            return row
        self.runs[row["severity"] or "healthy"] += 1
        self.faults.update(row["causes"])
        self.steps += row["last_step"]
        self.wasted_steps += row["wasted_steps"]
        self.wasted_seconds += row["wasted_seconds"] or 0
        self.untimed += row["wasted_steps"] > 0 and row["wasted_seconds"] is None
        if row["severity"]:
            self.worst = sorted([*self.worst, row], key=_badness, reverse=True)[:_LISTED]
        return row


def _badness(row: Row) -> tuple[bool, int, int]:
    return row["severity"] == "error", row["wasted_steps"], row["last_step"]
