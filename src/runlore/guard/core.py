"""What every guard does at a step, whatever the loop: withhold it or not, judge it, and restore."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, cast, get_args

import torch

from runlore.config import checked_ignore, checked_options
from runlore.errors import RunloreError
from runlore.guard.buffers import Buffers
from runlore.guard.ranks import Ranks
from runlore.guard.snapshots import NoRoom, Snapshots, is_sharded, local
from runlore.guard.zero import EngineSnapshots
from runlore.live.history import Row, as_row
from runlore.live.referee import BAD_BATCH_RULE, Mode, Order, Referee, Trace
from runlore.rules import NAN_RULE
from runlore.words import first_line, printable

# So many losses in a row that are not finite are no bad batch, though a loss scaler skips them.
_MOST_SCALER_SKIPS = 3
# A loss is worth tracing if it is this many times the highest of so many steps before it.
_SPIKE, _CALM_STEPS = 2, 16


@dataclass(frozen=True)
class Settings:
    mode: Mode
    max_tries: int
    snapshot_memory: int
    ignore: tuple[str, ...]
    options: Mapping[str, Mapping[str, float]]


def checked_settings(
    mode: Mode,
    max_tries: int,
    snapshot_memory: int,
    ignore: Iterable[str],
    options: Mapping[str, Mapping[str, float]] | None,
) -> Settings:
    if mode not in get_args(Mode):
        raise RunloreError(f'mode must be "warn", "stop" or "recover", not {mode!r}')
    for name, value in (("max_tries", max_tries), ("snapshot_memory", snapshot_memory)):
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise RunloreError(f"{name} must be a number of at least 0, not {value!r}")
    return Settings(mode, max_tries, snapshot_memory, checked_ignore(ignore), checked_options(options or {}))


def say(text: str) -> None:
    # Through tqdm where it is in use, which keeps its bar whole.
    write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
    write(printable(text), file=sys.stderr)


def say_failed(error: Exception) -> None:
    say(f"runlore guard failed ({type(error).__name__}: {first_line(error)}). Training goes on without it.")


def whole(tensor: Any) -> torch.Tensor:
    gathered: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def gradient_norm(weights: Iterable[Any]) -> torch.Tensor:
    """It stays on the device, so that the caller can wait for it together with the loss."""
    gradients = [
        w.grad.coalesce().values() if w.grad.is_sparse else w.grad for w in weights if w.grad is not None
    ]
    sides = ([g for g in gradients if is_sharded(g) == side] for side in (False, True))
    norms = [whole(torch.nn.utils.get_total_norm(own)).float() for own in sides if own]
    norm: torch.Tensor = torch.stack(norms).norm() if norms else torch.zeros(())
    return norm


def is_fsdp1(model: Any) -> bool:
    return any("FullyShardedDataParallel" in type(module).__name__ for module in model.modules())


def optimisers_obstacle(optimizer: Any) -> str | None:
    name = type(getattr(optimizer, "optimizer", optimizer)).__name__
    if "ZeroRedundancy" in name:
        return "the optimiser is sharded"
    if "Lomo" in name or "Dummy" in name:
        return "this optimiser updates the weights during the backward pass"
    return None


class Core:
    def __init__(
        self,
        settings: Settings,
        referee: Referee,
        model: Any,
        optimizer: Any,
        obstacle: str | None,
        step: int,
    ) -> None:
        """An `obstacle` keeps it from withholding an update, and so from restoring."""
        self.referee, self.order, self.obstacle = referee, Order(), obstacle
        self._settings, self._model, self._optimizer = settings, model, optimizer
        self._buffers = Buffers(model) if settings.mode != "warn" and not obstacle else None
        self._snapshots: Snapshots | EngineSnapshots | None = None
        self._last_snapshot, self._scaler_skips = step, 0
        self._loss, self._norm = math.nan, cast(float | None, None)
        self._withheld, self._was_broken, self._weights_are_finite = False, False, True
        # Whether this step is not finite, though the weights and the step before were.
        self.is_first_bad_batch = False
        # If this step's loss stands out: the usual one.
        self.spiked_from: float | None = None
        self._calm = deque[float](maxlen=_CALM_STEPS)

    def prepare_to_restore(self, folder: Path, ranks: Ranks, engine: Any = None) -> str | None:
        """Take the first snapshot, or say why there can be none. `engine` is DeepSpeed's."""
        if self.obstacle:
            return self.obstacle
        memory = self._settings.snapshot_memory
        try:
            self._snapshots = (
                EngineSnapshots(engine, folder, ranks)
                if engine
                else Snapshots(self._model, self._optimizer, memory, folder, ranks.count)
            )
        except NoRoom as lack:
            return str(lack)
        self._snapshots.take(self._last_snapshot)
        return None

    def fall_back_to_stop(self, obstacle: str | None, is_leader: bool) -> None:
        self.referee.mode = "stop"
        self.release()
        if is_leader:
            why = obstacle or "another process has no room for snapshots"
            say(f"runlore guard cannot restore this run, because {why}. It falls back to stop.")

    def withholds(self, loss: float, norm: float | None, has_scaler: bool) -> bool:
        """Whether the caller must leave this update out. All processes call it with the same numbers."""
        self._loss, self._norm = loss, norm
        overflowed = norm is not None and not math.isfinite(norm)
        # fp16's scaler skips such a step itself, and must see it to lower its scale.
        is_scalers = overflowed and has_scaler
        self._scaler_skips = self._scaler_skips + 1 if is_scalers and not math.isfinite(loss) else 0
        is_bad = overflowed and NAN_RULE not in self._settings.ignore
        self._withheld = bool(self._buffers) and not is_scalers and (is_bad or loss > self.order.ceiling)
        if self._buffers and (self._withheld or self._scaler_skips):
            self._buffers.put_back()
        is_broken = overflowed and (not is_scalers or bool(self._scaler_skips)) and not self.obstacle
        # In `warn` nothing is mended, so a look at each later step would only cost time.
        if is_broken and (self._withheld or not self._was_broken):
            self._weights_are_finite = weights_are_finite(self._model)
        self.is_first_bad_batch = is_broken and not self._was_broken and self._weights_are_finite
        self._was_broken, calm = is_broken, self._calm
        is_spike = len(calm) == _CALM_STEPS and not overflowed and 0 < min(calm) <= max(calm) < loss / _SPIKE
        self.spiked_from = median(calm) if is_spike else None
        calm.extend([loss] * math.isfinite(loss))
        return self._withheld

    def judge(self, row: Row, is_last: bool, trace: Trace | None) -> Order:
        """`row` has the step, and whatever else is known of it beside the loss and the norm."""
        if trace and not self.is_first_bad_batch:
            self.referee.suspect(int(row["step"]), trace)
        order = self._order_after(row, is_last)
        if trace and self.is_first_bad_batch and BAD_BATCH_RULE not in self._settings.ignore:
            self.referee.blame(int(row["step"]), BAD_BATCH_RULE, trace)
        return order

    def _order_after(self, row: Row, is_last: bool) -> Order:
        step, loss, norm = int(row["step"]), self._loss, self._norm
        snapshots: Sequence[int] = self._snapshots.steps if self._snapshots else []
        if 0 < self._scaler_skips < _MOST_SCALER_SKIPS and self._weights_are_finite:
            return self.referee.after_scalers_skip(step, loss)
        if self._withheld and (norm is None or math.isfinite(norm)):
            return self.referee.after_bad_batch(step, loss)
        if self._withheld:
            return self.referee.after_nan(step, loss, self._weights_are_finite, snapshots)
        measured = {"loss": loss} | ({} if norm is None else {"grad_norm": norm})
        return self.referee.after_step(as_row(measured | row), snapshots, is_last)

    def carry_out(self, order: Order, step: int) -> None:
        """`step` counts the updates that the weights have had."""
        self.order = order
        if self._snapshots and order.restore is not None:
            self._snapshots.restore(order.restore)
            self._last_snapshot = step
        elif self._snapshots and order.calm and step - self._last_snapshot >= self._snapshots.interval:
            self._snapshots.take(step)
            self._last_snapshot = step
        if self._buffers:
            self._buffers.keep()

    def release(self) -> None:
        if self._snapshots:
            self._snapshots.discard()
        self._snapshots = None


def weights_are_finite(model: Any) -> bool:
    """Of sharded weights, every process must ask."""
    trainable = [weights for weights in model.parameters() if weights.requires_grad]
    # ZeRO-3 keeps a process's shard beside an empty weight.
    sums = [local(getattr(w, "ds_tensor", w).detach()).abs().sum(dtype=torch.float32) for w in trainable]
    broken = not all(map(math.isfinite, sums))
    is_shared_out = any(is_sharded(w) or hasattr(w, "ds_tensor") for w in trainable)
    return not (any(Ranks(None).gathered(broken)) if is_shared_out else broken)
