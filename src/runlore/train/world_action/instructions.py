"""The task's text as one vector: from words that the model learns, or from a frozen pretrained encoder."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from runlore.errors import RunloreError
from runlore.train.language_models import pretrained
from runlore.words import shorten

_MOST_WORDS, _MOST_KNOWN = 32, 10_000


def words_of(text: str) -> list[str]:
    """A task without words is one of its own."""
    return re.findall(r"\w+", text.lower())[:_MOST_WORDS] or [""]


def vocabulary(texts: Iterable[str]) -> list[str]:
    return [
        word
        for word, _ in Counter(word for text in texts for word in words_of(text)).most_common(_MOST_KNOWN)
    ]


@cache
def _encoder(name: str) -> tuple[Any, Any]:
    model = pretrained(transformers.AutoModel, name, "model.text_encoder", dtype=torch.float32)
    model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
    return pretrained(transformers.AutoTokenizer, name, "model.text_encoder"), model.eval()


@lru_cache(4096)
@torch.no_grad()
def meaning(name: str, text: str) -> Tensor:
    tokenizer, model = _encoder(name)
    tokens = tokenizer(text or ".", return_tensors="pt", truncation=True, max_length=64).input_ids
    pooled: Tensor = model(tokens).last_hidden_state[0].mean(dim=0)
    return nn.functional.layer_norm(pooled, pooled.shape)


class Instructions(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._name, width = config.text_encoder, config.hidden_size
        self._ids = {word: place for place, word in enumerate(config.words, 1)}
        if self._name:
            self.meaning_in = nn.Linear(config.text_size, width)
        else:
            self.words, self.places = (
                nn.Embedding(len(self._ids) + 1, width),
                nn.Embedding(_MOST_WORDS, width),
            )
        self.out = nn.Linear(width, width)

    def prepare(self, text: str) -> Tensor:
        """Words that it never saw are passed over."""
        if self._name:
            return meaning(self._name, text)
        ids = [self._ids.get(word, 0) for word in words_of(text)]
        return torch.tensor(ids + [0] * (_MOST_WORDS - len(ids)))

    def check(self, text: str) -> None:
        if self._ids and not self.prepare(text).any():
            known = ", ".join(list(self._ids)[:12])
            raise RunloreError(
                f"task: the model knows no word of {shorten(repr(text), 60)}. It knows {known}"
            )

    def forward(self, prepared: Tensor) -> Tensor:
        if self._name:
            return self.out(nn.functional.gelu(self.meaning_in(prepared)))
        # Each word meets its place before they are summed, so that their order counts.
        words, is_word = (
            nn.functional.gelu(self.words(prepared) + self.places.weight),
            prepared[..., None] > 0,
        )
        return self.out((words * is_word).sum(dim=1) / is_word.sum(dim=1).clamp(min=1).sqrt())
