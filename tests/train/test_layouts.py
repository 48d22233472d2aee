"""Screenshot data in the forms in which it is published."""

import json

import pytest
from PIL import Image

from runlore import RunloreError
from runlore.train.rl.layouts import layout_of
from runlore.train.rl.screens import parse_screen
from runlore.train.settings.kinds import Screens
from runlore.train.sources import Source

CORNERS = [[10, 20, 50, 40], [150, 60, 190, 90]]


def read(folder, rows, **settings):
    (folder / "pictures").mkdir()
    Image.new("RGB", (200, 100)).save(folder / "pictures" / "a.png")
    (path := folder / "rows.json").write_text(json.dumps(rows))
    source, screens, told = Source((path,)), Screens(train=[str(path)], **settings), []
    layout = layout_of(source, screens, told.append)
    return [parse_screen(row, place, screens, layout) for place, row in source], " ".join(told)


def spots(boxes, picture="img_filename"):
    return [{picture: "a.png", "instruction": "go", "bbox": box} for box in boxes]


@pytest.mark.parametrize("picture", ["img_filename", "file_name", "image"])
@pytest.mark.parametrize(
    ("boxes", "decided"),
    [
        (CORNERS, "right and bottom, in pixels"),
        ([[10, 20, 40, 20], [150, 60, 40, 30]], "width and height, in pixels"),
        ([[0.05, 0.2, 0.25, 0.4], [0.75, 0.6, 0.95, 0.9]], "right and bottom, in fractions"),
        ([[0.05, 0.2, 0.2, 0.2], [0.75, 0.6, 0.2, 0.3]], "width and height, in fractions"),
    ],
)
def test_every_form_gives_the_same_boxes_and_is_named(tmp_path, boxes, decided, picture):
    examples, told = read(tmp_path, spots(boxes, picture))
    assert [example["box"] for example in examples] == [pytest.approx(box) for box in CORNERS]
    assert decided in told and examples[0]["action"] == "click"


def test_boxes_that_fit_both_forms_need_a_setting(tmp_path, tmp_path_factory):
    with pytest.raises(RunloreError, match=r"both as corners and as x, y.*data\.box_format"):
        read(tmp_path, spots(CORNERS[:1]))
    examples, _ = read(tmp_path_factory.mktemp("set"), spots(CORNERS[:1]), box_format="xywh")
    assert examples[0]["box"] == [10, 20, 60, 60]


def test_android_controls_points_and_other_actions(tmp_path):
    truths = [{"action_type": "click", "x": 100, "y": 10}, {"action_type": "navigate_back"}]
    (click, back), _ = read(tmp_path, [{"image": "a.png", "task": "go", "gt": truth} for truth in truths])
    assert click["box"] == pytest.approx([72, 0, 128, 38]) and (back["action"], back["box"]) == ("back", [])
    assert "one of back, click" in click["prompt"][0]["content"]


def test_ui_r1s_actions_have_one_spelling_and_no_box(tmp_path):
    others = [
        {"action": "navigate_back", "bbox": [0, 0, 0, 0]},
        {"action": "open-app"},
        {"action": "input_text"},
    ]
    rows = [*spots(CORNERS), *({"img_filename": "a.png", "instruction": "go"} | row for row in others)]
    examples, _ = read(tmp_path, rows)
    assert [(e["action"], e["box"]) for e in examples[2:]] == [("back", []), ("open_app", []), ("type", [])]
    assert "one of back, click, open_app, type" in examples[0]["prompt"][0]["content"]


def test_each_file_has_its_own_form(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    for name, boxes in (("a", CORNERS), ("b", [[0.05, 0.2, 0.2, 0.2], [0.75, 0.6, 0.2, 0.3]])):
        (tmp_path / f"{name}.json").write_text(json.dumps(spots(boxes)))
    source, screens = Source((tmp_path / "a.json", tmp_path / "b.json")), Screens(train="x")
    layout = layout_of(source, screens, len)
    boxes = [parse_screen(row, place, screens, layout)["box"] for place, row in source]
    assert boxes == [pytest.approx(box) for box in CORNERS * 2]
