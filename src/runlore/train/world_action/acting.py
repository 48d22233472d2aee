"""Acting in closed loop: imagine a block, carry out its actions, look again."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from runlore.train.world_action.episodes import as_images

# For an environment that sets no limit of its own.
_MOST_STEPS = 2000


class Policy:
    """Gives one action for each observation, of one episode or of several that run in step.

    Frames are uint8 (height, width, 3) and states are vectors, each with a leading axis for several episodes.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.reset()

    def reset(self) -> None:
        """Call before each new episode."""
        self._step = 0
        self._frames: list[torch.Tensor] = []
        self._states: list[torch.Tensor] = []

    def __call__(self, frame: Any, state: Any) -> Any:
        if np.ndim(frame) == 3:
            return self(np.asarray(frame)[None], np.asarray(state)[None])[0]
        config, device = self._model.config, self._model.device
        place, self._step = self._step % config.actions_per_block, self._step + 1
        if place % (config.actions_per_block // config.frames_per_block) == 0:
            self._frames.append(as_images(frame, config.image_size).to(device))
        if place == 0:
            # What was really seen takes the place of what was imagined, as far back as a window reaches.
            self._states = [*self._states, torch.tensor(np.array(state), dtype=torch.float32, device=device)][
                -config.blocks :
            ]
            self._frames = self._frames[-1 - (len(self._states) - 1) * config.frames_per_block :]
            _, actions = self._model.imagine(
                torch.stack(self._frames, dim=1), torch.stack(self._states, dim=1)
            )
            self._plan = actions.float().cpu().numpy()
        return self._plan[:, place]


def successes(
    environment: str, seeds: Sequence[int], keys: tuple[str, str], act: Callable[[Any, Any], Any] | None
) -> list[bool]:
    """Whether each episode reported `is_success`. `keys` name the frame and state. No `act` is random."""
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
