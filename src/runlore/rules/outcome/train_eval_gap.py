import math

from runlore import outcomes
from runlore.rules._base import DESCENDING, STUCK, WORSE, Do, Facts, Findings, found, require_rows, rule
from runlore.stats import mean, tail
from runlore.words import number, percent

_MORE_DATA = [
    Do("Add data, augmentation or regularisation: more epochs will not close it."),
    Do("First evaluate a few training rows, to rule out a fault in the evaluation."),
]


@rule(
    DESCENDING,
    needs=["loss", "eval_loss|score"],
    shows=STUCK,
    explains=[WORSE, STUCK, "best-checkpoint-lost"],
    keeps=True,
    seen=True,
)
def train_eval_gap(facts: Facts, *, max_share: float = 0.1) -> Findings:
    """The model fits its training data and nothing else.

    Signature: The training loss ends under `max_share` of its start, while held-out loss never improves and
    stays as high as the training loss began. Where held-out accuracy stays at chance, six times that share is
    enough. Or training accuracy is over 90% and 20 points above the best held-out one; or, in a paste, the
    loss is that share of a held-out loss that does not fall.
    Causes:
    - The answer leaks into the training input. If so, the loss is that low within the first epoch.
    - Far too little data. If so, it takes many epochs to get that low.
    - Labels or preprocessing differ between the two sets.
    Fix: Evaluate a few training rows. If they score badly too, the evaluation is at fault; if not, compare a
    decoded example of each set.
    Harmless: An evaluation that was good from the first, because the model had learned by then.
    """
    loss = facts.loss
    require_rows(len(loss), 2, loss.name)
    if gap := _wide_gap(facts, max_share):
        yield found(
            "warning", gap, *_MORE_DATA, holds=[False, (facts.progress.epochs or 0) > 3 or None, None]
        )
        return
    start, end = facts.trend(loss).start.value, facts.trend(loss).end.value
    accuracy = outcomes.accuracy(facts)
    share = max_share * (6 if accuracy else 1)
    held_out = facts.eval_losses[0] if facts.eval_losses else facts.run.signal("eval_loss")
    lowest = float(held_out.finite.values.min()) if len(held_out.finite) else math.nan
    if not 0 < end < share * start or not facts.from_start or outcomes.better_above(facts):
        return
    if accuracy:
        # One answer in K is right at a loss of ln K, which is where an untrained model starts.
        is_untrained = not lowest < 0.6 if len(held_out.finite) else start > 0.55
        # Far under chance at an ordinary loss, it is the share of rows with all of several labels right.
        is_untrained &= bool(accuracy.values.max() > 0.6 * math.exp(-start) or not lowest < 1.3 * start)
        is_bad = is_untrained and accuracy.values.max() < min(0.6, 1.25 * math.exp(-start) + 0.02)
        signal, sign = accuracy, f"is {percent(accuracy.values.max())} at best"
        evidence = {"best": accuracy.values.max()}
    else:
        never_fell = len(held_out.finite) and lowest > 0.95 * held_out.finite.values[0]
        is_fair = facts.score.direction > 0 and facts.score.finite.values.max(initial=0) > 0.6 * (
            facts.score.full_scale or 0
        )
        rises = outcomes.held_out_setback(facts, held_out, 0.1)
        is_bad = bool(never_fell and lowest > (2 if rises else 0.85) * start and not is_fair)
        signal, sign, evidence = held_out, f"is {number(lowest)} at best", {"best": lowest}
    if is_bad:
        epoch = float(facts.epochs_at(loss.steps[loss.values < share * start][:1])[0])
        yield found(
            "warning",
            f"The training loss falls from {number(start)} to {number(end)}, but {signal.name} {sign}.",
            holds=[epoch < 1 or None, epoch > 3 or None, None],
            good_until=0 if accuracy else None,
            metric=signal.name,
            loss=end,
            **evidence,
        )


def _wide_gap(facts: Facts, max_share: float) -> str | None:
    """The present state alone, which a paste shows too. A held-out loss that rose is plain overfitting."""
    held_out = next((one for one in facts.eval_losses if len(one.finite) > 1), None)
    if facts.objective != "supervised" or (held_out and outcomes.held_out_setback(facts, held_out, 0.15)):
        return None
    ours, theirs = (outcomes.accuracy(facts, of_training=side) for side in (True, False))
    if ours and theirs and len(theirs) > 1:
        fitted, best = mean(tail(ours.values, 0.1)), float(theirs.values.max())
        is_settled = (
            not outcomes.improves(facts, theirs, int(theirs.steps[len(theirs) // 2])) or fitted > 0.99
        )
        if fitted - best > (0.2 if fitted > 0.9 else 0.3) and is_settled:
            return f"{ours.name} reaches {percent(fitted)}, but {theirs.name} is {percent(best)} at best."
    if not held_out or facts.scores or (facts.run.is_trainers and facts.from_start):
        return None
    last, values = mean(tail(facts.loss.values, 0.2)), held_out.finite.values
    share = max_share * (2.5 if values[-1] > 2 and values[-1] > values[0] else 1)
    if 0 < last < share * values.min() and values[-1] > max(0.5, 0.99 * values[0]):
        return (
            f"The training loss is near {number(last)}, but {held_out.name} is {number(values[-1])} and does "
            "not fall."
        )
    return None
