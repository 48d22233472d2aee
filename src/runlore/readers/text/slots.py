"""A printed line as a template with a mark for each number, and the values made of those marks."""

import math
import re
from itertools import count
from typing import NamedTuple

import numpy as np

from runlore.stats import Floats, Ints

# Digits that are part of a name, as in `top5`, `Acc@1` or `top-1`, are no number. Signs stay in the template.
NUMBER = re.compile(
    r"(\d(?<![\w@.]\d)(?:(?<!\w-\d)|(?<=och-\d|tep-\d|ter-\d))\d*(?:\.\d+)?(?:[eE][-+]?\d+)?)", re.ASCII
)
# A private-use character for each number of a line, in order, and one each for NaN and infinity.
_FIRST_MARK, NAN, INFINITY = 0xE000, "\uf000", "\uf001"
MOST_NUMBERS = 4000
MARK, ANY_MARK = "[\ue000-\uefff]", "[\ue000-\uf001]"
_ANY_MARK = re.compile(ANY_MARK)
# Not the word in "number of nan iterations".
_NOT_FINITE = re.compile(r"(?i)(?<![\w./])(?<!of )(nan|inf(?:inity)?)(?:\.0+)?(?![\w/])")
_UNIT_SECONDS = {"d": 86_400.0, "h": 3600.0, "m": 60.0, "s": 1.0}


class Slot(NamedTuple):
    """How one value is made of a line's numbers: as a weighted `sum`, `digits`, a `ratio` or a `product`."""

    how: str
    places: tuple[int, ...]
    weights: tuple[float, ...] = (1.0,)

    def values(self, numbers: Floats, spelt: list[str], starts: Ints) -> Floats:
        """For each line, given the place of its first number."""
        if not self.places:
            return np.full(len(starts), self.weights[0])
        if self.how == "digits":
            groups = ([spelt[start + place] for place in self.places] for start in starts.tolist())
            return np.array([self.weights[0] * _joined(group) for group in groups])
        parts = [numbers[starts + place] for place in self.places]
        with np.errstate(all="ignore"):
            if self.how == "sum":
                terms = [weight * part for weight, part in zip(self.weights, parts, strict=True)]
                values: Floats = sum(terms[1:], terms[0])
            else:
                values = parts[0] / parts[1] if self.how == "ratio" else parts[0] * parts[1]
        return values


NOT_A_NUMBER = Slot("sum", (), (math.nan,))


def marked(template: str) -> str:
    """From a line with a zero byte for each number."""
    marks = map(chr, count(_FIRST_MARK))
    line = re.sub("\0", lambda _: next(marks), _ANY_MARK.sub("?", template))
    return _NOT_FINITE.sub(lambda word: NAN if word[1].lower() == "nan" else INFINITY, line)


def unmarked(line: str) -> str:
    return re.sub(MARK, "#", line).replace(NAN, "nan").replace(INFINITY, "inf")


def place_of(mark: str) -> int:
    return ord(mark) - _FIRST_MARK


def slot_of(text: str, factor: float = 1) -> Slot:
    """Of one number, perhaps with a sign, or with commas among its digits."""
    marks, factor = _ANY_MARK.findall(text), -factor if text.startswith("-") else factor
    if NAN in marks or INFINITY in marks:
        return NOT_A_NUMBER if NAN in marks else Slot("sum", (), (factor * math.inf,))
    return Slot("digits" if len(marks) > 1 else "sum", tuple(map(place_of, marks)), (float(factor),))


def seconds_of(text: str) -> Slot | None:
    """Of "1:02:03", "2 days, 1:02:03" or "1d 2h 3m 4s"."""
    if clock := re.fullmatch(f"(?:({MARK}) days?, )?(?:({MARK}):)?({MARK}):({MARK})", text):
        parts = [(mark, unit) for mark, unit in zip(clock.groups(), "dhms", strict=True) if mark]
    else:
        parts = re.findall(f"({MARK})([dhms])", text)
    places, weights = tuple(place_of(mark) for mark, _ in parts), tuple(_UNIT_SECONDS[u] for _, u in parts)
    return Slot("sum", places, weights) if parts else None


def _joined(groups: list[str]) -> float:
    """A comma groups thousands where it can, and else is a decimal one."""
    is_grouped = groups[0][0] != "0" and all(len(group.partition(".")[0]) == 3 for group in groups[1:])
    try:
        return float(("" if is_grouped else ".").join(groups))
    except ValueError:
        return float(groups[0])
