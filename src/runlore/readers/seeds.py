"""A run's seed, from wherever it is stated: its log, a file of settings in its folder, or a checkpoint."""

import re
from contextlib import suppress

from runlore.errors import RunloreError
from runlore.readers.arguments import read_beside
from runlore.readers.folders import STATE_NAMES, Search, outside_checkpoint
from runlore.readers.trees import Disk, Tree, name_of, parent_of
from runlore.run import Run

_STATED = (
    r"""(?i)(?<![\w.-])(?:--|random_|manual_)?seed["']?(?: ?[:=] ?| set to | to | |\()(\d{1,10})\b(?!\.\d)"""
)
# Those of runlore, Lightning, Hydra, Ultralytics, Ray Tune and loops of one's own.
_SETTINGS_FILES = (
    "runlore.yaml", "hparams.yaml", ".hydra/config.yaml", "config.yaml", "config.yml", "args.yaml",
    "params.json", "hparams.json", "config.json",
)  # fmt: skip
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
    folder = outside_checkpoint(parent_of(path) if name_of(path) in STATE_NAMES else path)
    # A file beside a loose log may be any run's.
    if not (isinstance(tree, Disk) and tree.is_folder(folder)):
        return None
    with suppress(RunloreError):
        if given := read_beside(tree, Search(tree).alone(folder).side_files)[0].get("seed"):
            return int(given.value)
    for file in (f"{folder}/{name}" for name in _SETTINGS_FILES):
        with suppress(OSError):
            text = tree.read(file).decode(errors="replace") if tree.stamp(file).size < _MOST_BYTES else ""
            if (seed := seed_in(text)) is not None:
                return seed
    return None
