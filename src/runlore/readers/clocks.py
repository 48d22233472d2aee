"""Puts rows in their place, from counters that restart each epoch, count only epochs, or are rounded."""

from dataclasses import replace

import numpy as np

from runlore.engines import TRANSFORMERS, Engine
from runlore.readers.columns import Table
from runlore.readers.limits import MAX_STEP
from runlore.roles import assign
from runlore.stats import Flags, Floats, mean, median

# Columns that state the plan, or the length of an epoch where steps restart with each.
TOTAL_STEPS, TOTAL_EPOCHS = "total_steps", "total_epochs"


def leading_rows(table: Table) -> Flags:
    """Those that hold the training loss or the reward; failing that, the first thing that has a role."""
    roles = assign(tuple(table.columns))
    names = [roles[role][0] for role in ("loss", "reward") if role in roles]
    names = names or [roles[role][0] for role in ("accuracy", "eval_loss", "score") if role in roles][:1]
    return table.having(names) if names else np.ones(table.rows, bool)


def clocked(table: Table, engine: Engine, is_printed: bool) -> tuple[Table, str]:
    """With a column `step` that runs on through the whole run, if one can be had, and what that counts."""
    leads = leading_rows(table)
    step, epoch = table.dense("step"), table.dense("epoch")
    steps, epochs = step[leads], epoch[leads]
    has_steps = bool(len(steps)) and bool(((steps >= 0) & (steps <= MAX_STEP)).all())
    if (
        has_steps
        and (epochs % 1).any()
        and (turns := np.diff(steps) < 0).any()
        and (np.diff(epochs)[turns] > 0).all()
    ):
        # The epoch runs on in fractions, beside a bar that restarts with each whole one.
        epochs = np.append(0, turns.cumsum()) + np.ceil(epochs[0])
    has_epochs = bool(len(epochs)) and bool(((epochs >= 0) & (epochs < 1e8)).all() and not (epochs % 1).any())
    is_within = has_steps and has_epochs and _restarts(steps, epochs, table.dense(TOTAL_STEPS)[leads])
    is_still = has_steps and len(steps) > 2 and not np.ptp(steps) and not engine.rounded_steps
    if has_epochs and (is_within or is_still or not has_steps) and _has_a_row_each(epochs):
        return _placed(table.without(TOTAL_STEPS), leads, epoch), "epoch"
    if is_within:
        table, steps = _across_epochs(table, leads, steps, epochs)
        return _placed(table, leads, _spread(steps, leads)), "inferred step"
    if has_steps and engine.rounded_steps and not np.diff(steps).all():
        return _placed(table, leads, _spread(_unrounded(steps), leads)), "inferred step"
    if has_steps and not is_still and (is_printed or engine.evaluations_count_apart):
        return _placed(table, leads, step), "step"
    if is_printed:
        return table.without(TOTAL_STEPS).with_column("step", leads.cumsum().astype(float)), "row"
    return table, "step"


def _has_a_row_each(epochs: Floats) -> bool:
    """False starts repeat the first epoch, so that one is left out where there are others to go by."""
    later = epochs[epochs > epochs.min()]
    return mean(np.diff(later if len(later) > 3 else epochs, prepend=-1) != 0) > 0.8


def _restarts(steps: Floats, epochs: Floats, totals: Floats) -> bool:
    """Whether the steps count within an epoch."""
    if len(turns := np.flatnonzero(np.diff(epochs) == 1)):
        return mean(steps[turns + 1] <= steps[turns]) > 0.5
    # Within one epoch, only a stated length tells.
    return bool(np.isfinite(totals).all())


def _across_epochs(table: Table, leads: Flags, steps: Floats, epochs: Floats) -> tuple[Table, Floats]:
    totals = table.dense(TOTAL_STEPS)[leads]
    is_stated = np.isfinite(totals).all()
    # Without a stated length, an epoch ends one interval after its last row.
    gap = np.nan_to_num(median(np.diff(steps)[np.diff(epochs) == 0]))
    length = max(
        totals.max() if is_stated else 0,
        steps.max() + max(gap - steps.min(), steps.min() == 0) * (not is_stated),
    )
    first = min(epochs.min(), 1)
    plan = table.dense(TOTAL_EPOCHS) * length if is_stated else np.full(table.rows, np.nan)
    return table.with_column(TOTAL_STEPS, plan), np.minimum((epochs - first) * length + steps, MAX_STEP)


def _unrounded(steps: Floats) -> Floats:
    """Rows come at one interval, which the first ones show whole, and the others to within a thousand."""
    placed = []
    for launch in np.split(steps, np.flatnonzero(np.diff(steps) < 0) + 1):
        is_whole = len(launch) > 1 and launch[0] < launch[1] < 1000
        gap = launch[1] - launch[0] if is_whole else max(round(np.ptp(launch) / len(launch), -1), 100)
        even = launch[0] + gap * np.arange(len(launch))
        placed.append(even if np.abs(even - launch).max() <= 1000 else launch)
    return np.concatenate(placed)


def _spread(values: Floats, rows: Flags) -> Floats:
    full = np.full(len(rows), np.nan)
    full[rows] = values
    return full


def _placed(table: Table, leads: Flags, places: Floats) -> Table:
    """Any other row keeps its own place if that lies between its neighbours', or else takes the last."""
    if not leads.all():
        known, before = places[leads], leads.cumsum() - 1
        last = np.where(before >= 0, known[before], 0)
        following = np.append(known, np.inf)[before + 1]
        fits = (places >= last) & ((places <= following) | (following < last)) & (places <= MAX_STEP)
        fits &= (places <= 2 * last + np.ptp(known) + 1) | (before < 0)
        last = np.where(before >= 0, last, max(known[0] - (known[1] - known[0] if len(known) > 1 else 1), 0))
        places = np.where(leads | fits, places, last)
    return table.with_column("step", places)


def epochs_done(table: Table, engine: Engine, unit: str) -> tuple[Table, float | None]:
    """Most loops number the epoch that is under way, where the Trainer counts how much is done."""
    leads = leading_rows(table) & table.having(["epoch"])
    epochs = table.dense("epoch")[leads]
    if not len(epochs) or not np.isfinite(epochs).all() or (epochs % 1).any():
        return table, None
    first = min(epochs.min(), 1)
    if unit == "epoch":
        return table, float(epochs[-1] - first + 1)
    if engine is TRANSFORMERS and not (len(epochs) > 2 and epochs[0] == epochs[1] == 0):
        return table, None
    table = table.renamed({name: "epoch_index" if name == "epoch" else name for name in table.columns})
    table = replace(
        table, logged_as={new: old for new, old in table.logged_as.items() if new != "epoch_index"}
    )
    earlier = (epochs < epochs[-1]).sum()
    share = (len(epochs) - earlier) * len(np.unique(epochs[:earlier])) / earlier if earlier else 0
    return table, round(float(epochs[-1] - first + min(share, 1)), 2) or None
