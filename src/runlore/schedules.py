"""Learning-rate schedules of transformers and DeepSpeed, as functions of the scheduler's step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from runlore.stats import Floats

DEEPSPEED_KINDS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
# These follow evaluations instead of a formula.
REACTIVE_KINDS = ("reduce_lr_on_plateau", "greedy")
ENDLESS_KINDS = ("constant", "inverse_sqrt", "WarmupLR")
# These count the step in progress as done, so their decay runs one step ahead.
_EAGER_KINDS = ("cosine_warmup_with_min_lr", "WarmupCosineLR")
_CURVES = {
    "linear": "linear",
    "polynomial": "linear",
    "WarmupDecayLR": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "WarmupCosineLR": "cosine",
}


def decay_curve(curve: str, progress: Floats, power: float | Floats = 1.0) -> Floats:
    """From 1 at progress 0 to 0 at progress 1. As in transformers, a cosine then climbs back."""
    share: Floats
    if curve == "cosine":
        share = 0.5 * (1 + np.cos(np.pi * progress))
    elif curve == "1-sqrt":
        share = 1 - np.sqrt(np.clip(progress, 0, 1))
    else:
        share = np.maximum(1 - progress, 0) ** power
    return share


@dataclass(frozen=True)
class Schedule:
    """A warmup from `start_ratio` to `peak`, then a decay to a floor at step `length`."""

    kind: str
    peak: float = 1.0
    warmup: float = 0
    length: int = 0
    floor: float = 0.0
    floor_ratio: float = 0.0
    start_ratio: float | None = None
    cycles: float = 0.5
    power: float = 1.0
    warmup_curve: str = "linear"
    # warmup_stable_decay alone.
    decay_steps: int = 0
    stable_decay_curve: str = "cosine"
    # inverse_sqrt alone: timescale minus warmup. None is the library's default.
    timescale_shift: int | None = None
    # WarmupCosineLR alone: older releases of DeepSpeed let it climb back after its end.
    unclamped: bool = False
    # Scheduler steps per optimiser step: accelerate steps a prepared scheduler once per process.
    stride: int = 1

    @property
    def name(self) -> str:
        return "constant_with_warmup" if self.kind == "constant" and self.warmup else self.kind

    @property
    def lowest(self) -> float:
        return self.floor + max(self.floor_ratio, 0) * self.peak

    @property
    def rebounds(self) -> bool:
        """Whether the rate climbs back after step `length`."""
        return _CURVES.get(self.kind) == "cosine" and (self.kind != "WarmupCosineLR" or self.unclamped)

    def rates(self, updates: Floats) -> Floats:
        """The rate after each number of optimiser updates."""
        scale, rest = self.terms(updates, np.asarray(float(self.warmup)))
        return self.peak * scale + rest

    def terms(self, updates: Floats, warmup: Floats) -> tuple[Floats, Floats]:
        """The rate as `peak * scale + rest`, for any warmups that broadcast against `updates`."""
        steps = updates * self.stride
        warming = steps < warmup
        share = self._decay(steps, warmup)
        scale, rest = self.floor_ratio + (1 - self.floor_ratio) * share, self.floor * (1 - share)
        if self.floor_ratio < 0:
            scale = np.maximum(scale, 0)
        if warming.any():
            rise, start = self._rise(steps, warmup), self.start_ratio or 0.0
            start_rate = self.floor if self.kind in DEEPSPEED_KINDS else 0.0
            scale = np.where(warming, start + (1 - start) * rise, scale)
            rest = np.where(warming, start_rate * (1 - rise), rest)
        return scale, rest

    def _rise(self, steps: Floats, warmup: Floats) -> Floats:
        if self.warmup_curve == "log":
            rise: Floats = np.log(np.maximum(steps, 0) + 1) / np.log(np.maximum(warmup, 2))
            return rise
        if self.kind == "cosine_warmup_with_min_lr":
            if self.start_ratio is None:
                return (steps + 1) / np.maximum(warmup, 1)
            return steps / np.maximum(warmup - 1, 1)
        progress = steps / np.maximum(warmup, 1)
        return progress if self.warmup_curve == "linear" else decay_curve(self.warmup_curve, 1 - progress)

    def _decay(self, steps: Floats, warmup: Floats) -> Floats:
        if self.kind == "inverse_sqrt":
            default = np.where(warmup > 0, warmup, 10_000)
            timescale = default if self.timescale_shift is None else warmup + self.timescale_shift
            timescale = np.maximum(timescale, 1)
            return np.sqrt(timescale / (np.maximum(steps - warmup, 0) + timescale))
        if self.kind in ENDLESS_KINDS:
            return np.ones(np.broadcast_shapes(steps.shape, warmup.shape))
        if self.kind == "warmup_stable_decay":
            progress = (steps - (self.length - self.decay_steps)) / max(self.decay_steps, 1) + 0 * warmup
            turns = 2 * self.cycles if self.stable_decay_curve == "cosine" else 1
            share = decay_curve(self.stable_decay_curve, turns * np.clip(progress, 0, 1))
            return np.where(progress < 1, share, 0.0)
        span = np.maximum(self.length - warmup, 1)
        progress = (steps - warmup + (self.kind in _EAGER_KINDS)) / span
        if self.kind == "cosine_with_restarts":
            return np.where(progress < 1, decay_curve("cosine", (self.cycles * progress) % 1), 0.0)
        if _CURVES[self.kind] == "cosine":
            return decay_curve(
                "cosine", 2 * self.cycles * (progress if self.rebounds else np.minimum(progress, 1))
            )
        return np.maximum((self.length - steps) / span, 0) ** self.power

    def options(self) -> dict[str, Any]:
        """`lr_scheduler_kwargs` (or DeepSpeed's `params`), leaving out what is the default."""
        floor_ratio = self.floor_ratio or float(f"{self.floor / self.peak:.12g}")
        floor = {"min_lr": self.floor} if self.floor else {"min_lr_rate": self.floor_ratio}
        shift = self.timescale_shift
        deepspeed = {"warmup_type": (self.warmup_curve, "log")}
        cycles: dict[str, tuple[Any, Any]] = {"num_cycles": (self.cycles, 0.5)}
        # Each option is (value, default).
        by_kind: dict[str, dict[str, tuple[Any, Any]]] = {
            "cosine": cycles,
            "cosine_with_restarts": {"num_cycles": (int(self.cycles), 1)},
            "polynomial": {"lr_end": (self.lowest, 1e-7), "power": (self.power, 1)},
            "inverse_sqrt": {"timescale": (None if shift is None else self.warmup + shift, None)},
            "cosine_with_min_lr": {**{name: (value, None) for name, value in floor.items()}, **cycles},
            "cosine_warmup_with_min_lr": {
                **{name: (value, None) for name, value in floor.items()},
                "warmup_lr_rate": (self.start_ratio, None),
                **cycles,
            },
            "warmup_stable_decay": {
                "num_decay_steps": (self.decay_steps, None),
                "decay_type": (self.stable_decay_curve, "cosine"),
                "warmup_type": (self.warmup_curve, "linear"),
                "min_lr_ratio": (floor_ratio, 0),
                **cycles,
            },
            "WarmupLR": {**deepspeed, "warmup_min_lr": (self.floor, 0)},
            "WarmupDecayLR": {**deepspeed, "warmup_min_lr": (self.floor, 0)},
            "WarmupCosineLR": {
                **deepspeed,
                "cos_min_ratio": (floor_ratio, 1e-4),
                "warmup_min_ratio": (self.start_ratio or 0, 0),
            },
        }
        options = by_kind.get(self.kind, {})
        return {name: value for name, (value, default) in options.items() if value != default}


def from_arguments(
    name: str, peak: float, warmup: int, length: int, options: dict[str, Any]
) -> Schedule | None:
    """The schedule that these `TrainingArguments` build; None for one that has no formula."""
    kind = "constant" if name == "constant_with_warmup" else name
    if kind not in {*_CURVES, *ENDLESS_KINDS, "cosine_with_restarts", "warmup_stable_decay"}:
        return None
    try:
        if kind in DEEPSPEED_KINDS:
            return _deepspeed(kind, peak, warmup, length, options)
        floor_ratio = float(options.get("min_lr_rate") or options.get("min_lr_ratio") or 0)
        decay_steps = int(options.get("num_decay_steps") or 0)
        stable, timescale = options.get("num_stable_steps"), options.get("timescale")
        start_ratio = floor_ratio if kind == "warmup_stable_decay" else options.get("warmup_lr_rate")
        return Schedule(
            kind,
            peak,
            0 if name == "constant" else warmup,
            length if stable is None else warmup + int(stable) + decay_steps,
            floor=float(options.get("min_lr") or options.get("lr_end", 1e-7 if kind == "polynomial" else 0)),
            floor_ratio=floor_ratio,
            start_ratio=None if start_ratio is None else float(start_ratio),
            cycles=float(options.get("num_cycles", 1 if kind == "cosine_with_restarts" else 0.5)),
            power=float(options.get("power", 1)),
            warmup_curve=str(options.get("warmup_type", "linear")),
            decay_steps=decay_steps,
            stable_decay_curve=str(options.get("decay_type", "cosine")),
            timescale_shift=None if timescale is None else int(timescale) - warmup,
        )
    except (TypeError, ValueError, OverflowError):
        return None


def _deepspeed(kind: str, peak: float, warmup: int, length: int, options: dict[str, Any]) -> Schedule:
    cosine = kind == "WarmupCosineLR"
    known = {"warmup_type", *(("cos_min_ratio", "warmup_min_ratio") if cosine else ("warmup_min_lr",))}
    if options.keys() - known or options.get("warmup_type", "log") not in ("log", "linear"):
        raise ValueError
    return Schedule(
        kind,
        peak,
        max(warmup, 2),
        length,
        floor=float(options.get("warmup_min_lr", 0)),
        floor_ratio=float(options.get("cos_min_ratio", 1e-4 if cosine else 0)),
        start_ratio=float(options.get("warmup_min_ratio", 0)),
        warmup_curve=options.get("warmup_type", "log"),
    )
