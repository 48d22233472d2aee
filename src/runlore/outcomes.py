"""What happened to a run, whatever the cause: did it learn, did it get worse?

Signals rank: a held-out score, a held-out loss, the reward, the training loss.
"""

import math

import numpy as np

from runlore.detect.trend import Setback, Trend, falls_in_order
from runlore.recover import Facts
from runlore.roles import ACCURACIES, Signal
from runlore.stats import mean, tail
from runlore.words import number

# The gains, as shares of a signal's size, that show learning, and good learning.
_LEAST_GAIN, _LEAST_HELD_OUT_GAIN, _GOOD_GAIN, _GOOD_SCORE_GAIN = 0.04, 0.015, 0.3, 0.1
# A score that falls by this share of its scale has collapsed.
COLLAPSE = 0.15
# The loss of one among 270,000 tokens, more than usual vocabularies hold.
BLIND_GUESS = 12.5
# A few classes, or the candidates of a contrastive batch.
_EXACT_CLASSES = (*range(2, 21), *(2**n for n in range(5, 19)))
_CHANCE_LEVELS = {"auc": 0.5, "auroc": 0.5} | dict.fromkeys(
    ["pearson", "pearsonr", "spearman", "spearmanr", "matthews", "mcc", "kappa", "r2"], 0.0
)


def improves(facts: Facts, signal: Signal, first: float = 0, last: float = math.inf) -> bool:
    """Whether it gets better, beyond its noise, between these steps."""
    rows = signal.finite.between(first, last)
    return (
        len(rows) > 1
        and facts.trend(signal if len(rows) == len(signal.finite) else signal.only(rows)).is_better
    )


def gain(facts: Facts, signal: Signal) -> float:
    """From start to end, as a share of its size; 0 unless that is beyond its noise."""
    return facts.trend(signal).start.height - facts.trend(signal).end.height if improves(facts, signal) else 0


def evidence_of_learning(facts: Facts) -> Signal | None:
    """The highest signal that shows it."""
    # A few lines from mid-run drift by chance, and say nothing of what came before.
    least = 1 if facts.from_start or len(facts.main) >= 20 else 4
    training = [facts.main, *[facts.run.signal("accuracy")] * (not facts.is_reinforcement)]
    # The training data is no witness where held-out data got worse, or where the model knows it by heart.
    training *= not (lost_ground(facts) or fits_perfectly(facts))
    for signal in (facts.score, *facts.eval_losses, *training) if not useless_level(facts) else ():
        # A small gain that the first rows made alone is the model finding its biases.
        is_opening = len(signal.finite) >= 30 and facts.trend(signal).change > -0.01
        needed = (_LEAST_HELD_OUT_GAIN if signal.is_held_out else _LEAST_GAIN) * least * (1 + is_opening)
        if gain(facts, signal) > needed and _ends_better(facts.trend(signal)):
            return signal
    return None


def _ends_better(trend: Trend) -> bool:
    """By the levels that the report quotes."""
    return trend.curve.direction * (trend.latest.value - trend.first.value) > 0


def lost_ground(facts: Facts) -> Signal | None:
    """A held-out loss that ends above its first value, with no score to speak for the run."""
    judged = [one for one in facts.eval_losses if len(one.finite) > 1 and not facts.is_reinforcement]
    rises = [np.diff(facts.trend(one).curve.heights[[0, -1]])[0] for one in judged]
    return judged[0] if judged and min(rises) > 0.02 and not facts.scores else None


def fits_perfectly(facts: Facts) -> bool:
    """Whether the loss all but vanishes, with no held-out data to tell learning from a leak or rote."""
    values = facts.run.signal("loss").finite.values
    is_blind = facts.run.is_trainers and not (facts.eval_losses or facts.scores or facts.is_reinforcement)
    return bool(is_blind and len(values) > 3 and np.abs(tail(values, 0.2)).max() < values[0] / 2000)


