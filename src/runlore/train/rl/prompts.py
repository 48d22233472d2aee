"""Rows that hold a prompt, and any other columns that a reward function may want."""

from collections.abc import Callable
from typing import Any

import pyarrow
from datasets import Dataset

from runlore.errors import RunloreError
from runlore.train.conversations import messages_in
from runlore.train.corpus import Corpus, cached_dataset
from runlore.words import first_line, listing

Example = dict[str, Any]


def parse_prompt(row: dict[str, Any], _: str = "") -> Example:
    if "prompt" not in row:
        raise ValueError(f"it has no 'prompt', only {listing(list(row)) or 'nothing'}")
    if row.get("image") is not None:
        raise ValueError("an 'image' is read only in a user-interface row, with an instruction and an action")
    if not isinstance(row["prompt"], str):
        messages = messages_in(row, "prompt")
        if not messages or messages[-1]["role"] == "assistant":
            raise ValueError("its prompt must end with a message for the assistant to answer")
        return {**row, "prompt": messages}
    if not row["prompt"].encode().strip():
        raise ValueError("its prompt is empty")
    return row


def prompt_text(tokenizer: Any, prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return str(tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True))


def prompt_ids(tokenizer: Any, prompt: Any) -> list[int]:
    return list(
        tokenizer(prompt_text(tokenizer, prompt), add_special_tokens=isinstance(prompt, str), verbose=False)[
            "input_ids"
        ]
    )


def prompt_length(tokenizer: Any, prompt: Any, *, sees: bool) -> int:
    """A picture's tokens are the processor's affair, so only the words count."""
    return len(prompt_ids(tokenizer, prompt[0]["content"] if sees else prompt))


def prompt_datasets(
    corpus: Corpus[Example],
    count_tokens: Callable[[Any], int],
    most: int,
    *identity: object,
    fit: Callable[[Example], Example] = dict,
) -> tuple[Dataset, Dataset | None]:
    """The training and held-out rows. Cutting a prompt changes its task, so a long one is an error."""
    first = next(corpus.training())

    def checked(place: str, example: Example) -> Example:
        if example.keys() != first[1].keys() or type(example["prompt"]) is not type(first[1]["prompt"]):
            raise RunloreError(
                f"{place}: its fields, or the form of its prompt, differ from those of {first[0]}"
            )
        if (tokens := count_tokens(example["prompt"])) > most:
            raise RunloreError(
                f"{place}: its prompt has {tokens:,} tokens, and recipe.max_length leaves room for "
                f"{max(most, 0):,} beside recipe.max_completion_length"
            )
        return {name: value for name, value in fit(example).items() if name != "demonstration"}

    try:
        training = cached_dataset(
            lambda: (checked(*pair) for pair in corpus.training()), "prompts", corpus.digest, most, *identity
        )
        return training, Dataset.from_list(
            [checked(*pair) for pair in corpus.held_out]
        ) if corpus.held_out else None
    except (pyarrow.ArrowException, TypeError) as error:
        raise RunloreError(f"data: a column holds values of different types: {first_line(error)}") from None
