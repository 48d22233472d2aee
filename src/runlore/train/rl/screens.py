"""Rows of a user-interface task, from screenshots or from text."""

import io
import math
from typing import Any

from runlore.train.rl.layouts import Layout, opened
from runlore.train.settings.kinds import Screens
from runlore.words import first_line

_FORMAT = (
    "Think inside <think></think>, then give one action inside <answer></answer>, as in "
    "<think>...</think><answer>[{'action': 'click', 'coordinate': [x, y]}]</answer>."
)
_OWN_LAYOUT = Layout()


def parse_screen(row: dict[str, Any], settings: Screens, layout: Layout = _OWN_LAYOUT) -> dict[str, Any]:
    """The prompt and the columns that the rewards need. Raises ValueError for a bad row."""
    row = layout.plain(row, settings)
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
    lines += [f"The action is one of {', '.join(layout.actions)}."] * bool(layout.actions)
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
        picture = opened(image).convert("RGB")
    except OSError as error:
        raise ValueError(f"its image cannot be read: {first_line(error)}") from None
    if box and (box[0] > picture.width or box[1] > picture.height):
        raise ValueError(f"its box lies outside its image of {picture.width} x {picture.height}")
    shrink, unit = min(1.0, settings.max_image_side / max(picture.size)), settings.image_multiple
    width, height = (max(1, math.floor(side * shrink / unit + 1e-9)) * unit for side in picture.size)
    saved = io.BytesIO()
    picture.resize((width, height)).save(saved, "PNG")
    sides = (width, height) if settings.coordinates == "pixels" else (1000, 1000)
    return saved.getvalue(), sides, [picture.width / sides[0], picture.height / sides[1]]
