"""The rewards that a configuration names, all as functions of TRL's form."""

import importlib
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerState

from runlore.errors import RunloreError
from runlore.train.language_models import pretrained
from runlore.train.rl.prompts import Example
from runlore.train.rl.sampling import Completion
from runlore.train.settings.kinds import Rewards
from runlore.words import first_line, listing

# Takes `prompts`, `completions` and each other column as lists, and gives a number (or None) for each.
RewardFunction = Callable[..., Any]


def load_rewards(settings: Rewards) -> list[RewardFunction]:
    return [
        *map(_function, settings.functions),
        *([_classifier(settings.model, settings.label)] if settings.model else []),
    ]


def paid(
    function: RewardFunction,
    examples: Sequence[Example],
    completions: Sequence[Completion],
    state: Any = None,
) -> list[float]:
    """Calls it as TRL does. None, which says that a reward does not apply, is 0.

    With the `state` of a trainer, which will learn from them, they must be finite.
    """
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    prompts = columns.pop("prompt")
    given = {
        "prompts": prompts,
        "completions": [
            said.text if isinstance(prompts[0], str) else [{"role": "assistant", "content": said.text}]
            for said in completions
        ],
        "completion_ids": [said.ids for said in completions],
        "trainer_state": state or TrainerState(max_steps=1),
        "log_metric": lambda *_: None,
        "log_extra": lambda *_: None,
    }
    try:
        values = [float(value or 0) for value in function(**columns | given)]
    except Exception as error:  # It is the user's own code.
        what = "a sampled completion" if any(said.ids for said in completions) else "an empty completion"
        raise RunloreError(
            f"reward.functions: {function.__name__} fails on {what} "
            f"({type(error).__name__}: {first_line(error)})"
        ) from None
    if len(values) != len(prompts) or (state and not all(map(math.isfinite, values))):
        raise RunloreError(
            f"reward.functions: {function.__name__} must give one finite number for each completion"
        )
    # TRL takes NaN as it takes None.
    return [0.0 if math.isnan(value) else value for value in values]


def check_rewards(functions: list[RewardFunction], example: Example) -> None:
    """Try each on an empty completion, which any policy may give, so that a broken one fails early."""
    for function in functions:
        paid(function, [example], [Completion("", [])])


def _function(spec: str) -> RewardFunction:
    home, _, name = spec.rpartition(":")
    if not home:
        raise RunloreError(f"reward.functions: {spec!r} should be module:function or file.py:function")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        names = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
    except Exception as error:  # It is the user's own code.
        raise RunloreError(f"reward.functions: cannot load {home}: {first_line(error)}") from None
    if not callable(function := names.get(name)) or not hasattr(function, "__name__"):
        raise RunloreError(f"reward.functions: {home} has no function {name}")
    return function  # type: ignore[no-any-return]


def _classifier(name: str, label: str | None) -> RewardFunction:
    tokenizer = pretrained(AutoTokenizer, name, "reward.model", truncation_side="left")
    model, loading = pretrained(
        AutoModelForSequenceClassification, name, "reward.model", output_loading_info=True
    )
    if loading["missing_keys"]:
        raise RunloreError(f"reward.model: {name} is not a trained sequence classifier")
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    if label is not None and label not in labels:
        raise RunloreError(f"reward.label: should be {listing(labels, 20, 'or')}")
    chosen = len(labels) - 1 if label is None else labels.index(label)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    model.to(PartialState().device).eval()

    def text_of(prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return str(prompt + completion)
        if tokenizer.chat_template:
            return str(tokenizer.apply_chat_template(prompt + completion, tokenize=False))
        return "\n".join(message["content"] for message in prompt + completion)

    def reward_model(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        templated = bool(tokenizer.chat_template) and not isinstance(prompts[0], str)
        texts = list(map(text_of, prompts, completions))
        batch = tokenizer(
            texts, padding=True, truncation=True, add_special_tokens=not templated, return_tensors="pt"
        )
        with torch.no_grad():
            logits = model(**batch.to(model.device)).logits.float()
        others = logits[:, [index for index in range(len(labels)) if index != chosen]]
        return list((logits[:, chosen] - (others.logsumexp(dim=1) if len(labels) > 1 else 0)).tolist())

    return reward_model
