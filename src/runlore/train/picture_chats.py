"""Chats that hold pictures: their rows, their labels and their batches."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import torch

from runlore.train import conversations
from runlore.train.conversations import IGNORED, Conversation
from runlore.train.pictures import as_cell, decoded, in_parts, inputs_of


@dataclass(frozen=True)
class PictureChat:
    chat: Conversation
    # As a data set's cells.
    pictures: list[dict[str, Any]]


def pictures_in(row: dict[str, Any]) -> list[Any]:
    found = row.get("images") or row.get("image") or list(_inside_messages(row))
    return found if isinstance(found, list) else [found]


def _inside_messages(row: dict[str, Any]) -> Iterable[Any]:
    turns = [turn for name in ("messages", "prompt") if isinstance(row.get(name), list) for turn in row[name]]
    contents = [turn.get("content") for turn in turns if isinstance(turn, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return (part["image"] for part in parts if isinstance(part, dict) and part.get("image"))


def parse_picture_chat(row: dict[str, Any], longest_side: int) -> PictureChat:
    chat = conversations.parse_conversation(row)
    if isinstance(chat, tuple):
        chat = [{"role": "user", "content": chat[0]}, {"role": "assistant", "content": chat[1]}]
    pictures = list(map(decoded, pictures_in(row)))
    for picture in pictures:
        picture.thumbnail((longest_side, longest_side))
    return PictureChat(chat, list(map(as_cell, pictures)))


def tokenize(example: PictureChat, processor: Any) -> dict[str, Any]:
    """A row for `Batches`, and `whole`, the least length that cuts no picture."""
    assert isinstance(example.chat, list)
    messages = in_parts(example.chat, len(example.pictures))

    def render(turns: int, **options: bool) -> str:
        return conversations.rendered(processor, messages[:turns], **options)

    text = render(len(messages))
    plain = conversations.tokenize(example.chat, processor.tokenizer, render)
    ids = inputs_of(processor, [text], [example.pictures], "right")["input_ids"][0].tolist()
    # The processor puts many tokens in the place of each picture's one, and leaves the rest as they are.
    labels, whole = [IGNORED] * len(ids), 0
    edits = SequenceMatcher(None, plain["input_ids"], ids, autojunk=False).get_opcodes()
    for edit, start, end, new_start, new_end in edits:
        if edit == "equal":
            labels[new_start:new_end] = plain["labels"][start:end]
        else:
            whole = new_end + 1
    return {"text": text, "images": example.pictures, "labels": labels, "whole": whole}


@dataclass(frozen=True)
class Batches:
    """Pictures become pixels only here, since those take far more room than their files."""

    processor: Any

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        texts, pictures = ([row[name] for row in rows] for name in ("text", "images"))
        batch = inputs_of(self.processor, texts, pictures, "right")
        labels = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=IGNORED
        )
        # Labels come already cut to the longest length allowed.
        by_token = [name for name, values in batch.items() if values.shape == batch["input_ids"].shape]
        return {**batch, **{name: batch[name][:, : labels.shape[1]] for name in by_token}, "labels": labels}
