"""Screenshot data as it is published: ScreenSpot's, UI-R1's and AndroidControl's fields, and their boxes."""

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from runlore.errors import RunloreError
from runlore.train.settings import Say
from runlore.train.settings.kinds import Screens
from runlore.train.sources import PICTURE_FIELDS, Placed
from runlore.words import count, first_line, listing

_ACTIONS = {"navigate_back": "back", "input_text": "type", "open-app": "open_app"}
_FORMS = {"corners": "left, top, right and bottom", "xywh": "x, y, width and height"}
# Published sets have a few boxes that stick out of their picture.
_FITTING = 0.95


@dataclass(frozen=True)
class Layout:
    form: str = "corners"
    is_fractions: bool = False
    # AndroidControl's, which the prompt must then list.
    actions: tuple[str, ...] = ()

    def plain(self, row: dict[str, Any], settings: Screens) -> dict[str, Any]:
        """The row with runlore's own fields, and its box as corners in pixels."""
        picture, truth, box = _picture_of(row), _truth(row), _box_of(row)
        own = {"image": picture, "instruction": row.get("instruction") or row.get("task"), "box": box}
        own["action"] = row.get("action") or _action_of(truth) or ("click" if "bbox" in row else None)
        if picture is not None and _is_box(box):
            width, height = opened(picture).size if self.is_fractions else (1, 1)
            box = [edge * side for edge, side in zip(box, (width, height) * 2, strict=True)]
            own["box"] = box if self.form == "corners" else [*box[:2], box[0] + box[2], box[1] + box[3]]
        elif picture is not None and all(type(truth.get(axis)) in (int, float) for axis in "xy"):
            reach, x, y = settings.point_tolerance * opened(picture).width, truth["x"], truth["y"]
            own["box"] = [max(x - reach, 0), max(y - reach, 0), x + reach, y + reach]
        return row | own


def layout_of(rows: Iterable[Placed], settings: Screens, say: Say) -> Layout:
    """From all boxes and their pictures' sizes, since few rows tell the forms apart."""
    boxes, actions, is_own = list[tuple[list[float], tuple[int, int]]](), Counter[str](), True
    for place, row in rows:
        if not isinstance(row, dict):
            continue
        actions.update(filter(None, [_action_of(_truth(row))]))
        if (picture := _picture_of(row)) is not None and _is_box(box := _box_of(row)):
            try:
                boxes.append((box, opened(picture).size))
            except ValueError as error:
                raise RunloreError(f"{place}: {error}") from None
            is_own &= "bbox" not in row
    if not boxes:
        return Layout(actions=tuple(sorted(actions)))
    is_fractions = max(max(box) for box, _ in boxes) <= 1.01
    boxes = [(box, (1, 1)) for box, _ in boxes] if is_fractions else boxes
    fits = [form for form in _FORMS if sum(_fits(form, *pair) for pair in boxes) >= _FITTING * len(boxes)]
    # The field `box` is documented as corners.
    form = settings.box_format or ("corners" if is_own else fits[0] if len(fits) == 1 else None)
    if not form:
        why = "fit their pictures both" if fits else "do not fit their pictures either"
        raise RunloreError(
            f"data: its boxes, such as {boxes[0][0]}, {why} as corners {'and' if fits else 'or'} as "
            f"{_FORMS['xywh']}. Set data.box_format to {listing(list(_FORMS), last='or')}"
        )
    unit = "fractions of the picture" if is_fractions else "pixels"
    say(f"The boxes of {count(len(boxes), 'row')} are read as {_FORMS[form]}, in {unit}.")
    return Layout(form, is_fractions, tuple(sorted(actions)))


def opened(picture: Any) -> Image.Image:
    """From a path, a data set's cell or a picture. Only its header has been read."""
    if isinstance(picture, Image.Image):
        return picture
    try:
        return Image.open(io.BytesIO(picture["bytes"]) if isinstance(picture, dict) else picture)
    except (OSError, KeyError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        raise ValueError(f"its image cannot be read: {first_line(error)}") from None


def _fits(form: str, box: list[float], size: tuple[int, int]) -> bool:
    right, bottom = box[2:] if form == "corners" else (box[0] + box[2], box[1] + box[3])
    return box[0] < right <= 1.01 * size[0] and box[1] < bottom <= 1.01 * size[1]


def _picture_of(row: dict[str, Any]) -> Any:
    return next((row[name] for name in PICTURE_FIELDS if row.get(name) is not None), None)


def _box_of(row: dict[str, Any]) -> Any:
    return row.get("box") or row.get("bbox")


def _is_box(box: Any) -> bool:
    return isinstance(box, list) and len(box) == 4 and all(type(edge) in (int, float) for edge in box)


def _truth(row: dict[str, Any]) -> dict[str, Any]:
    return truth if isinstance(truth := row.get("gt"), dict) else {}


def _action_of(truth: dict[str, Any]) -> str | None:
    return _ACTIONS.get(name, name) if isinstance(name := truth.get("action_type"), str) else None
