"""The episodes that a run's settings name, parted into those to train on and those held out."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from runlore.errors import RunloreError
from runlore.train.settings.kinds import Episodes
from runlore.train.sources import data_files
from runlore.train.world_action import reach
from runlore.train.world_action.episodes import Recording, Take, check_episodes, read_episode
from runlore.train.world_action.lerobot import DataSet, data_sets
from runlore.words import listing

# In the output folder.
RECORDED = "metaworld-dataset"


@dataclass(frozen=True)
class Takes:
    """Some episodes of LeRobot data sets, each read when its turn comes."""

    places: Sequence[tuple[DataSet, int]]

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Take]:
        return (data_set[place] for data_set, place in self.places)


def named_sets(data: Episodes, folder: Path) -> list[DataSet]:
    """Those to train on, or none for .npz episodes. `folder` holds the preset's recording."""
    if data.builtin not in (None, "reach", "metaworld"):
        raise RunloreError("data.builtin: should be reach or metaworld")
    if data.builtin == "metaworld":
        return [DataSet(folder / RECORDED, data.cameras)]
    return data_sets(data, [data.dataset] if data.dataset else data.train)


def parted(data: Episodes, sets: list[DataSet]) -> tuple[Takes, Takes]:
    validation = data_sets(data, data.validation)
    if data.validation_split or len(validation) < len(data.validation):
        raise RunloreError("data.validation: must name a LeRobot data set too")
    for other in (*sets, *validation):
        if ({*other.cameras}, other.fps) != ({*sets[0].cameras}, sets[0].fps):
            first, second = (f"{listing(one.cameras, 9)} at {one.fps:g} a second" for one in (sets[0], other))
            raise RunloreError(f"{other.folder} has {second}, and {sets[0].folder} has {first}")
    places = [(one, place) for one in (*sets, *validation) for place in range(len(one))]
    training, held = _split(len(places), sum(map(len, validation)), data.held_out)
    return Takes([places[index] for index in training]), Takes([places[index] for index in held])


def npz_episodes(data: Episodes) -> tuple[Recording, list[int], list[int]]:
    """All episodes, and the places of those to train on and to hold out."""
    training, validation = (
        data_files(getattr(data, name), f"data.{name}", (".npz",)) for name in ("train", "validation")
    )
    named: list[Any] = (
        [("reach", partial(dict, episode)) for episode in reach.expert_episodes()] if data.builtin else []
    )
    named += [(str(path), partial(read_episode, path)) for path in (*training, *validation)]
    return check_episodes(named), *_split(len(named), len(validation), data.held_out)


def _split(count: int, last: int, most: int) -> tuple[list[int], list[int]]:
    """The `last` are held out, or else at most a tenth, drawn at random."""
    places = list(range(count))
    held = places[-last:] if last else random.Random(0).sample(places, min(most, count // 10))
    return sorted(set(places) - set(held)), sorted(held)
