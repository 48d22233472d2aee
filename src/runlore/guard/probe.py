"""Takes each step's loss, gradient norm and metrics from a Trainer, which shows a callback none of them."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import Trainer

from runlore.guard.core import gradient_norm, is_fsdp1, optimisers_obstacle, whole
from runlore.guard.patches import Patches
from runlore.guard.zero import Gate
from runlore.live.history import Row, finite_mean


def calling_trainer() -> Any:
    """The Trainer whose own loop is calling, or None under another loop, such as that of TRL's old PPO."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.endswith("inner_training_loop"):
            return trainer if isinstance(trainer := frame.f_locals.get("self"), Trainer) else None
    return None


def engine_of(trainer: Any) -> Any:
    """DeepSpeed's, if it is in use."""
    return trainer.deepspeed if trainer and trainer.is_deepspeed_enabled else None


def why_no_restore(trainer: Any) -> str | None:
    if trainer is None:
        return "this trainer has a loop of its own"
    if trainer.is_fsdp_xla_enabled or is_fsdp1(trainer.model_wrapped):
        return "FSDP1 hides the weights (FSDP2 does not)"
    if engine := engine_of(trainer):
        is_opaque = getattr(engine.optimizer, "swap_optimizer", False) or not engine.basic_optimizer
        return "DeepSpeed keeps the optimiser on NVMe" if is_opaque else None
    return optimisers_obstacle(trainer.optimizer)


class Probe:
    """Listens to a few methods of one Trainer, and changes no result."""

    def __init__(self, trainer: Any, on_update: Callable[[], None], *, sees_gradients: bool) -> None:
        self._trainer, self._sees_gradients = trainer, sees_gradients
        self._losses: list[Any] = []
        self._norm: Any = None
        # The places in the epoch of this step's batches.
        self.batches: list[int] = []
        self._taken: dict[str, int] = {}
        self._patches = Patches()
        self.has_measured, self._gate = False, None
        self._patches.wrap(trainer.accelerator, "clip_grad_norm_", self._hear_norm)
        if sees_gradients and (engine := engine_of(trainer)):
            self._gate = Gate(engine, self._patches, on_update)
            self._patches.wrap(trainer.accelerator, "backward", self._hear_backward)
        else:
            self._patches.wrap(trainer, "training_step", self._hear_loss)

    def _hear_loss(self, step: Any, *arguments: Any, **options: Any) -> Any:
        # The loop's own count, which allows for batches that a resume passed over.
        self.batches.append(sys._getframe(1).f_locals.get("step", -1))
        self._losses.append(loss := step(*arguments, **options))
        return loss

    def _hear_backward(self, backward: Any, loss: Any, **options: Any) -> Any:
        self._losses.append(loss.detach())
        return backward(loss, **options)

    def _hear_norm(self, clip: Any, *arguments: Any, **options: Any) -> Any:
        self._norm = clip(*arguments, **options)
        return self._norm

    def detach(self) -> None:
        self._patches.undo()

    @property
    def has_scaler(self) -> bool:
        """Whether fp16's loss scaler, which skips overflowing steps itself, is at work."""
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        return bool(scaler.is_enabled() if scaler else trainer.is_deepspeed_enabled and trainer.args.fp16)

    def measure(self) -> tuple[float, float | None]:
        """This process's loss for the step, and the gradient norm before clipping."""
        self.has_measured, found = True, self._gradient_norm()
        parts = [torch.as_tensor(part) for part in (*self._losses, *[found] * (found is not None))]
        # One wait for the device.
        losses = torch.stack([part.to(parts[0].device).float().reshape(()) for part in parts]).tolist()
        norm = None if found is None else losses.pop()
        self._losses.clear()
        # A batch without labels has a loss of 0/0, and does no harm to the gradients.
        harmless = norm is not None and math.isfinite(norm)
        return sum(loss for loss in losses if not (harmless and math.isnan(loss))), norm

    def _gradient_norm(self) -> Any:
        if self._gate:
            return self._gate.norm
        if self._norm is not None:
            return whole(self._norm)
        if not self._sees_gradients:
            return None
        # transformers 4 takes no norm when it does not clip.
        norm = gradient_norm(self._trainer.model.parameters())
        return (
            norm / self._trainer.accelerator.scaler.scale(torch.ones_like(norm)) if self.has_scaler else norm
        )

    def withhold_update(self) -> None:
        if self._gate:
            self._gate.is_shut = True
            return
        if self.has_scaler and self._norm is None:
            # The scaler insists on having seen the gradients.
            self._trainer.accelerator.unscale_gradients()
        # Gradients of zero would still move the weights, by momentum and decay.
        self._trainer.optimizer.zero_grad(set_to_none=True)

    def step_metrics(self) -> Row:
        """What TRL has collected for its next row since the last step."""
        self._norm, self.batches, self.has_measured = None, [], False
        if self._gate:
            self._gate.reset()
        collected = getattr(self._trainer, "_metrics", None) or getattr(
            self._trainer, "_stored_metrics", None
        )
        row = {}
        for name, values in (collected or {}).get("train", {}).items():
            # axolotl keeps them beside the way to reduce them.
            values = values.get("values") if isinstance(values, Mapping) else values
            if not isinstance(values, list):
                continue
            new = [v for v in values[self._taken.get(name, 0) :] if isinstance(v, int | float)]
            self._taken[name] = len(values)
            if new:
                row[name] = float(new[-1] if name == "num_tokens" else finite_mean(new))
        return row

    def row_was_logged(self) -> None:
        self._taken.clear()
