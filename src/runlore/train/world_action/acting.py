"""Acting in closed loop: imagine a block, carry out its actions, look again."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runlore.errors import RunloreError
from runlore.train.language_models import pretrained
from runlore.train.world_action.episodes import ONLY_CAMERA, STATE, TASK, as_images, as_pixels
from runlore.train.world_action.model import WorldActionConfig, WorldActionModel
from runlore.words import listing, shorten

# What openpi's clients and LeRobot's simulators call them.
_OTHER_NAMES = {TASK: "prompt", STATE: "agent_pos", ONLY_CAMERA: "pixels"}


def load_model(name: str, field: str) -> Any:
    values = pretrained(_Settings, name, field)
    if values.get("model_type") != WorldActionConfig.model_type:
        raise RunloreError(f"{field}: {name} is not a world-action model")
    return pretrained(WorldActionModel, name, field, use_safetensors=True, use_kernels=False)


class _Settings:
    @staticmethod
    def from_pretrained(name: str, **_: Any) -> Any:
        return WorldActionConfig.get_config_dict(name)[0]


class Policy:
    """Gives one action for each observation. Call `reset` before each new episode.

    An observation has LeRobot's keys: each camera (uint8, height x width x 3), `observation.state`, `task`.
    """

    def __init__(self, model: Any, *, refuses_strange_tasks: bool = True) -> None:
        self.model, self._refuses_strange_tasks = model, refuses_strange_tasks
        self.reset()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], device: str | None = None) -> "Policy":
        """On a GPU if there is one, unless `device` says otherwise."""
        model = load_model(os.fspath(name), "the policy")
        return cls(model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu"))

    def reset(self) -> None:
        self._step = 0
        # As tokens, so that each frame is encoded once.
        self._frames: list[torch.Tensor] = []
        self._states: list[torch.Tensor] = []
        self._imagined: torch.Tensor | None = None

    def act(self, observation: Mapping[str, Any]) -> Any:
        """One action, in the data set's units. The cameras are read only when a frame is due."""
        state, task = self._checked(observation)
        images = self._images(observation) if self._is_frame_due else None
        return self._advance(images, state[None], task)[0]

    def plan(self, observation: Mapping[str, Any]) -> Any:
        """A whole chunk of actions, for a caller that looks again only once it has carried them out."""
        (state, task), images = self._checked(observation), self._images(observation)
        if self._imagined is not None:
            # The frames between two looks are the ones that it imagined.
            self._frames += self._imagined.unbind(1)[:-1]
        self._step = 0
        self._advance(images, state[None], task)
        return self._plan[0]

    def imagined(self) -> dict[str, Any]:
        """For each camera, the frames that go with the last chunk, as uint8 (time, height, width, 3)."""
        if self._imagined is None:
            raise RunloreError("the policy has not acted yet")
        cameras = map(as_pixels, self.model.decode(self._imagined[0]))
        return dict(zip(self.model.config.views, cameras, strict=True))

    def __call__(self, frame: Any, state: Any) -> Any:
        """For a model of .npz episodes. With a leading axis, it acts in several episodes that run in step."""
        if np.ndim(frame) == 3:
            return self(np.asarray(frame)[None], np.asarray(state)[None])[0]
        if self.model.config.cameras:
            raise RunloreError("this model takes an instruction, so call act(observation)")
        return self._advance([as_images(frame, self.model.config.views[ONLY_CAMERA])], state, None)

    @property
    def _is_frame_due(self) -> bool:
        return not self._step % (self.model.config.actions_per_block // self.model.config.frames_per_block)

    def _advance(self, images: list[torch.Tensor] | None, states: Any, task: str | None) -> Any:
        model, config = self.model, self.model.config
        if images and self._is_frame_due:
            self._frames.append(model.encode(images))
        place, self._step = self._step % config.actions_per_block, self._step + 1
        if place == 0:
            # What was really seen takes the place of what was imagined, as far back as a window reaches.
            self._states.append(torch.tensor(np.array(states), dtype=torch.float32, device=model.device))
            self._states = self._states[-config.blocks :]
            self._frames = self._frames[-1 - (len(self._states) - 1) * config.frames_per_block :]
            instruction = None if task is None else model.instructions.prepare(task)[None].to(model.device)
            context = (torch.stack(parts, dim=1) for parts in (self._frames, self._states))
            self._imagined, actions = model.sample(*context, instruction)
            self._plan = actions.float().cpu().numpy()
        return self._plan[:, place]

    def _checked(self, observation: Any) -> tuple[Any, str | None]:
        if not isinstance(observation, Mapping):
            raise RunloreError(f"an observation is a dict, not a {type(observation).__name__}")
        config, state, task = self.model.config, np.zeros(0), None
        for camera in config.views:
            _key(observation, camera)
        if size := len(config.state_mean):
            state = _array(observation, STATE)
            if state.shape != (size,) or state.dtype.kind not in "fiu":
                raise RunloreError(
                    f"{STATE} must be {size} numbers, not {state.dtype} of shape {state.shape}"
                )
            if not np.isfinite(state).all():
                raise RunloreError(f"{STATE} must be finite")
        if config.cameras:
            if not isinstance(task := observation[_key(observation, TASK)], str):
                raise RunloreError(f"{TASK} must be text, not {shorten(repr(task), 40)}")
            if self._refuses_strange_tasks:
                self.model.instructions.check(task)
        return state, task

    def _images(self, observation: Mapping[str, Any]) -> list[torch.Tensor]:
        images = []
        for camera, size in self.model.config.views.items():
            frame = _array(observation, camera)
            if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
                raise RunloreError(
                    f"{camera} must be uint8 of shape (height, width, 3), not {frame.dtype} {frame.shape}"
                )
            images.append(as_images(frame[None], size))
        return images


def _key(observation: Mapping[str, Any], name: str) -> str:
    keys = list(observation)
    for spelling in (name, name.replace(".", "/"), _OTHER_NAMES.get(name, name)):
        if spelling in keys:
            return spelling
    has = listing([shorten(str(key), 40) for key in keys], 9) or "nothing"
    raise RunloreError(f"the observation lacks {name}. It has {has}")


def _array(observation: Mapping[str, Any], name: str) -> Any:
    try:
        return np.asarray(observation[_key(observation, name)])
    except (ValueError, TypeError):
        raise RunloreError(f"{name} must be an array") from None
