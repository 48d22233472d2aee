"""Success in closed loop, in a Gymnasium environment that reports `is_success`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from runlore.errors import RunloreError
from runlore.train.world_action import metaworld, reach  # noqa: F401  They register their environments.
from runlore.train.world_action.acting import Policy
from runlore.train.world_action.episodes import TASK
from runlore.words import first_line

# Far from the seeds that recordings are likely to have used.
_FIRST_TEST_SEED = 1_000_000
# For an environment that sets no limit of its own.
_MOST_STEPS = 2000


class Trial(NamedTuple):
    task: str
    won: bool
    steps: int
    # Spent in choosing actions, and in rendering what was read for that.
    seconds: float


def unseen_seeds(count: int) -> range:
    return range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + count)


@contextmanager
def opened(environment: str) -> Iterator[Any]:
    try:
        world = gymnasium.make(environment)
    except (gymnasium.error.Error, ImportError) as error:
        raise RunloreError(f"data.environment: {first_line(error)}") from None
    with world:
        yield world


def trials(
    environment: str, seeds: Sequence[int], policy: Policy, see: Callable[[Any], Any] = lambda seen: seen
) -> Iterator[Trial]:
    """One after another. `see` may change each observation first."""
    with opened(environment) as world:
        space, size = world.action_space, len(policy.model.config.action_mean)
        if space.shape != (size,):
            raise RunloreError(
                f"data.environment: its actions are of shape {space.shape}, not {size} numbers"
            )
        for seed in seeds:
            policy.reset()
            seen, won, steps, seconds = world.reset(seed=seed)[0], False, 0, 0.0
            task = seen.get(TASK, "") if isinstance(seen, Mapping) else ""
            for steps in range(1, _MOST_STEPS + 1):  # noqa: B007
                start, action = time.perf_counter(), policy.act(see(seen))
                seconds += time.perf_counter() - start
                seen, _, ended, cut, info = world.step(np.clip(action, space.low, space.high))
                won |= bool(info.get("is_success"))
                if won or ended or cut:
                    break
            yield Trial(task, won, steps, seconds)


def successes(
    environment: str, seeds: Sequence[int], keys: tuple[str, str], act: Callable[[Any, Any], Any] | None
) -> list[bool]:
    """All at once, for a model of .npz episodes. `keys` name the frame and state. No `act` is random."""
    worlds = [gymnasium.make(environment) for _ in seeds]
    try:
        seen = [world.reset(seed=seed)[0] for world, seed in zip(worlds, seeds, strict=True)]
        for world, seed in zip(worlds, seeds, strict=True):
            world.action_space.seed(seed)
        won, running = [False] * len(worlds), set(range(len(worlds)))
        for _ in range(_MOST_STEPS):
            if not running:
                break
            actions = act(*(np.array([one[key] for one in seen]) for key in keys)) if act else None
            for index in sorted(running):
                space = worlds[index].action_space
                action = space.sample() if actions is None else np.clip(actions[index], space.low, space.high)
                seen[index], _, ended, cut, info = worlds[index].step(action)
                won[index] |= bool(info.get("is_success"))
                running -= {index} if ended or cut else set()
        return won
    finally:
        for world in worlds:
            world.close()
