"""The Trainers of a world-action model: what they log, and how they score it."""

import random
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from PIL import Image
from transformers import Trainer, default_data_collator

from runlore.train.engine import FollowsRecipe
from runlore.train.settings.kinds import Episodes
from runlore.train.world_action.acting import Policy
from runlore.train.world_action.simulation import successes, trials, unseen_seeds

PICTURE_FILE = "imagined.png"
IMAGINED_WINDOWS = 128
_AVERAGED_BATCHES = 10
_PICTURED_WINDOWS = 8


class _Timed(FollowsRecipe, Trainer):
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
                    if name == "action" or self.model.config.video_loss_weight:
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

    def _some_held_out(self, windows: int) -> dict[str, torch.Tensor]:
        chosen = random.Random(0).sample(range(len(self.eval_dataset)), min(windows, len(self.eval_dataset)))
        return dict(self._prepare_inputs(default_data_collator([self.eval_dataset[i] for i in chosen])))

    @property
    def _own_seeds(self) -> range:
        return unseen_seeds(self.data.test_episodes)[self.args.process_index :: self.args.world_size]


class LatentTrainer(_Timed):
    """Of LeRobot data."""

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        output = super().evaluation_loop(*arguments, **options)
        batch = self._some_held_out(IMAGINED_WINDOWS)
        inputs = (batch["frames"][:, :1], batch["states"][:, :1], batch["instruction"])
        parts = zip(*(one.split(self.args.per_device_eval_batch_size) for one in inputs), strict=True)
        actions, valid = torch.cat([self.model.sample(*part)[1] for part in parts]), batch["valid"][:, 0]
        errors = (actions - batch["actions"][:, 0]) / actions.new_tensor(self.model.config.action_spread)
        output.metrics["eval_action_mse"] = float((errors.square().mean(dim=2) * valid).sum() / valid.sum())
        # A simulator is slow, so it runs only at either end, unless it is to choose the checkpoint.
        is_due = self.state.global_step in (0, self.state.max_steps) or self.control.should_training_stop
        if self.data.environment and (is_due or "success" in (self.args.metric_for_best_model or "")):
            own = trials(self.data.environment, self._own_seeds, Policy(self.model))
            won = gather_object([trial.won for trial in own])
            output.metrics["eval_success_rate"] = sum(won) / len(won)
        return output


class PixelTrainer(_Timed):
    """Of .npz episodes."""

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        output = super().evaluation_loop(*arguments, **options)
        _, real, imagined = self.imagined_frames(IMAGINED_WINDOWS)
        output.metrics["eval_frame_mse"] = float(((imagined - real) ** 2).mean())
        if self.data.environment:
            keys = self.data.frame_key, self.data.state_key
            won = gather_object(successes(self.data.environment, self._own_seeds, keys, Policy(self.model)))
            output.metrics["eval_success_rate"] = sum(won) / len(won)
        return output

    def imagined_frames(self, windows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """First, real and imagined frames of the opening block of some held-out windows."""
        batch = self._some_held_out(windows)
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