def useless_level(facts: Facts) -> str | None:
    """A loss can fall, and the model still be no better than a guess. Says how that shows."""
    score, held_out = facts.score, next((one.finite for one in facts.eval_losses if len(one.finite)), None)
    best = float(score.finite.values[best_row(score)]) if len(score.finite) else math.nan
    if (scale := score.full_scale) and not facts.is_reinforcement:
        is_nothing = best >= 0.85 * scale if score.direction < 0 else best <= 0.01 * scale
        is_nothing &= score.measure in ("wer", "cer", "f1", *ACCURACIES)
        if is_nothing or best / scale < _CHANCE_LEVELS.get(score.measure, -math.inf) + 0.1:
            return f"{score.name} is {number(best)} at best"
    shares = accuracy(facts)
    if (
        shares
        and held_out
        and (share := float(shares.values.max())) < 0.62
        and facts.objective == "supervised"
    ):
        classes = max(2, round(math.exp(min(held_out.values.min(), 2.5))))
        if share < 1.24 / classes and abs(held_out.values.min() / math.log(classes) - 1) < 0.04:
            return f"{shares.name} and its loss are about those of a guess among {classes} classes"
    is_language = facts.run.is_trainers and len(facts.loss) and 9 < facts.loss.values[0] < 20
    is_language = is_language and score.measure != "f1"
    last = held_out.values[-1] if held_out else mean(tail(facts.loss.values, 0.1))
    last = last if not held_out or held_out.values.min() > 0.9 * last else 0
    ending = f"{facts.eval_losses[0].name if held_out else 'its loss'} ends near {number(last, 2)}"
    if is_language and last > 6.5 and facts.progress.status == "finished":
        return f"{ending}, and if this is a language model, word frequencies alone do no worse"
    is_unscored = facts.run.is_trainers and not facts.scores and facts.progress.status == "finished"
    if is_unscored and last > BLIND_GUESS and gain(facts, facts.loss) < 1:
        return f"{ending}, which for a cross-entropy is worse than a blind guess"
    return None


def learned_well(facts: Facts) -> bool:
    if facts.is_reinforcement:
        return gain(facts, facts.reward) > _GOOD_GAIN
    # A loss that ends above 5 is still poor, unless it is a sum that fell a long way.
    losses = [signal for signal in (facts.loss, *facts.eval_losses) if len(signal.finite)]
    has_fallen = any(gain(facts, one) > (_GOOD_GAIN if one.finite.values[-1] < 5 else 1) for one in losses)
    return (has_fallen or gain(facts, facts.score) > _GOOD_SCORE_GAIN) and not at_chance(facts)


def better_above(facts: Facts, since: int = 0) -> Signal | None:
    """A held-out signal that improves from this step on, and so excuses the training loss."""
    return next((one for one in (facts.score, *facts.eval_losses) if improves(facts, one, since)), None)


def unharmed_loss(facts: Facts, first: int, last: int) -> Signal | None:
    """A held-out loss that sets a new low at each of these rows of the training loss."""
    rows = facts.loss.between(first, last)
    for signal in facts.eval_losses:
        is_low = np.append(False, signal.values[1:] < np.minimum.accumulate(signal.values)[:-1])
        # A training loss far above both is a blow-up, whatever else is logged.
        is_near = rows.values.max() < max(10 * signal.values[-1], 1.5 * facts.loss.values[0])
        if is_near and np.isin(rows.steps, signal.steps[is_low]).all():
            return signal
    return None


def creeping_down(facts: Facts) -> Signal | None:
    """A held-out loss that is at its best, and on course to gain 1% by the end of the plan."""
    least = 0.01 * min(1, facts.run.last_step / (facts.progress.planned_steps or 1))
    rows = ((signal, signal.finite.values) for signal in facts.eval_losses)
    return next(
        (one for one, v in rows if len(v) > 1 and v[-1] < min((1 - least) * v[0], 1.001 * v.min())), None
    )


def is_too_soon(facts: Facts) -> bool:
    """Whether so little has run that slow progress would not show yet."""
    progress, rows = facts.progress, facts.run[facts.main_metric or ""]
    if progress.status == "finished" or (progress.epochs or 0) >= 2:
        return False
    if not facts.run.is_trainers and not facts.from_start and not facts.rates.in_warmup:
        return progress.last_step < 50
    if not facts.rates.in_warmup and progress.last_step - facts.warmup_end >= max(2000, facts.warmup_end):
        return False
    if progress.planned_steps:
        return facts.rates.in_warmup or progress.last_step < 0.25 * progress.planned_steps
    if progress.epochs is not None:
        return progress.epochs < 0.5
    # Rows of evaluations alone may lie any number of steps apart.
    is_short = len(rows) < 20 and progress.last_step < 50 and (facts.run.has_steps or len(facts.main) > 0)
    return facts.rates.in_warmup or is_short


