"""A saved model, and the examples to score it on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from accelerate import PartialState
from tqdm import tqdm
from transformers import AutoModelForImageTextToText

from runlore.errors import RunloreError
from runlore.stats import share_interval
from runlore.train.job import Launch
from runlore.train.language_models import load_model, load_tokenizer, ready_for_chat, usable_length
from runlore.train.pictures import load_processor
from runlore.train.rl.prompts import prompt_length
from runlore.train.rl.sampling import Completion, completions_of
from runlore.train.rl.screens import fitted

Row = TypeVar("Row")


@dataclass
class Subject:
    # The run's settings, with the saved model as their model.
    run: Any
    launch: Launch
    # Each with its place.
    examples: list[tuple[str, Any]]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.run.model, self.launch, list)

    @cached_property
    def length(self) -> int:
        return usable_length(self.run.model, self.tokenizer, self.run.recipe.max_length, self.launch)

    def model(self, *, sees: bool = False, masked: bool = False) -> Any:
        auto = AutoModelForImageTextToText if sees else None
        model = load_model(self.run.model, self.tokenizer, self.length, masked=masked, auto=auto)
        return model.to(PartialState().device).eval()

    def batches(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        size = self.run.recipe.per_device_train_batch_size
        for start in tqdm(range(0, len(rows), size), "Scoring", unit="batch", leave=False, disable=None):
            yield [rows[index] for index in range(start, min(start + size, len(rows)))]

    def answers(self, temperature: float) -> tuple[list[dict[str, Any]], list[Completion]]:
        """The examples as the model gets them, and what it says to each."""
        examples, processor = [example for _, example in self.examples], self.tokenizer
        if odd := [place for place, example in self.examples if example.keys() != examples[0].keys()]:
            raise RunloreError(f"{odd[0]}: its fields differ from those of {self.examples[0][0]}")
        if sees := "image" in examples[0]:
            processor = load_processor(self.run.model.name, self.run.data.image_options)
            examples = [fitted(example, processor, self.run.data) for example in examples]
        elif not isinstance(examples[0]["prompt"], str):
            ready_for_chat(processor, self.run.model, self.launch)
        for (place, _), example in zip(self.examples, examples, strict=True):
            if (tokens := prompt_length(self.tokenizer, example["prompt"], sees=sees)) > self.length:
                raise RunloreError(
                    f"{place}: its prompt has {tokens:,} tokens, and recipe.max_length is {self.length:,}"
                )
        model, longest = self.model(sees=sees), getattr(self.run.recipe, "max_completion_length", 256)
        said = [
            completion
            for batch in self.batches(examples)
            for completion in completions_of(model, processor, batch, longest, temperature)
        ]
        if cut := sum(len(one.ids) == longest and one.ids[-1] != self.tokenizer.eos_token_id for one in said):
            self.launch.say(
                f"{cut:,} of {len(said):,} answers are cut off at {longest:,} tokens "
                "(recipe.max_completion_length)."
            )
        return examples, said


def mean_of(metric: str, values: Sequence[float], weights: Sequence[float] | None = None) -> dict[str, Any]:
    """With the 95% interval that the differences between rows give."""
    shares = np.array(weights or [1.0] * len(values)) / sum(weights or [len(values)])
    mean = float(shares @ values)
    error = math.sqrt(
        ((shares * (np.array(values) - mean)) ** 2).sum() * len(values) / max(len(values) - 1, 1)
    )
    interval = [mean - 1.96 * error, mean + 1.96 * error] if len(values) > 1 else None
    return {"metric": metric, "value": mean, "count": len(values), "interval": interval}


def share_of(hits: Sequence[float]) -> dict[str, Any]:
    interval = list(share_interval(round(sum(hits)), len(hits)))
    return {"value": sum(hits) / len(hits), "count": len(hits), "interval": interval}
