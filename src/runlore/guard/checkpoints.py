"""Keeps the last good checkpoint on disk, and ruined ones out of a resume's way."""

import json
import shutil
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from runlore.files import write_text
from runlore.guard.patches import Patches
from runlore.live.history import History
from runlore.live.monitor import Monitor
from runlore.readers.folders import checkpoints_in

_MEMORY_FILE = "runlore_guard.json"
_MEMORY_VERSION = 1
# A checkpoint is trusted once the run has gone on soundly for this long after it.
_TRUSTED_AFTER_STEPS = 100


class Checkpoints:
    """Those of this run: the ones that it resumed among, and the ones that it has saved since."""

    def __init__(self, folder: Path, trainer: Any, args: Any, state: Any) -> None:
        self._folder, self._args, self._state = folder, args, state
        self._resumed_at: int = state.global_step
        self._saved: set[int] = set()
        self._limit: int | None = getattr(args, "save_total_limit", None)
        self._is_rotating, self._patches = False, Patches()
        for name in ("save_model", "_push_from_checkpoint") if trainer and self._limit else ():
            self._patches.wrap(trainer, name, self._with_own_limit)

    def _with_own_limit(self, save: Any, *arguments: Any, **options: Any) -> Any:
        """These write the arguments to disk."""
        held, self._args.save_total_limit = self._args.save_total_limit, self._limit
        try:
            return save(*arguments, **options)
        finally:
            self._args.save_total_limit = held

    def release(self) -> None:
        self._put_limit_back()
        self._patches.undo()

    def before_save(self) -> None:
        """The Trainer's rotation goes by age alone, so it is held off for this save."""
        if self._limit:
            self._args.save_total_limit, self._is_rotating = self._limit + len(self._all()) + 1, True

    def _put_limit_back(self) -> None:
        if self._is_rotating:
            self._args.save_total_limit = self._limit

    def after_save(self) -> None:
        self._saved.add(self._state.global_step)
        self._put_limit_back()

    def rotate(self, *, cautiously: bool) -> None:
        """If `cautiously`, also spare the newest trusted one, the next in line, and the last but one."""
        if not (self._is_rotating and self._limit):
            return
        paths, own = self._all(), self._own()
        # As the Trainer has it: the best and the newest stay, and the best counts towards the limit.
        ranked = sorted(paths, key=lambda step: (paths[step].name == self._best, step in own, step))
        kept = {*ranked[-self._limit :], *sorted(own)[-1 - cautiously :]}
        if cautiously:
            trusted = max(
                (step for step in own if step <= self._state.global_step - _TRUSTED_AFTER_STEPS), default=0
            )
            kept |= {trusted, min((step for step in own if step > trusted), default=0)}
        for step in paths.keys() - kept:
            shutil.rmtree(paths[step], ignore_errors=True)

    def last_good(self, step: int) -> Path | None:
        return next((path for saved, path in reversed(self._own().items()) if saved <= step), None)

    def set_aside(self, last_good_step: int) -> None:
        """Rename those after that step, so that no resume, rotation or push to the Hub takes them."""
        for step, path in self._own().items():
            if step > last_good_step and path.name != self._best:
                names = (f"_ruined-{f'{times}-' * (times > 1)}{path.name}" for times in count(1))
                path.rename(next(aside for aside in map(path.with_name, names) if not aside.exists()))

    @property
    def _best(self) -> str:
        return Path(self._state.best_model_checkpoint or "").name

    def _all(self) -> dict[int, Path]:
        return dict(checkpoints_in(self._folder))

    def _own(self) -> dict[int, Path]:
        return {
            step: path
            for step, path in self._all().items()
            if step <= self._resumed_at or step in self._saved
        }


def save_memory(checkpoint: Path, monitor: Monitor) -> None:
    if checkpoint.is_dir():
        memory = {"version": _MEMORY_VERSION, "resumes": monitor.resumes, "history": asdict(monitor.history)}
        write_text(checkpoint / _MEMORY_FILE, json.dumps(memory))


def load_memory(checkpoint: Path) -> tuple[History, list[int]] | None:
    """The history and resumes as of a checkpoint, if a guard saved them there."""
    try:
        memory = json.loads((checkpoint / _MEMORY_FILE).read_bytes())
        return (
            (History(**memory["history"]), memory["resumes"])
            if memory["version"] == _MEMORY_VERSION
            else None
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None
