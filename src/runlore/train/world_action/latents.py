"""Episodes encoded once and kept on disk, so that memory does not grow with the data set."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from runlore.train.world_action.episodes import Take, as_images

_FRAMES_AT_ONCE = 16


def images_of(take: Take, config: Any, every: int = 1) -> Iterator[list[torch.Tensor]]:
    """A few frames at a time, for each camera."""
    moments = islice(zip(*map(take.frames, config.views), strict=True), 0, None, every)
    while batch := list(islice(moments, _FRAMES_AT_ONCE)):
        cameras = zip(zip(*batch, strict=True), config.views.values(), strict=True)
        yield [as_images(frames, size) for frames, size in cameras]


class LatentWindows(torch.utils.data.Dataset):
    """A window from every step of the episodes. Past an episode's end, its last row is repeated."""

    def __init__(self, takes: Iterable[Take], model: Any) -> None:
        self._config = config = model.config
        self._prepare = model.instructions.prepare
        self._row = np.dtype(
            [
                ("frame", np.float16, (config.places, config.latent_size)),
                ("state", np.float32, (len(config.state_mean),)),
                ("action", np.float32, (len(config.action_mean),)),
                ("task", np.int32),
            ]
        )
        self._file = tempfile.NamedTemporaryFile(prefix="runlore-latents-")  # noqa: SIM115
        tasks, lengths, digest = dict[str, int](), [0], hashlib.sha256()
        for take in takes:
            rows = np.zeros(len(take.actions), self._row)
            rows["state"], rows["action"] = take.states, take.actions
            rows["task"] = [tasks.setdefault(text, len(tasks)) for text in take.tasks]
            digest.update(rows.tobytes())
            rows["frame"] = torch.cat(
                [model.encode(images).cpu() for images in images_of(take, config)]
            ).numpy()
            self._file.write(rows.tobytes())
            lengths.append(len(rows))
        self._file.flush()
        self._tasks, self._starts = list(tasks), np.cumsum(lengths)
        # Not of the latents, whose last digits depend on the machine.
        self.digest = hashlib.sha256(digest.digest() + repr(self._tasks).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        config, end = self._config, self._starts[self._starts.searchsorted(index, side="right")]
        chunk = config.actions_per_block
        steps = np.arange(config.blocks * chunk + 1)
        count = min(len(steps), end - index)
        # Read and not mapped, since mapped pages would count as memory.
        rows = np.fromfile(self._file.name, self._row, count, offset=int(index) * self._row.itemsize)
        rows, acted = rows[steps.clip(max=count - 1)], steps[:-1].reshape(config.blocks, chunk)
        return {
            "frames": torch.from_numpy(rows["frame"][:: chunk // config.frames_per_block].astype(np.float32)),
            "states": torch.from_numpy(rows["state"][acted[:, 0]]),
            "actions": torch.from_numpy(rows["action"][acted]),
            "valid": torch.tensor(acted < count, dtype=torch.float32),
            "instruction": self._prepare(self._tasks[rows["task"][0]]),
        }
