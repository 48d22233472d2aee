"""How far a run got, how fast it really went, and how long it has left."""

import math

import numpy as np

from runlore.report import Progress, Status
from runlore.roles import TRAINING_ROLES, is_loss_term
from runlore.run import Run
from runlore.series import NO_SERIES, Series
from runlore.stats import Floats, mean, median, quantile, tail

# What `num_train_epochs` holds for a dataset without a length.
STREAMING_EPOCHS = 1e18


def starts_at_beginning(run: Run) -> bool:
    """False for an excerpt from mid-run, or one that cannot be placed."""
    series = run.signal(*TRAINING_ROLES) or run["epoch"]
    if run.source.format == "trainer_state" and "history-only" not in run.source.repairs:
        return True
    if run.counts_epochs:
        # The Trainer's table has "No log" for the loss until its first logging step.
        signals = filter(len, (series, run.signal("eval_loss", "score")))
        return any(one.steps[0] <= one.interval * (len(one) > 1) + 1 for one in signals)
    if not run.is_trainers and (run["epoch_index"].values[:1] > 1).any():
        return False
    if not run.is_trainers:
        series = run.signal("reward", "loss", "eval_loss") or series
    if run.has_steps:
        return bool(len(series)) and series.steps[0] <= (2 * series.interval if len(series) > 1 else 10)
    if "epoch_index" in run and np.ptp(run["epoch_index"].values):
        return True
    # A run can have several evaluations before its first row of training.
    held_out = run.signal("eval_loss")
    is_first = len(held_out) > 2 and len(series) < len(held_out)
    return any(_opens_evenly(run["epoch"].at(one.steps[:50])) for one in (series, *[held_out] * is_first))


def _opens_evenly(epochs: Floats) -> bool:
    """Whether the first of these rows is about as far from the start as from the next."""
    if not len(epochs) or not np.isfinite(epochs).all():
        return False
    if epochs[0] <= 0.01 or len(epochs) == 1:
        return bool(epochs[0] <= 0.01)
    return bool(epochs[0] <= 1.5 * (epochs[-1] - epochs[0]) / (len(epochs) - 1) + 0.005)


def final_epoch(run: Run) -> float | None:
    """Passes over the data; None for a stream, whose `epoch` counts none."""
    if (run.state.num_train_epochs or 0) > STREAMING_EPOCHS:
        return None
    logged = run["epoch"].finite
    # A bar can go on past the last row.
    further = run.last_step / logged.steps[-1] if run.has_steps and len(logged) and logged.steps[-1] else 1
    closing = run.summaries[-1].get("epoch") if _is_closed(run) else None
    return run.state.epoch or closing or (float(logged.values[-1] * further) if len(logged) else None)


def _is_closed(run: Run) -> bool:
    """A summary followed by more training belongs to an earlier launch."""
    trained = max(run.signal("loss").steps[-1:].tolist(), default=0)
    return bool(run.summaries) and run.summaries[-1]["step"] >= trained


def status_of(run: Run) -> Status:
    state, last = run.state, run.last_step
    if run.crash and not run.metrics:
        return "unfinished"
    goes_by_epochs = run.counts_epochs or not run.is_trainers
    if goes_by_epochs and not state.max_steps and state.num_train_epochs and state.epoch:
        is_done = state.epoch >= state.num_train_epochs - 0.01
        return "finished" if is_done else "stopped-early" if state.has_ended else "unfinished"
    closed = _is_closed(run) or state.has_ended
    if not state.max_steps:
        return "finished" if closed else "unfinished" if run.crash else "unknown"
    # A loop that never sets global_step shows only its last logged row.
    rows = run.signal(*TRAINING_ROLES) or next((run[n] for n in run.metrics if is_loss_term(n)), NO_SERIES)
    unlogged = 0 if state.global_step else rows.interval
    # TRL's PPO and RLOO loops have counted max_steps in other units than their steps.
    all_episodes = "episode" in run and (state.epoch or 0) >= (state.num_train_epochs or math.inf) - 1e-6
    if last + unlogged >= state.max_steps or all_episodes:
        return "finished"
    return "stopped-early" if closed or state.told_to_stop else "unfinished"


def step_seconds(run: Run) -> Series:
    """Seconds per optimiser step, where the log has times."""
    if run.has_steps and len(times := run["training_step_time"].finite):
        # One row per micro-batch.
        starts = np.flatnonzero(np.diff(times.steps, prepend=-1))
        return Series(times.steps[starts], np.add.reduceat(times.values, starts))
    clock = run[run.first_of("elapsed_time", "train_runtime")].finite
    if run.has_steps and len(clock) > 1:
        seconds, steps = np.diff(clock.values), np.diff(clock.steps)
        usable = (seconds > 0) & (steps > 0)
        return Series(clock.steps[1:][usable], seconds[usable] / steps[usable])
    return run["step_time"].finite if run.has_steps else NO_SERIES


def measure_progress(run: Run, launched_at: int | None, batch: int | None) -> Progress:
    """`launched_at` is the step that the last launch began at, if that is known."""
    status, planned, last = status_of(run), run.state.max_steps, run.last_step
    times = step_seconds(run).values
    clock = run[run.first_of("elapsed_time", "train_runtime")].finite
    runtime = run.summaries[-1].get("train_runtime", 0) if run.summaries and status != "unfinished" else 0
    elapsed = speed = left = None
    if runtime > 0 and launched_at is not None:
        elapsed = runtime
        speed = (last - launched_at) / runtime if run.has_steps and last > launched_at else None
    elif len(times) and median(times) > 0:
        recent = tail(times, 0.25, 20)
        # A mean keeps the regular pauses to save and evaluate; the cap drops a start-up or a stall.
        pace = mean(np.minimum(recent, 3 * quantile(recent, 0.9)))
        speed = 1 / pace if pace > 0 else None
        covered = "training_step_time" in run and len(times) >= 0.9 * last
        elapsed = float(clock.values[-1]) if len(clock) else float(times.sum()) if covered else None
        if elapsed and len(clock) and speed and status == "finished":
            # The last row can come some steps before the end.
            elapsed += (last - int(clock.steps[-1])) / speed
    if status == "unfinished" and planned and not run.crash:
        stated = run["remaining_time"].finite.values
        left = (planned - last) / speed if speed else float(stated[-1]) if len(stated) else None
    samples, summary = speed and batch and speed * batch, run.summaries[-1] if runtime else {}
    if samples and speed and abs(summary.get("train_steps_per_second", 0) - speed) < 0.0005 + 0.002 * speed:
        # The summary is right here, and allows for each epoch's short last batch.
        samples = min(samples, summary.get("train_samples_per_second") or samples)
    return Progress(status, last, planned, final_epoch(run), elapsed, left, speed, samples)
