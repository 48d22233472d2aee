"""The lines of console output that are no rows, kept within a bounded size."""

import re
from bisect import bisect_left
from dataclasses import dataclass, field

# What a line may tell of besides its numbers. Only these are kept from the middle of a very long log.
NOTABLE = re.compile(
    r"Error|error|Exception|Traceback|[Kk]illed|CANCELLED|[Cc]heckpoint|[Ss]av(?:ing|ed)|[Ww]arning|guard: "
    r"|OVERFLOW|[Oo]verflow|failed|timeout|[Rr]esum|Running training|Total |Num |[Ss]topp|[Ii]nvalid| = \d"
)
_MOST_CHARACTERS, _MOST_LINE = 16_000_000, 4000


@dataclass
class Prose:
    numbers: list[int] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    _size: int = 0

    def copy(self) -> "Prose":
        return Prose(list(self.numbers), list(self.lines), self._size)

    def add(self, numbers: list[int], lines: list[str]) -> None:
        # An error is often glued to the end of a long run of bars.
        lines = [line if len(line) <= _MOST_LINE else _both_ends(line) for line in lines]
        self.numbers += numbers
        self.lines += lines
        self._size += sum(map(len, lines)) + 80 * len(lines)
        if self._size > _MOST_CHARACTERS:
            self._thin()

    def _thin(self) -> None:
        """The opening holds the settings, and the end holds the crash."""
        first, last = len(self.lines) // 8, len(self.lines) * 3 // 4
        notable = [place for place in range(first, last) if NOTABLE.search(self.lines[place])]
        kept = [*range(first), *notable[-len(self.lines) // 8 :], *range(last, len(self.lines))]
        self.numbers, self.lines = (
            [self.numbers[place] for place in kept],
            [self.lines[place] for place in kept],
        )
        self._size = sum(map(len, self.lines)) + 80 * len(self.lines)

    def text(self, start: int, end: int) -> str:
        return "\n".join(self.lines[bisect_left(self.numbers, start) : bisect_left(self.numbers, end)])

    def matching(self, pattern: re.Pattern[str], start: int = 0, end: float = float("inf")) -> list[int]:
        places = range(bisect_left(self.numbers, start), bisect_left(self.numbers, end))
        return [self.numbers[place] for place in places if pattern.search(self.lines[place])]


def _both_ends(line: str) -> str:
    return f"{line[: _MOST_LINE // 2]} ... {line[-_MOST_LINE // 2 :]}"
