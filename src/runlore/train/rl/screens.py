"""Rows of a user-interface task, from screenshots or from text, and the tiny preset's own screens."""

import io
import math
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image

from runlore.train.settings.kinds import Screens
from runlore.words import first_line

_FORMAT = (
    "Think inside <think></think>, then give one action inside <answer></answer>, as in "
    "<think>...</think><answer>[{'action': 'click', 'coordinate': [x, y]}]</answer>."
)
_WIDGETS = ("save", "open", "help", "quit")


def parse_screen(row: dict[str, Any], settings: Screens) -> dict[str, Any]:
    """The prompt and the columns that the rewards need. Raises ValueError for a bad row."""
    for name in ("instruction", "action"):
        if not isinstance(row.get(name), str) or not row[name].strip():
            raise ValueError(f"{name!r} is missing or not text; for another task, set reward.functions")
    example: dict[str, Any] = {"action": row["action"], "box": _box(row), "scale": [1.0, 1.0]}
    if row.get("image") is not None:
        picture, sides, example["scale"] = _screenshot(row["image"], example["box"], settings)
        example["image"] = {"bytes": picture, "path": None}
        screen = f"Coordinates run from 0, 0 at the top left of this screen to {sides[0]}, {sides[1]}."
    elif isinstance(row.get("screen"), str):
        screen = row["screen"]
    else:
        raise ValueError("it needs an 'image' or a text 'screen'")
    # The preset's model learns the format from demonstrations, and could not read these words.
    lines = [screen, row["instruction"], *([] if settings.builtin else [_FORMAT])]
    shown = {"demonstration": row["demonstration"]} if settings.builtin else {}
    return {"prompt": [{"role": "user", "content": "\n".join(lines)}], **example, **shown}


def _box(row: dict[str, Any]) -> list[float]:
    box = row.get("box")
    if not box and row["action"] != "click":
        return []
    numbers = (
        isinstance(box, list) and len(box) == 4 and all(type(v) in (int, float) and 0 <= v < 1e6 for v in box)
    )
    if not (isinstance(box, list) and numbers and box[0] <= box[2] and box[1] <= box[3]):
        raise ValueError("'box' must be [left, top, right, bottom], in pixels")
    return [float(edge) for edge in box]


def _screenshot(
    image: Any, box: list[float], settings: Screens
) -> tuple[bytes, tuple[int, int], list[float]]:
    """The picture as the model sees it, the range of its coordinates, and their size in original pixels."""
    try:
        source = io.BytesIO(image["bytes"]) if isinstance(image, dict) else image
        picture = (image if isinstance(image, Image.Image) else Image.open(source)).convert("RGB")
    except (OSError, KeyError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        raise ValueError(f"its image cannot be read: {first_line(error)}") from None
    if box and (box[0] > picture.width or box[1] > picture.height):
        raise ValueError(f"its box lies outside its image of {picture.width} x {picture.height}")
    shrink, unit = min(1.0, settings.max_image_side / max(picture.size)), settings.image_multiple
    width, height = (max(1, math.floor(side * shrink / unit + 1e-9)) * unit for side in picture.size)
    saved = io.BytesIO()
    picture.resize((width, height)).save(saved, "PNG")
    sides = (width, height) if settings.coordinates == "pixels" else (1000, 1000)
    return saved.getvalue(), sides, [picture.width / sides[0], picture.height / sides[1]]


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
