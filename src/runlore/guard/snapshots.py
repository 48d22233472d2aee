"""Copies of the trainable weights and the optimiser's state, in memory or on disk.

Of sharded ones, each process keeps its own shard.
"""

import copy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runlore.guard.buffers import Buffers

# Adam keeps two fp32 numbers for each weight.
_OPTIMISER_BYTES = 8
_BYTES_PER_STEP_APART = 8 << 20
_FEWEST_STEPS_APART, _MOST_STEPS_APART = 10, 500
# Every tenth is kept longer, for a fault that is slow to show.
_LONG_LIVED = 10
_IN_MEMORY, _ON_DISK = 4, 2


class NoRoom(Exception):
    """The message says what is lacking."""


@dataclass(frozen=True)
class _Place:
    """Stands for a tensor in a snapshot's layout."""

    index: int
    # Of a shard: the mesh and placements of the whole.
    sharding: tuple[Any, Any] | None
    shape: torch.Size
    stride: tuple[int, ...]

    def filled(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.sharding:
            return tensor
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(tensor, *self.sharding, shape=self.shape, stride=self.stride)


class Snapshots:
    def __init__(self, model: Any, optimizer: Any, memory: int, folder: Path, sharers: int) -> None:
        """`memory` bounds all snapshots of this process together. `sharers` processes write to `folder`."""
        self._optimizer = optimizer
        self._weights = [weights for weights in model.parameters() if weights.requires_grad]
        self._buffers = Buffers(model)
        size = size_of(model) // (sharers if any(map(is_sharded, self._weights)) else 1)
        self.interval = interval_for(size)
        # For each step, the layout of what was saved, and its tensors unless they are on disk.
        self._kept: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        self._long_lived: list[int] = []
        self._taken = 0
        self._folder = new_folder(folder, size, sharers) if _IN_MEMORY * size > memory else None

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
        tensors: list[torch.Tensor] = []

        def set_aside(tensor: Any) -> _Place:
            tensors.append(local(tensor.detach()))
            spec = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None
            return _Place(len(tensors) - 1, spec, tensor.shape, tensor.stride())

        live = [[*self._buffers.tensors, *self._weights], self._optimizer.state_dict()]
        layout = _copy(live, torch.Tensor, set_aside)
        if self._folder:
            torch.save(tensors, self._folder / f"{step}.pt")
        self._kept[step] = layout, [] if self._folder else [t.to("cpu", copy=True) for t in tensors]

    def restore(self, step: int) -> None:
        """Go back to a snapshot, at the present learning rate, and drop the later ones."""
        (places, state), tensors = self._kept[step]
        if self._folder:
            tensors = torch.load(
                self._folder / f"{step}.pt", map_location="cpu", weights_only=True, mmap=True
            )
        with torch.no_grad():
            for tensor, place in zip([*self._buffers.tensors, *self._weights], places, strict=True):
                local(tensor).copy_(tensors[place.index])
        # The optimiser would adopt the snapshot's own tensors, and go on to change them.
        state = _copy(state, _Place, lambda place: place.filled(tensors[place.index].clone()))
        self._optimizer.load_state_dict(
            {**state, "param_groups": self._optimizer.state_dict()["param_groups"]}
        )
        for later in [kept for kept in self._kept if kept > step]:
            self._drop(later)

    def discard(self) -> None:
        self._kept.clear()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _drop(self, step: int) -> None:
        del self._kept[step]
        if self._folder:
            (self._folder / f"{step}.pt").unlink()


def size_of(model: Any) -> int:
    """The bytes of a whole snapshot."""
    trainable = (weights for weights in model.parameters() if weights.requires_grad)
    return sum(getattr(w, "ds_numel", w.numel()) * (w.element_size() + _OPTIMISER_BYTES) for w in trainable)


def interval_for(size: int) -> int:
    return min(max(size // _BYTES_PER_STEP_APART, _FEWEST_STEPS_APART), _MOST_STEPS_APART)


def new_folder(parent: Path, size: int, sharers: int) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    # Room for a checkpoint must be left too.
    if shutil.disk_usage(parent).free < (needed := (_ON_DISK * sharers + 1) * size):
        raise NoRoom(f"its snapshots need {needed / 2**30:.1f} GiB of disk")
    # The Trainer pushes to the Hub whatever does not begin with an underscore.
    return Path(tempfile.mkdtemp(prefix="_runlore-snapshots-", dir=parent)).absolute()


def _copy(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A deep copy with each value of that kind changed.

    GaLore's state holds objects, which stay in memory.
    """
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _copy(item, kind, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, kind, change) for item in value)
    return copy.deepcopy(value)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return own


def lower_rate(optimizer: Any, scheduler: Any, factor: float) -> None:
    """In the scheduler's own state too, which a checkpoint then carries over a resume."""
    for group in optimizer.param_groups:
        for name in {"lr", "initial_lr"} & group.keys():
            group[name] = group[name] * factor
    schedulers = [getattr(scheduler, "scheduler", scheduler)]
    for one in schedulers:
        schedulers += getattr(one, "_schedulers", [])
        # The last four are DeepSpeed's.
        for name in ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "delta_lrs", "org_lrs"):
            if hasattr(one, name):
                setattr(one, name, [rate * factor for rate in getattr(one, name)])
