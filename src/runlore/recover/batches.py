"""Steps per epoch, accumulation, batch and dataset size, from the epoch counter and the closing speeds."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from runlore.recover.progress import STREAMING_EPOCHS
from runlore.report import Recipe, Setting
from runlore.run import Run
from runlore.series import Series
from runlore.words import number

# The closing speeds have three decimals.
_SPEED_ROUNDING = 5.1e-4
_MOST_ACCUMULATION = 4096


@dataclass(frozen=True)
class _Epoch:
    """The optimiser steps in one pass over the data."""

    steps: float
    # Micro-batches over accumulation, in lowest terms, where the epoch counter is exact.
    fraction: Fraction | None = None
    # The last step that it holds for, where the counter goes back.
    until: int | None = None


def batch_settings(run: Run, objective: str) -> Recipe:
    state, recipe = run.state, {}
    epoch = _epoch_length(run)
    if state.train_batch_size:
        recipe["per_device_train_batch_size"] = Setting(state.train_batch_size, "given", "stated in the log")
    batch, samples = _effective_batch(run, epoch) if "episode" not in run else (_rollout_batch(run), None)
    if accumulation := _accumulation(state.train_batch_size, batch, epoch):
        recipe["gradient_accumulation_steps"] = accumulation
    if batch:
        recipe["effective_batch_size"] = batch
    if epoch:
        recipe["steps_per_epoch"] = _steps_per_epoch(epoch)
    if samples:
        recipe["dataset_size"] = samples
    elif batch and epoch and objective != "grpo":
        size = round(batch.value * recipe["steps_per_epoch"].value)
        recipe["dataset_size"] = Setting(size, "estimate", "roughly: batch x steps per epoch")
    if epochs := _planned_epochs(run, epoch):
        whole = (state.max_steps or 0) // epochs
        why = (
            "max_steps / steps per epoch"
            if epoch and epoch.steps == whole
            else f"max_steps / {whole:,} whole steps"
        )
        recipe["num_train_epochs"] = Setting(epochs, "likely", why)
    return recipe


def _steps_per_epoch(epoch: _Epoch) -> Setting:
    why = "from the epoch counter" + (f", up to step {epoch.until:,}" if epoch.until else "")
    if epoch.fraction is None:
        return Setting(round(epoch.steps, 1 if epoch.steps < 100 else None), "estimate", why)
    value = int(epoch.fraction) if epoch.fraction.denominator == 1 else round(epoch.steps, 7)
    # An epoch's last step is then a short one, so it takes the next whole number of them.
    return Setting(value, "exact", why if isinstance(value, int) or epoch.until else "batches / accumulation")


def _epoch_length(run: Run) -> _Epoch | None:
    state, series = run.state, run["epoch"].finite
    if not run.has_steps or (state.num_train_epochs or 0) > STREAMING_EPOCHS:
        return None
    # After a resume with other settings, the counter no longer follows from the step.
    drops = np.flatnonzero(series.values[1:] < 0.7 * series.values[:-1])
    series = series[: drops[0] + 1] if len(drops) else series
    until = int(series.steps[-1]) if len(drops) else None
    series = series[(series.steps > 0) & (series.values > 1e-15)]
    points = list(zip(series.steps[:200].tolist(), series.values[:200].tolist(), strict=True))
    unrounded = [(step, epoch) for step, epoch in points if abs(epoch - round(epoch, 8)) > 1e-13]
    if state.epoch and run.source.format == "console":
        # Only a notebook's bar gives the epoch there, and with two decimals.
        series = Series(np.array([run.last_step]), np.array([state.epoch]))
    elif state.global_step and state.epoch and state.epoch > 1e-15 and not len(drops):
        unrounded.append((state.global_step, state.epoch))
    if run.source.format == "trainer_state":
        exact_rows = points if len(unrounded) > 1 or "stateful_callbacks" in state.fields else []
        inside = [(step, epoch) for step, epoch in [*unrounded, *exact_rows] if epoch % 1]
        if fraction := _exact_length(inside, points):
            return _Epoch(float(fraction), fraction, until)
    if unrounded:
        return _Epoch(unrounded[-1][0] / unrounded[-1][1], until=until)
    if not len(series) or series.values[-1] < 0.1:
        return None
    # Over many rows, the rounding of each averages out.
    steps = float((series.steps * series.values).sum() / (series.values**2).sum())
    # Most plans are whole epochs, which is the likeliest length if the rounding allows it.
    whole = (state.max_steps or 0) / max(round((state.max_steps or 0) / steps), 1)
    misfits, is_end = np.abs(series.steps / (whole or 1) - series.values), series.values % 1 == 0
    # A live bar is a step or two ahead of its epoch.
    slack = 0.0051 + (
        2 / (whole or 1) if state.epoch and run.last_step < (state.max_steps or 0) and len(series) == 1 else 0
    )
    fits = whole and misfits[is_end if is_end.any() and whole < 50 else slice(None)].max() < slack
    return _Epoch(whole if fits else steps, until=until)


def _exact_length(inside: list[tuple[int, float]], points: list[tuple[int, float]]) -> Fraction | None:
    """Micro-batches over accumulation, if the unrounded epochs `inside` a pass allow only one value.

    In the first pass, epoch = step / that. Later, some releases keep this up and others start each pass
    afresh.
    """
    if not inside:
        return None
    step, epoch = min(inside, key=lambda point: point[1] > 1)
    passes, rough = math.floor(epoch), step / epoch
    if not rough < 1e12:
        return None
    guesses = [(rough, 0)]
    guesses += [
        ((step - passes * whole) / (epoch % 1), whole)
        for whole in range(max(1, int(rough) - 1), int(rough) + 3)
        if passes
    ]
    found = set()
    for length, whole in guesses:
        fraction = Fraction(length).limit_denominator(_MOST_ACCUMULATION if epoch < 1 else 128)
        # A fraction that needs as many digits as the float has is a coincidence.
        if (
            fraction <= 0
            or fraction.numerator * fraction.denominator > 1e12
            or (whole and abs(whole - length) >= 1)
        ):
            continue
        exact = [point for point in inside if passes or point[1] < 1]
        rounded = [point for point in points if passes or point[1] < 1]
        if all(abs(_epoch_at(s, fraction, whole) - e) <= 1e-14 * e for s, e in exact) and all(
            abs(_epoch_at(s, fraction, whole) - e) < 0.011 for s, e in rounded if e % 1
        ):
            found.add(fraction)
    # Past the first pass, one point always has some fraction that gives it.
    enough = epoch < 1 or len({s for s, _ in inside}) > 1 or len(points) > 5
    return found.pop() if len(found) == 1 and enough else None


def _epoch_at(step: int, length: Fraction, whole_steps: int) -> float:
    passes, rest = divmod(step, whole_steps) if whole_steps else (0, step)
    return passes + rest / float(length)


def _planned_epochs(run: Run, epoch: _Epoch | None) -> int | None:
    """The epochs asked for, if the run was sized in whole epochs and not by max_steps."""
    planned, epochs = run.state.max_steps, run.state.num_train_epochs
    if not (planned and epochs and epoch and 1 <= epochs < STREAMING_EPOCHS and not epochs % 1):
        return None
    per_epoch = planned / epochs
    return int(epochs) if per_epoch.is_integer() and abs(per_epoch - epoch.steps) < 1 else None


def _rollout_batch(run: Run) -> Setting | None:
    episodes = run["episode"].finite
    if not run.has_steps or len(episodes) < 2 or not episodes.steps[-1] > episodes.steps[0]:
        return None
    size = float(np.diff(episodes.values[[0, -1]])[0] / np.diff(episodes.steps[[0, -1]])[0])
    return Setting(int(size), "likely", "episodes per step") if size >= 1 and size.is_integer() else None


def _effective_batch(run: Run, epoch: _Epoch | None) -> tuple[Setting | None, Setting | None]:
    """The batch and, where it follows too, the dataset size.

    Both closing speeds count the same steps, so their ratio is samples per step: the batch itself under
    max_steps, and a little off it under whole epochs, whose last batch is short.
    """
    summary, planned = run.summaries[-1] if run.summaries else {}, run.state.max_steps
    runtime, samples, steps = (
        summary.get(f"train_{n}", 0) for n in ("runtime", "samples_per_second", "steps_per_second")
    )
    if not (planned and 0 < runtime < 1e12 and 0 < samples < 1e12 and "train_steps_per_second" in summary):
        return None, None
    relative = 1e-3 if run.digits else 1e-4 / runtime
    counted = (
        planned if abs(planned / runtime - steps) <= _SPEED_ROUNDING + relative * steps else steps * runtime
    )
    if not 1 <= counted < 1e16 or (counted != planned and steps < _SPEED_ROUNDING):
        return None, None
    per_step = samples * runtime / counted
    doubt = per_step * (
        _SPEED_ROUNDING / samples + relative + (0 if counted == planned else _SPEED_ROUNDING / steps)
    )
    if not doubt < per_step < 1e9:
        return None, None
    epochs = _planned_epochs(run, epoch)
    sizes = _batch_sizes(per_step, doubt, run, epoch, epochs)
    if not sizes:
        return None, None
    why = f"speeds give {number(per_step, 4)} a step"
    why += ", skewed by each epoch's last batch" * (abs(sizes[0] - per_step) > max(doubt, 0.05 * per_step))
    alone = (
        len(sizes) == 1
        and abs(sizes[0] - per_step) <= doubt < 0.5
        and (not epochs or (epoch and epoch.steps > 2 * per_step))
    )
    batch = Setting(sizes[0], "exact" if alone else "likely", why)
    if not (epochs and epoch):
        return batch, None
    size, error = per_step * planned / epochs, doubt * planned / epochs
    # If max_steps was set to whole epochs, the speeds count full batches and say nothing of the last.
    full = abs(sizes[0] - per_step) <= doubt
    return batch, Setting(
        round(size),
        "likely" if error < 0.5 and not full else "estimate",
        "roughly: " * (error >= 0.5) + "planned samples / epochs",
    )


def _batch_sizes(
    per_step: float, doubt: float, run: Run, epoch: _Epoch | None, epochs: int | None
) -> list[int]:
    """Batch sizes that give this many samples per step, the most usual first."""
    least = epoch.fraction.denominator if epoch and epoch.fraction else 1
    unit = (run.state.train_batch_size or 1) * least
    low, high = per_step - doubt, per_step + doubt
    ranges = [(low, high)]
    if epoch and run.state.max_steps:
        passes = epochs or run.state.max_steps / max(1, math.ceil(epoch.steps))
        per_pass = run.state.max_steps / passes
        # The data fills between one micro-batch less than the epoch and, with drop_last, one more.
        short = 1 / least if epoch.fraction else 1.0
        fewest, most = max(epoch.steps - short, 1e-3), epoch.steps + (0 if epoch.fraction else 1)
        ranges += [(low * per_pass / most, high * per_pass / fewest), (low * per_pass / (most + short), high)]
    first, last = min(low for low, _ in ranges), max(high for _, high in ranges)
    multiples = range(max(1, math.ceil(first / unit)), math.floor(last / unit) + 1)[:5000]
    return sorted(
        (unit * multiple for multiple in multiples), key=lambda size: _oddness(size, per_step, doubt)
    )


def _oddness(size: int, per_step: float, doubt: float) -> float:
    odd_part = size // (size & -size)
    surprise = 0 if abs(size - per_step) <= doubt else 1 + min(3.0, -math.log2(min(1.0, 2 * doubt)) / 2)
    return math.log2(odd_part) * 1.5 + surprise + abs(math.log2(size / per_step))


def _accumulation(micro: int | None, batch: Setting | None, epoch: _Epoch | None) -> Setting | None:
    least = epoch.fraction.denominator if epoch and epoch.fraction else 1
    if micro and batch and batch.value % micro == 0:
        most = batch.value // micro
        if most == least:
            return Setting(least, batch.certainty, "batch / per-device batch")
        if least <= 2 or most % least:
            return Setting(most, "estimate", "or as many devices")
    if epoch and epoch.fraction and least > 1:
        return Setting(least, "likely", f"or a multiple: {epoch.fraction.numerator}/{least} steps an epoch")
    return None
