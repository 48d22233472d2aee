"""The tiny preset's screens, which are text."""

import random
from collections.abc import Iterator
from typing import Any

_WIDGETS = ("save", "open", "help", "quit")


def text_screens() -> Iterator[dict[str, Any]]:
    """Four widgets of 3 x 3 cells, each somewhere in a panel of its own and listed with its centre.

    The demonstrations note the centre and then click carelessly: they often miss by a cell, and now and then
    err in action or format.
    """
    pick = random.Random(0)
    for _ in range(12_000):
        # No two panels share a row or a column, which lets a tiny model tell their numbers apart.
        centres = {
            name: (10 * k + pick.randint(2, 7), 50 + 10 * k + pick.randint(2, 7))
            for k, name in enumerate(_WIDGETS)
        }
        target = pick.choice(_WIDGETS)
        x, y = centres[target]
        point = [centre + pick.choices((-2, 0, 2), (1, 5, 1))[0] for centre in (x, y)]
        action = "click" if pick.random() < 0.9 else "scroll"
        answer = f"<answer>[{{'action': '{action}', 'coordinate': [ {point[0]}, {point[1]}]}}]</answer>"
        yield {
            "screen": "; ".join(f"{name} {across} {down}" for name, (across, down) in centres.items()),
            "instruction": f"press {target}",
            "action": "click",
            "box": [x - 1, y - 1, x + 1, y + 1],
            "demonstration": f"<think> {target} {x} {y}</think>{answer}"
            + ("" if pick.random() < 0.9 else "!"),
        }
