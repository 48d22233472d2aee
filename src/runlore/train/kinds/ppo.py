"""RLHF by PPO, against a reward model or reward functions."""

from typing import Any

from transformers import TrainingArguments

from runlore.train.arguments import training_arguments
from runlore.train.corpus import Corpus, read_corpus
from runlore.train.job import Job, Launch
from runlore.train.language_models import (
    base_of,
    load_model,
    load_tokenizer,
    ready_for_chat,
    tokenizer_digest,
    usable_length,
)
from runlore.train.rl.ppo_trainer import PpoTrainer
from runlore.train.rl.prompts import parse_prompt, prompt_datasets, prompt_ids
from runlore.train.rl.rewards import check_rewards, load_rewards
from runlore.train.rl.warm_start import starting_model
from runlore.train.settings import Say
from runlore.train.settings.kinds import PpoConfig
from runlore.train.sources import Source, sources


def build(config: PpoConfig, launch: Launch) -> Job:
    recipe = config.recipe
    corpus = read(config, *sources(config.data), launch.say)
    rewards = load_rewards(config.reward)
    start = starting_model(config, corpus, launch)
    tokenizer = load_tokenizer(start, launch, list)
    length = usable_length(start, tokenizer, recipe.max_length, launch)
    if not isinstance(next(corpus.training())[1]["prompt"], str):
        ready_for_chat(tokenizer, start, launch)
    room = length - recipe.max_completion_length
    training, held_out = prompt_datasets(
        corpus, lambda prompt: len(prompt_ids(tokenizer, prompt)), room, tokenizer_digest(tokenizer)
    )
    check_rewards(rewards, training[0])

    scores = ("reward", "kl") if held_out else ()
    args = training_arguments(
        TrainingArguments, config, launch, rows=len(training), scores=scores, remove_unused_columns=False
    )
    trainer = PpoTrainer(
        recipe=recipe,
        policy=load_model(start, tokenizer, length, bf16=args.bf16),
        is_adapted=bool(start.name and base_of(start.name)),
        rewards=rewards,
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    return Job(
        trainer, "reward", True, corpus.digest, also=("kl",), spread=("reward_std", len(corpus.held_out))
    )


def read(config: PpoConfig, source: Source, validation: Source | None, say: Say) -> Corpus[Any]:
    return read_corpus(source, validation, parse_prompt, config.data.held_out, say)
