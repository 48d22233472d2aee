"""The training engines that runlore knows, a file each."""

from collections.abc import Iterable
from importlib import import_module

from runlore.engines.engine import Engine
from runlore.engines.plain import PLAIN
from runlore.engines.transformers import TRANSFORMERS

__all__ = ["PLAIN", "TRANSFORMERS", "Engine", "engine_named", "engines", "recognise"]

# The first whose sign shows is taken, so those with the loosest signs come last.
_MODULES = (
    "verl", "openrlhf", "stable_baselines3", "lerobot", "ultralytics", "mmengine", "fairseq", "megatron",
    "torchtitan", "nanogpt", "timm", "transformers", "lightning", "keras", "plain",
)  # fmt: skip
_known: list[Engine] = []


def engines() -> list[Engine]:
    """Imported on first use, since a trainer state needs none of the others. A plugin adds to the list."""
    if not _known:
        _known.extend(getattr(import_module(f"{__name__}.{name}"), name.upper()) for name in _MODULES)
    return _known


def engine_named(name: str) -> Engine:
    return (
        TRANSFORMERS if name == TRANSFORMERS.name else next((e for e in engines() if e.name == name), PLAIN)
    )


def recognise(keys: Iterable[str], lines: Iterable[str] = (), file: str = "") -> Engine:
    evidence = "\n".join([*keys, *(f"line {line}" for line in lines), f"file {file}"])
    return next((engine for engine in engines() if engine.shows_in(evidence)), PLAIN)
