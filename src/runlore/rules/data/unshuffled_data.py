import numpy as np

from runlore.detect.step import shifts
from runlore.rules._base import SUPERVISED, Do, Facts, Findings, found, require_rows, rule
from runlore.stats import median
from runlore.words import listing, number


@rule(SUPERVISED, needs=["loss"], explains=["loss-spike", "divergence", "grad-norm-spike"], seen=False)
def unshuffled_data(facts: Facts, *, min_shift: float = 0.2, min_score: float = 8) -> Findings:
    """The data comes one source after another.

    Signature: The level of the loss moves abruptly and lastingly by `min_shift` and `min_score` times its
    smoothed noise, away from epoch ends and resumes. It is a warning if that recurs at the same point of two
    epochs, and a note if the level only jumps up more than once.
    Causes:
    - Sources were concatenated and read in order. If so, the shifts recur in each epoch.
    - A stream shuffled only within a small buffer.
    Fix: Shuffle the joined data beforehand, or interleave the sources.
    Harmless: A deliberate curriculum, and the regular sawtooth of batches grouped by length.
    """
    loss = facts.loss
    require_rows(len(loss), 40, loss.name)
    moves, reach = shifts(loss, min_shift, min_score)
    # A loss near zero moves by any share.
    moves = {step: size for step, size in moves.items() if abs(size) > 0.1 * facts.trend(loss).start.value}
    first, last = loss.span()
    slack = max(
        0.01,
        2 * reach * float(np.nan_to_num(np.ptp(facts.epochs_at(loss.steps[[0, -1]])))) / max(1, last - first),
    )
    epochs = {
        step: epoch
        for step, epoch in zip(moves, facts.epochs_at(np.array(list(moves), np.int64)).tolist(), strict=True)
        if not (epoch > 0.5 and min(epoch % 1, -epoch % 1) <= slack)
        and all(abs(step - resume) > 2 * reach for resume in facts.resumes)
    }
    repeats = sum(
        any(abs(epochs[b] - epochs[a] - 1) <= slack and moves[a] * moves[b] > 0 for b in epochs)
        for a in epochs
    )
    # With few rows in an epoch, one repeat may be chance.
    # A sawtooth only ever jumps up, and does so often.
    most = 5 if any(moves[step] < 0 for step in epochs) else 2
    per_epoch = len(epochs) / max(facts.progress.epochs or 1, 1)
    recurs = (
        (2 * slack * max(per_epoch, 1)) ** repeats < 0.2 and 3 * repeats >= len(epochs) and per_epoch <= most
    )
    jumps_up = sum(moves[step] > 0 for step in epochs) > 1 and loss.values[5:].max() < 4 * median(loss.values)
    jumps_up &= per_epoch <= 5
    # Jumps that come with bursts of the gradient are instability.
    norm = facts.run.signal("grad_norm").finite
    jumps_up &= not any(
        norm.between(step - 2 * reach, step + 2 * reach).values.max(initial=0) > 10 * median(norm.values)
        for step in epochs
    )
    if len(epochs) <= 30 and (recurs or jumps_up):
        yield found(
            "warning" if recurs else "note",
            f"The loss shifts abruptly at {facts.run.unit}s "
            f"{listing([f'{step:,}' for step in epochs], 4)}, "
            f"by up to {number(max(abs(moves[step]) for step in epochs), 2)}"
            f"{', at the same points of each epoch' * recurs}.",
            *[Do("If the data is ordered by source, shuffle it.")] * (not recurs),
            spans=[(step, step) for step in epochs],
            holds=[recurs, None],
            shifts=[moves[step] for step in epochs],
            recurs=recurs,
        )
