"""Screenshot data as it is published: ScreenSpot's, UI-R1's and AndroidControl's fields, and their boxes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runlore.errors import RunloreError
from runlore.train.pictures import Size, opened
from runlore.train.settings import Say
from runlore.train.settings.kinds import Screens
from runlore.train.sources import PICTURE_FIELDS, Placed
from runlore.words import count, listing

_ACTIONS = {"navigate_back": "back", "input_text": "type", "open-app": "open_app"}
_PUBLISHED = {"gt", "img_filename", "bbox"}
_FORMS = {"corners": "left, top, right and bottom", "xywh": "x, y, width and height"}
# Published sets have a few boxes that stick out of their picture.
_FITTING = 0.95


Boxes = list[tuple[list[float], Size]]


@dataclass(frozen=True)
class Layout:
    # By file: the form of its boxes, and whether they are fractions.
    forms: dict[str, tuple[str, bool]] = field(default_factory=dict)
    # Those that the prompt must list.
    actions: tuple[str, ...] = ()

    def plain(self, row: dict[str, Any], place: str, settings: Screens) -> dict[str, Any]:
        """The row with runlore's own fields, and its box as corners in pixels."""
        picture, truth, box = _picture_of(row), _truth(row), _box_of(row)
        own = {"image": picture, "instruction": row.get("instruction") or row.get("task"), "box": box}
        own["action"] = _action_of(row)
        if picture is not None and _is_box(box):
            form, is_fractions = self.forms.get(_file_of(place), ("corners", False))
            width, height = opened(picture).size if is_fractions else (1, 1)
            box = [edge * side for edge, side in zip(box, (width, height) * 2, strict=True)]
            own["box"] = box if form == "corners" else [*box[:2], box[0] + box[2], box[1] + box[3]]
        elif picture is not None and all(type(truth.get(axis)) in (int, float) for axis in "xy"):
            reach, x, y = settings.point_tolerance * opened(picture).width, truth["x"], truth["y"]
            # Not cut at the picture's edge, since `sft` teaches its middle.
            own["box"] = [x - reach, y - reach, x + reach, y + reach]
        return row | own


def is_screen(row: Any) -> bool:
    """Whether the row asks for an action, and holds no prompt or answer of its own."""
    named = {name for name, value in row.items() if value is not None} if isinstance(row, dict) else set()
    worded = {"prompt", "messages", "conversations", "output", "response"}
    return bool(named & {"action", "bbox", "gt"}) and not named & worded


def layout_of(rows: Iterable[Placed], settings: Screens, say: Say) -> Layout:
    """From all boxes of a file and their pictures' sizes, since few rows tell the forms apart."""
    files, actions, published = defaultdict[str, Boxes](list), set[Any](), set[str]()
    for place, row in rows:
        if not isinstance(row, dict):
            continue
        # Where all is clicks, or the rows are in runlore's own form, the prompt lists nothing.
        if isinstance(action := _action_of(row), str) and (row.keys() & _PUBLISHED):
            actions.add(action)
        if (picture := _picture_of(row)) is not None and _is_box(box := _box_of(row)):
            try:
                files[_file_of(place)].append((box, opened(picture).size))
            except ValueError as error:
                raise RunloreError(f"{place}: {error}") from None
            published.update([_file_of(place)] * ("bbox" in row))
    # The field `box` is documented as corners.
    fitting = {name: _forms_of(boxes) if name in published else ["corners"] for name, boxes in files.items()}
    clear = {forms[0] for name, forms in fitting.items() if len(forms) == 1 and name in published}
    decided = {}
    for name, boxes in files.items():
        # A file too small to tell goes with the others.
        fits = [*clear] if len(fitting[name]) > 1 and len(clear) == 1 else fitting[name]
        if not (form := settings.box_format or (fits[0] if len(fits) == 1 else None)):
            why = "fit their pictures both" if fits else "do not fit their pictures either"
            raise RunloreError(
                f"{name}: its boxes, such as {boxes[0][0]}, {why} as corners {'and' if fits else 'or'} as "
                f"{_FORMS['xywh']}. Set data.box_format to {listing(list(_FORMS), last='or')}"
                + ". If they count thousandths, divide them by 1,000"
                * (not fits)
            )
        decided[name] = form, _are_fractions(boxes)
        unit = "fractions of the picture" if _are_fractions(boxes) else "pixels"
        say(f"{name}: the boxes of {count(len(boxes), 'row')} are read as {_FORMS[form]}, in {unit}.")
    return Layout(decided, tuple(sorted(actions)) if actions - {"click"} else ())


def _file_of(place: str) -> str:
    return place.rpartition(", ")[0]


def _are_fractions(boxes: Boxes) -> bool:
    return max(max(box) for box, _ in boxes) <= 1.01


def _forms_of(boxes: Boxes) -> list[str]:
    boxes = [(box, (1, 1)) for box, _ in boxes] if _are_fractions(boxes) else boxes
    return [form for form in _FORMS if sum(_fits(form, *pair) for pair in boxes) >= _FITTING * len(boxes)]


def _fits(form: str, box: list[float], size: Size) -> bool:
    right, bottom = box[2:] if form == "corners" else (box[0] + box[2], box[1] + box[3])
    return box[0] < right <= 1.01 * size[0] and box[1] < bottom <= 1.01 * size[1]


def _picture_of(row: dict[str, Any]) -> Any:
    return next((row[name] for name in PICTURE_FIELDS if row.get(name) is not None), None)


def _box_of(row: dict[str, Any]) -> Any:
    # UI-R1 gives an action that has no place a box of zeros.
    return row.get("box") or (None if row.get("bbox") == [0] * 4 else row.get("bbox"))


def _is_box(box: Any) -> bool:
    return isinstance(box, list) and len(box) == 4 and all(type(edge) in (int, float) for edge in box)


def _truth(row: dict[str, Any]) -> dict[str, Any]:
    return truth if isinstance(truth := row.get("gt"), dict) else {}


def _action_of(row: dict[str, Any]) -> Any:
    name = row.get("action") or _truth(row).get("action_type") or ("click" if row.get("bbox") else None)
    # Rows in runlore's own form keep their words, but for the one that no answer could match.
    is_own = "action" in row and not row.keys() & _PUBLISHED
    if not isinstance(name, str) or (is_own and "-" not in name):
        return name
    return _ACTIONS.get(name.lower(), name.lower())
