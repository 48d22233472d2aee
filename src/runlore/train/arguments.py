"""A checked configuration as the engine's own arguments, fitted to this machine."""

import dataclasses
import math
import os
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from runlore.errors import RunloreError
from runlore.roles import direction_of
from runlore.schedules import DEEPSPEED_KINDS, REACTIVE_KINDS
from runlore.train.job import Launch
from runlore.train.settings import Config
from runlore.train.settings.schema import Recipe
from runlore.words import first_line, suggestion

Arguments = TypeVar("Arguments")

_PASSED_ON = (
    "learning_rate", "warmup_steps", "num_train_epochs", "optim", "weight_decay", "adam_beta1", "adam_beta2",
    "adam_epsilon", "max_grad_norm", "seed",
)  # fmt: skip
# Checkpoints and resuming rest on some of these, and the rest are for preparing data, which runlore does.
_RESERVED = (
    "output_dir", "save_strategy", "save_only_model", "resume_from_checkpoint", "ignore_data_skip",
    "eval_on_start", "eval_strategy", "packing", "eval_packing", "assistant_only_loss",
    "completion_only_loss", "dataset_kwargs", "dataset_text_field", "truncation_mode", "chat_template_path",
)  # fmt: skip


def on_cpu(config: Config) -> bool:
    asked = config.trainer.get("use_cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return bool(asked) or not torch.accelerator.is_available()


def training_arguments(
    kind: type[Arguments],
    config: Config,
    launch: Launch,
    *,
    rows: int | None,
    scores: tuple[str, ...],
    **own: Any,
) -> Arguments:
    """`rows` is the training set's size, None for a stream. `scores` are what evaluation gives, if any."""
    recipe, cpu = config.recipe, on_cpu(config)
    micro, accumulation, devices = _batch(recipe, launch, cpu)
    if rows is None and not recipe.max_steps:
        raise RunloreError("recipe.max_steps: streamed data has no length, so say how many steps to train")
    steps = recipe.max_steps or math.ceil(
        recipe.num_train_epochs * math.ceil((rows or 0) / (micro * devices * accumulation))
    )
    deepspeed_kind = recipe.lr_scheduler_type in DEEPSPEED_KINDS
    values = {
        **{name: getattr(recipe, name) for name in _PASSED_ON},
        "output_dir": str(launch.output),
        "lr_scheduler_type": "constant" if deepspeed_kind else recipe.lr_scheduler_type,
        "lr_scheduler_kwargs": {} if deepspeed_kind else recipe.lr_scheduler_kwargs,
        "max_steps": recipe.max_steps or -1,
        "per_device_train_batch_size": micro,
        "per_device_eval_batch_size": micro,
        "gradient_accumulation_steps": accumulation,
        "use_cpu": cpu,
        "ddp_backend": "gloo" if cpu and PartialState().num_processes > 1 else None,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": not cpu and torch.cuda.is_available(),
        "report_to": "none",
        **_precision(recipe, launch, cpu),
        **_intervals(recipe, launch, steps, scores),
        **own,
    }
    _check_extras(kind, config)
    try:
        return kind(**values | config.trainer)
    except (ValueError, TypeError, ImportError) as error:
        raise RunloreError(f"recipe or trainer: {first_line(error)}") from None


def _check_extras(kind: Any, config: Config) -> None:
    known = [field.name for field in dataclasses.fields(kind) if field.init]
    for name in config.trainer:
        if name in type(config.recipe).model_fields:
            raise RunloreError(f"trainer.{name}: set it as recipe.{name}")
        if name in _RESERVED:
            raise RunloreError(f"trainer.{name}: runlore sets this itself")
        if name not in known:
            raise RunloreError(f"there is no setting trainer.{name}.{suggestion(name, known)}")


def _batch(recipe: Recipe, launch: Launch, cpu: bool) -> tuple[int, int, int]:
    """Batch per device, accumulation and devices."""
    # A single process drives every GPU that it sees.
    devices = (
        PartialState().num_processes
        if cpu or PartialState().num_processes > 1
        else max(torch.cuda.device_count(), 1)
    )
    micro, effective = recipe.per_device_train_batch_size, recipe.effective_batch_size
    if not effective:
        return micro, recipe.gradient_accumulation_steps, devices
    share, left_over = divmod(effective, devices)
    if left_over:
        raise RunloreError(
            f"recipe.effective_batch_size: {effective} cannot be shared evenly among {devices} devices"
        )
    micro = next(size for size in range(min(micro, share), 0, -1) if not share % size)
    launch.say(
        f"The batch of {effective:,} is {micro} per device x {share // micro} "
        f"accumulated x {devices} device(s)."
    )
    return micro, share // micro, devices


def _precision(recipe: Recipe, launch: Launch, cpu: bool) -> dict[str, bool]:
    if cpu:
        if recipe.fp16 or recipe.bf16:
            launch.say("There is no GPU, so this run is in fp32.")
        return {"fp16": False, "bf16": False}
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    if recipe.bf16 and not has_bf16:
        launch.say("This device has no bf16, so this run is in fp32.")
    bf16 = has_bf16 and not recipe.fp16 and recipe.bf16 is not False
    by_default = recipe.fp16 is None and recipe.bf16 is None and torch.cuda.is_available() and not has_bf16
    return {"fp16": bool(recipe.fp16 or by_default), "bf16": bf16}


def _intervals(recipe: Recipe, launch: Launch, steps: int, scores: tuple[str, ...]) -> dict[str, Any]:
    # An interval from a longer run would leave this one without a row.
    logging = recipe.logging_steps if 0 < (recipe.logging_steps or 0) <= steps else None
    logging = logging or min(max(steps // 100, 1), 10)
    evaluation = recipe.eval_steps or recipe.save_steps or logging * math.ceil(min(steps / 10, 500) / logging)
    values = {
        "logging_steps": logging,
        "save_steps": recipe.save_steps or evaluation,
        # The newest may be the one that a kill cut short.
        "save_total_limit": max(recipe.save_total_limit, 2),
    }
    chosen, greater = recipe.metric_for_best_model, recipe.greater_is_better
    if not scores:
        if recipe.load_best_model_at_end or recipe.lr_scheduler_type in REACTIVE_KINDS:
            raise RunloreError("data: this recipe follows evaluations, and there are no held-out rows")
        return values
    if chosen and chosen.removeprefix("eval_") not in scores:
        launch.say(f"This run does not measure {chosen}, so eval_{scores[0]} chooses the best checkpoint.")
        chosen, greater = f"eval_{scores[0]}", None
    elif not chosen and (recipe.load_best_model_at_end or recipe.lr_scheduler_type in REACTIVE_KINDS):
        chosen = f"eval_{scores[0]}"
    if chosen and greater is None:
        greater = direction_of(chosen) >= 0
    return values | {
        "eval_strategy": "steps",
        "eval_steps": evaluation,
        "eval_on_start": launch.checkpoint is None,
        "load_best_model_at_end": recipe.load_best_model_at_end,
        "metric_for_best_model": chosen,
        "greater_is_better": greater,
    }
