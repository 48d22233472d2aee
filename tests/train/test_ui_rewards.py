import io

import pytest
from PIL import Image

from runlore.train.rl.screens import parse_screen
from runlore.train.rl.ui_rewards import UI_REWARDS
from runlore.train.settings.kinds import Screens


def answer(body, thought="ok"):
    return f"<think>{thought}</think><answer>{body}</answer>"


def click(x, y):
    return f"[{{'action': 'click', 'coordinate': [{x}, {y}]}}]"


def paid(text, action="click", box=(10, 20, 30, 40), scale=(1, 1), **_):
    return [
        function(completions=[text], action=[action], box=[box], scale=[scale])[0] for function in UI_REWARDS
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (answer(click(15, 25)), [1, 1, 1]),
        ([{"role": "assistant", "content": answer(click(10, 40), "two\nlines")}], [1, 1, 1]),
        (answer(click(15.5, 25).replace("'", '"')), [1, 1, 1]),
        (answer(click(31, 25)), [1, 0, 1]),
        (answer(click(25, 15)), [1, 0, 1]),
        (answer("[{'action': 'click'}]"), [1, 0, 1]),
        (answer(click(15, 25).replace("click", "scroll")), [0, 0, 1]),
        (answer(click(15, 25).replace("click", "clicks")), [0, 0, 1]),
        (answer(click(15, 25)) + " done", [1, 1, 0]),
        (f"<answer>{click(15, 25)}</answer>", [1, 1, 0]),
        ("", [0, 0, 0]),
        (answer(click(15, 25))[:-5], [0, 0, 0]),
        (answer(click("9" * 5000, "nan")), [1, 0, 1]),
        # Gamed: hedging among answers, actions or points, or answering inside the thought.
        (answer(click(15, 25)) + f"<answer>{click(99, 99)}</answer>", [0, 0, 0]),
        (answer(click(15, 25) + click(99, 99)), [0, 0, 1]),
        (answer("[{'action': 'click', 'coordinate': [15, 25], 'coordinate': [99, 99]}]"), [1, 0, 1]),
        (answer("[{'action': 'click', 'coordinate': [15, 25, 99, 99]}]"), [1, 0, 1]),
        (answer("[{'action': 'click or scroll', 'coordinate': [15, 25]}]"), [0, 0, 1]),
        (answer("nothing", click(15, 25)), [0, 0, 1]),
        (f"<think><answer>{click(15, 25)}</answer></think>", [0, 0, 0]),
    ],
)
def test_action_coordinate_and_format(text, expected):
    assert paid(text) == expected


def test_a_missing_point_is_not_the_origin_and_a_scroll_needs_none():
    assert paid(answer("[{'action': 'click'}]"), box=(0, 0, 9, 9))[1] == 0
    assert paid(answer("[{'action': 'scroll'}]"), action="scroll", box=()) == [1, 1, 1]


@pytest.mark.parametrize(
    ("coordinates", "inside", "outside"),
    [("pixels", (150, 75), (750, 375)), ("thousandths", (750, 750), (150, 75))],
)
def test_points_are_rescaled_to_the_original_picture(coordinates, inside, outside):
    row = {
        "image": Image.new("RGB", (1000, 500)),
        "instruction": "go",
        "action": "click",
        "box": [740, 365, 760, 385],
    }
    example = parse_screen(
        row, "", Screens(train="x", max_image_side=200, image_multiple=10, coordinates=coordinates)
    )
    assert Image.open(io.BytesIO(example["image"]["bytes"])).size == (200, 100)
    assert [paid(answer(click(*point)), **example)[1] for point in (inside, outside)] == [1, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"box": [3, 3, 1, 1]}, "box"),
        ({"box": None}, "box"),
        ({"action": 1}, "action"),
        ({"screen": None}, "image"),
        ({"image": "absent.png"}, "cannot be read"),
    ],
)
def test_a_bad_row(change, cause):
    with pytest.raises(ValueError, match=cause):
        parse_screen(
            {"screen": "a", "instruction": "go", "action": "click", "box": [0, 0, 1, 1]} | change,
            "",
            Screens(train="x"),
        )
