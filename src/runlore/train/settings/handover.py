"""What a saved model brings with it into further training."""

import json
from contextlib import suppress
from pathlib import Path

from runlore.errors import RunloreError
from runlore.train.settings.kinds import Screens
from runlore.train.settings.layers import Layer, merge, read_layer
from runlore.train.settings.like import Say
from runlore.words import listing

# A model that was taught to click misses once these change.
_VIEW = ("coordinates", "max_image_side", "image_multiple")


def handed_over(asked: Layer, say: Say) -> Layer:
    model, data = asked.get("model"), asked["data"]
    if not (isinstance(model, dict) and isinstance(model.get("name"), str) and isinstance(data, dict)):
        return asked
    folder = Path(model["name"]).expanduser()
    if asked["kind"] in ("sft", "grpo") and (view := _view_of(folder, data)):
        say(
            f"{folder} was trained with {listing([f'data.{k}={v}' for k, v in view.items()])}, which is kept."
        )
        asked = merge(asked, {"data": view})
    if isinstance(lora := model.get("lora"), dict) and (own := _adapter_of(folder)):
        if lora.keys() - own.keys() or any(lora.get(name, value) != value for name, value in own.items()):
            say(f"The adapter in {folder} keeps its own settings, such as rank {own['r']}.")
        asked = merge(asked, {"model": {"lora": own}})
    return asked


def _view_of(folder: Path, asked: Layer) -> Layer:
    with suppress(RunloreError, OSError, KeyError, TypeError):
        before = read_layer(folder / "runlore.yaml")["data"]
        return {
            name: before[name]
            for name in _VIEW
            if name in before and name not in asked and before[name] != Screens.model_fields[name].default
        }
    return {}


def _adapter_of(folder: Path) -> Layer:
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / "adapter_config.json").read_bytes())
        return {name: saved[name] for name in ("r", "lora_alpha")}
    return {}
