import math
from functools import partial

from runlore import outcomes
from runlore.detect.trend import Setback
from runlore.recover.selection import evaluation_scores
from runlore.report import Action
from runlore.roles import Signal
from runlore.rules._base import (
    DESCENDING,
    WORSE,
    Do,
    Facts,
    Findings,
    Scale,
    Unchecked,
    found,
    require_rows,
    rule,
)
from runlore.rules._settings import checkpoint_to_prefer, evaluate_by_steps, shorter_run
from runlore.stats import mean, median, ratio, tail
from runlore.words import number, percent


@rule(
    DESCENDING,
    shows=WORSE,
    explains=["eval-regression", "best-checkpoint-lost", "epoch-staircase"],
    keeps=True,
    seen=True,
)
def overfitting(facts: Facts, *, min_rise: float = 0.05) -> Findings:
    """Held-out loss rises while training loss falls.

    Signature: Held-out loss ends `min_rise` above its lowest, beyond its noise, and the model fits its
    training data ever closer. It is a warning if two evaluations show it. The rise must be several times that
    large where it is noisy, where only the last evaluation shows it, or where a task's score does not fall
    with it; half is enough where it rose three times in a row, to above its first value. It is a note if the
    score gains enough meanwhile, or if early stopping ended the run before the loss rose by half. Without
    evaluation, 10 epochs that end near zero loss get a note.
    Causes:
    - Too many passes over too little data. If so, the rise comes as the model sees the data again.
    - Too high a learning rate, or held-out data unlike the training data. If so, the rise comes within the
      first epoch.
    Fix: Keep the best checkpoint, and train for fewer steps.
    Harmless: A held-out loss that rises while accuracy or word error rate improves: select on that metric.
    """
    loss, epochs = facts.loss.values, facts.progress.epochs or 0
    if not facts.eval_losses:
        if (
            epochs < 9.5
            # Only a cross-entropy near 0 means that much, and another engine's loss may be any.
            or not (facts.run.is_trainers or "accuracy" in facts.run.roles)
            or len(loss) < 3
            or not 0 <= (last := median(tail(loss, 0.1))) < 0.05 * min(1, loss[0])
        ):
            raise Unchecked("no eval_loss")
        last = median(tail(facts.run.signal("loss").finite.values, 0.1))
        message = (
            f"After {number(epochs)} epochs the loss is near {number(last, 2)}. The model may have "
            "memorised its data."
        )
        yield found(
            "note",
            message,
            Do(
                f"Choose the checkpoint by {facts.score.name}, and log a held-out loss too."
                if facts.scores
                else "Log a held-out loss too."
                if evaluation_scores(facts.run)
                else f"{evaluate_by_steps(facts)}: without them the log cannot tell."
            ),
            doubt=len(facts.score.finite) > 3 and not outcomes.better_above(facts),
            epochs=epochs,
            loss=last,
        )
        return
    require_rows(max(len(signal.finite) for signal in facts.eval_losses), 2, "eval_loss")
    rises = {
        one: rise
        for one in facts.eval_losses
        if (rise := outcomes.held_out_setback(facts, one, _least_rise(facts, one, min_rise)))
    }
    if not rises or not outcomes.overfits(facts, signal := max(rises, key=lambda one: rises[one].size)):
        return
    rise, held_out, row = rises[signal], signal.finite, outcomes.best_row(signal)
    low, best, last = float(held_out.values[row]), int(held_out.steps[row]), float(held_out.values[-1])
    epoch = float(facts.epochs_at(held_out.steps[row : row + 1])[0])
    where = facts.at(best) + f" (epoch {number(epoch)})" * (epoch > 0 and not facts.run.counts_epochs)
    meanwhile = ", while training loss falls" * (
        len(loss) > 1 and bool(facts.loss.between(best + 1)) and outcomes.fits_closer(facts, best)
    )
    message = (
        f"{signal.name} is lowest at {where}, {number(low)}, "
        f"and ends {percent(ratio(last - low, abs(low)))} higher at {number(last)}{meanwhile}."
    )
    say = partial(
        found,
        metric=signal.name,
        best_step=best,
        lowest=low,
        last=last,
        rise=ratio(last - low, abs(low)),
        spans=[held_out.span(row)],
    )
    is_clear = rise.size > min_rise * _margin(facts, signal, rise, best)
    if outcomes.score_excuses(facts, best, rise):
        advice = Do(f"Judge, and choose the checkpoint, by {facts.score.name}.")
        yield say(
            "note",
            f"{message} But {facts.score.name} is better at the end than there.",
            advice,
            doubt=rise.size > 0.4,
        )
    elif 2 * len(rises) <= len(facts.eval_losses) and rise.size < math.log(2):
        yield say(
            "note", f"{message} Other held-out sets do not get worse.", Do("Check how much that set matters.")
        )
    elif outcomes.stopped_at_best(facts) and rise.size < math.log(1.5):
        yield say(
            "note",
            message,
            Do("Nothing: the run stopped early and tracked its best checkpoint."),
            doubt=rise.size > 0.25,
        )
    elif not is_clear and rise.size < math.log(2):
        yield say(
            "note",
            message,
            checkpoint_to_prefer(facts, best),
            doubt=rise.size > 0.11 or not facts.scores or last > held_out.values[0],
        )
    elif (top := outcomes.later_best_score(facts, best)) is not None:
        then, now = (facts.score.finite.between(0, step).values[-1] for step in (best, math.inf))
        advice = Do(
            f"If only {facts.score.name} matters, keep the checkpoint of {facts.at(top)}. For sound "
            f"probabilities, stop at {facts.at(best)}."
        )
        yield say(
            "warning",
            f"{message} Meanwhile {facts.score.name} goes from {number(then, 4)} to {number(now, 4)}.",
            advice,
            holds=[epochs > 1.05 or None, None],
        )
    else:
        is_first_pass = 0 < epochs <= 1.05
        # Half of a rise that is there before any example comes again is not from repeating them.
        once = held_out.values[facts.epochs_at(held_out.steps) <= 1.02]
        is_repeated = epochs > 1.05 and not (
            len(once) > row and once[-1] - low > (last - low) / 2 and not facts.run.counts_epochs
        )
        is_at_once = is_first_pass or not (best or facts.loss.between(0, 0))
        actions = [Scale("learning_rate", 1 / 3)] if is_at_once else _shortened(facts, best, epoch)
        yield say(
            "warning",
            message,
            *actions,
            holds=[is_repeated or None, (epochs > 0 and not is_repeated) or None],
            good_until=best,
        )


