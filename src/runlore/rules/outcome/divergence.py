import math
from functools import partial

import numpy as np

from runlore import outcomes
from runlore.detect.step import closing_jump
from runlore.rules._base import (
    ANY_OUTCOME,
    DESCENDING,
    RECOVER,
    WORSE,
    Do,
    Facts,
    Findings,
    Scale,
    found,
    require_rows,
    rule,
)
from runlore.rules._settings import had_withstood, shorter_warmup
from runlore.rules._spans import last_good, step_before, step_before_bad_update
from runlore.words import number


@rule(
    DESCENDING,
    needs=["loss"],
    shows=WORSE,
    explains=[*ANY_OUTCOME, "unshuffled-data"],
    abrupt=True,
    live_rows=8,
    mended_by_rollback=True,
    seen=True,
)
def divergence(facts: Facts, *, min_ratio: float = 1.5, min_score: float = 6) -> Findings:
    """The loss climbed and did not come back.

    Signature: The loss ends `min_ratio` times above its lowest level, having given back a fifth of what it
    gained, or well above where it began; or its last rows jump that far. The rise is `min_score` errors, or
    needs no such proof: it runs away to either side, climbs in every epoch, or stays far above a blind guess.
    Causes:
    - Too high a learning rate. If so, the climb begins while the rate is near its peak.
    - A bad stretch of data, or one unlucky update. If so, the jump is sudden, at a learning rate that the run
      had already withstood.
    - Data that gets harder, or a term of the loss that grows.
    Fix: Restart from before the climb with a lower `learning_rate`, and warm up.
    Harmless: A spike that recovered, harder data while `eval_loss` still falls, and GRPO's rising loss.
    """
    loss = facts.loss
    if facts.run.crash and facts.run.crash.rule == "exploded":
        yield found("error", f"The job stopped itself: {facts.run.crash.line}", Scale("learning_rate", 1 / 5))
        return
    require_rows(len(loss), 2, loss.name)
    if len(loss) < 3 or loss.values[-1] < 0:
        yield from (plain := list(_in_few_rows(facts)))
        if plain or len(loss) < 3:
            return
    trend, least = facts.trend(loss), math.log(min_ratio)
    # One row is enough where it averages many steps.
    jump = closing_jump(trend, least, 1 if facts.run.has_steps and loss.interval >= 100 else 2)
    slow = trend.setback
    # A mean over the last rows takes in a huge jump, and dates it early.
    is_early = jump and jump.onset > slow.onset and slow.onset < slow.best.end
    for climb in sorted(filter(None, (jump, None if is_early else slow)), key=lambda climb: climb.onset):
        low, end, start = climb.best.value, climb.end.value, climb.start.value
        gave_back = climb.size > least and end - low > 0.2 * (start - low)
        above_start = climb.size - climb.gain > 0.45 * least and len(loss) >= 10
        is_lone = climb is not jump and climb.onset == len(loss) - 1
        if (gave_back or above_start) and not is_lone and climb.score * max(1, climb.size) > min_score:
            break
    else:
        yield from _in_few_rows(facts)
        return
    if any(
        climb.end.value < 0.1 * one.finite.values.min(initial=math.inf) < math.inf
        for one in facts.eval_losses
    ):
        # A loss that is still a small part of the held-out one has only moved about near zero.
        return
    onset, best = int(loss.steps[climb.onset]), int(loss.steps[(climb.best.first + climb.best.end - 1) // 2])
    # Held-out loss also improves on the way back from a blow-up, which does not excuse the blow-up.
    better = outcomes.better_above(facts, step_before(loss, climb.onset))
    better = better if loss.values[climb.onset :].max() < 3 * end else None
    better = better or outcomes.unharmed_loss(facts, *loss.span(climb.onset))
    end = trend.ending(climb)
    message = (
        f"From {facts.at(onset)} on the loss stays above its best level: it ends near {number(end)}, "
        f"against {number(low)} around {facts.at(best)}."
    )
    say = partial(found, lowest=low, lowest_step=best, final=end)
    if better:
        advice = Do("Nothing, if the data gets harder there.")
        yield say(
            "note", f"{message} But {better.name} still improves.", advice, spans=[loss.span(climb.onset)]
        )
        return
    # Many calm rows before a jump clear a flat rate too.
    is_cleared = had_withstood(facts, onset) or (climb is jump and climb.onset > 0.5 * len(loss) > 20)
    is_sudden = (
        loss.values[climb.onset : climb.onset + 2].max() > low + 0.7 * (climb.end.value - low)
        and climb.onset > 4
    )
    is_accident = bool(is_sudden and is_cleared)
    yield say(
        "error" if climb.size > least else "warning",
        message,
        Scale("learning_rate", 1 / 2 if is_accident else 1 / 5),
        *([] if facts.warmup_end or is_accident else shorter_warmup(facts, facts.progress.planned_steps)),
        *[RECOVER] * bool(is_sudden),
        spans=[loss.span(climb.onset)],
        holds=[not is_cleared if facts.peak_rate else None, is_accident or None, None],
        good_until=step_before_bad_update(facts, loss, climb.onset),
    )


def _in_few_rows(facts: Facts) -> Findings:
    """Climbs that need no estimate of the noise."""
    loss, values = facts.loss, facts.loss.values
    opening, sizes = float(np.abs(values[:2]).min()), np.abs(values)
    later = values[len(loss) // 2 :]
    is_short, is_classifier = len(loss) < 30, bool(facts.run.signal("accuracy"))
    if sizes[-1] > (100 if values[-1] < 0 and is_classifier else 1e4) * max(opening, 0.01) and (
        is_short or values[-1] < 0
    ):
        bar = 10 * max(opening, 0.01)
    elif (
        len(loss) > 5
        and 9 < values[0] < 13
        and max(later.min() / 1.2, later[-3:].min() / 1.5) > values[:2].max()
    ):
        # A language model's loss has no cause to stay far above a blind guess.
        bar = 1.2 * values[0]
    elif (
        facts.run.counts_epochs
        and len(loss) > 4
        and (np.diff(values) > 0).all()
        and values[-1] > 1.15 * values[0] > 0
    ):
        bar = values[0]
    else:
        return
    if not outcomes.better_above(facts):
        onset = int((sizes > bar).argmax())
        yield found(
            "error" if sizes[-1] > 1.5 * opening else "warning",
            f"The loss runs from {number(values[0])} to {number(values[-1])}.",
            *[Do("If it is a cross-entropy, check that the labels lie in its range.")] * bool(values[-1] < 0),
            Scale("learning_rate", 1 / 5),
            spans=[loss.span(onset)],
            good_until=last_good(facts, loss, onset),
            final=values[-1],
        )
