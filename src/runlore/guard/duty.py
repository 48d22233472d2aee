"""A guard's work during one call of `trainer.train()`, in one process."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runlore.files import replacing
from runlore.guard import checkpoints, checkup
from runlore.guard.core import Core, Settings, say
from runlore.guard.culprit import Culprit
from runlore.guard.probe import Probe, engine_of, why_no_restore
from runlore.guard.ranks import Ranks
from runlore.guard.snapshots import lower_rate
from runlore.live.history import History, as_row, evaluates, trains
from runlore.live.monitor import Monitor
from runlore.live.referee import RATE_FACTOR, Order, Referee, Trace
from runlore.readers.arguments import given_by
from runlore.readers.guard_record import RECORD_KEY, as_line, as_record, from_record
from runlore.readers.trainer_state import state_from
from runlore.words import first_line


class Duty:
    """Only the leader's referee judges; every process measures, and carries out the orders."""

    def __init__(
        self,
        settings: Settings,
        trainer: Any,
        args: Any,
        state: Any,
        loader: Any,
        ranks: Ranks,
        on_update: Callable[[], None],
    ) -> None:
        """`on_update` is called where an engine updates the weights before the Trainer says so."""
        self._settings, self._trainer, self._args, self._state = settings, trainer, args, state
        self._loader, self._ranks, self._is_leader = loader, ranks, ranks.is_leader
        # A search gives each trial a folder of its own.
        trial = getattr(trainer, "_trial", None)
        self._folder = Path(args.output_dir if trial is None else trainer._get_output_dir(trial))
        # With `save_on_each_node`, more than the leader.
        self._saves = getattr(args, "should_save", ranks.is_leader)
        record = (getattr(state, "stateful_callbacks", None) or {}).get(RECORD_KEY, {})
        # A stop that was saved has been overruled by resuming.
        earlier = [item for item in from_record(record) if item.action != "stop"]
        self.referee = Referee(settings.mode, self._monitor(), settings.max_tries, earlier)
        self.referee.has_changed = bool(record)
        model, optimizer = (trainer.model, trainer.optimizer) if trainer else (None, None)
        self.core = Core(settings, self.referee, model, optimizer, why_no_restore(trainer), state.global_step)
        self._checkpoints = checkpoints.Checkpoints(self._folder, trainer, args, state)
        self._rate_factor, self._rate = self.referee.rate_factor, 0.0
        self._turned_filter_on = self._save_is_owed = self._evaluation_is_owed = self.stopped = False
        self.last_good_checkpoint: Path | None = None
        # What keeps it from restoring also keeps it from seeing the gradients.
        self.probe = Probe(trainer, on_update, sees_gradients=not self.core.obstacle) if trainer else None
        self._culprit = Culprit(trainer, loader) if trainer else None
        self._trace: Trace | None = None

    @property
    def _order(self) -> Order:
        return self.core.order

    def _monitor(self) -> Monitor:
        step, history, resumes = self._state.global_step, History(), list[int]()
        if step and (memory := checkpoints.load_memory(self._checkpoint(step))):
            history, resumes = memory
        elif step and (not self._trainer or self._args.logging_steps == 1):
            # Rows that average many steps would make single steps look wild.
            for row in map(as_row, self._state.log_history):
                if trains(row) and row["step"] <= step:
                    history.add(row)
        state = state_from(vars(self._state))
        given = given_by(getattr(self._args, "__dict__", {}), "the run's arguments")
        settings = self._settings
        return Monitor(
            state,
            given,
            settings.ignore,
            settings.options,
            history,
            resumes + [step] * bool(step),
            bool(self._trainer),
        )

    def check_setup(self) -> None:
        """A resumed run has the findings of its first launch in its record."""
        if not self._trainer or self._state.global_step:
            return
        try:
            findings = checkup.check_up(
                self._trainer, self._loader, self._settings.ignore, self._settings.options
            )
        except Exception as error:
            say(f"runlore preflight failed ({type(error).__name__}: {first_line(error)}), and is left out.")
            return
        if self._is_leader and (faults := [finding for finding in findings if finding.reaches("warning")]):
            self.referee.findings += faults
            self.referee.interventions += map(checkup.recorded, faults)
            self.referee.has_changed = True
            self._publish()

    def check_resume(self) -> None:
        """No log shows this, and the loss often hardly does."""
        optimizer, step = self._trainer and self._trainer.optimizer, self._state.global_step
        is_plain = not (self.core.obstacle or engine_of(self._trainer))
        if step and is_plain and "betas" in optimizer.param_groups[0] and not optimizer.state:
            self.referee.warn(
                step, "The run was resumed without the optimiser's state, so Adam starts afresh."
            )

    def prepare_to_restore(self) -> str | None:
        """Take the first snapshot, or say why there can be none."""
        obstacle = self.core.prepare_to_restore(self._folder, self._ranks, engine_of(self._trainer))
        if not obstacle and not self._args.logging_nan_inf_filter:
            # Without it one NaN stays in the Trainer's running total, and in every row after it.
            self._args.logging_nan_inf_filter = self._turned_filter_on = True
        return obstacle

    def before_update(self, loss: float, norm: float | None) -> None:
        assert self.probe is not None
        self._rate = float(self._trainer.optimizer.param_groups[0]["lr"])
        if self.core.withholds(loss, norm, self.probe.has_scaler):
            self.probe.withhold_update()
        if self._culprit and (self.core.is_first_bad_batch or self.core.spiked_from):
            self._trace = self._culprit.trace(self.probe.batches, self._ranks, self.core.spiked_from)

    def judge_step(self, is_last: bool) -> Order | None:
        assert self.probe is not None
        row = {"step": self._state.global_step, "epoch": self._state.epoch, **self.probe.step_metrics()}
        row["learning_rate"] = self._rate / self.referee.rate_factor
        trace, self._trace = self._trace, None
        return self.core.judge(row, is_last, trace) if self._is_leader else None

    def judge_row(self, logs: Mapping[str, Any]) -> Order | None:
        """A logged row is judged only where the steps themselves cannot be measured."""
        row = as_row({**logs, "step": self._state.global_step})
        # The operations counted so far tell a small model, whose usual learning rate is higher.
        monitor = self.referee.monitor
        monitor.state = replace(monitor.state, stated={"total_flos": self._state.total_flos})
        if trains(row) and self.probe:
            self.probe.row_was_logged()
        elif trains(row) and self._is_leader:
            return self.referee.after_step(row)
        elif self._is_leader and evaluates(row) and self._order.sound:
            self.referee.monitor.add_evaluation(row)
        return self._order

    def carry_out(self, order: Order, control: Any) -> None:
        self.core.carry_out(order, self._state.global_step)
        if self._saves and order.spoilt_after is not None:
            self._checkpoints.set_aside(order.spoilt_after)
        if order.lower_rate:
            lower_rate(self._trainer.optimizer, self._trainer.lr_scheduler, RATE_FACTOR)
            self._rate_factor *= RATE_FACTOR
        self._publish()
        if order.stop:
            # A run's closing checkpoint is never withheld, but set aside once it is saved.
            is_closing = control.should_training_stop and control.should_save
            self.stopped = control.should_training_stop = True
            control.should_save = is_closing or (order.sound and self._args.save_strategy != "no")
            control.should_evaluate = False
            self._checkpoints.before_save()
        else:
            self.mind_the_save(control)

    def mind_the_save(self, control: Any) -> None:
        """Put off a save while the weights are in doubt, and keep it from rotating out the last good one."""
        if self.referee.mode == "warn":
            return
        if self.stopped:
            control.should_save = False
            return
        wanted, sound = control.should_save or self._save_is_owed, self._order.sound
        control.should_save, self._save_is_owed = wanted and sound, wanted and not sound
        # The best checkpoint is found by the step of its evaluation, so the two must stay together.
        if wanted and getattr(self._args, "metric_for_best_model", None):
            due = control.should_evaluate or self._evaluation_is_owed
            control.should_evaluate, self._evaluation_is_owed = due and sound, due and not sound
        if control.should_save:
            self._checkpoints.before_save()

    def saved(self) -> None:
        self._checkpoints.after_save()
        if self._is_leader:
            checkpoints.save_memory(self._checkpoint(self._state.global_step), self.referee.monitor)
        if self._saves:
            if self.stopped and not self._order.sound:
                self._checkpoints.set_aside(self._order.spoilt_after or 0)
            self._checkpoints.rotate(cautiously=True)

    def ended_well(self) -> bool:
        """The leader's last look at a run that it did not stop."""
        if not self._is_leader or self.stopped:
            return False
        self.referee.monitor.survey(final=True)
        self.referee.report(self._state.global_step)
        self._publish()
        return self._state.global_step >= self._state.max_steps and not self.referee.monitor.standing

    def finish(self, ended_well: bool) -> None:
        if ended_well and self._saves:
            self._checkpoints.rotate(cautiously=False)
        if self.stopped and self._is_leader:
            self._name_last_good_checkpoint()
            # A script that never calls `save_state` would leave no trace of why it ended.
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / "trainer_state.json") as draft:
                self._state.save_to_json(str(draft))

    def release(self) -> None:
        """Leave the Trainer as it was found."""
        self._checkpoints.release()
        if self._turned_filter_on:
            self._args.logging_nan_inf_filter = self._turned_filter_on = False
        if self.probe:
            self.probe.detach()
        self.core.release()
        if self._culprit:
            self._culprit.release()
        if self._trainer and self._rate_factor != 1:
            lower_rate(self._trainer.optimizer, self._trainer.lr_scheduler, 1 / self._rate_factor)
            self._rate_factor = 1

    def _name_last_good_checkpoint(self) -> None:
        good = self._state.global_step if self._order.sound else self.referee.last_good_step or 0
        self.last_good_checkpoint = self._checkpoints.last_good(good)
        if self.last_good_checkpoint:
            say(f"runlore guard ended the run. Its last good checkpoint is {self.last_good_checkpoint}.")
        else:
            say("runlore guard ended the run. No checkpoint is left from before the fault.")

    def _publish(self) -> None:
        if not self._is_leader:
            return
        referee = self.referee
        for item in referee.news:
            say(as_line(item))
        if referee.has_changed and hasattr(self._state, "stateful_callbacks"):
            self._state.stateful_callbacks[RECORD_KEY] = as_record(referee.interventions)
        referee.news, referee.has_changed = [], False

    def _checkpoint(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"