def _margin(facts: Facts, signal: Signal, rise: Setback, best: int) -> float:
    """How many times `min_rise` a rise must be to deserve a warning."""
    if _only_got_worse(facts, signal):
        return 0
    values, score = signal.finite.values, facts.score.finite
    is_sure = rise.score > 3 or outcomes.climbs_steadily(facts, signal)
    is_sure |= outcomes.never_as_good_again(facts, signal, 0.05)
    is_all_lost = values[-1] > values[0] and len(values) > 2 and is_sure
    fell = facts.score.direction * (mean(score.values[-1:]) - mean(score.between(best, best).values)) < 0
    if not outcomes.is_confirmed(facts, signal, rise):
        # The last evaluation alone may be an unlucky one, unless the score fell with it.
        return 2.5 if is_all_lost and (fell or not facts.scores) else math.inf
    # A score that is next to nothing cannot speak for the run.
    if not facts.scores or (
        facts.score.direction > 0 and score.values.max() < 0.03 * (facts.score.full_scale or 0)
    ):
        return 1 if is_sure else 4
    if all(outcomes.never_as_good_again(facts, one, 0.02) for one in (signal, facts.score)):
        return 1
    if outcomes.climbs_steadily(facts, signal) and fell and facts.trend(facts.score).setback.size > 0.01:
        return 1.5
    return 2.5 if is_all_lost else 4.5


def _only_got_worse(facts: Facts, signal: Signal) -> bool:
    """Whether all that followed the first evaluation did harm."""
    values = signal.finite.values
    is_harmed = not facts.scores or facts.trend(facts.score).change > 0
    return values[-1] > values[0] and outcomes.climbs_steadily(facts, signal) and is_harmed


def _least_rise(facts: Facts, signal: Signal, min_rise: float) -> float:
    return math.log1p(min_rise / 2 if _only_got_worse(facts, signal) else min_rise)


def _shortened(facts: Facts, best: int, epoch: float) -> list[Action]:
    """A shorter run decays sooner, and so fits less in as many steps. Early on, epoch ends rule."""
    rates = facts.run.signal("learning_rate").finite
    stretch = ratio(mean(rates.between(0, best).values), mean(rates.values)) if epoch > 3 else 1
    stretch = math.sqrt(min(stretch, 2, facts.run.last_step / best)) if stretch > 1 else 1
    gloss = f"{number(stretch * epoch, 2)} epoch{'s' * (number(epoch, 2) != '1')}" if epoch > 0 else ""
    return shorter_run(
        facts, round(stretch * best), gloss + ", since a shorter run decays sooner" * (stretch > 1)
    )
