"""Teaches a pretrained vision-language model to click: `sft`, then `grpo`, both with LoRA.

    python benchmarks/screens.py FOLDER [--model NAME] [--small]

It draws screens of 512 pixels in ScreenSpot's layout, and scores each stage on some that neither trained on.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

WORDS = ("Save", "Open", "Cancel", "Delete", "Share", "Print", "Search", "Help", "Login", "Export")
COLOURS = {"red": "#d33", "green": "#2a4", "blue": "#36e", "yellow": "#eb1"}
THEMES = {"web": ("#fff", "#dde", "#111"), "mobile": ("#181820", "#445", "#fff")}
SIDE = 512
# One tile of 512 pixels, where the default is seventeen.
# A CPU gets one of 256, leaves the vision tower be, and has time only for an easier task.
FULL = {
    "widgets": [("text", 130, 64)] * 3 + [("icon", 76, 76)] * 2,
    "centres": None,
    "sft_rows": 3200,
    "test_rows": 400,
    "pictures": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    "shared": {"data.held_out": 32, "recipe.per_device_train_batch_size": 16},
    "sft": {"recipe.max_steps": 400, "recipe.learning_rate": 5e-4, "trainer.dataloader_num_workers": 3},
    "grpo": {"recipe.max_steps": 40, "recipe.learning_rate": 5e-5, "recipe.gradient_accumulation_steps": 4},
}
SMALL = {
    "widgets": [("text", 220, 140), ("icon", 180, 180)],
    "centres": (128, 384),
    "sft_rows": 900,
    "test_rows": 100,
    "pictures": {"do_image_splitting": False, "image_seq_len": 16}
    | {name: {"longest_edge": 256} for name in ("size", "max_image_size")},
    "shared": {"data.held_out": 4, "model.lora.target_modules": r".*(text_model|connector).*proj"},
    "sft": {"recipe.max_steps": 200, "recipe.learning_rate": 7e-4, "recipe.per_device_train_batch_size": 4},
    "grpo": {
        "recipe.max_steps": 10,
        "recipe.learning_rate": 1e-5,
        "recipe.per_device_train_batch_size": 16,
        "recipe.num_generations": 4,
    },
}


def screen(pick: random.Random, size: dict) -> tuple[Image.Image, dict]:
    """Buttons and icons, each anywhere or at one of a few centres."""
    paper, button, ink = THEMES[platform := pick.choice(list(THEMES))]
    picture, widgets = Image.new("RGB", (SIDE, SIDE), paper), []
    pen = ImageDraw.Draw(picture)
    names = {"text": pick.sample(WORDS, 3), "icon": pick.sample(list(COLOURS), 2)}
    for kind, width, height in size["widgets"]:
        name = names[kind].pop()
        for _ in range(100):
            x, y = (
                pick.choice(size["centres"]) - side // 2 if size["centres"] else pick.randrange(SIDE - side)
                for side in (width, height)
            )
            boxes = (widget["bbox"] for widget in widgets)
            if not any(-width < x - left < w and -height < y - top < h for left, top, w, h in boxes):
                break
        else:
            return screen(pick, size)
        if name in WORDS:
            pen.rounded_rectangle([x, y, x + width, y + height], 10, button)
            pen.text((x + width / 2, y + height / 2), name, ink, anchor="mm", font_size=30)
        else:
            pen.ellipse([x, y, x + width, y + height], COLOURS[name])
        what = f"{name} {'button' if kind == 'text' else 'circle'}"
        widgets.append({"bbox": [x, y, width, height], "instruction": f"click the {what}", "data_type": kind})
    return picture, pick.choice(widgets) | {"data_source": platform}


def write_screens(path: Path, count: int, size: dict) -> Path:
    pick, rows = random.Random(path.stem), []
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture, row = screen(pick, size)
        picture.save(path.parent / "images" / (name := f"{path.stem}-{number}.png"))
        rows.append({"img_filename": name, **row})
    path.write_text(json.dumps(rows))
    return path


def flags(settings: dict) -> list[str]:
    return [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]


def runlore(*arguments: object) -> str:
    start = time.monotonic()
    command = [sys.executable, "-m", "runlore", *map(str, arguments)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"{time.monotonic() - start:.0f} s: runlore", *arguments, flush=True)
    return printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    asked = parser.parse_args()
    size, short = SMALL if asked.small else FULL, {"recipe.max_completion_length": 56}
    test = write_screens(asked.folder / "test.json", size["test_rows"], size)
    pictures = {"data.image_options": size["pictures"], "data.coordinates": "thousandths"}
    scoring = ["--data", test, *flags({"recipe.per_device_train_batch_size": 50})]
    model = (
        asked.model
        if Path(asked.model).is_dir()
        else snapshot_download(asked.model, ignore_patterns="onnx/*")
    )
    sheet = f"--sheet={asked.folder / 'start.png'}"
    print(json.loads(runlore("evaluate", model, *scoring, sheet, *flags(pictures | short))), flush=True)
    for kind, rows, own in (("sft", size["sft_rows"], {}), ("grpo", 400, short)):
        data, out = write_screens(asked.folder / f"{kind}.json", rows, size), asked.folder / kind
        settings = {"model.lora.r": 16, "recipe.eval_steps": size[kind]["recipe.max_steps"]}
        settings |= pictures | size["shared"] | size[kind] | own
        print(runlore("train", kind, "--model", model, "--data", data, "--output-dir", out, *flags(settings)))
        print(json.loads(runlore("evaluate", model := out, *scoring)), flush=True)


if __name__ == "__main__":
    main()
