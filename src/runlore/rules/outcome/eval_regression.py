import math
from functools import partial

from runlore import outcomes
from runlore.rules._base import EVERY_OBJECTIVE, WORSE, Do, Facts, Findings, Scale, found, rule
from runlore.rules._settings import checkpoint_to_prefer
from runlore.stats import head, mean, tail
from runlore.words import number


@rule(
    EVERY_OBJECTIVE,
    needs=["eval_loss|score"],
    shows=WORSE,
    explains=["best-checkpoint-lost"],
    keeps=True,
    seen=True,
)
def eval_regression(facts: Facts, *, min_fall: float = 0.05, min_rise: float = 0.15) -> Findings:
    """An evaluation ends far worse than its best, and that is no plain overfitting.

    Signature: The task's score ends `min_fall` of its scale below its best, beyond its noise; or held-out
    loss ends `min_rise` above its best while the training loss does not fall. It is a note if only the last
    evaluation shows it or early stopping ended the run, unless the score collapsed or the loss doubled.
    Causes:
    - Training itself is unstable or makes no progress. If so, the training loss does not fall either.
    - The model forgets, under too high a learning rate or too long a run.
    - Held-out data differs from the training data, or is scored in another mode or precision.
    Fix: Keep the best checkpoint. Compare a decoded example of each set, and lower `learning_rate`.
    Harmless: A held-out loss that rises while the task's score improves, and the scatter of a small set.
    """
    score = facts.score
    signal, fall = score, outcomes.held_out_setback(facts, score, min_fall if score.full_scale else min_rise)
    # A score that keeps most of a large gain has only wobbled.
    fall = fall if fall and fall.size > min(fall.gain / 2, outcomes.COLLAPSE) else None
    is_grave = bool(fall and fall.size > (outcomes.COLLAPSE if score.full_scale else math.log(2)))
    # A score that is low at its best, as BLEU is, collapses by a small share of its scale.
    is_grave |= bool(fall and score.direction > 0 and 0 <= fall.end.value < fall.best.value / 2)
    for loss in facts.eval_losses if not is_grave and not facts.is_reinforcement else ():
        rise = outcomes.held_out_setback(facts, loss, math.log1p(min_rise))
        best = outcomes.best_step(loss) if rise else 0
        if rise and not outcomes.overfits(facts, loss) and not outcomes.score_excuses(facts, best, rise):
            signal, fall, is_grave = loss, rise, rise.size > math.log(2)
    if not fall:
        return
    rows, row = signal.finite, outcomes.best_row(signal)
    best, top, last = int(rows.steps[row]), float(rows.values[row]), float(rows.values[-1])
    message = f"{signal.name} is best at {facts.at(best)}, {number(top)}, and ends at {number(last)}."
    is_futile = outcomes.never_gained(facts, signal)
    message += f" It never gained on its first value, {number(rows.values[0])}." * is_futile
    say = partial(
        found, metric=signal.name, best_step=best, best=top, last=last, spans=[rows.span(fall.onset)]
    )
    is_alone = signal is score and any(outcomes.improves(facts, loss, best) for loss in facts.eval_losses)
    is_clear = fall.score > 3 and outcomes.is_confirmed(facts, signal, fall) and not is_alone
    # An untrained model's score can be a fluke, if held-out loss then falls a long way.
    is_grave &= not (
        is_alone and not row and all(outcomes.gain(facts, one) > 0.5 for one in facts.eval_losses)
    )
    if not is_grave and (outcomes.stopped_at_best(facts) or not is_clear):
        doubt = fall.size > outcomes.COLLAPSE or not (is_alone or outcomes.stopped_at_best(facts))
        yield say("note", message, checkpoint_to_prefer(facts, best), doubt=doubt)
        return
    losses = facts.loss.values
    has_fallen = outcomes.fits_closer(facts, best) or mean(tail(losses, 0.2)) < 0.7 * mean(head(losses, 0.2))
    is_stuck = len(losses) > 2 and not facts.is_reinforcement and not has_fallen
    yield say(
        "error" if fall.size > (2 * outcomes.COLLAPSE if signal.full_scale else math.log(4)) else "warning",
        message,
        Scale("learning_rate", 1 / 3),
        Do("Compare a decoded example of each set, and evaluate a few training rows."),
        holds=[is_stuck, None, None],
        good_until=0 if is_futile else best,
    )
