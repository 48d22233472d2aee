"""The callback: it keeps the processes in step, and keeps its own bugs away from the run."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from runlore.guard.core import checked_settings, say_failed
from runlore.guard.duty import Duty
from runlore.guard.probe import calling_trainer
from runlore.guard.ranks import Ranks
from runlore.live.referee import Mode, Order
from runlore.report import Finding


class Guard(TrainerCallback):
    """Applies runlore's rules to every step of a run: `Trainer(..., callbacks=[Guard("recover")])`.

    It begins with `preflight`. `warn` reports each finding once and changes nothing. `stop` also ends a
    ruined run. `recover` skips steps whose gradients are not finite and rolls back blow-ups, and stops after
    `max_tries` rollbacks. Its snapshots take at most `snapshot_memory` bytes of each process's host memory,
    and otherwise go to the output folder. `ignore` and `options` are those of `runlore.explain`.
    """

    def __init__(
        self,
        mode: Mode = "warn",
        *,
        max_tries: int = 3,
        snapshot_memory: int = 2 << 30,
        ignore: Iterable[str] = (),
        options: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        self._settings = checked_settings(mode, max_tries, snapshot_memory, ignore, options)
        self._duty: Duty | None = None
        self._on_duty = self._failed = False

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The warnings and errors reported since `train()` was called. Only the main process has them."""
        return tuple(self._duty.referee.findings) if self._duty else ()

    @property
    def stopped(self) -> bool:
        """Whether the guard ended the run."""
        return self._duty is not None and self._duty.stopped

    @property
    def last_good_checkpoint(self) -> Path | None:
        """After a stop, in the main process: the newest checkpoint from before the fault."""
        return self._duty.last_good_checkpoint if self._duty else None

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any
    ) -> None:
        # An exception may have ended the last call of `train()` before it was told.
        self._stand_down()
        self._ranks, self._duty, self._failed, obstacle = Ranks(args.device), None, False, None
        with self._contained():
            self._duty = Duty(
                self._settings,
                calling_trainer(),
                args,
                state,
                train_dataloader,
                self._ranks,
                self._before_update,
            )
            self._duty.check_resume()
            if self._settings.mode == "recover":
                obstacle = self._duty.prepare_to_restore()
        failures, obstacles = self._ranks.sums(self._failed, bool(obstacle))
        self._on_duty = not failures
        if failures:
            self._stand_down()
        elif obstacles and self._duty:
            with self._contained():
                self._duty.core.fall_back_to_stop(obstacle, self._ranks.is_leader)
        if self._on_duty and self._duty:
            with self._contained():
                self._duty.check_setup()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_update()

    def _before_update(self) -> None:
        if not (self._on_duty and self._duty and self._duty.probe) or self._duty.probe.has_measured:
            return
        loss: float = math.nan
        norm: float | None = None
        with self._contained():
            loss, norm = self._duty.probe.measure()
        failures, losses, norms = self._ranks.sums(self._failed, loss, norm or 0.0)
        if failures:
            self._stand_down()
            return
        with self._contained():
            count = self._ranks.count
            self._duty.before_update(losses / count, None if norm is None else norms / count)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on_duty and self._duty and self._duty.probe:
            order = None
            with self._contained():
                order = self._duty.judge_step(is_last=control.should_training_stop)
            self._obey(order, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not (self._on_duty and self._duty) or self._duty.stopped:
            return
        order = None
        with self._contained():
            order = self._duty.judge_row(logs or {})
        # A loop of its own may log in the main process alone, where the others cannot be told to stop.
        if not self._duty.probe and self._ranks.count == 1:
            self._obey(order, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on_duty and self._duty:
            with self._contained():
                self._duty.mind_the_save(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on_duty and self._duty:
            with self._contained():
                self._duty.saved()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._on_duty and self._duty:
            ended_well = False
            with self._contained():
                ended_well = self._duty.ended_well()
            if getattr(args, "save_on_each_node", False):
                ended_well = bool(self._ranks.sums(ended_well)[0])
            with self._contained():
                self._duty.finish(ended_well)
        self._stand_down()

    def _obey(self, order: Order | None, control: Any) -> None:
        assert self._duty is not None
        if agreed := self._ranks.leaders_order(order, self._failed):
            with self._contained():
                self._duty.carry_out(agreed, control)
        else:
            self._stand_down()

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A failure is passed on at the next exchange, so that all processes stand down together."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                with suppress(Exception):
                    say_failed(error)
            self._failed = True

    def _stand_down(self) -> None:
        self._on_duty = False
        if self._duty:
            with self._contained():
                self._duty.release()
