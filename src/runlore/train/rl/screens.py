"""Rows of a user-interface task, from screenshots or from text."""

import math
from typing import Any

from runlore.train.pictures import Size, as_cell, as_seen, decoded, opened
from runlore.train.rl.layouts import Layout
from runlore.train.settings.kinds import Screens
from runlore.words import shorten

FORMAT = (
    "Think inside <think></think>, then give one action inside <answer></answer>, as in "
    "<think>...</think><answer>[{'action': 'click', 'coordinate': [x, y]}]</answer>."
)
_OWN_LAYOUT = Layout()
# What `evaluate` tells scores apart by, and the fields that say it.
GROUPS = {"platform": ("platform", "data_source"), "type": ("data_type", "ui_type")}


class Screen(dict[str, Any]):
    """An example. Its groups are no item of it, so that they have no say in which rows are held out."""

    groups: dict[str, str]


def parse_screen(row: dict[str, Any], place: str, settings: Screens, layout: Layout = _OWN_LAYOUT) -> Screen:
    """The prompt and the columns that the rewards need. Raises ValueError for a bad row."""
    row = layout.plain(row, place, settings)
    for name in ("instruction", "action"):
        if not isinstance(row.get(name), str) or not row[name].strip():
            raise ValueError(f"{name!r} is missing or not text; for another task, set reward.functions")
    example: dict[str, Any] = {"action": row["action"], "box": _box(row), "scale": [1.0, 1.0]}
    if row.get("image") is not None:
        example["image"], sides, example["scale"] = _screenshot(row["image"], example["box"], settings)
        screen = range_line(sides)
    elif isinstance(row.get("screen"), str):
        screen = row["screen"]
    else:
        raise ValueError("it needs an 'image' or a text 'screen'")
    # The tiny preset's model learns the format from demonstrations, and could not read these words.
    is_brief = settings.builtin and "image" not in example
    lines = [screen, row["instruction"], *([] if is_brief else [FORMAT])]
    lines += [f"The action is one of {', '.join(layout.actions)}."] * bool(layout.actions)
    shown = {"demonstration": row["demonstration"]} if settings.builtin and "demonstration" in row else {}
    parsed = Screen(prompt=[{"role": "user", "content": "\n".join(lines)}], **example, **shown)
    parsed.groups = {
        group: row[name].strip().lower()
        for group, names in GROUPS.items()
        for name in reversed(names)
        if isinstance(row.get(name), str)
    }
    return parsed


def instruction_of(example: dict[str, Any]) -> str:
    """Of a screenshot."""
    return str(example["prompt"][0]["content"].partition("\n")[2].rpartition(f"\n{FORMAT}")[0])


def range_line(sides: Size) -> str:
    return f"Coordinates run from 0, 0 at the top left of this screen to {sides[0]}, {sides[1]}."


def fitted(example: dict[str, Any], processor: Any, settings: Screens) -> dict[str, Any]:
    """With the picture and the coordinates of the size that the processor gives it."""
    before = opened(example["image"])
    picture, sides = as_seen(before, processor)
    example = example | ({} if picture is before else {"image": as_cell(picture)})
    if settings.coordinates == "thousandths":
        return example
    request = example["prompt"][0]["content"].partition("\n")[2]
    return example | {
        "prompt": [{"role": "user", "content": f"{range_line(sides)}\n{request}"}],
        "scale": [
            scale * old / new for scale, old, new in zip(example["scale"], before.size, sides, strict=True)
        ],
    }


def answer(action: str, point: tuple[int, int] | None, thought: str) -> str:
    place = f", 'coordinate': [{point[0]}, {point[1]}]" if point else ""
    return f"<think>{thought}</think><answer>[{{'action': '{action}'{place}}}]</answer>"


def right_answer(example: dict[str, Any]) -> str:
    """The action, at the middle of its box."""
    box, (across, down) = example["box"], example["scale"]
    middle = (round((box[0] + box[2]) / 2 / across), round((box[1] + box[3]) / 2 / down)) if box else None
    return answer(example["action"], middle, f"The action is {example['action']}.")


def _box(row: dict[str, Any]) -> list[float]:
    box = row.get("box")
    if not box and row["action"] != "click":
        return []
    least = -1e6 if "gt" in row else 0
    numbers = (
        isinstance(box, list)
        and len(box) == 4
        and all(type(v) in (int, float) and least <= v < 1e6 for v in box)
    )
    if not (isinstance(box, list) and numbers and box[0] <= box[2] and box[1] <= box[3]):
        if "bbox" in row:
            raise ValueError(f"its 'bbox', {shorten(repr(row['bbox']), 60)}, is no box in this file's form")
        raise ValueError("'box' must be [left, top, right, bottom], in pixels")
    return [float(edge) for edge in box]


def _screenshot(image: Any, box: list[float], settings: Screens) -> tuple[dict[str, Any], Size, list[float]]:
    """The shrunk picture, the range of its coordinates, and their size in original pixels."""
    picture = decoded(image)
    if box and (box[0] > picture.width or box[1] > picture.height):
        raise ValueError(f"its box lies outside its image of {picture.width} x {picture.height}")
    shrink, unit = min(1.0, settings.max_image_side / max(picture.size)), settings.image_multiple
    width, height = (max(1, math.floor(side * shrink / unit + 1e-9)) * unit for side in picture.size)
    sides = (width, height) if settings.coordinates == "pixels" else (1000, 1000)
    return (
        as_cell(picture.resize((width, height))),
        sides,
        [picture.width / sides[0], picture.height / sides[1]],
    )
