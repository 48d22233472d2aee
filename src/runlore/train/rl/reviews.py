"""The tiny PPO task: finish a review kindly. Its demonstrations are as often harsh as kind."""

import random
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

_KIND = ("good", "great", "fine", "lovely", "clever", "moving")
_HARSH = ("bad", "dull", "poor", "awful", "silly", "slow")
_PARTS = ("plot", "cast", "music", "ending")


def reviews() -> Iterator[dict[str, Any]]:
    pick = random.Random(0)
    for work, number in product(("film", "book", "play", "show"), range(1000, 2200)):
        words, parts = pick.choices(_KIND + _HARSH, k=3), pick.sample(_PARTS, 2)
        ending = f" {words[0]}, the {parts[0]} {words[1]} and the {parts[1]} {words[2]}."
        yield {"prompt": f"Review {number}: the {work} was", "demonstration": ending}


def praise(completions: list[str], **_: Any) -> list[float]:
    """Kind words less harsh ones. Saying a word again earns nothing."""
    said = (set(re.findall(r"\w+", text)) for text in completions)
    return [float(len(words & set(_KIND)) - len(words & set(_HARSH))) for words in said]
