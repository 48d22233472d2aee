"""Screenshot data in the forms in which it is published."""

import json

import pytest
from PIL import Image

from runlore import RunloreError
from runlore.train.picture_chats import pictures_in
from runlore.train.pictures import decoded, opened
from runlore.train.rl.layouts import layout_of
from runlore.train.rl.screens import parse_screen, right_answer
from runlore.train.settings import Request, resolve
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
    assert click["box"] == pytest.approx([72, -18, 128, 38]) and (back["action"], back["box"]) == ("back", [])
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


def test_a_point_near_the_edge_is_taught_where_it_is(tmp_path):
    row = {"image": "a.png", "task": "go", "gt": {"action_type": "click", "x": 4, "y": 3}}
    assert "[20, 30]" in right_answer(read(tmp_path, [row], coordinates="thousandths")[0][0])


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "photo.jpg", exif=turned)
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (4, 4), 257 * 100).save(tmp_path / "deep.png")
    assert opened(tmp_path / "photo.jpg").size == decoded(tmp_path / "photo.jpg").size == (20, 40)
    assert [decoded(tmp_path / name).getpixel((0, 0))[0] for name in ("clear.png", "deep.png")] == [255, 100]


def test_a_picture_inside_a_message_lies_beside_its_file(tmp_path):
    (tmp_path / "a.png").touch()
    row = {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert pictures_in(next(iter(Source((path,))))[1]) == [str(tmp_path / "a.png")]


def test_a_saved_model_hands_over_its_coordinates_and_rank(tmp_path):
    (tmp_path / "runlore.yaml").write_text("data: {coordinates: thousandths, max_image_side: 504}")
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    settings, told = ["model.lora.r=16", "data.max_image_side=700"], []
    run = resolve(Request("grpo", model=str(tmp_path), data=["rows.json"], settings=settings), told.append)
    assert (run.data.coordinates, run.data.max_image_side, run.model.lora.r) == ("thousandths", 700, 4)
    assert "data.coordinates=thousandths" in told[0] and "rank 4" in told[1]
