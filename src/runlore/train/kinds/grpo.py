"""GRPO on TRL's trainer: for acting in a user interface, or for any task with the user's own rewards."""

from functools import partial
from itertools import chain
from typing import Any

from datasets import Image
from transformers import AutoModelForImageTextToText
from trl import GRPOConfig, GRPOTrainer

from runlore.errors import RunloreError
from runlore.train.arguments import training_arguments
from runlore.train.corpus import Corpus, read_corpus
from runlore.train.engine import FollowsRecipe
from runlore.train.job import Job, Launch
from runlore.train.language_models import (
    load_model,
    load_tokenizer,
    ready_for_chat,
    tokenizer_digest,
    usable_length,
)
from runlore.train.output import HELD_OUT_SCREENS
from runlore.train.pictures import load_processor
from runlore.train.rl.drawn_screens import write_screenspot
from runlore.train.rl.layouts import Layout, layout_of
from runlore.train.rl.prompts import parse_prompt, prompt_datasets, prompt_length
from runlore.train.rl.rewards import RewardFunction, check_rewards, load_rewards
from runlore.train.rl.screens import fitted, parse_screen
from runlore.train.rl.trial import check_rewards_vary
from runlore.train.rl.ui_rewards import UI_REWARDS
from runlore.train.rl.warm_start import starting_model
from runlore.train.settings import Say
from runlore.train.settings.kinds import GrpoConfig
from runlore.train.sources import Source, sources
from runlore.words import listing

_PASSED_ON = {"beta", "num_generations", "max_completion_length", "temperature", "loss_type"}


class GrpoTrainer(FollowsRecipe, GRPOTrainer):
    pass


def build(config: GrpoConfig, launch: Launch) -> Job:
    recipe = config.recipe
    own_rewards = load_rewards(config.reward)
    rewards: list[RewardFunction] = own_rewards or [*UI_REWARDS]
    corpus = read(config, *sources(config.data), launch.say)
    weights = weights_of(recipe.reward_weights, rewards, launch.say)
    start = starting_model(config, corpus, launch)
    first = next(corpus.training())[1]
    sees = "image" in first
    tokenizer = load_tokenizer(start, launch, list)
    tokenizer.padding_side = "left"
    length = usable_length(start, tokenizer, recipe.max_length, launch)
    processor, identity = tokenizer, [tokenizer_digest(tokenizer)]
    if sees:
        assert start.name is not None
        processor = load_processor(start.name, config.data.image_options)
        identity.append(processor.image_processor.to_json_string())
    elif not isinstance(first.get("prompt"), str):
        ready_for_chat(tokenizer, start, launch)
    if config.data.builtin and sees:
        write_screenspot((screen for _, screen in corpus.held_out), launch.scratch / HELD_OUT_SCREENS)

    training, held_out = prompt_datasets(
        corpus,
        partial(prompt_length, tokenizer, sees=sees),
        length - recipe.max_completion_length,
        *identity,
        fit=partial(fitted, processor=processor, settings=config.data) if sees else dict,
    )
    if sees:
        training, held_out = (rows and rows.cast_column("image", Image()) for rows in (training, held_out))
    check_rewards(rewards, training[0])

    metric = "reward" if own_rewards else "rewards/accuracy_reward_coord/mean"
    args = training_arguments(
        GRPOConfig, config, launch,
        rows=len(training) * recipe.num_generations,
        scores=(metric, "reward") if held_out else (),
        **recipe.model_dump(include=_PASSED_ON),
        reward_weights=weights,
        num_generations_eval=1,
        disable_dropout=True,
        activation_checkpointing=False,
    )  # fmt: skip
    if len(training) < args.generation_batch_size // recipe.num_generations:
        raise RunloreError(
            f"data: one step takes {args.generation_batch_size // recipe.num_generations} prompts, "
            f"and there are {len(training)}"
        )
    trainer = GrpoTrainer(
        recipe=recipe,
        model=load_model(
            start, tokenizer, length, bf16=args.bf16, auto=AutoModelForImageTextToText if sees else None
        ),
        reward_funcs=rewards,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=processor,
    )
    if recipe.trial_groups and not launch.checkpoint:
        check_rewards_vary(trainer, rewards, recipe, launch.say)
    spread = "reward_std" if own_rewards else "rewards/accuracy_reward_coord/std"
    return Job(trainer, metric, True, corpus.digest, also=("kl",), spread=(spread, len(corpus.held_out)))


def read(config: GrpoConfig, source: Source, validation: Source | None, say: Say) -> Corpus[Any]:
    layout = Layout() if source.builtin else layout_of(chain(source, validation or ()), config.data, say)
    is_ui = not (config.reward.functions or config.reward.model)

    def parse(row: dict[str, Any], place: str) -> dict[str, Any]:
        if is_ui or ("prompt" not in row and row.keys() & {"action", "bbox", "gt"}):
            return parse_screen(row, place, config.data, layout)
        return parse_prompt(row)

    return read_corpus(source, validation, parse, config.data.held_out, say)


def weights_of(by_name: dict[str, float], rewards: list[RewardFunction], say: Say) -> list[float]:
    names = [function.__name__ for function in rewards]
    if strangers := [name for name in by_name if name not in names]:
        say(
            f"recipe.reward_weights names {listing(strangers)}, which this run lacks; "
            f"it has {listing(names)}."
        )
    return [by_name.get(name, 1.0) for name in names]
