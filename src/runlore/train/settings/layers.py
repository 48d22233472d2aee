"""Reads and merges the layers of a configuration: preset, file, log and flags."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from runlore.errors import RunloreError

Layer = dict[str, Any]

_MAX_CONFIG_BYTES = 1 << 20
# Setting a key on the left makes an earlier layer's keys on the right stale.
_SUPERSEDES = {
    "lr_scheduler_type": ("lr_scheduler_kwargs",),
    "max_steps": ("schedule_steps",),
    "num_train_epochs": ("max_steps", "schedule_steps"),
    "gradient_accumulation_steps": ("effective_batch_size",),
    "fp16": ("bf16",),
    "bf16": ("fp16",),
    "train": ("dataset", "builtin", "validation_split"),
    "dataset": ("train", "builtin"),
}

_MAY_BE_LOCAL = {
    "data": ("train", "validation", "dataset"),
    "model": ("name", "tokenizer", "autoencoder", "text_encoder"),
    "reward": ("model", "functions"),
}


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few nested aliases can stand for billions of values.
        if self.check_event(yaml.AliasEvent):
            raise RunloreError("YAML aliases are not supported")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise RunloreError(f"line {key.start_mark.line + 1} sets {key.value} a second time")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int:
    """YAML 1.1 reads 010 as 8."""
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)


def _parse(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RunloreError(f"it is not valid YAML{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise RunloreError("it is not YAML text") from None


def read_layer(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise RunloreError("it is larger than the limit of 1 MiB")
        layer = _parse(data)
        if not isinstance(layer, dict):
            raise RunloreError("expected sections such as model:, data: and recipe:")
    except (OSError, RunloreError) as error:
        raise RunloreError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
    return layer


def setting_layer(setting: str) -> Layer:
    """From `recipe.seed=1`."""
    target, equals, text = setting.partition("=")
    if not equals or "." not in target:
        raise RunloreError(f"--set takes SECTION.KEY=VALUE, as in recipe.seed=1, not {setting!r}")
    try:
        layer = _parse(text)
    except RunloreError as error:
        raise RunloreError(f"--set {target}: {error}") from None
    for key in reversed(target.split(".")):
        layer = {key: layer}
    return dict(layer)


def merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Layer:
    stale = {name for key, value in later.items() if value for name in _SUPERSEDES.get(key, ())}
    merged = {key: value for key, value in earlier.items() if key not in stale}
    for key, value in later.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def local_inputs(values: Layer) -> dict[str, list[str]]:
    """What the settings that may name a file or folder hold, by field."""
    found = {
        f"{section}.{key}": values.get(section, {}).get(key)
        for section, keys in _MAY_BE_LOCAL.items()
        for key in keys
    }
    return {field: [value] if isinstance(value, str) else value for field, value in found.items() if value}


def with_absolute_paths(values: Layer) -> Layer:
    """So that a stored configuration means the same from any working folder."""
    for field, names in local_inputs(values).items():
        section, key = field.split(".")
        absolute = [_absolute(name) for name in names]
        values[section][key] = absolute[0] if isinstance(values[section][key], str) else absolute
    return values


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    is_local = path.exists() or "*" in name or ".py:" in name
    return str(path.absolute()) if is_local else name
