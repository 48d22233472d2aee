import math
from itertools import pairwise

import numpy as np

from runlore.rules._base import DESCENDING, Do, Facts, Findings, found, rule
from runlore.rules._settings import evaluate_by_steps
from runlore.stats import mean
from runlore.words import percent

_MOST_EPOCHS = 30


@rule(DESCENDING, needs=["loss", "epoch"], seen=True)
def epoch_staircase(facts: Facts, *, min_drop: float = 0.1) -> Findings:
    """The loss drops at the start of each epoch. This is normal, and only ever a note.

    Signature: The first quarter of an epoch is `min_drop` below the last quarter of the one before, which is
    over twice the fall between neighbouring quarters and beyond the noise.
    Causes:
    - The model recognises examples that it has seen once. A higher learning rate makes the steps sharper.
    Fix: Choose the checkpoint by held-out data, since such drops need not mean a better model.
    Harmless: Always, unless `eval_loss` rises at the same places, which is `overfitting`.
    """
    loss = facts.loss
    quarters = np.maximum.accumulate(np.nan_to_num(np.ceil(4 * facts.epochs_at(loss.steps) - 1e-9)))
    drops, ends = {}, 0
    for epoch in range(1, int(min(quarters.max(initial=0) // 4, _MOST_EPOCHS)) + 1):
        edges = quarters.searchsorted(4 * epoch + np.arange(-1, 4))
        parts = [loss.values[first:end] for first, end in pairwise(edges)]
        if min(map(len, parts[:3])) < 2:
            continue
        ends += 1
        earlier, before, after, later = (mean(part if len(part) else parts[2]) for part in parts)
        error = float(np.diff(loss.values[edges[0] : edges[2]]).std()) / math.sqrt(len(parts[1]))
        if 0 < before < 1.15 * earlier and before - after > max(
            min_drop * before, 2 * (earlier - before), 2 * (after - later), 3 * error
        ):
            drops[loss.span(edges[2] - 1, edges[2])] = 1 - after / before
    if drops and 3 * len(drops) >= ends:
        (_, step), drop = max(drops.items(), key=lambda item: item[1])
        message = (
            f"The loss steps down as the model meets examples again: at {facts.at(step)}, for one, by about "
            f"{percent(drop)} from one quarter of an epoch to the next. By itself that is normal."
        )
        advice = (
            []
            if facts.eval_losses or facts.scores
            else [Do(f"{evaluate_by_steps(facts)}: such drops need not mean a better model.")]
        )
        yield found("note", message, *advice, spans=list(drops), drops=list(drops.values()))
