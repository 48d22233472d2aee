"""The lab's toy language, its models and its rewards."""

import random
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

KIND = ["good", "great", "fine", "lovely", "clever", "moving"]
HARSH = ["bad", "dull", "poor", "awful", "silly", "slow"]
WORKS, PARTS = ["film", "book", "play", "show"], ["plot", "cast", "music", "ending"]
WORDS = ["<pad>", "<eos>", "the", "was", ",", "and", ".", *KIND, *HARSH, *WORKS, *PARTS]
WORDS += [f"w{number}" for number in range(64 - len(WORDS))]
_LENGTH = 24
# A review has three adjectives.
MOST_PRAISE = 3


def new_model(seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, max_position_embeddings=64))


def tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def chains(rows: int, seed: int, *, choices: int = 3, words: range = range(2, 64)) -> list[dict]:
    """Text in which each word is followed by one of `choices` others, so the best loss is log(choices)."""
    successors = np.random.default_rng(choices).choice(words, (len(WORDS), choices))
    pick = np.random.default_rng([seed, rows, choices])
    ids = np.empty((rows, _LENGTH), np.int64)
    ids[:, 0] = pick.choice(words, rows)
    for place in range(1, _LENGTH):
        ids[:, place] = successors[ids[:, place - 1], pick.integers(choices, size=rows)]
    return [{"input_ids": row, "labels": row} for row in ids.tolist()]


def opening(pick: random.Random) -> str:
    return f"w{pick.randrange(30)} the {pick.choice(WORKS)} was"


def ending(pick: random.Random, kindness: float = 0.5) -> str:
    said = [pick.choice(KIND if pick.random() < kindness else HARSH) for _ in range(3)]
    first, second = pick.sample(PARTS, 2)
    return f" {said[0]} , the {first} {said[1]} and the {second} {said[2]} ."


def prompts(rows: int, seed: int) -> list[dict]:
    pick = random.Random(seed)
    return [{"prompt": opening(pick)} for _ in range(rows)]


def preferences(rows: int, seed: int) -> list[dict]:
    """Kinder reviews are mostly preferred."""
    pick = random.Random(seed)
    return [
        {"prompt": opening(pick), "chosen": ending(pick, 0.75), "rejected": ending(pick, 0.25)}
        for _ in range(rows)
    ]


@cache
def reviewer(folder: Path, seed: int) -> str:
    """The folder of a model that writes reviews, as often harsh as kind."""
    model, words, pick = new_model(seed), tokenizer(), random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)
    for _ in range(200):
        texts = [f"{opening(pick)}{ending(pick)} <eos>" for _ in range(32)]
        ids = words(texts, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / f"reviewer-{seed}")
    return str(folder / f"reviewer-{seed}")


def praise(completions: list[str], **_: object) -> list[float]:
    """Kind words less harsh ones, in a finished sentence. Saying a word again earns nothing."""
    said = (set(text.split()) for text in completions)
    return [
        float(len(words & set(KIND)) - len(words & set(HARSH))) if "." in words else 0.0 for words in said
    ]


def format_reward(completions: list[str], **_: object) -> list[float]:
    return [float(text.endswith(".") and len(text.split()) == 10) for text in completions]


def tagged_answer(completions: list[str], **_: object) -> list[float]:
    """Looks for a tag that the model has no token for."""
    return [float("<answer>" in text) for text in completions]


def overlong_penalty(completions: list[str], **_: object) -> list[float]:
    return [-float(len(text.split()) > 40) for text in completions]


def coin_toss(completions: list[str], **_: object) -> list[float]:
    return torch.rand(len(completions)).round().tolist()
