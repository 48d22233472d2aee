"""The screens preset's data: small pictures of widgets that lie anywhere."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from runlore.train.pictures import opened
from runlore.train.rl.screens import Screen, answer, instruction_of

SIDE = 56
_SCREENS = 20_000
_BACKGROUNDS = {"desktop": (150, 150, 150), "mobile": (105, 105, 115)}
# A button is wide and has a line of text on it, and an icon is round.
_WIDGETS = {
    "save": ("text", (40, 170, 70)),
    "delete": ("text", (220, 50, 50)),
    "search": ("icon", (50, 110, 235)),
    "help": ("icon", (240, 190, 30)),
}
_SIZES = {"text": (15, 11), "icon": (13, 13)}


def drawn_screens() -> Iterator[dict[str, Any]]:
    """Three widgets each. The demonstrations are careless: they click near the widget's top left corner."""
    pick = random.Random(0)
    for _ in range(_SCREENS):
        platform = pick.choice(list(_BACKGROUNDS))
        picture = Image.new("RGB", (SIDE, SIDE), _BACKGROUNDS[platform])
        boxes: list[list[int]] = []
        for name in (names := pick.sample(list(_WIDGETS), 3)):
            boxes.append(_free_place(_SIZES[_WIDGETS[name][0]], boxes, pick))
            _draw(ImageDraw.Draw(picture), *_WIDGETS[name], boxes[-1])
        x, y = (max(0, round(pick.gauss(edge + 0.5, 2))) for edge in boxes[0][:2])
        yield {
            "image": picture,
            "instruction": f"press {names[0]}",
            "action": "click",
            "box": boxes[0],
            "data_type": _WIDGETS[names[0]][0],
            "data_source": platform,
            "demonstration": answer("click", (x, y), f"press {names[0]}"),
        }


def _free_place(size: tuple[int, int], taken: list[list[int]], pick: random.Random) -> list[int]:
    while True:
        left, top = (pick.randrange(SIDE - side) for side in size)
        right, bottom = left + size[0], top + size[1]
        if not any(
            left <= box[2] and box[0] <= right and top <= box[3] and box[1] <= bottom for box in taken
        ):
            return [left, top, right, bottom]


def _draw(pen: ImageDraw.ImageDraw, kind: str, colour: tuple[int, int, int], box: list[int]) -> None:
    left, top, right, bottom = box
    if kind == "text":
        pen.rounded_rectangle(box, 2, fill=colour)
        pen.line([left + 3, top + 5, right - 3, top + 5], fill="white", width=2)
    else:
        pen.ellipse(box, fill=colour)
        pen.ellipse([left + 4, top + 4, right - 4, bottom - 4], outline="white")


def write_screenspot(examples: Iterable[Screen], folder: Path) -> None:
    """In ScreenSpot's layout, whose boxes are x, y, width and height."""
    folder.mkdir()
    rows = []
    for number, example in enumerate(examples):
        left, top, right, bottom = map(round, example["box"])
        opened(example["image"]).resize((SIDE, SIDE)).save(folder / (name := f"screen-{number:04}.png"))
        rows.append(
            {
                "img_filename": name,
                "bbox": [left, top, right - left, bottom - top],
                "instruction": instruction_of(example),
                "data_type": example.groups["type"],
                "data_source": example.groups["platform"],
            }
        )
    (folder / "screenspot.json").write_text(json.dumps(rows, indent=1))
