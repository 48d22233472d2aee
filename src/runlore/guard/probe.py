"""Takes each step's loss, gradient norm and metrics from a Trainer, which shows a callback none of them."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from runlore.live.history import Row, finite_mean


def calling_trainer() -> Any:
    """The Trainer whose own loop is calling, or None under another loop, such as that of TRL's old PPO."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.endswith("inner_training_loop"):
            return trainer if isinstance(trainer := frame.f_locals.get("self"), Trainer) else None
    return None


def why_no_restore(trainer: Any) -> str | None:
    if trainer is None:
        return "this trainer has a loop of its own"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        return "DeepSpeed or FSDP shards the optimiser"
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    if any(hasattr(weights, "device_mesh") for weights in trainer.model.parameters()) or "Zero" in optimizer:
        return "the weights or the optimiser are sharded"
    if "Lomo" in optimizer or "Dummy" in optimizer:
        return "this optimiser updates the weights during the backward pass"
    return None


class Probe:
    """Listens to two methods of one Trainer, and changes neither's result."""

    def __init__(self, trainer: Any, *, sees_gradients: bool) -> None:
        self._trainer, self._sees_gradients = trainer, sees_gradients
        self._losses: list[Any] = []
        self._norm: Any = None
        self._taken: dict[str, int] = {}
        self._replaced: list[tuple[Any, str, Any]] = []
        self._listen(trainer, "training_step", self._losses.append)
        self._listen(trainer.accelerator, "clip_grad_norm_", lambda norm: setattr(self, "_norm", norm))

    def _listen(self, owner: Any, name: str, hear: Callable[[Any], None]) -> None:
        method = getattr(owner, name)

        def listened(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            hear(result)
            return result

        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, listened)

    def detach(self) -> None:
        while self._replaced:
            owner, name, own = self._replaced.pop()
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

    @property
    def has_scaler(self) -> bool:
        """Whether fp16's loss scaler, which skips overflowing steps itself, is at work."""
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        return bool(scaler.is_enabled() if scaler else trainer.is_deepspeed_enabled and trainer.args.fp16)

    def measure(self) -> tuple[float, float | None]:
        """This process's loss for the step, and the gradient norm before clipping."""
        losses, norm = [float(part) for part in self._losses], self._gradient_norm()
        self._losses.clear()
        # A batch without labels has a loss of 0/0, and does no harm to the gradients.
        harmless = norm is not None and math.isfinite(norm)
        return sum(loss for loss in losses if not (harmless and math.isnan(loss))), norm

    def _gradient_norm(self) -> float | None:
        if self._norm is not None:
            return float(self._norm.full_tensor() if hasattr(self._norm, "full_tensor") else self._norm)
        if not self._sees_gradients:
            return None
        # transformers 4 takes no norm when it does not clip.
        norms = [w.grad.float().norm().cpu() for w in self._trainer.model.parameters() if w.grad is not None]
        scale = self._trainer.accelerator.scaler.get_scale() if self.has_scaler else 1
        return float(torch.stack(norms).norm()) / scale if norms else 0.0

    def weights_are_finite(self) -> bool:
        return all(bool(w.isfinite().all()) for w in self._trainer.model.parameters() if w.requires_grad)

    def withhold_update(self) -> None:
        if self.has_scaler and self._norm is None:
            # The scaler insists on having seen the gradients.
            self._trainer.accelerator.unscale_gradients()
        # Gradients of zero would still move the weights, by momentum and decay.
        self._trainer.optimizer.zero_grad(set_to_none=True)

    def step_metrics(self) -> Row:
        """What TRL has collected for its next row since the last step."""
        self._norm = None
        collected = getattr(self._trainer, "_metrics", None) or getattr(
            self._trainer, "_stored_metrics", None
        )
        row = {}
        for name, values in (collected or {}).get("train", {}).items():
            new = [v for v in values[self._taken.get(name, 0) :] if isinstance(v, int | float)]
            self._taken[name] = len(values)
            if new:
                row[name] = float(new[-1] if name == "num_tokens" else finite_mean(new))
        return row

    def row_was_logged(self) -> None:
        self._taken.clear()
