"""Finds the first cause in what a dying job printed. The last error is seldom it."""

import re
from functools import cache

from runlore.readers.text.crash_signs import ERROR, TIERS
from runlore.run import Crash
from runlore.words import shorten

EXCEPTION = "exception"
TRACEBACK = re.compile(r"Traceback \(most recent call")
# The job is dead after these, whatever follows.
FATAL = re.compile(r"line \d+, in <module>|slurmstepd\S*: error|CANCELLED AT|job killed: ")

# Python reports these and carries on.
_SURVIVED = re.compile(
    r"(?m)(?:Exception ignored (?:in|on|while)\b|--- Logging error ---).*(?:\n(?:Traceback| ).*){0,200}\n.*"
    r"|^.*(?:this is not a failure|attempting to recover from OOM|OOM: Ran out of memory|Warning: "
    r"|closing signal).*$"
)
_SOURCE_LINE = re.compile(
    r"\braise \w+\(|^(?:\[[^\]]*\]:?|[\s>|])*(?:(?:except|class|from|import) \w|(?:-+> )?\d+ {2,}\S)"
)
_RANK = re.compile(r"\[rank ?(\d{1,6})\]|\bRank (\d{1,6})\b")
_ROOT_RANK = re.compile(r"Root Cause(?s:.){0,400}?rank +: (\d{1,6})")
_IN_LOADER = re.compile(
    r"data[/\\](?:_utils[/\\]fetch|dataloader)\.py.{0,30} in (?:_?\w*\.)?(?:fetch|__next__|_next_data)"
)
_FRAME = re.compile(r'File "?([^",\n]{1,300})"?(?:, line |:)\d+')
_MOST_CHARACTERS, _LONGEST_QUOTE = 400_000, 700


@cache
def _tiers() -> list[tuple[re.Pattern[str], dict[str, re.Pattern[str]]]]:
    tiers = [{rule: "|".join(signs) for rule, signs in tier.items()} for tier in TIERS]
    return [
        (re.compile("|".join(tier.values())), {r: re.compile(s) for r, s in tier.items()}) for tier in tiers
    ]


def crash_in(aftermath: str) -> Crash | None:
    """`aftermath` is what was printed after the last progress."""
    if not aftermath:
        return None
    if len(aftermath) > _MOST_CHARACTERS:
        aftermath = f"{aftermath[: _MOST_CHARACTERS // 2]}\n{aftermath[-_MOST_CHARACTERS // 2 :]}"
    text = _SURVIVED.sub("", aftermath)
    lines, frames = text.split("\n"), _FRAME.findall(text)
    has_traceback = bool(frames or TRACEBACK.search(text))
    for any_sign, signs in _tiers():
        found = [line for line in lines if any_sign.search(line) and not _SOURCE_LINE.search(line[:60])]
        for line in found:
            rule = next(rule for rule, sign in signs.items() if sign.search(line))
            if rule == EXCEPTION and not (has_traceback or re.match(rf"(?:\[[^\]]*\]:? ?)*{ERROR}", line)):
                continue
            alike = (_rank(other) for other in found if signs[rule].search(other))
            ranks = [rank for rank in alike if rank is not None] or list(
                map(int, _ROOT_RANK.findall(text)[:1])
            )
            quote = _quote(_innermost(line, lines), signs[rule])
            is_loaders = rule == EXCEPTION and bool(_IN_LOADER.search(text))
            return Crash("data-loader" if is_loaders else rule, quote, text, tuple(dict.fromkeys(ranks)))
    if not (frames and TRACEBACK.search(text)):
        return None
    is_loaders = any(path.endswith("dataloader.py") for path in frames[-2:])
    return Crash("data-loader" if is_loaders else EXCEPTION, "", text)


def _rank(line: str) -> int | None:
    found = _RANK.search(line[:300])
    return int(found[1] or found[2]) if found else None


def _innermost(line: str, lines: list[str]) -> str:
    """A loader wraps its worker's error, which stands at the end of the "Original Traceback"."""
    later = lines[lines.index(line) + 1 :][:200] if re.search(r"Caught \w+ in ", line) else []
    errors = (other for other in later if re.search(ERROR, other) and not _SOURCE_LINE.search(other[:60]))
    return next(errors, line)


def _quote(line: str, sign: re.Pattern[str]) -> str:
    """From the error's own name on, without the prefixes and bars before it."""
    named, found = re.search(ERROR, line), sign.search(line)
    if named and not (found and 0 < found.start() < named.start()):
        start = named.start()
    else:
        start = max(
            line.rfind(mark, 0, found.start() if found else 0) + len(mark) for mark in ("] ", "]: ", "s]")
        )
        start *= start > 2
    return shorten(" ".join(line[start:].split()), _LONGEST_QUOTE)
