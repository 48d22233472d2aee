"""Copies of the trainable weights and the optimiser's state, in memory or on disk."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

# Adam keeps two fp32 numbers for each weight.
_OPTIMISER_BYTES = 8
_BYTES_PER_STEP_APART = 8 << 20
_FEWEST_STEPS_APART, _MOST_STEPS_APART = 10, 500
# Every tenth is kept longer, for a fault that is slow to show.
_LONG_LIVED = 10
_IN_MEMORY, _ON_DISK = 4, 2


class NoRoom(Exception):
    """The message says what is lacking."""


class Snapshots:
    def __init__(self, model: Any, optimizer: Any, memory: int, folder: Path, sharers: int) -> None:
        """`memory` bounds all snapshots of this process together. `sharers` processes write to `folder`."""
        self._optimizer = optimizer
        weights = [weights for weights in model.parameters() if weights.requires_grad]
        tracking = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._statistics = [buffer for module in tracking for buffer in module.buffers(recurse=False)]
        self._tensors = [*self._statistics, *weights]
        size = sum(w.numel() * (w.element_size() + _OPTIMISER_BYTES) for w in weights)
        self.interval = min(max(size // _BYTES_PER_STEP_APART, _FEWEST_STEPS_APART), _MOST_STEPS_APART)
        self._kept: dict[int, Any] = {}
        self._long_lived: list[int] = []
        self._taken = 0
        self._folder: Path | None = None
        if _IN_MEMORY * size > memory:
            folder.mkdir(parents=True, exist_ok=True)
            # Room for a checkpoint must be left too.
            if shutil.disk_usage(folder).free < (needed := (_ON_DISK * sharers + 1) * size):
                raise NoRoom(f"its snapshots need {needed / 2**30:.1f} GiB of disk")
            self._folder = Path(tempfile.mkdtemp(prefix=".runlore-snapshots-", dir=folder))

    @property
    def steps(self) -> list[int]:
        return list(self._kept)

    def take(self, step: int) -> None:
        if self._taken % _LONG_LIVED == 0 and not self._folder:
            self._long_lived = [*self._long_lived[-1:], step]
        self._taken += 1
        # Dropped first, so that the bound holds while the new one is made.
        for old in self.steps[:-1]:
            if old not in self._long_lived:
                self._drop(old)
        live = {"tensors": [t.detach() for t in self._tensors], "optimizer": self._optimizer.state_dict()}
        if self._folder:
            torch.save(live, self._folder / f"{step}.pt")
        self._kept[step] = None if self._folder else _copy(live)

    def restore(self, step: int) -> None:
        """Go back to a snapshot, at the present learning rate, and drop the later ones."""
        saved = self._load(step)
        with torch.no_grad():
            for tensor, earlier in zip(self._tensors, saved["tensors"], strict=True):
                tensor.copy_(earlier)
        groups = self._optimizer.state_dict()["param_groups"]
        # The optimiser would adopt the snapshot's own tensors, and go on to change them.
        self._optimizer.load_state_dict(
            {**saved["optimizer"], "state": _copy(saved["optimizer"]["state"]), "param_groups": groups}
        )
        for later in [kept for kept in self._kept if kept > step]:
            self._drop(later)

    def mend_statistics(self) -> None:
        """A NaN batch spoils batch normalisation's running averages in the forward pass already."""
        if self._kept and not all(bool(buffer.isfinite().all()) for buffer in self._statistics):
            for buffer, earlier in zip(self._statistics, self._load(self.steps[-1])["tensors"], strict=False):
                buffer.copy_(earlier)

    def discard(self) -> None:
        self._kept.clear()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, step: int) -> Any:
        if self._folder:
            return torch.load(self._folder / f"{step}.pt", map_location="cpu", weights_only=True, mmap=True)
        return self._kept[step]

    def _drop(self, step: int) -> None:
        del self._kept[step]
        if self._folder:
            (self._folder / f"{step}.pt").unlink()


def _copy(value: Any) -> Any:
    """A deep copy with its tensors on the host, where they cost the device nothing."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def lower_rate(optimizer: Any, scheduler: Any, factor: float) -> None:
    """In the scheduler's own state too, which a checkpoint then carries over a resume."""
    for group in optimizer.param_groups:
        for name in {"lr", "initial_lr"} & group.keys():
            group[name] = group[name] * factor
    schedulers = [getattr(scheduler, "scheduler", scheduler)]
    for one in schedulers:
        schedulers += getattr(one, "_schedulers", [])
        for name in ("base_lrs", "_last_lr"):
            if hasattr(one, name):
                setattr(one, name, [rate * factor for rate in getattr(one, name)])
