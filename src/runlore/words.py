"""Numbers and log text as they appear in a sentence."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

# Controls, format characters (bidi overrides), lone surrogates and line separators.
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def number(value: float, digits: int = 3) -> str:
    """`digits` significant digits, written as people write a learning rate or a loss."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}"
    if value == 0:
        return "0"
    if 10**digits <= abs(value) + 0.5 < 1e9:
        return f"{value:,.0f}"
    if 1e-3 <= abs(value) < 1e9:
        return f"{value:.{digits}g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "an unknown share"
    # Rounding must not turn "nearly all" into all, or "a little" into none.
    if 0 < abs(share) < 0.0005:
        return "under 0.1%"
    if 0 < abs(share) < 0.0095 or 0.995 <= share < 1:
        return f"{min(share, 0.999):.1%}"
    return f"{share:.0%}" if abs(share) < 1e4 else f"{number(100 * share)}%"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def duration(seconds: float) -> str:
    for limit, unit, name in ((120, 1, "second"), (7200, 60, "minute"), (345_600, 3600, "hour")):
        if seconds < limit:
            amount = number(seconds / unit, 2)
            return f"{amount} {name}{'s' * (amount != '1')}"
    return f"{number(seconds / 86_400, 2)} days"


def listing(items: Sequence[str], most: int = 5, last: str = "and") -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def shorten(text: str, most: int = 80) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough for one line of ours."""
    return shorten(next(iter(str(error).strip().splitlines()), type(error).__name__), 300)


def printable(text: str) -> str:
    """The text with whatever could steer a terminal spelt out as an escape."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE else c for c in text)


def encodable(text: str) -> str:
    """With the bytes of a file's name that are not text spelt out."""
    return text.encode(errors="backslashreplace").decode()


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence with a leading space, or nothing."""
    import difflib

    known = list(known)
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if word and word in name]
    return f" Did you mean {close[0]}?" if close else ""
