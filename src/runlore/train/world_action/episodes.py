"""Recorded episodes: checked, and served as windows of frames, states and actions."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runlore.errors import RunloreError
from runlore.words import first_line

Episode = dict[str, Any]

# Episodes past this many bytes are read again from disk each time they are used.
_MOST_BYTES_KEPT = 4 << 30


def read_episode(path: Path) -> Episode:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an .npz archive")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in ("frames", "states", "actions")}
    except (KeyError, ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RunloreError(f"{path}: {first_line(error)}") from None


def as_images(frames: Any, size: int) -> torch.Tensor:
    """From uint8 (time, height, width, 3) to the model's floats (time, 3, size, size)."""
    images = torch.from_numpy(np.array(frames)).permute(0, 3, 1, 2) / 255
    return (
        images
        if images.shape[2:] == (size, size)
        else torch.nn.functional.interpolate(images, size, mode="area")
    )


@dataclass(frozen=True)
class Recording:
    """What one pass over the episodes found. Each loader gives one episode."""

    loaders: list[Callable[[], Episode]]
    lengths: list[int]
    # Mean and spread of states and actions, under the model configuration's names.
    scales: dict[str, list[float]]
    digest: str


def check_episodes(named: Iterable[tuple[str, Callable[[], Episode]]]) -> Recording:
    loaders, lengths, kept, digest = [], [], 0, hashlib.sha256()
    sums: dict[str, Any] = {}
    for name, load in named:
        episode = load()
        if problem := _problem(episode, {key: total.shape[1] for key, total in sums.items()}):
            raise RunloreError(f"{name}: {problem}")
        for key in ("states", "actions"):
            values = episode[key].astype(float)
            sums[key] = sums.get(key, 0) + np.array([(values**power).sum(axis=0) for power in range(3)])
        for values in episode.values():
            digest.update(values.tobytes())
        kept += episode["frames"].nbytes
        loaders.append(partial(dict, episode) if kept <= _MOST_BYTES_KEPT else load)
        lengths.append(len(episode["actions"]))
    scales: dict[str, list[float]] = {}
    for key, (count, total, squares) in sums.items():
        spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        scales |= {
            f"{key[:-1]}_mean": (total / count).tolist(),
            f"{key[:-1]}_spread": np.where(spread > 1e-6, spread, 1).tolist(),
        }
    return Recording(list(loaders), lengths, scales, digest.hexdigest())


def _problem(episode: Episode, widths: dict[str, int]) -> str | None:
    frames = episode["frames"]
    if (
        frames.dtype != np.uint8
        or frames.ndim != 4
        or frames.shape[3] != 3
        or not frames.size
        or len(frames) < 2
    ):
        return (
            f"frames must be uint8 of shape (steps + 1, height, width, 3), not {frames.dtype} {frames.shape}"
        )
    for key, rows in (("states", len(frames)), ("actions", len(frames) - 1)):
        values = episode[key]
        if (
            values.ndim != 2
            or len(values) != rows
            or not values.size
            or values.shape[1] != widths.get(key, values.shape[1])
        ):
            return f"{key} must have shape ({rows}, {widths.get(key, 'size')}), not {values.shape}"
        if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
            return f"{key} must be finite numbers"
    return None


class Windows(torch.utils.data.Dataset):
    """A window from every step of the chosen episodes. Past an episode's end, its last frame is repeated."""

    def __init__(self, recording: Recording, episodes: list[int], config: Any) -> None:
        self._loaders, self._config = [recording.loaders[index] for index in episodes], config
        self._starts = np.cumsum([0, *(recording.lengths[index] for index in episodes)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        which, config = int(self._starts.searchsorted(index, side="right")) - 1, self._config
        episode = self._loaders[which]()
        last, chunk = len(episode["actions"]), config.actions_per_block
        steps = index - self._starts[which] + np.arange(config.blocks * chunk + 1)
        acted = steps[:-1].reshape(config.blocks, chunk)
        return {
            "frames": as_images(
                episode["frames"][steps[:: chunk // config.frames_per_block].clip(max=last)],
                config.image_size,
            ),
            "states": torch.tensor(episode["states"][acted[:, 0].clip(max=last)], dtype=torch.float32),
            "actions": torch.tensor(episode["actions"][acted.clip(max=last - 1)], dtype=torch.float32),
            "valid": torch.tensor(acted < last, dtype=torch.float32),
        }
