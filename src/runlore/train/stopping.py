"""Stops a run on request with a checkpoint, and makes checkpoints that resume exactly."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from runlore.train.job import Job, Launch
from runlore.train.output import read_seal, seal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopper(TrainerCallback):
    """Ends the run after a step, or on Ctrl-C or SIGTERM, without touching its schedule."""

    def __init__(self, stop_after: int | None) -> None:
        self.stop_after = stop_after
        self.signal_number = 0
        # The signal that all processes stopped for.
        self.stopped_by = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = {number: signal.signal(number, self._hear) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _hear(self, number: int, _: object) -> None:
        # Under a launcher one Ctrl-C arrives twice, so only a lone process takes a second as "now".
        if self.signal_number == number == signal.SIGINT and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        self.signal_number = self.signal_number or number

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heard = self.signal_number
        if args.world_size > 1:
            # Every process must stop at the same step, whichever one was signalled.
            shared = torch.tensor(heard, device=args.device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            heard = int(shared)
        if heard:
            self.stopped_by = heard
            control.should_save = control.should_training_stop = True
        elif self.stop_after and state.global_step >= self.stop_after:
            control.should_save = control.should_training_stop = True
            control.should_evaluate = args.eval_strategy != "no"
            control.should_log |= state.global_step < state.logging_steps


class Sealer(TrainerCallback):
    """Marks each checkpoint as whole, and carries over what the Trainer's own leaves out.

    That is the loss summed since the last row, without which the first row after a resume would differ.
    """

    def __init__(self, job: Job, launch: Launch) -> None:
        self._job, self._launch = job, launch

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._job.trainer
        # Gathering also waits for the other processes' files.
        sums = trainer.accelerator.gather(trainer._tr_loss.reshape(1)).tolist()
        if args.should_save:
            facts = {
                "final": state.global_step >= state.max_steps,
                "data": self._job.data_digest,
                "loss_sums": sums,
                "last_logged_step": trainer._globalstep_last_logged,
            }
            seal(Path(args.output_dir, f"checkpoint-{state.global_step}"), facts)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._launch.checkpoint and (facts := read_seal(self._launch.checkpoint)):
            trainer, sums = self._job.trainer, facts["loss_sums"]
            trainer._tr_loss += sums[args.process_index]
            trainer._globalstep_last_logged = facts["last_logged_step"]
            # The closing summary is of this launch's steps alone.
            trainer._total_loss_scalar -= sum(sums) / len(sums)
