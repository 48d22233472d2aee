"""The tiny preset's task: steer a green dot onto a red one, whose place is shown only in the picture."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

ENVIRONMENT = "runlore/Reach-v0"
_SIZE = 16
_DOT_RADIUS = 0.09
_SPEED = 0.07
_REACHED = 0.09
_STEPS = 24


class Reach(gymnasium.Env):
    def __init__(self) -> None:
        box = gymnasium.spaces.Box
        self.action_space = box(-1, 1, (2,))
        self.observation_space = gymnasium.spaces.Dict(
            pixels=box(0, 255, (_SIZE, _SIZE, 3), np.uint8), agent_pos=box(0, 1, (2,))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.agent = self.goal = self.np_random.uniform(0.1, 0.9, 2)
        while np.linalg.norm(self.goal - self.agent) < 0.4:
            self.goal = self.np_random.uniform(0.1, 0.9, 2)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.agent = np.clip(self.agent + _SPEED * np.clip(action, -1, 1), 0, 1)
        reached = bool(np.linalg.norm(self.goal - self.agent) < _REACHED)
        return self.observe(), float(reached), reached, False, {"is_success": reached}

    def observe(self) -> dict[str, Any]:
        grid = np.stack(np.meshgrid(*[(np.arange(_SIZE) + 0.5) / _SIZE] * 2), axis=-1)
        red, green = (
            np.exp(-((grid - dot) ** 2).sum(-1) / (2 * _DOT_RADIUS**2)) for dot in (self.goal, self.agent)
        )
        pixels = (255 * np.stack([red, green, 0 * red], axis=-1)).astype(np.uint8)
        return {"pixels": pixels, "agent_pos": self.agent.astype(np.float32)}


def expert_episodes(count: int = 3000) -> Iterator[dict[str, Any]]:
    """A scripted expert heads straight for the goal, and stays there a moment."""
    world = Reach()
    for seed in range(count):
        seen, actions = [world.reset(seed=seed)[0]], []
        for _ in range(int(np.linalg.norm(world.goal - world.agent) / _SPEED) + 3):
            way = (world.goal - world.agent) / _SPEED
            actions.append(way / max(1.0, float(np.linalg.norm(way))))
            seen.append(world.step(actions[-1])[0])
        frames, states = (np.array([step[name] for step in seen]) for name in ("pixels", "agent_pos"))
        yield {"frames": frames, "states": states, "actions": np.array(actions)}


gymnasium.register(ENVIRONMENT, Reach, max_episode_steps=_STEPS)
