"""A world-action model learnt from recorded episodes, and tried in closed loop."""

import random
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch
from accelerate.utils import gather_object
from PIL import Image
from transformers import Trainer, TrainingArguments, default_data_collator

from runlore.errors import RunloreError
from runlore.train.arguments import training_arguments
from runlore.train.engine import FollowsRecipe
from runlore.train.job import Job, Launch
from runlore.train.language_models import pretrained
from runlore.train.settings.kinds import Episodes, WorldActionRun
from runlore.train.sources import data_files
from runlore.train.world_action import reach
from runlore.train.world_action.acting import Policy, successes
from runlore.train.world_action.episodes import Recording, Windows, check_episodes, read_episode
from runlore.train.world_action.model import WorldActionConfig, WorldActionModel
from runlore.words import first_line

PICTURE_FILE = "imagined.png"
_AVERAGED_BATCHES = 10
_IMAGINED_WINDOWS = 128
_PICTURED_WINDOWS = 8
# Far from the seeds that recordings are likely to have used.
_FIRST_TEST_SEED = 1_000_000


class WorldActionTrainer(FollowsRecipe, Trainer):
    def __init__(self, *, data: Episodes, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.data, self._batches = data, 0
        self._recent: deque[torch.Tensor] = deque(maxlen=_AVERAGED_BATCHES)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        start = self._clock()
        outputs = model(**inputs)
        if model.training:
            self._note_time("model_forward_time", start)
            self._recent.append(torch.stack([outputs["dynamics_loss"].mean(), outputs["action_loss"].mean()]))
            if self._batches % _AVERAGED_BATCHES == 0:
                for name, value in zip(
                    ("dynamics", "action"), torch.stack(list(self._recent)).mean(dim=0).tolist(), strict=True
                ):
                    self._note(f"{name}_loss_avg", value)
            self._batches += 1
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        start = self._clock()
        loss = super().training_step(*arguments, **options)
        self._note_time("training_step_time", start)
        return loss

    def _clock(self) -> float | None:
        """None on a step that is not logged, since reading the clock makes a GPU wait."""
        if (self.state.global_step + 1) % self.state.logging_steps:
            return None
        if self.args.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _note_time(self, name: str, start: float | None) -> None:
        if start is not None and (now := self._clock()) is not None:
            self._note(name, now - start)

    def _note(self, name: str, value: float) -> None:
        """A row of its own, kept off the console."""
        self.state.log_history.append(
            {name: value, "epoch": self.state.epoch, "step": self.state.global_step}
        )

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        output = super().evaluation_loop(*arguments, **options)
        _, real, imagined = self.imagined_frames(_IMAGINED_WINDOWS)
        output.metrics["eval_frame_mse"] = float(((imagined - real) ** 2).mean())
        if self.data.environment:
            seeds = _test_seeds(self.data)[self.args.process_index :: self.args.world_size]
            won = gather_object(successes(self.data.environment, seeds, _keys(self.data), Policy(self.model)))
            output.metrics["eval_success_rate"] = sum(won) / len(won)
        return output

    def imagined_frames(self, windows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """First, real and imagined frames of the opening block of some held-out windows."""
        chosen = random.Random(0).sample(range(len(self.eval_dataset)), min(windows, len(self.eval_dataset)))
        batch = self._prepare_inputs(default_data_collator([self.eval_dataset[index] for index in chosen]))
        parts = (
            batch[name][:, :1].split(self.args.per_device_eval_batch_size) for name in ("frames", "states")
        )
        imagined = torch.cat([self.model.imagine(*part)[0] for part in zip(*parts, strict=True)])
        return batch["frames"][:, :1], batch["frames"][:, 1 : 1 + imagined.shape[1]], imagined

    def save_picture(self, folder: Path) -> None:
        """A column for each window: its first frame, the real frames that follow, then the imagined."""
        frames = torch.nn.functional.pad(
            torch.cat(self.imagined_frames(_PICTURED_WINDOWS), dim=1), (0, 1, 0, 1), value=1
        )
        sheet = frames.permute(1, 3, 0, 4, 2).flatten(2, 3).flatten(0, 1)
        picture = Image.fromarray((255 * sheet).byte().cpu().numpy())
        zoom = max(1, 1024 // picture.width)
        picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST).save(
            folder / PICTURE_FILE
        )


def build(config: WorldActionRun, launch: Launch) -> Job:
    data = config.data
    recording, training, held_out = _read(data)
    model = _model(config, recording)
    windows, held = (Windows(recording, episodes, model.config) for episodes in (training, held_out))
    baselines = (
        {"random_success_rate": _random_success_rate(data, model.config)}
        if data.environment and held_out
        else {}
    )
    if not held_out:
        launch.say("There are too few episodes to hold any out, so there is no evaluation.")
    scores = ("loss", "frame_mse", *["success_rate"] * bool(data.environment)) if held_out else ()
    args = training_arguments(
        TrainingArguments, config, launch, rows=len(windows), scores=scores, prediction_loss_only=True
    )
    trainer = WorldActionTrainer(
        recipe=config.recipe,
        data=data,
        model=model,
        args=args,
        train_dataset=windows,
        eval_dataset=held or None,
    )
    if not held_out:
        return Job(trainer, "loss", False, recording.digest)
    with torch.random.fork_rng(devices=[]):
        first, real, _ = trainer.imagined_frames(_IMAGINED_WINDOWS)
    baselines["repeated_frame_mse"] = float(((first - real) ** 2).mean())
    metric = "success_rate" if data.environment else "loss"
    return Job(
        trainer,
        metric,
        bool(data.environment),
        recording.digest,
        baselines,
        also=("frame_mse",),
        save_more=trainer.save_picture,
    )


def _read(data: Episodes) -> tuple[Recording, list[int], list[int]]:
    """All episodes, and the places of those to train on and to hold out."""
    if data.dataset or data.builtin not in (None, "reach"):
        raise RunloreError("data: episodes are read from .npz files; download a Hub dataset's first")
    training, validation = (
        data_files(getattr(data, name), f"data.{name}", (".npz",)) for name in ("train", "validation")
    )
    named: list[Any] = (
        [("reach", partial(dict, episode)) for episode in reach.expert_episodes()] if data.builtin else []
    )
    named += [(str(path), partial(read_episode, path)) for path in (*training, *validation)]
    places = list(range(len(named)))
    held = (
        places[-len(validation) :]
        if validation
        else random.Random(0).sample(places, min(data.held_out, len(places) // 10))
    )
    return check_episodes(named), sorted(set(places) - set(held)), sorted(held)


def _model(config: WorldActionRun, recording: Recording) -> Any:
    if not config.model.name:
        return WorldActionModel(
            WorldActionConfig(**config.model.model_dump(exclude={"name"}), **recording.scales)
        )
    if pretrained(WorldActionConfig, config.model.name, "model.name").state_mean is None:
        raise RunloreError(f"model.name: {config.model.name} is not a world-action model")
    model = pretrained(WorldActionModel, config.model.name, "model.name")
    if any(len(values) != len(getattr(model.config, name)) for name, values in recording.scales.items()):
        raise RunloreError("model.name: its states or actions have another size than the episodes'")
    return model


def _test_seeds(data: Episodes) -> range:
    return range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + data.test_episodes)


def _keys(data: Episodes) -> tuple[str, str]:
    return data.frame_key, data.state_key


def _random_success_rate(data: Episodes, config: Any) -> float:
    """Also shows, before training, that the environment fits the episodes."""
    assert data.environment is not None
    try:
        with gymnasium.make(data.environment) as world:
            seen, actions = world.reset(seed=0)[0], world.action_space.shape
    except (gymnasium.error.Error, ImportError) as error:
        raise RunloreError(f"data.environment: {first_line(error)}") from None
    if not isinstance(seen, dict) or not seen.keys() >= set(_keys(data)):
        raise RunloreError(
            f"data.environment: its observation must be a dict with {data.frame_key!r} and {data.state_key!r}"
        )
    if (seen[data.state_key].shape, actions) != ((len(config.state_mean),), (len(config.action_mean),)):
        raise RunloreError("data.environment: its states or actions have another size than the episodes'")
    won = successes(data.environment, _test_seeds(data), _keys(data), None)
    return sum(won) / len(won)
