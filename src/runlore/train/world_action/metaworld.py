"""Four tasks of Meta-World as one environment with LeRobot's keys, and its scripted experts."""

import atexit
import ctypes.util
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import gymnasium
import numpy as np

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.train.world_action.episodes import ACTION, STATE, TASK

ENVIRONMENT = "runlore/MetaWorld-v0"
# The last two share one scene, so that only the instruction tells them apart.
TASKS = {
    "button-press-v3": "Press the button.",
    "drawer-open-v3": "Open the drawer.",
    "faucet-open-v3": "Turn the tap to the right.",
    "faucet-close-v3": "Turn the tap to the left.",
}
CAMERAS = {"observation.images.top": "topview", "observation.images.wrist": "behindGripper"}
# Each action is held for two steps of the simulator's 80 a second, which halves the frames to render.
_HELD, FPS = 2, 40
_SIZE, _MOST_STEPS, _STEPS_AFTER_SUCCESS = 64, 80, 3
# The expert's hand is pushed about, so that the recordings show how to get back on course.
_NUDGE = 0.25


@cache
def _scene(task: str) -> tuple[Any, Any]:
    """A simulator and its renderer. Each takes a second to make."""
    require("Meta-World", "metaworld", "metaworld", "av")
    if sys.platform == "linux" and os.environ.setdefault("MUJOCO_GL", "osmesa") == "osmesa":
        if not ctypes.util.find_library("OSMesa"):
            raise RunloreError(
                "Meta-World renders with the system library OSMesa, which is missing. On Debian or Ubuntu, "
                "run: apt-get install libosmesa6. With a GPU, set MUJOCO_GL=egl instead"
            )
        # Pictures this small gain nothing from threads.
        os.environ.setdefault("LP_NUM_THREADS", "0")
    import mujoco
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

    world = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-goal-observable"](seed=0)
    # So that each seed places the object anew.
    world._freeze_rand_vec, world.seeded_rand_vec = False, True
    world.model.vis.quality.offsamples = world.model.vis.quality.shadowsize = 0
    # Sites mark the goal.
    world.model.site_group[:] = 5
    renderer = mujoco.Renderer(world.model, _SIZE, _SIZE)
    # Left to the interpreter's end, it prints tracebacks.
    atexit.register(renderer.close)
    for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
        renderer.scene.flags[flag] = False
    return world, renderer


class _Observation(Mapping[str, Any]):
    """Renders a camera only when it is read, and so holds only until the next step."""

    def __init__(self, task: str, everything: Any) -> None:
        # The hand and the gripper. The rest gives the object and the goal away.
        self._task, self._known = task, {STATE: everything[:4].astype(np.float32), TASK: TASKS[task]}

    def __getitem__(self, key: str) -> Any:
        if key not in self._known:
            world, renderer = _scene(self._task)
            renderer.update_scene(world.data, CAMERAS[key])
            self._known[key] = renderer.render()
        return self._known[key]

    def __iter__(self) -> Iterator[str]:
        return iter((*CAMERAS, STATE, TASK))

    def __len__(self) -> int:
        return len(CAMERAS) + 2


class MetaWorld(gymnasium.Env):
    """The seed picks the task, in turn, and the object's place. Episodes must run one after another."""

    def __init__(self) -> None:
        box = gymnasium.spaces.Box
        self.action_space = box(-1, 1, (4,))
        cameras = {name: box(0, 255, (_SIZE, _SIZE, 3), np.uint8) for name in CAMERAS}
        others = {STATE: box(-np.inf, np.inf, (4,)), TASK: gymnasium.spaces.Text(40)}
        self.observation_space = gymnasium.spaces.Dict(cameras | others)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._task = list(TASKS)[seed % len(TASKS)]
        self._world = _scene(self._task)[0]
        self._world.seed(seed)
        self._everything = self._world.reset()[0]
        return _Observation(self._task, self._everything), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        won = False
        for _ in range(_HELD):
            self._everything, _, _, _, info = self._world.step(action)
            won |= bool(info["success"])
        return _Observation(self._task, self._everything), float(won), won, False, {"is_success": won}

    def expert_action(self) -> Any:
        from metaworld.policies import ENV_POLICY_MAP

        # It warns of each action that needs clipping, and changes the array that it is given.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return ENV_POLICY_MAP[self._task]().get_action(self._everything.copy()).clip(-1, 1)


def expert_episodes(count: int) -> Iterator[list[dict[str, Any]]]:
    """Of so many tries, those that succeed."""
    world = MetaWorld()
    for seed in range(count):
        seen, steps, won = world.reset(seed=seed)[0], list[dict[str, Any]](), 0
        while len(steps) < _MOST_STEPS and won <= _STEPS_AFTER_SUCCESS:
            steps.append({**seen, ACTION: (action := world.expert_action())})
            seen, _, is_done, _, _ = world.step((action + world.np_random.normal(0, _NUDGE, 4)).clip(-1, 1))
            won += bool(won or is_done)
        if won:
            yield steps


gymnasium.register(ENVIRONMENT, MetaWorld, max_episode_steps=_MOST_STEPS, disable_env_checker=True)
