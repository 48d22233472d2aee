"""The settings that files beside a log state: training_args.bin, args.json or a model card.

Only the fields named here are ever taken, since the arguments can hold an access token.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import jiter

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_SIDE_FILE_BYTES, mebibytes
from runlore.readers.trees import Tree, cause_of, name_of
from runlore.run import Given

_COUNTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "max_steps", "seed", "save_total_limit",
    "num_generations", "max_completion_length", "max_length", "num_processes", "effective_batch_size",
)  # fmt: skip
_REALS = (
    "learning_rate", "warmup_steps", "warmup_ratio", "num_train_epochs", "weight_decay", "max_grad_norm",
    "adam_beta1", "adam_beta2", "adam_epsilon", "beta", "kl_coef", "temperature",
)  # fmt: skip
_FLAGS = ("fp16", "bf16", "greater_is_better", "load_best_model_at_end")
_NAMES = ("lr_scheduler_type", "optim", "metric_for_best_model", "save_strategy", "loss_type")
_SCHEDULE_OPTIONS = (
    "num_cycles", "power", "lr_end", "timescale", "min_lr", "min_lr_rate", "min_lr_ratio", "warmup_lr_rate",
    "num_decay_steps", "num_stable_steps", "warmup_type", "decay_type", "factor", "patience",
)  # fmt: skip
_CARD_NAMES = {
    "train_batch_size": "per_device_train_batch_size",
    "total_train_batch_size": "effective_batch_size",
    "num_devices": "num_processes",
    "lr_scheduler_warmup_steps": "warmup_steps",
    "lr_scheduler_warmup_ratio": "warmup_ratio",
    "num_epochs": "num_train_epochs",
    "training_steps": "max_steps",
}
# Trackers log the model's config under the arguments, and before transformers 5 every config has generation
# settings. This one is never an argument, so it tells such a record.
_MODEL_MARK = "encoder_no_repeat_ngram_size"
# The settings that both can have, each with arguments that come only with a trainer's own.
_SHARED_WITH_MODEL = {
    "max_length": ("dataset_num_proc", "max_new_tokens"),
    "temperature": ("num_generations", "max_new_tokens", "response_length"),
}
_MODEL_MAX_LENGTH = 20


# Also the intervals, which a tracker's record of the arguments gives in place of a state.
STATED_NAMES = {
    *_COUNTS,
    *_REALS,
    *_FLAGS,
    *_NAMES,
    *(name for names in _SHARED_WITH_MODEL.values() for name in names),
    _MODEL_MARK,
    "lr_scheduler_kwargs",
    "logging_steps",
    "eval_steps",
    "save_steps",
}


def read_beside(tree: Tree, paths: Sequence[str]) -> tuple[dict[str, Given], tuple[str, ...]]:
    """The settings in these files, where the most exact kind wins, and the files that were unreadable."""
    given: dict[str, Given] = {}
    unread = []
    for name, read in SIDE_FILES.items():
        for path in (path for path in paths if name_of(path) == name):
            try:
                given = joined(given, given_by(read(_small_file(tree, path)), name))
                break
            except (RunloreError, OSError) as error:
                unread.append(f"{name}: {cause_of(error)}")
    return given, tuple(dict.fromkeys(unread))


def joined(first: Mapping[str, Given], second: Mapping[str, Given]) -> dict[str, Given]:
    # One warmup is enough: a second file's ratio must not join the first one's steps.
    has_warmup = first.keys() & {"warmup_steps", "warmup_ratio"}
    return {name: v for name, v in second.items() if not (has_warmup and name.startswith("warmup_"))} | dict(
        first
    )


def given_by(fields: Mapping[str, Any], source: str) -> dict[str, Given]:
    """The wanted settings among a run's arguments."""
    plain = {name: value.value if isinstance(value, Enum) else value for name, value in fields.items()}
    return {
        name: Given(value, source) for name, value in _wanted(plain).items() if not _is_models(name, plain)
    }


def _is_models(name: str, fields: Mapping[str, Any]) -> bool:
    """Whether this setting may have come from the model's config."""
    if _MODEL_MARK not in fields or name not in _SHARED_WITH_MODEL:
        return False
    # Some trainers have those arguments and call their limit `max_seq_length`, or have none.
    is_default = name == "max_length" and fields[name] == _MODEL_MAX_LENGTH
    return is_default or fields.keys().isdisjoint(_SHARED_WITH_MODEL[name])


def _small_file(tree: Tree, path: str) -> bytes:
    if tree.stamp(path).size > MAX_SIDE_FILE_BYTES:
        raise RunloreError(f"it is larger than the limit of {mebibytes(MAX_SIDE_FILE_BYTES)}")
    data = tree.read(path)
    if data.startswith(b"version https://git-lfs"):
        raise RunloreError("it is a Git LFS pointer")
    return data.removeprefix(b"\xef\xbb\xbf")


def _pickled(data: bytes) -> dict[str, Any]:
    from runlore.readers.static_pickle import Record, read_attributes

    fields = read_attributes(data)
    for name in _NAMES:
        # An enum is pickled as a call with its value.
        if isinstance(value := fields.get(name), Record) and isinstance(value.arguments, tuple):
            fields[name] = value.arguments[-1] if value.arguments else None
    state = fields.get("distributed_state")
    if isinstance(state, Record) and isinstance(state.attributes, dict):
        fields["num_processes"] = state.attributes.get("num_processes")
    return fields


def json_fields(data: bytes) -> dict[str, Any]:
    try:
        fields = jiter.from_json(data)
    except ValueError as error:
        raise RunloreError(f"it is not JSON ({error})") from None
    return fields if isinstance(fields, dict) else {}


def _model_card(data: bytes) -> dict[str, Any]:
    _, _, section = data.decode(errors="replace").partition("hyperparameters were used during training")
    fields: dict[str, Any] = {}
    for name, text in re.findall(r"(?m)^- (\w+): *(\S+)", section.split("\n#")[0]):
        try:
            fields[_CARD_NAMES.get(name, name)] = float(text)
        except ValueError:
            fields[_CARD_NAMES.get(name, name)] = text
    return fields


def _wanted(fields: dict[str, Any]) -> dict[str, Any]:
    settings = {name: fields[name] for name in _REALS if _is_real(fields.get(name)) and fields[name] >= 0}
    settings |= {
        name: int(fields[name])
        for name in _COUNTS
        if _is_real(fields.get(name)) and fields[name] >= (name != "seed")
    }
    settings |= {name: fields[name] for name in _FLAGS if isinstance(fields.get(name), bool)}
    settings |= {name: fields[name] for name in _NAMES if _is_name(fields.get(name))}
    if "lr_scheduler_type" in settings:
        settings["lr_scheduler_type"] = settings["lr_scheduler_type"].removeprefix("SchedulerType.").lower()
    options = fields.get("lr_scheduler_kwargs")
    if isinstance(options, dict):
        kept = {name: v for name in _SCHEDULE_OPTIONS if _is_real(v := options.get(name)) or _is_name(v)}
        settings |= {"lr_scheduler_kwargs": kept} if kept else {}
    return settings


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e15 and math.isfinite(value)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[\w./@-]{1,80}", value) is not None


SIDE_FILES: dict[str, Callable[[bytes], dict[str, Any]]] = {
    "training_args.bin": _pickled,
    "args.json": json_fields,
    "training_args.json": json_fields,
    "README.md": _model_card,
}
