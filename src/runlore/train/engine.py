"""What every kind changes in its Trainer: the schedule, and evaluation with a random state of its own."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers

from runlore.errors import RunloreError
from runlore.schedules import DEEPSPEED_KINDS, from_arguments
from runlore.train.settings.schema import Recipe
from runlore.words import first_line

_Base: Any = transformers.Trainer if TYPE_CHECKING else object


class FollowsRecipe(_Base):
    """Goes before a Trainer class among the bases."""

    def __init__(self, *, recipe: Recipe, **arguments: Any) -> None:
        self.recipe, self.args = recipe, arguments["args"]
        self._check_schedule()
        super().__init__(**arguments)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        length = self.recipe.schedule_steps or num_training_steps
        if self.lr_scheduler is None and self.recipe.lr_scheduler_type in DEEPSPEED_KINDS:
            self.lr_scheduler: Any = self._scheduler(optimizer or self.optimizer, length)
        return super().create_scheduler(length, optimizer)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        # So that an extra evaluation at a stop does not change what follows a resume.
        with torch.random.fork_rng(devices=[self.args.device] if self.args.device.type == "cuda" else []):
            # Every evaluation draws the same noise, so that two of them differ only by the model.
            seed = self.args.seed + self.args.process_index
            torch.default_generator.manual_seed(seed)
            if self.args.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            return super().evaluate(*arguments, **options)

    def _scheduler(self, optimizer: Any, length: int) -> Any:
        name, options = self.recipe.lr_scheduler_type, dict(self.recipe.lr_scheduler_kwargs)
        warmup = self.args.get_warmup_steps(length)
        if name not in DEEPSPEED_KINDS:
            return transformers.get_scheduler(name, optimizer, warmup, length, options)
        schedule = from_arguments(name, self.recipe.learning_rate, warmup, length, options)
        if schedule is None:
            raise ValueError(f"{options} are not options of {name}")
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: float(schedule.rates(np.array([done]))[0]) / schedule.peak
        )

    def _check_schedule(self) -> None:
        """The Trainer would meet a bad option only once training begins, or only when the warmup ends."""
        length = self.recipe.schedule_steps or self.recipe.max_steps or 10**9
        try:
            scheduler = self._scheduler(
                torch.optim.SGD([torch.zeros(1)], lr=self.recipe.learning_rate), length
            )
            for factor in getattr(scheduler, "lr_lambdas", ()):
                float(factor(length - 1))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise RunloreError(f"recipe.lr_scheduler_kwargs: {first_line(error)}") from None
