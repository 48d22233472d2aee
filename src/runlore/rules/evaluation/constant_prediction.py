import math

import numpy as np

from runlore import outcomes
from runlore.detect.frozen import frozen
from runlore.roles import ACCURACIES, Signal
from runlore.rules._base import STUCK, SUPERVISED, Do, Facts, Findings, Scale, Set, found, rule
from runlore.rules._settings import shorter_warmup, usual_rates
from runlore.series import Series
from runlore.stats import head, mean, median, tail
from runlore.words import count, number, percent


@rule(
    SUPERVISED,
    needs=["score|accuracy"],
    shows=STUCK,
    explains=["not-learning", "train-eval-gap", "overfitting", "eval-regression", "best-checkpoint-lost"],
    seen=True,
)
def constant_prediction(facts: Facts, *, min_evaluations: float = 3) -> Findings:
    """The model's answers do not depend on its input.

    Signature: Accuracy and loss stay at those of a guess; or F1 is what one answer for everything gives. Or,
    over the last `min_evaluations` evaluations, F1 or MCC is 0, or a flat loss goes with a word error rate of
    1 or with one low accuracy; or a run ends with that error rate, or with every score 0; or an accuracy or
    F1 under a quarter never changes, or one up to a half over twice as many. Or a correlation stays at 0, an
    AUC at a half, or an accuracy at one value beside the loss of always giving the commonest answer.
    Causes:
    - Too high a learning rate. If so, it is well above the usual, or the model was good at first.
    - Too low a learning rate. If so, it is well below the usual.
    - Wrong or shuffled labels, or inputs that do not tell the classes apart.
    - One class is so common that the model always answers it. If so, its accuracy is high all the same.
    - The score is computed wrongly. If so, it is the worst possible while held-out loss falls.
    Fix: Bring `learning_rate` into the usual range, warm up, and check a few labels by eye.
    Harmless: The first steps, a high accuracy that repeats on a small set, and a word error rate of 1 while a
    CTC loss still falls.
    """
    if not (sign := _sign(facts, max(min_evaluations, 2))):
        return
    score, onset, message = sign
    rows, (_, low, high), rate = score.finite, usual_rates(facts), facts.peak_rate
    was_good = bool(outcomes.collapsed_score(facts))
    is_high, is_low = rate > 1.4 * high or was_good, 0 < rate <= low / 4
    accuracy = outcomes.accuracy(facts)
    is_balanced = bool(accuracy and accuracy.values[-1] <= 0.55)
    may_be_skewed = not is_balanced and score.measure in (
        "f1",
        "matthews",
        "mcc",
        "auc",
        "auroc",
        *ACCURACIES,
    )
    is_worst = rows.values[-1] == (0 if score.direction > 0 else score.full_scale)
    may_be_misscored = is_worst and any(outcomes.improves(facts, one) for one in facts.eval_losses)
    change = (
        [Set("learning_rate", max(low, high / 4))]
        if rate > 1.4 * high or is_low
        else [Scale("learning_rate", 1 / 4)] * was_good
    )
    start = rows.span(onset)[0]
    if facts.from_start and not was_good:
        start = min(int(facts.run.counts_epochs), start)
    yield found(
        "note" if outcomes.is_too_soon(facts) and not was_good else "error",
        message,
        *change,
        *(shorter_warmup(facts, facts.progress.planned_steps) if is_high and not facts.warmup_end else []),
        Do(f"Check a few outputs and labels by eye{', and count each class' * may_be_skewed}."),
        spans=[(start, rows.span()[1])],
        holds=[
            is_high or (None if rate > low or not rate else False),
            is_low or (None if rate <= low else False),
            None,
            (bool(accuracy and accuracy.values[-1] > 0.85) or None) if may_be_skewed else False,
            None if may_be_misscored else False,
        ],
        good_until=outcomes.best_step(score)
        if was_good
        else None
        if may_be_misscored or not facts.from_start
        else 0,
        doubt=True,
        metric=score.name,
        value=rows.values[-1],
        loss=median(facts.loss.between(rows.steps[onset]).values),
    )


