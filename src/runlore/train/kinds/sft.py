"""Supervised fine-tuning on chats, pictures or screens, in full or with LoRA, on TRL's SFTTrainer."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from datasets import Dataset
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer

from runlore.errors import RunloreError
from runlore.train import conversations, picture_chats
from runlore.train.arguments import training_arguments
from runlore.train.conversations import IGNORED
from runlore.train.corpus import Corpus, cached_dataset, read_corpus
from runlore.train.engine import FollowsRecipe
from runlore.train.job import Job, Launch
from runlore.train.language_models import (
    load_model,
    load_tokenizer,
    ready_for_chat,
    tokenizer_digest,
    usable_length,
)
from runlore.train.picture_chats import PictureChat
from runlore.train.pictures import load_processor, needs_pictures, sees
from runlore.train.rl.layouts import is_screen, layout_of
from runlore.train.rl.screens import Screen, fitted, parse_screen, right_answer
from runlore.train.settings import Say
from runlore.train.settings.kinds import Conversations, SftConfig
from runlore.train.sources import Source, sources
from runlore.words import count

_FEWER_TOKENS = ". Pictures take fewer with a lower data.max_image_side, or with data.image_options"


class SftTrainer(FollowsRecipe, SFTTrainer):
    pass


def build(config: SftConfig, launch: Launch) -> Job:
    corpus = read(config, *sources(config.data), launch.say)
    tokenizer = load_tokenizer(
        config.model,
        launch,
        lambda: (text for _, chat in corpus.training() for text in conversations.texts_of(chat)),
    )
    length = usable_length(config.model, tokenizer, config.recipe.max_length, launch)
    processor = processor_for(next(corpus.training())[1], tokenizer, config, launch)
    has_pictures = processor is not tokenizer
    tokenized = partial(rows_of, processor=processor, settings=config.data, length=length)

    looks = [processor.image_processor.to_json_string(), processor.chat_template] if has_pictures else []
    whole = cached_dataset(
        lambda: tokenized(corpus.training()),
        "sft",
        corpus.digest,
        tokenizer_digest(tokenizer),
        length,
        *looks,
    )
    training = with_answers(whole, "training", length, launch)
    held_out = None
    if corpus.held_out:
        held_out = with_answers(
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
        remove_unused_columns=not has_pictures,
    )  # fmt: skip
    trainer = SftTrainer(
        recipe=config.recipe,
        model=load_model(
            config.model,
            tokenizer,
            length,
            bf16=args.bf16,
            auto=AutoModelForImageTextToText if has_pictures else None,
        ),
        args=args,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=processor,
        data_collator=picture_chats.Batches(processor) if has_pictures else None,
        compute_metrics=_exact_match if exact else None,
        preprocess_logits_for_metrics=_likeliest_tokens if exact else None,
    )
    return Job(trainer, config.data.score, exact, corpus.digest)


def read(config: SftConfig, source: Source, validation: Source | None, say: Say) -> Corpus[Any]:
    """Screens are parsed as `grpo` parses them, so that both hold out the same ones."""
    data, rows = config.data, partial(chain, source, validation or ())
    first = next(iter(source), ("", None))[1]
    if is_screen(first):
        parse: Any = partial(parse_screen, settings=data, layout=layout_of(rows(), data, say))
        return read_corpus(source, validation, parse, data.held_out, say)
    pictured = sum(isinstance(row, dict) and bool(picture_chats.pictures_in(row)) for _, row in rows())
    if pictured and sees(config.model.name):
        return read_corpus(
            source,
            validation,
            lambda row, _: picture_chats.parse_picture_chat(row, data.max_image_side),
            data.held_out,
            say,
        )
    if not pictured and needs_pictures(config.model.name):
        raise RunloreError(
            f"{config.model.name} is a vision-language model, and no row has a picture in 'image' or 'images'"
        )
    if pictured:
        say(f"The pictures of {count(pictured, 'row')} are left out, since this model reads text alone.")
    return read_corpus(source, validation, conversations.parse_conversation, data.held_out, say)


def processor_for(example: Any, tokenizer: Any, config: SftConfig, launch: Launch) -> Any:
    """The model's processor for data with pictures, and else the tokenizer."""
    if isinstance(example, PictureChat) or (isinstance(example, Screen) and "image" in example):
        return load_processor(config.model.name or "a new model", config.data.image_options)
    ready_for_chat(tokenizer, config.model, launch)
    return tokenizer


def rows_of(
    examples: Iterable[tuple[str, Any]], processor: Any, settings: Conversations, length: int
) -> Iterator[dict[str, Any]]:
    for place, example in examples:
        try:
            row = _tokenized(example, processor, settings)
        except ValueError as error:
            raise RunloreError(f"{place}: {error}") from None
        # Nothing predicts the first token, so an answer must reach the second.
        answer = [index for index, label in enumerate(row["labels"]) if index and label != IGNORED] or [
            length
        ]
        cut = {name: row[name][:length] for name in ("input_ids", "labels") if name in row}
        first = max(answer[0], row.pop("whole", 0) - 1)
        yield row | cut | {"first": first, "last": answer[-1]}


def _tokenized(example: Any, processor: Any, settings: Conversations) -> dict[str, Any]:
    if isinstance(example, Screen):
        screen = fitted(example, processor, settings) if "image" in example else example
        chat = [*screen["prompt"], {"role": "assistant", "content": right_answer(screen)}]
        example = PictureChat(chat, [screen["image"]]) if "image" in screen else chat
    tokenize: Any = picture_chats.tokenize if isinstance(example, PictureChat) else conversations.tokenize
    return dict(tokenize(example, processor))


def with_answers(rows: Dataset, which: str, length: int, launch: Launch) -> Dataset:
    """Without the rows whose answer lies wholly past `length`."""
    firsts, lasts = (rows.data.column(name).to_numpy() for name in ("first", "last"))
    kept = (firsts < length).nonzero()[0]
    if not len(kept):
        raise RunloreError(
            f"recipe.max_length: at {length} tokens every {which} answer would be cut off; "
            f"the shortest prompt alone has {firsts.min():,}"
            + (_FEWER_TOKENS if "images" in rows.column_names else "")
        )
    lost, cut = len(rows) - len(kept), int((lasts[kept] >= length).sum())
    if lost or cut:
        launch.say(
            f"At max_length={length}, of {count(len(rows), f'{which} row')} {lost:,} lose their whole "
            f"answer and are left out, and {cut:,} lose its end."
        )
    return rows.select(kept).remove_columns(["first", "last"])


def _likeliest_tokens(logits: Any, _: Any) -> Any:
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(dim=-1)


def _exact_match(evaluation: Any) -> dict[str, float]:
    """Greedy decoding gives an answer exactly when each of its tokens is the likeliest after those before."""
    guesses, labels = evaluation.predictions[:, :-1], evaluation.label_ids[:, 1:]
    return {"exact_match": float(((guesses == labels) | (labels == IGNORED)).all(axis=1).mean())}
