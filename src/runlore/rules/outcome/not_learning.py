import math
from functools import partial

import numpy as np

from runlore import outcomes
from runlore.detect.trend import Trend
from runlore.report import Action
from runlore.roles import Signal
from runlore.rules._base import (
    DESCENDING,
    STUCK,
    Do,
    Facts,
    Findings,
    Scale,
    Set,
    Unchecked,
    found,
    require_rows,
    rule,
)
from runlore.rules._settings import blind_guess, usual_rates
from runlore.stats import head, mean, tail
from runlore.words import number, percent

# What shows it, and a held-out signal that improves all the same.
_Shown = tuple[str, Signal | None]


@rule(
    DESCENDING,
    needs=["loss|eval_loss"],
    shows=STUCK,
    explains=["eval-frozen", "best-checkpoint-lost"],
    seen=True,
)
def not_learning(facts: Facts, *, min_fall: float = 0.02) -> Findings:
    """The loss never fell, or stalled before the model had learned anything.

    Signature: The loss gains less than `min_fall`, from its very first rows too, and its noise could not hide
    three times that, or all its rows lie within twice that, or all evaluations within a quarter of it; or it
    stays that close to ln K for up to 12 classes, or a classifier settles there; or a language model ends its
    plan within a sixth of the loss of a blind guess, or stalls where word frequencies alone put it; or it
    barely falls beside an accuracy under 10%; or DPO's loss stays well above ln 2. In lines from mid-run, it
    is that of a guess or does not move at all. It is a note in the first quarter of the plan, and where a
    held-out signal improves.
    Causes:
    - Too low a learning rate. If so, it is no higher than the lowest that is usual.
    - Too high a learning rate. If so, it is far above the usual, or the loss was lower early on.
    - Few weights are trained, or they are held in bf16, which loses small updates.
    - The labels do not go with the inputs.
    Fix: Bring `learning_rate` into the usual range. Count the trainable weights, and decode one batch.
    Harmless: A loss that had levelled off before the log begins, or an `eval_loss` that still improves.
    """
    loss = facts.loss
    if (sign := _stuck(facts)) and not outcomes.better_above(facts) and not facts.from_start:
        is_early = outcomes.is_too_soon(facts)
        yield found("note" if is_early else "warning", sign, *_checks(facts), spans=[loss.span()], doubt=True)
        return
    if lost := _worse_than_a_tie(facts):
        lower = Scale("learning_rate", 1 / 3)
        yield found("warning", lost, lower, spans=[loss.span()], holds=[False, None, False, None])
        return
    if not facts.from_start:
        raise Unchecked("the log lacks the start of the run")
    loss = _witness(facts, min_fall)
    require_rows(len(loss), 3, loss.name)
    if not (shown := _flat(facts, loss, sign, min_fall) or _settled(facts, loss, sign, min_fall)):
        return
    message, better = shown
    say = partial(found, first_fifth=mean(head(loss.values, 0.2)), last_fifth=mean(tail(loss.values, 0.2)))
    if better:
        yield say("note", f"{message} But {better.name} improves.", Do(f"Judge by {better.name}."))
    elif outcomes.is_too_soon(facts):
        yield say("note", message, Do("Wait: it is too early in the run to tell."), doubt=True)
    else:
        change, holds = _rate_to_blame(facts, loss)
        yield say(
            "warning", message, *change, *_checks(facts), spans=[loss.span()], holds=[*holds, None, None]
        )


def _witness(facts: Facts, min_fall: float) -> Signal:
    """A short run can end before its third logging step, and have evaluations alone to show."""
    loss = facts.loss
    held_out = next((one.only(one.finite) for one in facts.eval_losses if len(one.finite) > 3), None)
    if held_out and len(loss) < 3 and loss.values.min(initial=math.inf) > 0.8 * held_out.values.min():
        return held_out if np.ptp(held_out.values) < 2 * min_fall * held_out.values[0] else loss
    return loss


def _share_done(facts: Facts) -> float:
    return min(1, facts.progress.last_step / (facts.progress.planned_steps or 1))


def _is_spent(facts: Facts) -> bool:
    is_late = bool(facts.progress.planned_steps) and _share_done(facts) > 0.8
    return is_late or (facts.progress.status == "finished" and facts.run.is_trainers)


def _nearest_guess(facts: Facts, loss: Signal) -> float:
    """The ln K, for a few classes, that the last third is nearest."""
    return math.log(max(2, round(math.exp(min(facts.trend(loss).thirds[1].value, 2.5)))))