def _sign(facts: Facts, least: float) -> tuple[Signal, int, str] | None:
    """The score that shows it, the row from which, and how."""
    accuracy = outcomes.accuracy(facts)
    share = float(accuracy.values[-1]) if accuracy else 1.0
    # With one answer, that class's F1 is 2p / (1 + p). An average divides it by K, or weighs it by p.
    one_answer = 2 * share / (1 + share) * np.array([share, *(1 / np.arange(1, 21))])
    for score in facts.scores[:3]:
        same, scale = frozen(score.finite), score.full_scale or 1
        value, onset = float(same.values[-1]) / scale, len(score.finite) - len(same)
        exactly = (
            f"{score.name} is exactly {number(same.values[-1], 4)} at {count(len(same), 'evaluation')} "
            f"from {facts.at(same.steps[0])} on"
        )
        later = facts.loss.between(same.steps[0] + 1).values
        is_flat = (
            len(same) >= least and len(later) > 1 and mean(tail(later, 0.3)) > 0.95 * mean(head(later, 0.3))
        )
        if (
            score.measure == "f1"
            and 0 < share < 0.998
            and (np.abs(one_answer - value) < 2e-6).any()
            and len(same) >= min(2, len(score))
        ):
            return (
                score,
                onset,
                f"{exactly}: at an accuracy of {percent(share)}, only one class is ever answered rightly.",
            )
        if (
            value == 0
            and len(same) >= (2 if score.measure != "f1" and not onset else least)
            and score.measure in ("f1", "matthews", "mcc")
            and score is facts.scores[0 if not accuracy or facts.scores[0].name != accuracy.name else 1]
        ):
            return score, onset, f"{exactly}."
        is_guess = (
            accuracy
            and score.name == accuracy.name
            and 0 < share <= 0.7
            and median(later) > -0.93 * math.log(share)
        )
        # Answers that are mostly wrong would have changed now and then if the input mattered.
        is_poor = score is facts.score and score.measure in ("f1", *ACCURACIES) and 0 < value <= 0.5
        if is_poor and not onset and len(same) >= least * (1 if value < 0.25 else 2):
            return score, onset, f"{exactly}."
        is_blank = value == 1 and score.measure in ("wer", "cer")
        if is_flat and (is_guess or is_blank):
            return score, onset, f"{exactly}, and the loss stays near {number(median(later))}."
        is_settled = not mean(tail(later, 0.3)) < 0.9 * mean(head(later, 0.3))
        if is_blank and is_settled and len(same) >= least and facts.progress.status == "finished":
            return score, onset, f"{exactly}, to the end of the run."
        plateau = later[len(later) // 3 :]
        if is_blank and len(same) >= 3 * least and len(plateau) > 3 and np.ptp(plateau) < 0.02 * plateau[0]:
            return score, onset, f"{exactly}, and the loss stays near {number(median(plateau))}."
    if blind := outcomes.no_better_than_chance(facts):
        level = number(round(float(np.nan_to_num(blind.values).mean()), 2))
        return (
            blind.only(Series(blind.steps, np.nan_to_num(blind.values))),
            0,
            (
                f"{blind.name} is about {level}{' or NaN' * (len(blind.finite) < len(blind))} at all "
                f"{len(blind):,} evaluations, as for a guess."
            ),
        )
    if still := outcomes.answers_alike(facts):
        return (
            still,
            1,
            f"{still.name} is {percent(still.values[-1])} every time, as with one answer for everything.",
        )
    only = accuracy or outcomes.accuracy(facts, of_training=True)
    if only and len(only) > 7 and not (len(facts.loss) or facts.eval_losses) and only.values.max() < 0.56:
        is_flat = not facts.trend(only).was_better and abs(facts.trend(only).change) < 0.02
        if is_flat and (mean(only.values) < 0.15 or abs(mean(only.values) - 0.5) < 0.02):
            return only, 0, f"{only.name} stays near {percent(mean(only.values))} in all {len(only):,} rows."
    # An accuracy of 0 is also what a regression logs, beside a small loss.
    is_meant = facts.score.measure in ("map", "iou", "miou", "dice") or mean(facts.loss.values) > 1
    is_zero = len(values := facts.score.finite.values) > 1 and facts.score.direction > 0 and not values.any()
    # The Trainer's scores can be 0 for long, until the first whole answer is right.
    is_final = (
        facts.progress.status == "finished"
        and len(values) >= least
        and not any(one.finite.values.any() for one in facts.scores)
    )
    is_spent = facts.progress.status == "finished" and len(values) >= least
    if is_spent and facts.score.measure == "f1" and 0 < values.max() < 0.02 and mean(facts.loss.values) < 2:
        return facts.score, 0, f"{facts.score.name} is {number(values.max())} at best."
    if is_zero and is_meant and (is_final or not facts.run.is_trainers):
        return facts.score, 0, f"{facts.score.name} is exactly 0 at all {len(values):,} evaluations."
    if accuracy and outcomes.at_chance(facts):
        low, high = percent(accuracy.values.min()), percent(accuracy.values.max())
        course = f"stays at {low}" if low == high else f"is between {low} and {high}"
        varies = " Its answers may vary, but are little better than one answer for everything." * bool(
            np.ptp(accuracy.values)
        )
        return (
            accuracy,
            0,
            f"{accuracy.name} {course}, and the loss near that of a guess as often right.{varies}",
        )
    return None