def best_row(signal: Signal) -> int:
    """Among its finite rows."""
    return int((signal.direction * signal.finite.values).argmax())


def best_step(signal: Signal) -> int:
    return int(signal.finite.steps[best_row(signal)])


def held_out_setback(facts: Facts, signal: Signal, least: float) -> Setback | None:
    """Where an evaluation ends worse than its best by that share, and by its noise or by far."""
    if len(signal.finite) < 2:
        return None
    trend = facts.trend(signal)
    setback, heights = trend.setback, trend.curve.heights
    if signal.role == "eval_loss" and len(facts.loss):
        # A loss near zero can triple and mean nothing.
        start = max(abs(facts.loss.values[0]), math.log(2) * bool(accuracy(facts)))
        least = max(least, math.log1p(0.01 * start / max(abs(setback.best.value), 1e-12)))
    if signal.role == "eval_loss" and _only_wobbles(facts, signal):
        return None
    is_large = setback.size > max(least, 0) and heights[-1] - heights.min() > least
    is_sure = setback.score > 3 or setback.size > 3 * least or never_as_good_again(facts, signal, least)
    is_sure |= climbs_steadily(facts, signal)
    return setback if is_large and is_sure else None


def _only_wobbles(facts: Facts, signal: Signal) -> bool:
    """A small loss doubles easily. That means little if it keeps most of its gain and the score holds."""
    rise = facts.trend(signal).setback
    holds = len(facts.score.finite) > 1 and facts.trend(facts.score).setback.size < 0.02
    is_small = rise.end.value - rise.best.value < 0.2 * (signal.finite.values[0] - rise.best.value)
    return holds and is_small and not climbs_steadily(facts, signal)


def never_as_good_again(facts: Facts, signal: Signal, least: float) -> bool:
    """Whether five or more evaluations all fall that far short of the first. Scatter seldom does that."""
    heights = facts.trend(signal).curve.heights
    return len(heights) > 5 and bool(heights[1:].min() - heights[0] > least)


def climbs_steadily(facts: Facts, signal: Signal) -> bool:
    """Whether the last three evaluations, or most since the best, each got worse. Scatter seldom does."""
    heights = facts.trend(signal).curve.heights
    return len(heights) > 3 and bool(
        (np.diff(heights[-4:]) > 0).all() or falls_in_order(-heights[heights.argmin() :][1:])
    )


def is_confirmed(facts: Facts, signal: Signal, setback: Setback) -> bool:
    """Whether the evaluation before the last was worse than the best too."""
    return bool(facts.trend(signal).curve.heights[-2] - setback.best.height > min(setback.size / 3, 0.1))


def collapsed_score(facts: Facts) -> Setback | None:
    return held_out_setback(facts, facts.score, COLLAPSE) if facts.score.full_scale else None


def score_excuses(facts: Facts, since: int, setback: Setback) -> bool:
    """Whether the task's score gained enough after that step to outweigh this rise of a held-out loss."""
    if len(facts.score.finite) < 2:
        return False
    score, trend = facts.score.finite, facts.trend(facts.score)
    then = trend.curve.heights[: max(1, int(score.steps.searchsorted(since, side="right")))].min()
    left = abs(then + (facts.score.direction > 0)) if facts.score.full_scale else 1
    # A point for each sixth that the loss rose or, near a perfect score, as large a share of the errors left.
    needed = max(0.001, min(0.06, left) * setback.size)
    # A score that is well past its own peak is no longer improving.
    return bool(then - trend.end.height > max(needed, 2 * trend.setback.size * (setback.size > 0.3)))


def later_best_score(facts: Facts, since: int) -> int | None:
    """The step of the task's best score, if the run picked it or it is a point better than any till then."""
    if len(then := facts.score.finite.between(0, since)):
        heights = facts.trend(facts.score).curve.heights
        top = int(facts.score.finite.steps[heights.argmin()])
        if heights.min() < heights[: len(then)].min() - 0.01 * (top != facts.run.state.best_checkpoint_step):
            return top
    return None


