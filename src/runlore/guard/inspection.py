"""Gathers what the preflight's rules need from a Trainer."""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from runlore.guard import samples
from runlore.guard.trial import can_try, try_batch, twin, untouched
from runlore.readers.text.crashes import crash_in
from runlore.rules import RULES
from runlore.rules.setup._setup import UNTRAINED, Setup, Weight
from runlore.words import first_line, shorten

# The pass is there to show which weights are reached, and two rows are enough for that.
_TRIED_ROWS = 2
_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs", "classification_head")


def inspect(trainer: Any, loader: Any) -> Setup:
    with untouched(trainer):
        model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
        setup, rows, batches = _of_the_settings(trainer, model), [], []
        try:
            loader = loader or trainer.get_train_dataloader()
            if loader.batch_sampler is not None:
                size, collate = trainer._train_batch_size, twin(loader.collate_fn)
                rows = samples.sampled_rows(loader, trainer.train_dataset, size)
                batches = [collate(rows[start : start + size]) for start in range(0, len(rows), size)]
            # Blocks that are cut anywhere differ even where their text is the same.
            held_out = None if setup.is_wrapped else trainer.eval_dataset
            compared, shared = samples.shared_rows(trainer.train_dataset, held_out)
            setup = replace(setup, compared_rows=compared, shared_rows=shared)
        except Exception as error:
            setup = replace(setup, crash=_crash(error, "data-loader"))
        reached = None
        # A trainer that samples its own completions is given prompts, and no tensors.
        if batches and isinstance(batches[0], Mapping) and any(map(torch.is_tensor, batches[0].values())):
            setup = replace(
                _with_batches(setup, trainer, model, batches), is_in_order=samples.is_in_order(loader)
            )
            fits = all(low >= 0 and high < size for low, high, size in setup.indices.values())
            if fits and can_try(trainer):
                try:
                    loss, reached, _ = try_batch(trainer, collate(rows[: min(_TRIED_ROWS, size)]))
                    setup = replace(setup, first_loss=loss)
                except Exception as error:
                    setup = replace(setup, crash=_crash_of_pass(trainer, collate(rows[:size]), error))
        elif batches:
            setup = replace(setup, kind="reinforcement")
        return replace(setup, weights=_weights(trainer, reached))


def _crash_of_pass(trainer: Any, batch: Any, error: Exception) -> tuple[str, str] | None:
    """Only what training itself would meet: a loss may need a whole batch, or a step of the trainer's own."""
    if isinstance(error, torch.OutOfMemoryError) or not _is_librarys(trainer.__class__.training_step):
        return None
    try:
        try_batch(trainer, batch)
    except Exception as again:
        return _crash(again, "run-ended-early")
    return None


def _crash(error: Exception, unknown: str) -> tuple[str, str]:
    crash = crash_in("".join(traceback.format_exception(error)))
    rule = crash.rule if crash and crash.rule in RULES else unknown
    return rule, shorten(f"{type(error).__name__}: {first_line(error)}", 300)


