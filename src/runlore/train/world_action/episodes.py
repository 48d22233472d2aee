"""Recorded episodes: checked, and served as windows of frames, states and actions."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runlore.errors import RunloreError
from runlore.words import first_line

Episode = dict[str, Any]
# LeRobot's keys. An .npz episode's one camera goes by the last.
STATE, ACTION, TASK, ONLY_CAMERA = "observation.state", "action", "task", "observation.image"

# Episodes past this many bytes are read again from disk each time they are used.
_MOST_BYTES_KEPT = 4 << 30


@dataclass(frozen=True)
class Take:
    """A checked episode, with a row for each frame. Action t follows frame t."""

    name: str
    states: Any
    actions: Any
    tasks: Sequence[str]
    # Decodes a camera's frames as they are needed.
    frames: Callable[[str], Iterator[Any]]


def as_take(name: str, episode: Episode) -> Take:
    steps = len(episode["actions"])
    return Take(
        name,
        episode["states"][:steps],
        episode["actions"],
        [""] * steps,
        lambda _: iter(episode["frames"][:steps]),
    )


def read_episode(path: Path) -> Episode:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not an .npz archive")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in ("frames", "states", "actions")}
    except (KeyError, ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RunloreError(f"{path}: {first_line(error)}") from None


def as_images(frames: Any, size: Sequence[int]) -> torch.Tensor:
    """From uint8 (time, height, width, 3) to the model's floats (time, 3, height, width)."""
    images = torch.from_numpy(np.array(frames)).permute(0, 3, 1, 2) / 255
    if images.shape[2:] == (size := tuple(size)):
        return images
    return torch.nn.functional.interpolate(images, size, mode="area")


def as_pixels(images: torch.Tensor) -> Any:
    return (255 * images.clamp(0, 1)).round().byte().movedim(-3, -1).cpu().numpy()


class Scales:
    """The mean and spread of states and actions, under the model configuration's names."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}

    def add(self, states: Any, actions: Any) -> None:
        for key, values in (("state", states.astype(float)), ("action", actions.astype(float))):
            sums = np.array([(values**power).sum(axis=0) for power in range(3)])
            self._sums[key] = self._sums.get(key, 0) + sums

    @property
    def widths(self) -> dict[str, int]:
        return {f"{key}s": sums.shape[1] for key, sums in self._sums.items()}

    def to_dict(self) -> dict[str, list[float]]:
        scales: dict[str, list[float]] = {}
        for key, (count, total, squares) in self._sums.items():
            spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
            scales[f"{key}_mean"] = (total / count).tolist()
            # Rounding leaves a joint that never moves a spread in proportion to its value.
            moves = spread > 1e-6 * (1 + np.abs(total / count))
            scales[f"{key}_spread"] = np.where(moves, spread, 1).tolist()
        return scales


@dataclass(frozen=True)
class Recording:
    """What one pass over the episodes found. Each loader gives one episode."""

    loaders: list[Callable[[], Episode]]
    lengths: list[int]
    scales: dict[str, list[float]]
    digest: str


def check_episodes(named: Iterable[tuple[str, Callable[[], Episode]]]) -> Recording:
    loaders, lengths, kept, digest = [], [], 0, hashlib.sha256()
    scales = Scales()
    for name, load in named:
        episode = load()
        if problem := _problem(episode, scales.widths):
            raise RunloreError(f"{name}: {problem}")
        scales.add(episode["states"], episode["actions"])
        for values in episode.values():
            digest.update(values.tobytes())
        kept += episode["frames"].nbytes
        loaders.append(partial(dict, episode) if kept <= _MOST_BYTES_KEPT else load)
        lengths.append(len(episode["actions"]))
    return Recording(list(loaders), lengths, scales.to_dict(), digest.hexdigest())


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
                (config.image_size, config.image_size),
            ),
            "states": torch.tensor(episode["states"][acted[:, 0].clip(max=last)], dtype=torch.float32),
            "actions": torch.tensor(episode["actions"][acted.clip(max=last - 1)], dtype=torch.float32),
            "valid": torch.tensor(acted < last, dtype=torch.float32),
        }