def fits_closer(facts: Facts, since: int) -> bool:
    """Whether the model fits its training data, and did so ever better after that step."""
    loss = facts.loss
    then, now = loss.between(0, since).values, loss.between(since + 1).values
    if len(loss) < 2 or not len(now):
        # With no training loss to deny it, a rise after a fall speaks for itself. So does a wide gap.
        return not len(loss) or any(
            since > one.steps[0] or loss.values[-1] < 0.7 * one.finite.values.min(initial=math.inf)
            for one in facts.eval_losses[:1]
        )
    late = mean(tail(now, 0.2))
    fell = late < (0.7 if len(loss) > 4 else 0.85) * loss.values[0] or gain(facts, loss) > 0.1
    return bool(fell and late < (mean(tail(then, 0.1)) if len(then) else now[0]))


def overfits(facts: Facts, signal: Signal) -> bool:
    """Whether a rise of this held-out loss is overfitting, as opposed to another regression."""
    since = best_step(signal)
    leaps = np.diff(facts.trend(signal).curve.heights).max() > math.log(8 if len(facts.loss) else 1.8)
    is_other = leaps or collapsed_score(facts) or at_chance(facts) or never_gained(facts, signal)
    # A few noisy rows of the training loss cannot show more than that it ends lower.
    is_lower = (
        climbs_steadily(facts, signal)
        and 1 < len(facts.loss) < 10
        and mean(facts.loss.values[-2:]) < 0.85 * facts.loss.values[0]
    )
    return (fits_closer(facts, since) or is_lower) and not is_other and not no_better_than_chance(facts)


def never_gained(facts: Facts, signal: Signal) -> bool:
    """Whether it was evaluated before the model had learned anything, and never got better than that."""
    rows, heights = signal.finite, facts.trend(signal).curve.heights
    before = facts.loss.between(0, rows.steps[0]).values
    is_early = rows.steps[0] <= 0.02 * facts.run.last_step and not facts.epochs_at(rows.steps[:1])[0] > 0.5
    # Where rows count epochs, one with a training loss comes after a whole one, even if it is numbered 0.
    is_untrained = not len(before) or (before[-1] > 0.8 * before[0] and not facts.run.counts_epochs)
    return bool(facts.from_start and is_early and is_untrained and heights.min() > heights[0] - 0.01)


def stopped_at_best(facts: Facts) -> bool:
    return facts.progress.status == "stopped-early" and facts.run.state.best_metric is not None


def accuracy(facts: Facts, of_training: bool = False) -> Signal | None:
    """The held-out accuracy as a share, without an evaluation from before any training."""
    for score in facts.run.roles.get("accuracy", ()) if of_training else facts.scores:
        rows, is_error = score.finite.between(1), score.measure in ("error", "err")
        if (is_error or score.measure in ACCURACIES) and score.full_scale and len(rows):
            shares, name = rows.values.clip(0) / score.full_scale, score.name
            return Signal(
                rows.steps,
                1 - shares.clip(0, 1) if is_error else shares,
                f"accuracy (by {name})" if is_error else name,
                "score",
            )
    return None


def guessed_classes(facts: Facts) -> int | None:
    """K, where every loss is that of a guess among K classes.

    Any settled loss is near some ln K, by chance.
    """
    values = facts.loss.values
    level, is_language = mean(values), facts.engine.name in ("nanogpt", "megatron", "torchtitan", "fairseq")
    if len(values) < 3 or not 0.6 < level < 13:
        return None

    def is_near(classes: int, on_average: float, each: float) -> bool:
        shares = values / math.log(classes) - 1
        return bool(abs(shares.mean()) < on_average and np.abs(shares).max() < each)

    usual = (3, 4, 5, 10, 100, 1000) * (not is_language and not facts.run.is_trainers)
    exact = [k for k in (*_EXACT_CLASSES, *usual) if is_near(k, 3e-4, 4e-4)]
    near = [k for k in (2, *usual) if len(values) > 3 and is_near(k, 0.004, 0.012)]
    # A batch's loss scatters about that of a guess, which most often is between two classes or among ten.
    noisy = [
        k
        for k, off in ((2, 0.015), (10, 0.005))
        if len(values) > 5 and k in (2, *usual) and is_near(k, off, 4 * off)
    ]
    return next(iter([*exact, *near, *noisy]), None)