def _flat(facts: Facts, loss: Signal, sign: str | None, min_fall: float) -> _Shown | None:
    """It never fell."""
    trend, last_step, is_spent = facts.trend(loss), facts.progress.last_step, _is_spent(facts)
    early, late = (level.value for level in trend.thirds)
    # Few rows prove little of their noise, but their range bounds any gain.
    is_narrow = (
        is_spent
        and len(loss) > 4
        and loss.steps[0] <= last_step / 5
        and np.ptp(loss.values) < 2 * min_fall * abs(early)
        and loss.values[-1] > (1 - min_fall) * loss.values[0]
    )
    # A run that is half done need only have made half the gain.
    is_flat = (
        (trend.is_flat(min_fall) or is_narrow)
        and not loss.is_held_out
        and -min_fall * _share_done(facts) < trend.change < 0.2
        and not trend.was_better
    )
    # A guess among K classes loses ln K, so a few rows at that level are enough.
    offset = np.abs(loss.values / _nearest_guess(facts, loss) - 1).max()
    message: str | None
    if is_flat or (is_spent and facts.objective == "supervised" and offset < min_fall):
        subject = loss.name if loss.is_held_out else "The loss"
        message = (
            f"{subject} is {number(early)} over the first third of the log and {number(late)} over the last."
        )
    elif not (is_spent and (message := _still(facts, trend, min_fall))):
        return None
    better = outcomes.better_above(facts) or outcomes.creeping_down(facts)
    # A small gain of the first few evaluations alone excuses no long stall.
    if better and len(better) >= 30 and not outcomes.evidence_of_learning(facts):
        better = outcomes.better_above(facts, last_step // 10)
    return sign or message, better


def _settled(facts: Facts, loss: Signal, sign: str | None, min_fall: float) -> _Shown | None:
    """It fell a little, or only as far as a model that knows nothing gets."""
    trend, is_spent, first = facts.trend(loss), _is_spent(facts), loss.values[0]
    if is_spent and (weak := _barely_begun(facts, loss, 2 * min_fall)):
        return weak, None
    if loss.is_held_out:
        return None
    if is_spent and first > trend.thirds[1].value > 5 / 6 * first and (guess := blind_guess(first, 0.02)):
        return (
            f"The loss starts at {number(first)}, a blind guess among about {guess:,} tokens, "
            f"and is still {number(trend.latest.value)} with {percent(_share_done(facts))} of the plan run."
        ), None
    message = _stall(facts) or sign or _never_right(facts)
    if is_spent and not message:
        message = _settles_at_chance(facts, _nearest_guess(facts, loss), min_fall)
    return (message, outcomes.better_above(facts, int(loss.steps[len(loss) // 4]))) if message else None


def _rate_to_blame(facts: Facts, loss: Signal) -> tuple[list[Action], list[bool | None]]:
    """The change of rate, if any, and whether the log fits too low a one and too high a one."""
    trend, rate, (_, low, high) = facts.trend(loss), facts.peak_rate, usual_rates(facts)
    dip, last = trend.curve.lowest(2), trend.thirds[1]
    has_collapsed = dip.end <= len(loss) / 3 and last.height - dip.height > 0.06 and last.above(dip) > 6
    is_low = 0 < rate < high and trend.change < 0.05 and (loss.is_held_out or not _stall(facts))
    if is_low and (facts.run.is_trainers or rate <= low) and not has_collapsed:
        higher = float(f"{max(10 * rate, low) if low < high else low:.1g}")
        return [Set("learning_rate", higher)], [rate <= low or None, False]
    denied = False if rate else None
    if rate > 4 * high:
        return [Set("learning_rate", high)], [denied, True]
    return ([Scale("learning_rate", 1 / 3)], [denied, True]) if has_collapsed else ([], [denied, denied])


def _checks(facts: Facts) -> list[Do]:
    if facts.run.is_trainers:
        return [Do("Count the trainable weights, keep them in fp32, and decode one batch with its labels.")]
    return [
        Do("Try to fit one batch."),
        Do("If that fails, check that the optimiser has the model's weights, and that the loss gets logits."),
        Do("If it works, check the labels, and try `learning_rate` ten times lower, then higher."),
    ]


def _stuck(facts: Facts) -> str | None:
    """What even a few lines from the middle of a run can show."""
    loss, accuracy = facts.loss, outcomes.accuracy(facts, of_training=True)
    if facts.objective != "supervised" or len(loss) < 3:
        return None
    level = number(mean(loss.values), 4)
    if classes := outcomes.guessed_classes(facts):
        return f"All {len(loss):,} losses are near {level}, that of a guess among {classes:,} classes."
    if classes := outcomes.parked_at_guess(facts):
        return f"The loss settles at {number(loss.values[-1], 4)}, that of a guess among {classes:,} classes."
    if accuracy and not facts.scores and len(loss) > 5 and outcomes.at_chance(facts):
        return (
            f"The loss stays near {level} and {accuracy.name} near {percent(mean(accuracy.values))}, as a "
            "guess's do."
        )
    if (
        accuracy
        and len(accuracy) > 7
        and not accuracy.values.any()
        and loss.values.min() > 1
        and outcomes.gain(facts, loss) < 0.05
    ):
        return f"{accuracy.name} is 0 in all {len(accuracy):,} rows, and the loss stays near {level}."
    # A loss that is printed with few digits repeats when it has merely settled.
    if (
        len(loss) > 3
        and np.ptp(loss.values) < 2e-5 * abs(loss.values[0])
        and float(f"{loss.values[0]:.3g}") != loss.values[0]
    ):
        return f"The loss is {level} in all {len(loss):,} rows, so the weights do not change."
    return None


def _still(facts: Facts, trend: Trend, min_fall: float) -> str | None:
    """Evaluations are exact, so their range bounds any gain."""
    held_out = next((one.finite for one in facts.eval_losses), facts.loss[:0])
    if len(held_out) < 4 or held_out.steps[0] > facts.run.last_step / 4:
        return None
    if trend.was_better or not -3 * min_fall < trend.change < 0.2:
        return None
    if not np.ptp(held_out.values) < min_fall / 4 * held_out.values[0]:
        return None
    return (
        f"{facts.eval_losses[0].name} stays between {number(held_out.values.min(), 4)} and "
        f"{number(held_out.values.max(), 4)} at all {len(held_out):,} evaluations."
    )


def _barely_begun(facts: Facts, loss: Signal, within: float) -> str | None:
    """A small, steady gain is no learning if nine answers in ten stay wrong."""
    accuracy, first, last = (
        outcomes.accuracy(facts),
        facts.trend(loss).first.value,
        facts.trend(loss).latest.value,
    )
    if any(outcomes.gain(facts, one) > within for one in (loss, *facts.eval_losses)):
        return None
    if not accuracy or accuracy.values.max() > 0.1 or not 2 < (1 - within) * first < last < 1.2 * first:
        return None
    return (
        f"{loss.name if loss.is_held_out else 'The loss'} only goes from {number(first)} to {number(last)}, "
        f"and {accuracy.name} is {percent(accuracy.values.max())} at best."
    )


def _never_right(facts: Facts) -> str | None:
    """A noisy loss hides a small gain, but an accuracy that stays low as well does not."""
    accuracy = outcomes.accuracy(facts, of_training=True)
    if not accuracy or len(accuracy) < 20 or (share := mean(tail(accuracy.values, 0.3))) > 0.3:
        return None
    if outcomes.improves(facts, accuracy) or facts.trend(facts.loss).was_better:
        return None
    return (
        f"Neither the loss nor {accuracy.name} improves beyond its noise, and that stays near "
        f"{percent(share)}."
    )


def _worse_than_a_tie(facts: Facts) -> str | None:
    """A policy that equals its reference loses ln 2 on every pair, so that level needs no estimate."""
    loss, tie = facts.run.signal("loss").finite.values, math.log(2)
    if (
        facts.objective != "dpo"
        or len(loss) < 20
        or abs(loss[0] - tie) > 0.002
        or outcomes.is_too_soon(facts)
    ):
        return None
    middle, last = (mean(part) for part in np.array_split(loss, 3)[1:])
    if min(middle, last) < 1.3 * tie or outcomes.better_above(facts):
        return None
    return f"The loss averages {number(last)} over the last third of the log. An untrained policy's is 0.693."


def _stall(facts: Facts) -> str | None:
    """A model that knows only how common each token is loses 6 to 8, and gets there in a few steps."""
    rest = facts.loss.between(int(facts.loss.steps[len(facts.loss) // 4]))
    if len(rest) < 9 or facts.loss.values[0] < 9 or facts.objective != "supervised":
        return None
    if not 5 < mean(tail(rest.values, 0.1)) < 9:
        return None
    trend = facts.trend(facts.loss.only(rest))
    if not (6 < trend.end.value < 8 and trend.is_flat(0.005) and trend.change < 0.02):
        return None
    since = facts.loss.steps[(facts.loss.values < 1.02 * trend.end.value).argmax()]
    return (
        f"The loss falls from {number(facts.loss.values[0])} and then stays near {number(trend.end.value)} "
        f"from {facts.at(since)} on. If this is a language model, word frequencies alone give that."
    )


def _settles_at_chance(facts: Facts, chance: float, within: float) -> str | None:
    """A fall from a poor start to ln K only unlearns the new head's bias."""
    later, accuracy = facts.loss.values[len(facts.loss) // 2 :], outcomes.accuracy(facts)
    first = facts.loss.values[0]
    classes = round(math.exp(min(first, 2.5)))
    guess = math.log(max(classes, 2))
    is_guess = abs(first / guess - 1) < (0.06 if classes <= 5 else 0.015)
    if is_guess and len(later) > 14 and 0.94 * guess < mean(later) < 1.02 * guess:
        rest = facts.trend(facts.loss.only(facts.loss[len(facts.loss) // 3 :]))
        if abs(rest.change) < 0.005:
            return (
                f"The loss starts at {number(first)} and settles near {number(mean(later))}. If this is a "
                f"classifier of {classes} classes, knowing how common each is would give that."
            )
    if not accuracy or accuracy.values.max() > math.exp(-chance) + 0.15 or outcomes.learned_well(facts):
        return None
    if abs(mean(later) / chance - 1) > within or np.abs(later / chance - 1).max() > 3 * within:
        return None
    return (
        f"The loss settles near {number(mean(later))}, that of a guess among {math.exp(chance):.0f} classes, "
        f"and {accuracy.name} is {percent(accuracy.values.max())} at best."
    )
