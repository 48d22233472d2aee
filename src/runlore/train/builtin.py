"""The data of the tiny presets, made on the spot."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from runlore.train.rl.reviews import reviews
from runlore.train.rl.text_screens import text_screens


def python_help() -> Iterator[dict[str, Any]]:
    """The paragraphs of Python's own help topics: real English. Topics overlap, so each is given once."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return ({"text": text} for text in dict.fromkeys(paragraphs) if len(text) > 40)


def digit_lists() -> Iterator[dict[str, Any]]:
    """Requests to reverse or sort five digits. Few of the 200,000 are given, so they cannot be looked up."""
    pick = random.Random(0)
    for number in pick.sample(range(200_000), 13_000):
        digits = list(f"{number // 2:05}")
        verb, answer = ("sort", sorted(digits)) if number % 2 else ("reverse", digits[::-1])
        yield {"instruction": f"{verb} {' '.join(digits)}", "output": " ".join(answer)}


def drawn_screens() -> Iterator[dict[str, Any]]:
    from runlore.train.rl.drawn_screens import drawn_screens

    return drawn_screens()


BUILTIN: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    "python-help": python_help,
    "digit-lists": digit_lists,
    "reviews": reviews,
    "screens": text_screens,
    "drawn-screens": drawn_screens,
}
