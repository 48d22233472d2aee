"""The share of clicks inside their box, and a contact sheet of hits and misses."""

from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from runlore.errors import RunloreError
from runlore.files import replacing
from runlore.stats import spread_indices
from runlore.train.pictures import decoded
from runlore.train.rl import ui_rewards
from runlore.train.rl.rewards import paid
from runlore.train.rl.screens import GROUPS, instruction_of
from runlore.train.scoring.subject import Subject, share_of
from runlore.words import printable, shorten

_CELL, _CAPTION, _COLUMNS, _SHOWN = 224, 34, 6, 12
_INK = {True: (0, 130, 60), False: (205, 30, 30)}


def score(subject: Subject, sheet: Path) -> dict[str, Any]:
    examples, said = subject.answers(temperature=0)
    right = paid(ui_rewards.accuracy_reward_coord, examples, said)
    clicks = [index for index, example in enumerate(examples) if example["box"]]
    # Data with no box at all has only its actions to be scored by.
    scored = clicks or list(range(len(examples)))
    result: dict[str, Any] = {"metric": "click_accuracy" if clicks else "action_accuracy"}
    result |= share_of([right[index] for index in scored]) | {"greater_is_better": True}
    for group in GROUPS:
        names = {index: subject.examples[index][1].groups.get(group) for index in scored}
        result[f"by_{group}"] = {
            name: share_of([right[index] for index in scored if names[index] == name])
            for name in sorted(set(filter(None, names.values())))
        }
    result["action_accuracy"] = share_of(paid(ui_rewards.accuracy_reward_action, examples, said))
    result["format_accuracy"] = share_of(paid(ui_rewards.format_reward, examples, said))
    if clicks and "image" in examples[0]:
        shown = []
        for is_hit in (True, False):
            alike = [index for index in clicks if right[index] == is_hit]
            picked = [alike[at] for at in spread_indices(len(alike), _SHOWN)] if alike else []
            shown.append(
                [_cell(subject, index, examples[index], said[index].text, is_hit) for index in picked]
            )
        try:
            with replacing(sheet) as draft:
                _sheet(shown).save(draft, "PNG")
            result["contact_sheet"] = str(sheet)
        except (OSError, RunloreError) as error:
            subject.launch.say(f"There is no contact sheet: {error}. Name another place with --sheet.")
    return result


def _cell(subject: Subject, index: int, example: dict[str, Any], answer: str, is_hit: bool) -> Image.Image:
    """The screen with its box outlined, and the click as a cross."""
    parsed = subject.examples[index][1]
    picture = decoded(parsed["image"])
    sides = picture.size if subject.run.data.coordinates == "pixels" else (1000, 1000)
    original = [side * scale for side, scale in zip(sides, parsed["scale"], strict=True)]
    picture = ImageOps.contain(picture, (_CELL - 8, _CELL - 8))
    across, down = (shown / whole for shown, whole in zip(picture.size, original, strict=True))
    pen, point = ImageDraw.Draw(picture), ui_rewards.point_of(answer, example["scale"])
    pen.rectangle(
        [edge * scale for edge, scale in zip(example["box"], (across, down) * 2, strict=True)],
        outline="magenta",
        width=2,
    )
    if point:
        x, y = point[0] * across, point[1] * down
        for colour, width in (("white", 6), ("black", 2)):
            pen.line([x - 8, y - 8, x + 8, y + 8], colour, width)
            pen.line([x - 8, y + 8, x + 8, y - 8], colour, width)
    cell = Image.new("RGB", (_CELL, _CELL + _CAPTION), "white")
    cell.paste(picture, ((_CELL - picture.width) // 2, (_CELL - picture.height) // 2))
    pen, verdict = (
        ImageDraw.Draw(cell),
        "Hit" if is_hit else "Miss" if point else "Miss: no point in the answer",
    )
    pen.text((4, _CELL), verdict, _INK[is_hit], font_size=12)
    pen.text(
        (4, _CELL + 14),
        shorten(printable(" ".join(instruction_of(parsed).split())), 36),
        "black",
        font_size=12,
    )
    return cell


def _sheet(groups: list[list[Image.Image]]) -> Image.Image:
    rows = [cells[start : start + _COLUMNS] for cells in groups for start in range(0, len(cells), _COLUMNS)]
    sheet = Image.new("RGB", (_CELL * max(map(len, rows)), (_CELL + _CAPTION) * len(rows)), "white")
    for down, row in enumerate(rows):
        for across, cell in enumerate(row):
            sheet.paste(cell, (across * cell.width, down * cell.height))
    return sheet
