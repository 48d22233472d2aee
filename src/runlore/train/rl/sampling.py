"""A policy's answers to some examples, outside any trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from runlore.train.conversations import rendered
from runlore.train.pictures import in_parts, inputs_of
from runlore.train.rl.prompts import Example, prompt_ids


@dataclass(frozen=True)
class Completion:
    text: str
    ids: list[int]


def sampling_for(model: Any, tokenizer: Any, longest: int, temperature: float) -> Any:
    """The model's own top-k, top-p or repetition penalty would sample from another policy than is scored."""
    own = model.generation_config.eos_token_id
    ends = sorted({tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})
    choice = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    return GenerationConfig(
        do_sample=bool(temperature), **choice, repetition_penalty=1.0, no_repeat_ngram_size=0, num_beams=1,
        max_new_tokens=longest, use_cache=True, min_length=0, eos_token_id=ends,
        pad_token_id=tokenizer.pad_token_id,
    )  # fmt: skip


@torch.no_grad()
def completions_of(
    model: Any, processor: Any, examples: Sequence[Example], longest: int, temperature: float
) -> list[Completion]:
    """One for each. At temperature 0 it is the likeliest. Without pictures, `processor` is a tokenizer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if "image" in examples[0]:
        texts = [rendered(processor, in_parts(example["prompt"], 1), prompt=True) for example in examples]
        inputs = inputs_of(processor, texts, [[example["image"]] for example in examples], "left")
    else:
        ids = [prompt_ids(tokenizer, example["prompt"]) for example in examples]
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
    settings = sampling_for(model, tokenizer, longest, temperature)
    if "image" in examples[0] and (mark := getattr(model.config, "image_token_id", None)) is not None:
        # It would stand for a picture that is not there.
        settings.suppress_tokens = [mark]
    was_training = model.training
    tokens = model.eval().generate(**inputs.to(model.device), generation_config=settings)
    model.train(was_training)
    rows = tokens[:, inputs["input_ids"].shape[1] :].tolist()
    ends = settings.eos_token_id
    rows = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
    return [Completion(tokenizer.decode(row, skip_special_tokens=True), row) for row in rows]
