"""What a model will really be fed, and which of its weights will move: the input of these rules."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from runlore.words import listing

UNTRAINED = -100
CHAT_MARKER = re.compile(r"<\|[a-z_]{3,30}\|>|\[/?INST\]|<(?:start|end)_of_turn>|<</?SYS>>")
_SHOWN_TOKENS = 24


class Example(NamedTuple):
    """One sequence without its padding. In a sequence-to-sequence model, the target."""

    tokens: list[int]
    labels: list[int]
    # How many padding tokens count in its loss.
    trained_padding: int = 0

    @property
    def trained(self) -> list[int]:
        return [label for label in self.labels if label != UNTRAINED]


class Weight(NamedTuple):
    name: str
    size: int
    is_trainable: bool
    # None where it was not tried, or there is no optimiser yet.
    gets_gradient: bool | None
    is_optimised: bool | None


@dataclass(frozen=True)
class Setup:
    """Each field's default stands for "unknown"."""

    # "causal", "masked", "seq2seq", "classifier", "preference", "reinforcement" or "other".
    kind: str = "other"
    examples: Sequence[Example] = ()
    # A classifier's labels, and whether they are the first ones, in the order of training.
    classes: Sequence[int] = ()
    is_in_order: bool = False
    class_count: int = 0
    # The model's own loss is used, which shifts a causal model's labels.
    has_own_loss: bool = False
    decode: Callable[[list[int]], str] | None = None
    end_tokens: Collection[int] = ()
    start_token: int | None = None
    pad_token: int | None = None
    special_tokens: Mapping[int, str] = field(default_factory=dict)
    chat_template: str = ""
    max_length: int = 0
    # Rows are cut from one stream of text, so that they end anywhere by design.
    is_wrapped: bool = False
    # Each kind of index that the model looks up: the range in the batches, and how many the model has.
    indices: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    weights: Sequence[Weight] = ()
    # Random layers or experts sit out any one pass.
    skips_layers: bool = False
    # Modules that no checkpoint gave, and tokens in the batches that the checkpoint lacks.
    new_modules: Sequence[str] = ()
    new_tokens: Sequence[int] = ()
    embedding: str = ""
    is_pretrained: bool = False
    # "LORA" and so on.
    adapter: str = ""
    optimiser: str = ""
    learning_rate: float = 0
    # Of the evaluation rows that were compared: how many are training rows too.
    compared_rows: int = 0
    shared_rows: Sequence[int] = ()
    first_loss: float | None = None
    # The rule and the quote of an error that a batch raised.
    crash: tuple[str, str] | None = None

    @property
    def generates(self) -> bool:
        return self.kind in ("causal", "seq2seq", "preference")

    def ends(self, example: Example) -> bool:
        """Whether it teaches the model to stop. A template may close a turn with a token of its own."""
        closing = [
            token
            for token in example.trained[-2:]
            if self.special_tokens.get(token, "\0") in self.chat_template
        ]
        return bool(closing) or any(
            token in self.end_tokens for token in example.trained[1:] or example.trained
        )

    @cached_property
    def has_answers(self) -> bool:
        """Whether the rows are prompts with answers, rather than plain text."""
        is_masked = any(one.labels[:2] == [UNTRAINED] * 2 for one in self.examples)
        return self.generates and (self.kind == "seq2seq" or is_masked or bool(self.chats))

    @cached_property
    def chats(self) -> list[Example]:
        """Among the first examples."""
        ends = {self.special_tokens.get(token) for token in self.end_tokens}
        texts = ((one, self.decode(one.tokens[:300]) if self.decode else "") for one in self.examples[:16])
        return [one for one, text in texts if {*CHAT_MARKER.findall(text)} - ends]

    @cached_property
    def truncated(self) -> list[Example]:
        """The examples that run into a limit before they end."""
        if not (self.has_answers and self.examples and self.end_tokens) or self.is_wrapped:
            return []
        longest = max(len(one.tokens) for one in self.examples)
        at_limit = [one for one in self.examples if len(one.tokens) == longest]
        is_round = longest == self.max_length or not (longest % 8 and longest % 10)
        is_limit = is_round if len(at_limit) == len(self.examples) else len(at_limit) > 2
        has_ends = any(map(self.ends, self.examples))
        if not is_limit or not (has_ends or is_round):
            return []
        # Such a tokenizer adds the end token after it has cut, so only the heap at a round length shows it.
        next_longest = sum(len(one.tokens) == longest - 1 for one in self.examples)
        if self.kind == "seq2seq" and is_round and longest >= 16 and len(at_limit) > 4 * (next_longest + 1):
            return at_limit
        return [one for one in at_limit if not {*one.tokens[-2:]} & {*self.end_tokens, *self.special_tokens}]

    def shown(self, example: Example) -> str:
        """Both ends of its text, with the trained tokens between [[ and ]]."""
        decode = self.decode or (lambda tokens: " ".join(map(str, tokens)))
        pairs = list(zip(example.tokens, example.labels, strict=True))
        sides = (
            [pairs] if len(pairs) <= 2 * _SHOWN_TOKENS else [pairs[:_SHOWN_TOKENS], pairs[-_SHOWN_TOKENS:]]
        )
        texts = (
            "".join(
                ("[[{}]]" if is_trained else "{}").format(decode([token for token, _ in group]))
                for is_trained, group in groupby(side, lambda pair: pair[1] != UNTRAINED)
            )
            for side in sides
        )
        return " ... ".join(texts).replace("\n", "\\n")

    def of_rows(self, rows: Collection[Example]) -> str:
        return f"{len(rows):,} of {len(self.examples):,} sampled rows"


def named(weights: Sequence[Weight]) -> str:
    return listing([weight.name for weight in weights], 3)
