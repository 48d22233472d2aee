"""A run's seed and other numbers, from its log, a checkpoint or a file of settings in its folder."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from runlore.errors import RunloreError
from runlore.readers.arguments import read_beside
from runlore.readers.folders import STATE_NAMES, Search, outside_checkpoint
from runlore.readers.trees import Disk, Tree, name_of, parent_of
from runlore.run import Run

_STATED = (
    r"""(?i)(?<![\w.-])(?:--|random_|manual_)?seed["']?"""
    r"""(?:[^\S\n]?[:=] ?["']?| set to | to | |\()(\d{1,10})\b(?!\.0*[1-9])"""
)
# Those of runlore, Lightning, Hydra, Ultralytics, Ray Tune and loops of one's own.
_SETTINGS_FILES = (
    "runlore.yaml", "hparams.yaml", ".hydra/config.yaml", "config.yaml", "config.yml", "args.yaml",
    "params.json", "hparams.json", "config.json", "args.json",
)  # fmt: skip
_NUMBER = (
    r"""(?m)(?<![\w.-])([A-Za-z]\w{0,40})"?: *"""
    r"""['"]?(-?\d{1,9}(?:\.\d*)?(?:[eE]-?\d\d?)?)['"]? *(?:[,}#]|\r|$)"""
)
# Words in the names of numbers that differ between repeats, or do not touch the result.
_NO_SETTINGS = frozenset({
    "seed", "state", "id", "pid", "port", "time", "timestamp", "date", "rank", "device", "gpu", "cuda", "job",
    "run", "trial", "index", "idx", "version", "workers",
})  # fmt: skip
_USUAL_NAMES = {
    "lr": "learning_rate",
    "lr0": "learning_rate",
    "base_lr": "learning_rate",
    "wd": "weight_decay",
}
_MOST_BYTES = 1 << 18


def seed_in(text: str) -> int | None:
    """None where the opening of this text states none, or several."""
    opening = text[:_MOST_BYTES]
    stated = set(map(int, re.findall(_STATED, opening))) if "seed" in opening.lower() else set()
    return stated.pop() if len(stated) == 1 else None


def seed_of(tree: Tree, path: str, run: Run) -> int | None:
    if given := run.given.get("seed"):
        return int(given.value)
    for fields in (run.state.stated.get("trial_params"), run.state.stated):
        if isinstance(fields, dict) and type(fields.get("seed")) is int:
            return int(fields["seed"])
    if not (folder := _own_folder(tree, path)):
        return None
    with suppress(RunloreError):
        if given := read_beside(tree, Search(tree).alone(folder).side_files)[0].get("seed"):
            return int(given.value)
    return next((seed for text in _texts(tree, folder) if (seed := seed_in(text)) is not None), None)


def numbers_of(tree: Tree, path: str) -> dict[str, float]:
    """The numeric settings in the run's folder, by their innermost names. One with two values is left out."""
    found = defaultdict(set)
    for text in _texts(tree, folder) if (folder := _own_folder(tree, path)) else ():
        for name, value in re.findall(_NUMBER, text):
            if _NO_SETTINGS.isdisjoint(name.lower().split("_")) or name.lower().startswith("lora"):
                found[_USUAL_NAMES.get(name.lower(), name)].add(float(value))
    single = {name: values.pop() for name, values in found.items() if len(values) == 1}
    return {name: int(value) if value.is_integer() else value for name, value in single.items()}


def _own_folder(tree: Tree, path: str) -> str | None:
    folder = outside_checkpoint(parent_of(path) if name_of(path) in STATE_NAMES else path)
    # A file beside a loose log may be any run's.
    return folder if isinstance(tree, Disk) and tree.is_folder(folder) else None


def _texts(tree: Tree, folder: str) -> Iterator[str]:
    for file in (f"{folder}/{name}" for name in _SETTINGS_FILES):
        with suppress(OSError):
            if tree.stamp(file).size < _MOST_BYTES:
                yield tree.read(file).decode(errors="replace")
