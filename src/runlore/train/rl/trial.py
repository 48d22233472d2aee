"""A few groups sampled before GRPO starts, since it learns only from rewards that differ within a group."""

import random
from typing import Any

import numpy as np
import torch

from runlore.errors import RunloreError
from runlore.train.rl.rewards import RewardFunction, paid
from runlore.train.rl.sampling import completions_of
from runlore.train.rl.ui_rewards import UI_REWARDS
from runlore.train.settings import Say
from runlore.train.settings.kinds import GrpoRecipe
from runlore.words import count, listing, number, shorten


def check_rewards_vary(trainer: Any, rewards: list[RewardFunction], recipe: GrpoRecipe, say: Say) -> None:
    """Every process samples the same groups, and so all stop or none does."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        say("The model is sharded, so no groups are sampled to see that their rewards vary.")
        return
    rows, device = trainer.train_dataset, trainer.args.device
    chosen = random.Random(recipe.seed).sample(range(len(rows)), min(recipe.trial_groups, len(rows)))
    groups, batch = [], trainer.args.per_device_train_batch_size
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        trainer.accelerator.autocast(),
    ):
        torch.manual_seed(recipe.seed)
        for index in chosen:
            group = [rows[index]] * recipe.num_generations
            said = [
                completion
                for start in range(0, len(group), batch)
                for completion in completions_of(
                    trainer.model,
                    trainer.processing_class,
                    group[start : start + batch],
                    recipe.max_completion_length,
                    recipe.temperature,
                )
            ]
            groups.append(np.array([paid(function, group, said) for function in rewards]))
            if np.ptp(np.array(trainer.args.reward_weights) @ groups[-1]):
                return
    means = np.mean(groups, axis=(0, 2))
    values = listing([f"{f.__name__} {number(mean)}" for f, mean in zip(rewards, means, strict=True)])
    if rewards == UI_REWARDS and means.min() == 1:
        advice = "The model already gets these right, so give it harder rows"
    elif all(len(completion.ids) == recipe.max_completion_length for completion in said):
        advice = (
            "Its answers are cut off: raise recipe.max_completion_length, or teach it short ones first with "
            "`runlore train sft`"
        )
    elif len({completion.text for completion in said}) == 1:
        advice = "It gives the same answer each time, so raise recipe.temperature"
    elif rewards == UI_REWARDS:
        advice = "Teach it the task first with `runlore train sft` on the same data, and give that as --model"
    else:
        advice = "Check the reward on it. If that is right, teach the task first with `runlore train sft`"
    raise RunloreError(
        f"GRPO would learn nothing: in each of {count(len(groups), 'group')} of {recipe.num_generations} "
        f"answers, all got the same reward (on average {values}). One answer: "
        f"{shorten(said[0].text, 200)!r}. {advice}. To train all the same, set recipe.trial_groups=0"
    )
