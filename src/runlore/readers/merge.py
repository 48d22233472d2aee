"""Joins several logs of one run: the values of the most precise, and what only the others have."""

from dataclasses import replace

import numpy as np

from runlore.readers.arguments import joined
from runlore.run import Run
from runlore.series import Series

_WITNESSES = ("loss", "reward", "objective/kl", "eval_loss")


def is_same_run(run: Run, other: Run) -> bool:
    """Whether they logged the same values at the same steps, as far as rounding lets one tell."""
    name = next((name for name in _WITNESSES if name in run and name in other), None)
    if name is None or not (run.has_steps and other.has_steps):
        return False
    ours, theirs = _shared(run[name], other[name])
    return bool(len(ours)) and bool(np.isclose(ours, theirs, rtol=1e-3, atol=1e-4).mean() >= 0.9)


def merged(run: Run, other: Run) -> Run:
    end, metrics = run.last_step, dict(other.metrics) | dict(run.metrics)
    # A job that died between two checkpoints has its last rows in the other log alone.
    goes_on = other.last_step > end
    for name in run.metrics.keys() & other.metrics.keys() if goes_on else ():
        later = other[name].between(end + 1)
        # Rounded rates after exact ones would fit no schedule.
        if name != "learning_rate" or np.array_equal(*_shared(run[name], other[name])):
            metrics[name] = Series(
                np.append(run[name].steps, later.steps), np.append(run[name].values, later.values)
            )
    state = replace(run.state, max_steps=run.state.max_steps or other.state.max_steps)
    closings = [summary for summary in other.summaries if summary["step"] > end or not run.summaries]
    return replace(
        run,
        source=replace(run.source, merged=(*run.source.merged, other.source.path)),
        metrics=metrics,
        records=max(run.records, other.records),
        state=replace(state, epoch=None, told_to_stop=False) if goes_on else state,
        summaries=(*run.summaries, *closings),
        restarts=run.restarts or other.restarts,
        crash=run.crash or (other.crash if other.last_step >= end else None),
        saves=run.saves or other.saves,
        given=joined(run.given, other.given),
    )


def with_ending(run: Run, other: Run) -> Run:
    """With what another log of the run says of its plan and its end."""
    ours, theirs = run.state, other.state
    return replace(
        run,
        source=replace(run.source, merged=(*run.source.merged, other.source.path)),
        state=replace(
            ours,
            num_train_epochs=ours.num_train_epochs or theirs.num_train_epochs,
            has_ended=ours.has_ended or theirs.has_ended,
        ),
        crash=run.crash or other.crash,
        saves=run.saves or other.saves,
        harmless=run.harmless or other.harmless,
    )


def _shared(series: Series, other: Series) -> tuple[np.ndarray, np.ndarray]:
    # Of several rows at one step, both sides give the first.
    steps = series.steps[np.diff(series.steps, prepend=-1) > 0]
    ours, theirs = series.at(steps), other.at(steps)
    both = np.isfinite(ours) & np.isfinite(theirs)
    return ours[both], theirs[both]
