"""Causal or masked language modelling on packed text, from scratch or continued."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch
from datasets import Dataset, IterableDataset
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, default_data_collator

from runlore.errors import RunloreError
from runlore.train.arguments import training_arguments
from runlore.train.corpus import Corpus, cached_dataset, read_corpus
from runlore.train.engine import FollowsRecipe
from runlore.train.job import Job, Launch
from runlore.train.language_models import load_model, load_tokenizer, tokenizer_digest, usable_length
from runlore.train.settings import Say
from runlore.train.settings.kinds import PretrainConfig, PretrainRecipe
from runlore.train.sources import Source, sources
from runlore.words import listing

_TEXTS_PER_BATCH = 500
_SHUFFLE_BLOCKS = 10_000
_ENTROPY_TOKENS = 2_000_000


class PretrainTrainer(FollowsRecipe, Trainer):
    pass


def build(config: PretrainConfig, launch: Launch) -> Job:
    recipe = config.recipe
    corpus = read(config, *sources(config.data, config.data.text_field), launch.say)
    tokenizer = load_tokenizer(config.model, launch, lambda: (text for _, text in corpus.training()))
    if recipe.masked and tokenizer.mask_token is None:
        raise RunloreError("recipe.masked: this tokenizer has no mask token")
    length = usable_length(config.model, tokenizer, recipe.max_length, launch)
    pack = partial(blocks_of, tokenizer=tokenizer, length=length)

    opening = list(islice(pack(corpus.training()), max(1, _ENTROPY_TOKENS // length)))
    if not opening:
        raise RunloreError(f"data: the text is shorter than one block of recipe.max_length={length} tokens")
    if corpus.source.streaming:
        endless = IterableDataset.from_generator(
            lambda: chain.from_iterable(iter(lambda: pack(corpus.training()), None))
        )
        training = endless.shuffle(seed=recipe.seed, buffer_size=min(_SHUFFLE_BLOCKS, len(opening)))
    else:
        training = cached_dataset(
            lambda: pack(corpus.training()), "pretrain", corpus.digest, tokenizer_digest(tokenizer), length
        )
    held_out = list(pack(corpus.held_out))
    if not held_out and config.data.held_out:
        launch.say("The held-out text is under one block long, so there is no evaluation.")

    args = training_arguments(
        TrainingArguments, config, launch,
        rows=None if corpus.source.streaming else len(training),
        scores=("loss",) if held_out else (),
        label_names=["labels"],
        prediction_loss_only=True,
    )  # fmt: skip
    trainer = PretrainTrainer(
        recipe=recipe,
        model=load_model(config.model, tokenizer, length, masked=recipe.masked, bf16=args.bf16),
        args=args,
        train_dataset=training,
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        data_collator=Masker(tokenizer, recipe) if recipe.masked else with_labels,
        processing_class=tokenizer,
    )
    return Job(trainer, "loss", False, corpus.digest, {"unigram_entropy": _unigram_entropy(opening)})


def read(config: PretrainConfig, source: Source, validation: Source | None, say: Say) -> Corpus[str]:
    data = config.data
    too_large = sum(path.stat().st_size for path in source.files) > psutil.virtual_memory().total / 2
    if too_large and data.streaming is None:
        say("The files are larger than half the memory, so they are streamed.")
    source = replace(source, streaming=too_large if data.streaming is None else data.streaming)
    return read_corpus(source, validation, partial(_text, field=data.text_field), data.held_out, say)


def _text(row: dict[str, Any], _: str, field: str) -> str | None:
    if field not in row:
        raise ValueError(f"it has no {field!r}, only {listing(list(row)) or 'nothing'}; set data.text_field")
    if not isinstance(row[field], str):
        raise ValueError(f"its {field!r} is not text")
    # A lone surrogate, which JSON can hold and no tokenizer takes, raises a ValueError here.
    return row[field] if row[field].encode().strip() else None


def blocks_of(
    texts: Iterable[tuple[str, str]], tokenizer: Any, length: int
) -> Iterator[dict[str, list[int]]]:
    """The texts end to end, each with its own special tokens and an end mark, cut into equal blocks."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pending: list[int] = []
    texts = iter(texts)
    while batch := [text for _, text in islice(texts, _TEXTS_PER_BATCH)]:
        for ids in tokenizer(batch, verbose=False)["input_ids"]:
            pending += ids if ids[-1:] == end else ids + end
        whole = len(pending) // length * length
        yield from ({"input_ids": pending[start : start + length]} for start in range(0, whole, length))
        pending = pending[whole:]


class Masker:
    """Masks by a seed drawn from the batch itself.

    Batches are made ahead of the step that uses them, so the global random state would not survive a resume.
    """

    def __init__(self, tokenizer: Any, recipe: PretrainRecipe) -> None:
        self._collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=recipe.mlm_probability)
        self._seed = recipe.seed

    def __call__(self, blocks: list[dict[str, Any]]) -> Any:
        with torch.random.fork_rng(devices=[]):
            tokens = np.array([block["input_ids"] for block in blocks])
            torch.default_generator.manual_seed(zlib.crc32(tokens.tobytes(), self._seed))
            return self._collate(blocks)


def with_labels(blocks: list[dict[str, Any]]) -> dict[str, Any]:
    """The library's collator would mask every end mark of a tokenizer that pads with it."""
    batch = default_data_collator(blocks)
    return {**batch, "labels": batch["input_ids"]}


def _unigram_entropy(blocks: list[dict[str, list[int]]]) -> float:
    """The loss of a model that knows only how common each token is."""
    counts = np.bincount(np.array([block["input_ids"] for block in blocks]).ravel())
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
