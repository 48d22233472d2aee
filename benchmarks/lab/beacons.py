"""A point must go to the beacon that the instruction names. Each of two cameras shows one beacon."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from runlore.train.world_action.recorder import record

ENVIRONMENT = "lab.beacons:Beacons-v0"
TASKS = ("Move to the red beacon.", "Move to the blue beacon.")
CAMERAS = ("observation.images.front", "observation.images.wrist")
FIELD, SPEED, REACHED, STEPS = 512, 40, 40, 14


class Beacons(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-SPEED, SPEED, (2,))
    observation_space = gymnasium.spaces.Dict()

    def __init__(self, *, is_swapped: bool = False) -> None:
        """If swapped, it asks for the other beacon, and success is still at the first."""
        self._is_swapped = is_swapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        points = np.zeros((3, 2))
        while min(np.linalg.norm(points - np.roll(points, 1, 0), axis=1)) < 3 * REACHED:
            points = self.np_random.uniform(50, FIELD - 50, (3, 2))
        self.point, self.beacons, self.wanted = points[0], points[1:], int(self.np_random.integers(2))
        return self._seen(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.point = np.clip(self.point + np.clip(action, -SPEED, SPEED), 0, FIELD)
        self.at = np.linalg.norm(self.beacons - self.point, axis=1) < REACHED
        return self._seen(), 0.0, False, False, {"is_success": bool(self.at[self.wanted])}

    def _seen(self) -> dict[str, Any]:
        seen = {"observation.state": self.point.astype("f"), "task": TASKS[self.wanted ^ self._is_swapped]}
        for camera, beacon, colour in zip(CAMERAS, self.beacons, ((240, 40, 40), (40, 90, 240)), strict=True):
            frame = seen[camera] = np.full((32, 32, 3), 30, np.uint8)
            grid = np.stack(np.meshgrid(*[(np.arange(32) + 0.5) * FIELD / 32] * 2), axis=-1)
            for place, paint, radius in ((beacon, colour, 36), (self.point, (240, 240, 240), 26)):
                frame[np.linalg.norm(grid - place, axis=-1) < radius] = paint
        return seen


def expert_episodes(count: int) -> Iterator[list[dict[str, Any]]]:
    world = Beacons()
    for seed in range(count):
        seen, steps = world.reset(seed=seed)[0], []
        for _ in range(STEPS):
            action = np.clip(world.beacons[world.wanted] - world.point, -SPEED, SPEED)
            steps.append({**seen, "action": action})
            seen = world.step(action + world.np_random.normal(0, 6, 2))[0]
        yield steps


def recorded(folder: Path, count: int) -> Path:
    record(folder, expert_episodes(count), 10, "point")
    return folder


gymnasium.register("Beacons-v0", Beacons, max_episode_steps=STEPS, disable_env_checker=True)