def parked_at_guess(facts: Facts) -> int | None:
    """K, where the later rows close in on ln K, to four digits. No loss settles so exactly by chance."""
    later = facts.loss.values[len(facts.loss) // 2 :]
    if len(later) < 5 or not 0.6 < later.min() < 13:
        return None
    offsets = ((k, np.abs(later / math.log(k) - 1)) for k in _EXACT_CLASSES)
    return next((k for k, off in offsets if off[-3:].max() < 4e-4 and off.max() < 1e-3), None)


def answers_alike(facts: Facts) -> Signal | None:
    """An accuracy that never changes, beside the loss of always giving the commonest answer."""
    ours, theirs = (accuracy(facts, of_training=side) for side in (True, False))
    if not (still := theirs or ours) or len(still) < 3 or np.ptp(still.values[1:]):
        return None
    share, loss = float(still.values[-1]), mean(tail(facts.loss.values, 0.5))
    if not 0.05 < share < 0.998:
        return None
    entropy = -(share * math.log(share) + (1 - share) * math.log(1 - share))
    least = 0.85 * entropy
    held_out = next((one.finite.between(1).values for one in facts.eval_losses), np.empty(0))
    if (
        theirs
        and len(held_out) > 2
        and share >= 0.5
        and (np.abs(held_out[-3:] / entropy - 1.03) < 0.06).all()
    ):
        # Whoever tells two classes apart at all loses less than that.
        return still if not (np.ptp(still.values) or loss < least) else None
    if len(still) < 4:
        return None
    if ours:
        is_alike = abs(mean(tail(ours.values, 0.5)) - share) < 0.1 and not improves(
            facts, ours, ours.steps[1:2].sum()
        )
        return still if is_alike and not loss < least else None
    # With only the held-out side to go by, one class must be nearly all, and the loss have settled there.
    is_settled = not improves(facts, facts.loss, facts.run.last_step / 2)
    return (
        still
        if share > 0.95 and least < loss < 2.2 * least and is_settled and not np.ptp(still.values)
        else None
    )


def no_better_than_chance(facts: Facts) -> Signal | None:
    """A correlation that is 0, or an area under the curve that is a half, at every evaluation."""
    for score in facts.run.roles.get("score", ())[:3]:
        if len(score) > 1 and score.measure in _CHANCE_LEVELS:
            # The correlation of a constant is NaN.
            offsets = np.nan_to_num(score.values / (score.full_scale or 1) - _CHANCE_LEVELS[score.measure])
            # "R2" is also short for ROUGE-2, which is often that low but never below 0.
            is_told = len(score.finite) and (score.measure != "r2" or offsets.min() < 0)
            # A regression that does worse than the mean is no better than it either.
            offsets = offsets.clip(0) if score.measure == "r2" and len(score) > 3 else offsets
            if is_told and np.abs(offsets).max() < (0.05 if len(score) > 3 else 1e-9):
                return score
    return None


def at_chance(facts: Facts) -> bool:
    """Whether accuracy and loss are both those of a guess, and neither moves. One in K is right at ln K."""
    score = accuracy(facts) or (accuracy(facts, of_training=True) if not facts.scores else None)
    loss = facts.loss or next(iter(facts.eval_losses), facts.loss)
    if not score or len(loss.finite) < 2:
        return False
    # Among few classes a share drifts by some points while the loss stays that of a guess.
    is_still = facts.eval_losses and not any(improves(facts, one) for one in facts.eval_losses)
    if gain(facts, score) > (_GOOD_SCORE_GAIN if is_still else 0):
        return False
    share, level = mean(tail(score.values, 0.5)), mean(tail(loss.finite.values, 0.3))
    guess = -float(np.log(share))
    rows = len(loss.finite)
    is_still = level > 0.9 * mean(loss.finite.values[rows // 4 : rows // 2])
    return 0 < share < 0.58 and is_still and 0.88 * guess < level < guess * (1.15 + guess / 20)
