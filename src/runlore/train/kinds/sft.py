"""Supervised fine-tuning on chat or prompt-completion data, in full or with LoRA, on TRL's SFTTrainer."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from runlore.errors import RunloreError
from runlore.train import conversations
from runlore.train.arguments import training_arguments
from runlore.train.conversations import IGNORED, Conversation
from runlore.train.corpus import cached_dataset, read_corpus
from runlore.train.engine import FollowsRecipe
from runlore.train.job import Job, Launch
from runlore.train.language_models import (
    load_model,
    load_tokenizer,
    ready_for_chat,
    tokenizer_digest,
    usable_length,
)
from runlore.train.settings.kinds import SftConfig
from runlore.train.sources import sources
from runlore.words import count


class SftTrainer(FollowsRecipe, SFTTrainer):
    pass


def build(config: SftConfig, launch: Launch) -> Job:
    corpus = read_corpus(
        *sources(config.data), conversations.parse_conversation, config.data.held_out, launch.say
    )
    if any(row.get(name) for _, row in islice(corpus.source, 100) for name in ("image", "images")):
        launch.say("The rows hold pictures, which are left out: sft learns from the text alone.")
    tokenizer = load_tokenizer(
        config.model,
        launch,
        lambda: (text for _, chat in corpus.training() for text in conversations.texts_of(chat)),
    )
    ready_for_chat(tokenizer, config.model, launch)
    length = usable_length(config.model, tokenizer, config.recipe.max_length, launch)
    tokenized = partial(_tokenized, tokenizer=tokenizer, length=length)

    whole = cached_dataset(
        lambda: tokenized(corpus.training()), "sft", corpus.digest, tokenizer_digest(tokenizer), length
    )
    training = _with_answers(whole, "training", length, launch)
    held_out = None
    if corpus.held_out:
        held_out = _with_answers(
            Dataset.from_list(list(tokenized(corpus.held_out))), "held-out", length, launch
        )
    elif config.data.held_out:
        launch.say("There are too few rows to hold any out, so there is no evaluation.")

    exact = config.data.score == "exact_match"
    # TRL 2 will stop handing logits to compute_metrics, and is not admitted until this is ported.
    warnings.filterwarnings("ignore", "`return_outputs=True`", FutureWarning)
    args = training_arguments(
        SFTConfig, config, launch,
        rows=len(training),
        scores=("loss", "mean_token_accuracy", config.data.score) if held_out else (),
        max_length=length,
        dataset_kwargs={"skip_prepare_dataset": True},
        activation_checkpointing=False,
    )  # fmt: skip
    trainer = SftTrainer(
        recipe=config.recipe,
        model=load_model(config.model, tokenizer, length, bf16=args.bf16),
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=tokenizer,
        compute_metrics=_exact_match if exact else None,
        preprocess_logits_for_metrics=_likeliest_tokens if exact else None,
    )
    return Job(trainer, config.data.score, exact, corpus.digest)


def _tokenized(
    chats: Iterable[tuple[str, Conversation]], tokenizer: Any, length: int
) -> Iterator[dict[str, Any]]:
    for place, chat in chats:
        try:
            tokens = conversations.tokenize(chat, tokenizer)
        except ValueError as error:
            raise RunloreError(f"{place}: {error}") from None
        # Nothing predicts the first token, so an answer must reach the second.
        answer = [index for index, label in enumerate(tokens["labels"]) if index and label != IGNORED] or [
            length
        ]
        yield {**{name: ids[:length] for name, ids in tokens.items()}, "first": answer[0], "last": answer[-1]}


def _with_answers(rows: Dataset, which: str, length: int, launch: Launch) -> Dataset:
    """Without the rows whose answer lies wholly past `length`."""
    firsts, lasts = (rows.data.column(name).to_numpy() for name in ("first", "last"))
    kept = (firsts < length).nonzero()[0]
    if not len(kept):
        raise RunloreError(
            f"recipe.max_length: at {length} tokens every {which} answer would be cut off; "
            f"the shortest prompt alone has {firsts.min():,}"
        )
    lost, cut = len(rows) - len(kept), int((lasts[kept] >= length).sum())
    if lost or cut:
        launch.say(
            f"At max_length={length}, of {count(len(rows), f'{which} row')} {lost:,} lose their whole "
            f"answer and are left out, and {cut:,} lose its end."
        )
    return rows.select(kept).select_columns(["input_ids", "labels"])


def _likeliest_tokens(logits: Any, _: Any) -> Any:
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(dim=-1)


def _exact_match(evaluation: Any) -> dict[str, float]:
    """Greedy decoding gives an answer exactly when each of its tokens is the likeliest after those before."""
    guesses, labels = evaluation.predictions[:, :-1], evaluation.label_ids[:, 1:]
    return {"exact_match": float(((guesses == labels) | (labels == IGNORED)).all(axis=1).mean())}