def _is_librarys(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(("transformers.", "trl."))


def _tokenizer(trainer: Any) -> Any:
    holders = (trainer.processing_class, trainer.data_collator)
    found = (getattr(holder, "tokenizer", holder) for holder in holders)
    return next((one for one in found if isinstance(one, PreTrainedTokenizerBase)), None)


def _of_the_settings(trainer: Any, model: Any) -> Setup:
    args, tokenizer, config = trainer.args, _tokenizer(trainer), getattr(model, "config", None)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    custom = getattr(trainer, "optimizer_cls_and_kwargs", None)
    if optimizer:
        optimiser, rate = (
            type(optimizer).__name__,
            max(g.get("initial_lr", g.get("lr")) or 0 for g in optimizer.param_groups),
        )
    else:
        optimiser, rate = (
            (custom[0].__name__, custom[1].get("lr", 0)) if custom else (str(args.optim), args.learning_rate)
        )
    ends = [
        getattr(holder, "eos_token_id", None)
        for holder in (tokenizer, getattr(model, "generation_config", config))
    ]
    adapters = getattr(trainer.model, "peft_config", {}).values()
    settings = getattr(config, "__dict__", {})
    return Setup(
        kind=_kind(trainer, model),
        has_own_loss=isinstance(model, PreTrainedModel)
        and _is_librarys(trainer.compute_loss)
        and not trainer.compute_loss_func,
        decode=tokenizer.decode if tokenizer is not None else None,
        end_tokens={
            token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
        },
        pad_token=getattr(tokenizer, "pad_token_id", None),
        start_token=getattr(tokenizer, "bos_token_id", None),
        special_tokens={
            place: str(token) for place, token in getattr(tokenizer, "added_tokens_decoder", {}).items()
        },
        chat_template=str(getattr(tokenizer, "chat_template", None) or ""),
        max_length=getattr(args, "max_length", None) or 0,
        is_wrapped=bool(getattr(args, "packing", False))
        and getattr(args, "packing_strategy", "") == "wrapped",
        class_count=getattr(config, "num_labels", 0),
        skips_layers=any(
            value
            for name, value in settings.items()
            if name.endswith(("layerdrop", "_experts", "vision_config"))
        ),
        is_pretrained=bool(getattr(config, "_name_or_path", "")),
        adapter=next((str(getattr(one.peft_type, "value", one.peft_type)) for one in adapters), ""),
        optimiser=optimiser,
        learning_rate=float(rate),
    )


def _kind(trainer: Any, model: Any) -> str:
    name, trainers = type(model).__name__, " ".join(kind.__name__ for kind in type(trainer).__mro__)
    if any(f"{word}Trainer" in trainers for word in ("DPO", "KTO", "ORPO", "CPO", "BCO", "Reward")):
        return "preference"
    if any(f"{word}TRAINER" in trainers.upper() for word in ("PPO", "GRPO", "RLOO")):
        return "reinforcement"
    if not isinstance(model, PreTrainedModel):
        return "other"
    if name.endswith(("Classification", "MaskedLM")):
        return "masked" if name.endswith("MaskedLM") else "classifier"
    return "other" if not model.can_generate() else "seq2seq" if model.config.is_encoder_decoder else "causal"


def _with_batches(setup: Setup, trainer: Any, model: Any, batches: list[Any]) -> Setup:
    def values(name: str) -> torch.Tensor:
        parts = [one[name].flatten().cpu() for one in batches if torch.is_tensor(one.get(name))]
        return torch.cat(parts) if parts else torch.zeros(0)

    if not isinstance(model, PreTrainedModel):
        return setup
    tokenizer, config = _tokenizer(trainer), model.config
    pad = getattr(config if tokenizer is None else tokenizer, "pad_token_id", None)
    is_text = (
        setup.generates or setup.kind == "masked" or type(model).__name__.endswith("TokenClassification")
    )
    examples = [
        e for one in batches if is_text for e in samples.examples_in(one, setup.kind, pad, setup.end_tokens)
    ]
    tokens, labels, indices = values("input_ids"), values("labels"), {}
    embedding: Any = model.get_input_embeddings() if len(tokens) else None
    # A model of several modalities has ids that stand for images, and are never looked up.
    if hasattr(embedding, "num_embeddings") and config.get_text_config() is config:
        indices["token"] = (int(tokens.min()), int(tokens.max()), embedding.num_embeddings)
    classes = labels[labels != UNTRAINED]
    is_single = setup.kind == "classifier" and setup.class_count > 1 and not labels.is_floating_point()
    if is_single and len(classes) and setup.has_own_loss:
        indices["label"] = (int(classes.min()), int(classes.max()), setup.class_count)
    for name, table in model.named_modules() if len(tokens) and "position_ids" not in batches[0] else ():
        if name.endswith((".wpe", ".position_embeddings")) and isinstance(table, torch.nn.Embedding):
            # RoBERTa's positions begin after the pad token's.
            size = table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
            indices["position"] = (0, max(one["input_ids"].shape[-1] for one in batches) - 1, size)
    setup = replace(setup, examples=examples, indices=indices, classes=classes.tolist() if is_single else ())
    if not (setup.is_pretrained and any(not weights.requires_grad for weights in model.parameters())):
        return setup
    return _with_new_weights(setup, model, embedding, tokens)


def _with_new_weights(setup: Setup, model: Any, embedding: Any, tokens: torch.Tensor) -> Setup:
    """By the checkpoint's own configuration, where that is on this machine."""
    with suppress(OSError, ValueError):
        saved = type(model.config).from_pretrained(model.config._name_or_path, local_files_only=True)
        is_new = type(model).__name__ not in (saved.architectures or [type(model).__name__])
        is_resized = saved.num_labels != model.config.num_labels
        heads = [name for name, head in model.named_children() if name in _HEADS and [*head.parameters()]]
        known = getattr(saved, "vocab_size", None)
        return replace(
            setup,
            new_modules=heads if is_new else heads[-1:] * is_resized,
            new_tokens=tokens[tokens >= known].unique().tolist()
            if known and "token" in setup.indices
            else (),
            embedding=next(
                (name.rpartition(".")[2] for name, own in model.named_modules() if own is embedding), ""
            ),
        )
    return setup


def _weights(trainer: Any, reached: set[str] | None) -> list[Weight]:
    # Other optimisers hold shards or copies of the weights.
    groups = trainer.optimizer.param_groups if trainer.optimizer and can_try(trainer) else None
    optimised = groups and {id(weights) for group in groups for weights in group["params"]}
    return [
        Weight(
            name,
            getattr(weights, "ds_numel", weights.numel()),
            weights.requires_grad,
            None if reached is None else name in reached,
            id(weights) in optimised if optimised else None,
        )
        for name, weights in trainer.model.named_parameters()
    ]
