"""What the order of the data does to the loss."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import evaluate_by_steps
from runlore.rules._base import DESCENDING, SUPERVISED, require_rows, rule
from runlore.rules._signals import live_loss
from runlore.series import Series
from runlore.stats import bin_means, bin_starts, mean, median, noise, row_medians, true_spans
from runlore.words import count, listing, number, percent

_MOST_EPOCHS = 30
_MOST_BINS = 400


@rule(DESCENDING, needs=["loss", "epoch"], seen=True)
def epoch_staircase(facts: Facts, *, min_drop: float = 0.1) -> Iterator[Finding]:
    """The loss drops at the start of each epoch. This is normal, and only ever a note.

    Signature: The first quarter of an epoch is `min_drop` below the last quarter of the one before, which is
    over twice the fall between neighbouring quarters and beyond the noise.
    Causes:
    - The model recognises examples that it has seen once. A higher rate makes the steps sharper.
    Fix: Judge by held-out loss: after the first epoch, training loss says little about quality.
    Harmless: Always, unless `eval_loss` rises at the same places, which is `overfitting`.
    """
    loss = live_loss(facts)
    quarters = np.maximum.accumulate(np.nan_to_num(np.ceil(4 * facts.epochs_at(loss.steps) - 1e-9)))
    drops, ends = {}, 0
    for epoch in range(1, int(min(quarters.max(initial=0) // 4, _MOST_EPOCHS)) + 1):
        edges = quarters.searchsorted(4 * epoch + np.arange(-1, 4))
        parts = [loss.values[first:end] for first, end in pairwise(edges)]
        if min(map(len, parts[:3])) < 2:
            continue
        ends += 1
        earlier, before, after, later = (mean(part if len(part) else parts[2]) for part in parts)
        error = noise(loss.values[edges[0] : edges[2]]) * math.sqrt(2 / len(parts[1]))
        if 0 < before < 1.15 * earlier and before - after > max(
            min_drop * before, 2 * (earlier - before), 2 * (after - later), 3 * error
        ):
            drops[loss.span(edges[2] - 1, edges[2])] = 1 - after / before
    if drops and 3 * len(drops) >= ends:
        advice = "Nothing: eval_loss is the one to judge by."
        if not facts.eval_loss_names:
            advice = (
                f"Add an `eval_dataset` and {evaluate_by_steps(facts)}: from here on, "
                "training loss says little about quality."
            )
        yield Finding(
            "note",
            f"The loss drops by {percent(median(np.array(list(drops.values()))))} at "
            f"{count(len(drops), 'epoch end')}, as the model "
            "meets examples it has seen. That is normal.",
            advice,
            tuple(drops),
            {"drops": list(drops.values())},
        )


@rule(SUPERVISED, needs=["loss"], explains=["loss-spike", "divergence", "grad-norm-spike"], seen=False)
def unshuffled_data(facts: Facts, *, min_shift: float = 0.2, min_score: float = 8) -> Iterator[Finding]:
    """The data comes one source after another.

    Signature: The level of the loss moves abruptly and lastingly by `min_shift` and `min_score` times its
    smoothed noise, away from epoch ends and resumes. It is a warning if that recurs at the same point of
    two epochs, and a note if the level only jumps up more than once.
    Causes:
    - Sources were concatenated and read in order. If so, the shifts fall where one ends.
    - A stream shuffled only within a small buffer.
    Fix: Shuffle the joined data beforehand, or interleave the sources (LLaMA-Factory: `mix_strategy:
    interleave_over`).
    Harmless: A deliberate curriculum, and the regular sawtooth of batches grouped by length.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 40, "loss")
    binned = Series(loss.steps[bin_starts(len(loss), _MOST_BINS)], bin_means(loss.values, _MOST_BINS))
    shifts = _level_shifts(binned, min_shift, min_score)
    reach = 2 * binned.interval
    epochs = facts.epochs_at(np.array(list(shifts), np.int64))
    per_step = np.nan_to_num(np.diff(facts.epochs_at(binned.steps[[0, -1]]))[0]) / max(
        1, binned.steps[-1] - binned.steps[0]
    )
    slack = max(0.01, float(per_step * reach))
    inside = {
        step: epoch
        for step, epoch in zip(shifts, epochs.tolist(), strict=True)
        if not (epoch > 0.5 and min(epoch % 1, -epoch % 1) <= slack)
        and all(abs(step - other) > reach for other in facts.resumes)
    }
    rises = [step for step in inside if shifts[step] > 0]
    repeats = sum(
        any(
            abs(inside[later] - inside[step] - 1) <= slack and shifts[step] * shifts[later] > 0
            for later in inside
        )
        for step in inside
    )
    # With few rows in an epoch, one repeat may be chance.
    recurs = (2 * slack) ** repeats < 0.2
    blew_up = binned.values[5:].max() > 4 * median(binned.values)
    if len(inside) <= 30 and (recurs or (len(rises) > 1 and not blew_up)):
        places = listing([f"{step:,}" for step in inside], 4)
        yield Finding(
            "warning" if recurs else "note",
            f"The loss moves abruptly to a new level at {facts.run.unit}s {places}, "
            f"by up to {number(max(abs(shifts[s]) for s in inside), 2)}"
            + (", at the same points of each epoch." if recurs else "."),
            spans=tuple((step, step) for step in inside),
            evidence={"shifts": [shifts[step] for step in inside], "recurs": recurs},
        )


def _level_shifts(loss: Series, min_shift: float, min_score: float) -> dict[int, float]:
    """The steps at which the level moves, and by how much."""
    width = max(5, len(loss) // 50)
    levels = row_medians(np.lib.stride_tricks.sliding_window_view(loss.values, width))
    before, after = levels[:-width], levels[width:]
    change = after - before
    # Abrupt: most of the change comes within two rows.
    sudden = (
        loss.values[width + 1 : len(change) + width + 1] - loss.values[width - 1 : len(change) + width - 1]
    )
    least = np.maximum(
        min_shift * np.minimum(before, after), min_score * noise(loss.values) * math.sqrt(2 / width)
    )
    found = (np.abs(change) > np.maximum(least, 0.05 * median(loss.values))) & (
        sudden * np.sign(change) > 0.7 * np.abs(change)
    )
    # The opening descent is steep without being a shift.
    found[:width] &= change[:width] > 0
    rows = [
        first + int(np.abs(sudden[first : last + 1]).argmax()) for first, last in true_spans(found, width)
    ]
    return {int(loss.steps[row + width]): float(change[row]) for row in rows}
