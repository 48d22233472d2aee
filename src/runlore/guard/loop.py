"""The guard of a hand-written loop."""

import math
import os
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from runlore.engines import PLAIN
from runlore.errors import RunloreError
from runlore.guard import traces
from runlore.guard.core import (
    Core,
    checked_settings,
    gradient_norm,
    is_fsdp1,
    optimisers_obstacle,
    say,
    say_failed,
    whole,
)
from runlore.guard.ranks import Ranks
from runlore.live.monitor import Monitor
from runlore.live.referee import Mode, Referee, Trace
from runlore.readers.guard_record import as_line
from runlore.report import Finding
from runlore.run import State

LOG_FOLDER = "runlore_logs"


class LoopGuard:
    """Call `check` between `backward()` and `optimizer.step()`, once a step, in every process.

    `mode`, `max_tries`, `snapshot_memory`, `ignore` and `options` are as for `Guard`. `scaler` is the loop's
    `GradScaler`. `max_steps` is the plan, and `step` the count so far on a resume. Rows are added to the file
    `log`, or else to a new one in the folder `runlore_logs`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        mode: Mode = "warn",
        *,
        scaler: Any = None,
        max_steps: int | None = None,
        step: int = 0,
        log: str | os.PathLike[str] | None = None,
        max_tries: int = 3,
        snapshot_memory: int = 2 << 30,
        ignore: Iterable[str] = (),
        options: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        settings = checked_settings(mode, max_tries, snapshot_memory, ignore, options)
        if not isinstance(model, torch.nn.Module) or not hasattr(optimizer, "param_groups"):
            raise RunloreError("LoopGuard takes a torch module and then its optimiser")
        if is_fsdp1(model):
            raise RunloreError("LoopGuard cannot see through FSDP1; shard the model with fully_shard")
        if "DeepSpeed" in type(model).__name__ + type(optimizer).__name__:
            raise RunloreError("LoopGuard cannot see DeepSpeed's gradients; only Guard, in a Trainer, can")
        self._model, self._optimizer, self._step, self._max_steps = model, optimizer, step, max_steps
        self._scaler: Any = scaler if scaler and scaler.is_enabled() else None
        self._ranks = Ranks(optimizer.param_groups[0]["params"][0].device)
        self.log_file = _started(log) if self._ranks.is_leader else None
        monitor = Monitor(
            State(max_steps=max_steps),
            {},
            settings.ignore,
            settings.options,
            is_unfiltered=True,
            engine=PLAIN.name,
        )
        self._referee = Referee(mode, monitor, max_tries)
        self._core = Core(settings, self._referee, model, optimizer, optimisers_obstacle(optimizer), step)
        self._release = weakref.finalize(self, self._core.release)
        self._rate = _LoweredRate(optimizer)
        self._failed = self.stopped = False
        if mode == "recover":
            obstacle = self._core.prepare_to_restore(
                Path(log).parent if log else Path(LOG_FOLDER), self._ranks
            )
            if self._ranks.sums(bool(obstacle))[0]:
                self._core.fall_back_to_stop(obstacle, self._ranks.is_leader)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._referee.findings)

    @property
    def is_sound(self) -> bool:
        """Whether the weights are worth a checkpoint: not while a fault stands."""
        return self._core.order.sound

    def check(self, loss: Any, rows: Sequence[int] | None = None) -> bool:
        """Whether to make this update. `rows` are the batch's places in the data set.

        `loss` is the step's, not multiplied by the scaler. Of several values, the mean is taken; and if there
        is one for each of `rows`, a NaN or a spike is traced to the guilty ones.
        """
        if self.stopped or not self._release.alive:
            return not self.stopped
        self._step += 1
        losses, measured = torch.zeros(0), torch.zeros(2)
        try:
            losses = _flat(loss)
            measured = torch.stack([losses.mean(), self._norm().to(losses.device)])
        except Exception as error:
            self._fail(error)
        # Every process gets the same numbers, and so comes to the same order with no further exchange.
        mean, norm, failed = self._ranks.means(torch.cat([measured, measured.new_full([1], self._failed)]))
        if failed:
            self._stand_down()
            return True
        try:
            return self._judge(mean, norm, losses, rows)
        except Exception as error:
            self._fail(error)
            return True

    def evaluated(self, **scores: Any) -> None:
        """Add held-out results to the log, as in `guard.evaluated(val_loss=0.4, val_accuracy=0.9)`."""
        pairs = " | ".join(f"{name} {float(value):.7g}" for name, value in scores.items())
        self._write(f"step {self._step} | {pairs}")

    def close(self) -> None:
        """Take a last look, note in the log that the run has ended, and free the snapshots."""
        if self._release.alive and not self.stopped:
            self._referee.monitor.survey(final=True)
            self._referee.report(self._step)
            self._publish()
            self._write("Training finished")
        self._stand_down()

    def _norm(self) -> torch.Tensor:
        norm = gradient_norm(weights for group in self._optimizer.param_groups for weights in group["params"])
        return norm / self._scaler.scale(torch.ones_like(norm)) if self._is_scaled else norm

    @property
    def _is_scaled(self) -> bool:
        """A loop that clips has unscaled its gradients by now, and another has not."""
        return (
            bool(self._scaler)
            and self._scaler._per_optimizer_states[id(self._optimizer)]["stage"].name == "READY"
        )

    def _judge(self, loss: float, norm: float, losses: torch.Tensor, rows: Sequence[int] | None) -> bool:
        step, rate = self._step, self._rate.scheduled
        withheld = self._core.withholds(loss, norm, bool(self._scaler))
        trace = self._trace(losses, rows) if self._core.is_first_bad_batch or self._core.spiked_from else None
        order = self._core.judge({"step": step, "learning_rate": rate}, step == self._max_steps, trace)
        self._core.carry_out(order, step - 1)
        self._rate.factor, self.stopped = self._referee.rate_factor, order.stop
        plan = f"/{self._max_steps}" if self._max_steps else ""
        self._write(
            f"step {step}{plan} | loss {loss:.7g} | grad_norm {norm:.7g} | lr {rate * self._rate.factor!r}"
        )
        self._publish()
        goes_on = not (withheld or order.stop or order.restore is not None)
        if not goes_on:
            if self._is_scaled:
                # `scaler.update()` insists on having seen the gradients.
                self._scaler.unscale_(self._optimizer)
            self._optimizer.zero_grad(set_to_none=True)
        if order.stop:
            self._stand_down()
        return goes_on

    def _trace(self, losses: torch.Tensor, rows: Sequence[int] | None) -> Trace | None:
        places, values = [] if rows is None else [int(row) for row in rows], losses.tolist()
        is_each = len(places) == len(values)
        own = dict(zip(places, values if is_each else repeat(losses.mean().item()), strict=False))
        parts = self._ranks.gathered(own)
        own = {row: loss for part in parts for row, loss in part.items()}
        if usual := self._core.spiked_from:
            return traces.of_spike(own, usual) if is_each else None
        guilty = sorted(row for row, loss in own.items() if not math.isfinite(loss))
        is_narrowed = is_each and not any(part and part.keys() <= {*guilty} for part in parts)
        text = "The loss is not finite for" if is_narrowed else "That batch held"
        return Trace(f"{text} {traces.named_rows(guilty)}.", {"rows": guilty}) if guilty else None

    def _publish(self) -> None:
        for item in self._referee.news if self._ranks.is_leader else ():
            say(line := as_line(item))
            self._write(line)
        self._referee.news = []

    def _write(self, line: str) -> None:
        if self.log_file:
            try:
                with self.log_file.open("a", encoding="utf-8") as file:
                    file.write(f"{line}\n")
            except OSError as error:
                say(
                    f"runlore guard cannot write {self.log_file} ({error.strerror}), and goes on without "
                    "a log."
                )
                self.log_file = None

    def _fail(self, error: Exception) -> None:
        """It is passed on at the next exchange, so that all processes stand down together."""
        if not self._failed:
            say_failed(error)
        self._failed = True

    def _stand_down(self) -> None:
        self._release()
        self._rate.release()


class _LoweredRate:
    """Lowers the rate only while the optimiser steps, so that any scheduler goes on as it was."""

    def __init__(self, optimizer: Any) -> None:
        self.factor, self._optimizer, self._held = (
            1.0,
            getattr(optimizer, "optimizer", optimizer),
            list[Any](),
        )
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._lower),
            self._optimizer.register_step_post_hook(self._put_back),
        ]

    @property
    def scheduled(self) -> float:
        return float((self._held[0] if self._held else self._optimizer.param_groups[0].get("lr")) or 0)

    def _lower(self, *_: Any) -> None:
        for group in self._optimizer.param_groups if self.factor != 1 and not self._held else ():
            self._held.append(group["lr"])
            group["lr"] = group["lr"] * self.factor

    def _put_back(self, *_: Any) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._held, strict=False):
            group["lr"] = rate
        self._held = []

    def release(self) -> None:
        self._put_back()
        for hook in self._hooks:
            hook.remove()


def _flat(loss: Any) -> torch.Tensor:
    parts = loss if isinstance(loss, list | tuple) else [loss]
    return torch.cat([whole(torch.as_tensor(part).detach()).float().flatten() for part in parts])


def new_log(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(".log", time.strftime("%Y-%m-%d_%H-%M-%S_"), folder)
    os.close(handle)
    return Path(name)


def _started(log: str | os.PathLike[str] | None) -> Path:
    try:
        path = Path(log).absolute() if log else new_log(Path(LOG_FOLDER))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise RunloreError(f"{error.filename}: {error.strerror}; pass another file as log") from None
    return path
