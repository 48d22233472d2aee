"""A size and a length of training that suit a LeRobot data set and this machine."""

import math
from pathlib import Path
from typing import Any

from runlore.train.arguments import on_cpu
from runlore.train.settings.kinds import WorldActionRun
from runlore.train.world_action.sources import named_sets

_SECONDS_A_CHUNK = 0.4
# Tokens a frame over all cameras, width, layers, batch, learning rate, and most steps.
_ON_CPU = (48, 96, 3, 32, 2e-3, 6000)
_ON_GPU = (256, 384, 8, 64, 4e-4, 100_000)
_EPOCHS, _FEWEST_STEPS = 16, 300


def seen_at(shape: tuple[int, int], image_size: int, patch: int) -> list[int]:
    """A camera's height and width in whole patches. It is never enlarged to `image_size`."""
    scale = min(1, image_size / max(shape))
    return [patch * max(1, round(side * scale / patch)) for side in shape]


def suited_settings(config: WorldActionRun) -> dict[str, Any]:
    """They follow from counts and not from timings, so that a resumed run gets the same."""
    if config.data.builtin or not (sets := named_sets(config.data, Path())):
        return {}
    tokens, width, layers, batch, rate, most_steps = _ON_CPU if on_cpu(config) else _ON_GPU
    shapes, frames = sets[0].shapes.values(), sum(one.frame_count for one in sets)

    def tokens_at(size: int, patch: int) -> int:
        return sum(math.prod(seen_at(shape, size, patch)) for shape in shapes) // patch**2

    longest = max(map(max, shapes))
    patch = 8 if tokens_at(longest, 8) <= tokens else 16
    sizes = range(patch, longest + patch, patch)
    steps = min(max(_EPOCHS * frames // batch, _FEWEST_STEPS), most_steps)
    return {
        "model": {
            "image_size": max((size for size in sizes if tokens_at(size, patch) <= tokens), default=patch),
            "patch_size": patch,
            "latent_size": 2 * patch + 8,
            "hidden_size": width,
            "num_hidden_layers": layers,
            "blocks": 1,
            "actions_per_block": min(max(2 * round(_SECONDS_A_CHUNK * sets[0].fps / 2), 2), 16),
            "sampling_steps": 4,
        },
        "recipe": {
            "learning_rate": rate,
            "per_device_train_batch_size": batch,
            "max_steps": round(steps, -2),
        },
    }
