"""The output folder: whose it is, which of its checkpoints are whole, and writing into it atomically."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from runlore.errors import RunloreError
from runlore.files import write_text
from runlore.readers.folders import checkpoints_in
from runlore.train.settings import Config

CONFIG_FILE = "runlore.yaml"
STATE_FILE = "trainer_state.json"
HELD_OUT_FILE = "heldout.json"
STAGING = ".staging"
WARM_START = "warm-start"
HELD_OUT_SCREENS = "heldout"
# Written into a checkpoint after everything else.
_SEAL_FILE = "runlore_checkpoint.json"
_SEAL_VERSION = 1
_RESULTS = (
    STATE_FILE, HELD_OUT_FILE, STAGING, "adapter_config.json", "adapter_model.safetensors",
    "config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json",
    "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "training_args.bin",
    "processor_config.json", "preprocessor_config.json", "ref/adapter_*", "clicks.png", WARM_START,
    f"{HELD_OUT_SCREENS}/screenspot.json", f"{HELD_OUT_SCREENS}/screen-*.png",
    "imagined.png", "imagined.mp4", "metaworld-dataset", "value_head.safetensors",
    "ruined-*checkpoint-*", "_ruined-*checkpoint-*",
)  # fmt: skip


def check_free(folder: Path, *, resume: bool, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise RunloreError(f"{folder} is a file, not a folder")
    if overwrite or not folder.exists() or not any(folder.iterdir()):
        return
    ours = (folder / CONFIG_FILE).exists()
    if not (resume and ours):
        ways = "--resume to go on, --overwrite to start again" if ours else "--overwrite to write into it"
        raise RunloreError(f"{folder} is not empty. Pass {ways}, or name another folder")


def _results(folder: Path) -> list[Path]:
    return [path for pattern in _RESULTS for path in folder.glob(pattern)] + [
        path for _, path in checkpoints_in(folder)
    ]


def would_clear(folder: Path, path: Path) -> bool:
    folder, path = folder.resolve(), path.resolve()
    return path == folder or any(path.is_relative_to(result) for result in _results(folder))


def clear(folder: Path) -> None:
    """Remove an earlier run's results, and nothing else."""
    for path in _results(folder):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def run_folder(folder: Path) -> Path:
    """The settings of a checkpoint or a warm start are in the folder above it."""
    name = folder.resolve().name
    return folder.resolve().parent if name.startswith("checkpoint-") or name == WARM_START else folder


def write_config(folder: Path, config: Config) -> None:
    values = config.model_dump()
    # A token is for this launch alone.
    values["trainer"].pop("hub_token", None)
    write_text(folder / CONFIG_FILE, yaml.safe_dump(values, sort_keys=False))


def publish(folder: Path) -> None:
    """Move the staged results into place, the state last: its presence says that they are all there."""
    for path in sorted((folder / STAGING).iterdir(), key=lambda path: path.name == STATE_FILE):
        # TRL saves the reference of an adapter as a folder, which no rename replaces.
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
            shutil.rmtree(path)
        else:
            path.replace(folder / path.name)
    (folder / STAGING).rmdir()


def seal(checkpoint: Path, facts: dict[str, Any]) -> None:
    sizes = {
        path.relative_to(checkpoint).as_posix(): path.stat().st_size
        for path in checkpoint.rglob("*")
        if path.is_file()
    }
    sizes.pop(_SEAL_FILE, None)
    write_text(
        checkpoint / _SEAL_FILE, json.dumps({"version": _SEAL_VERSION, **facts, "files": sizes}, indent=2)
    )


def read_seal(checkpoint: Path) -> dict[str, Any] | None:
    """The seal's facts, if the checkpoint still has every file at its sealed size."""
    try:
        facts: dict[str, Any] = json.loads((checkpoint / _SEAL_FILE).read_bytes())
        if facts["version"] != _SEAL_VERSION:
            raise RunloreError(f"{checkpoint} was saved by a newer runlore")
        whole = all((checkpoint / name).stat().st_size == size for name, size in facts["files"].items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return facts if whole else None


def holds_progress(folder: Path) -> bool:
    """Whether there is a saved model, or a checkpoint that was whole once and is no longer."""
    spoilt = any((path / _SEAL_FILE).exists() and not read_seal(path) for _, path in checkpoints_in(folder))
    return spoilt or (folder / STATE_FILE).exists()
