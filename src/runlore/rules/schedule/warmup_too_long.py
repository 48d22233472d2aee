import math

import numpy as np

from runlore import outcomes
from runlore.detect.non_finite import non_finite
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Unchecked, found, rule
from runlore.rules._settings import shorter_warmup
from runlore.stats import mean
from runlore.words import count, number, percent


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=["not-learning", "reward-flat", "constant-prediction"],
    seen=True,
)
def warmup_too_long(facts: Facts, *, min_share: float = 0.4) -> Findings:
    """Most of the run went by below the learning rate that was asked for.

    Signature: The warmup takes `min_share` of the planned steps, and at least 10 (or 5 rows). It is a note
    from three quarters of that share, where the run learned well, and where the loss stays flat long after
    it; but a warmup that outlasts a run with more to gain is a warning.
    Causes:
    - A fixed `warmup_steps` carried over to a smaller dataset or a larger batch. If so, it is a round number.
    - A ratio applied to a wrong step count.
    Fix: Warm up over 3 to 10% of the run.
    Harmless: An early checkpoint of a long run.
    """
    rate, known = facts.run.signal("learning_rate").finite, facts.recipe.get("warmup_steps")
    planned = len(rate) if not facts.run.has_steps and facts.progress.status == "finished" else facts.length
    if not planned:
        raise Unchecked("no max_steps")
    warmup = max(facts.warmup_end, int(facts.setting("warmup_steps") or 0))
    # With no rising row, the length is a guess unless a file or the cosine's bend gives it.
    is_shown = (len(rate) > 1 and rate.values[0] < rate.values.max()) or (
        known and known.certainty in ("given", "exact")
    )
    # Skipped steps hold the schedule back, and so stretch a warmup of any length.
    is_shown = is_shown and not mean(non_finite(facts.run.signal("grad_norm").between(0, warmup))) > 0.5
    if not is_shown or warmup < max(10 if facts.run.has_steps else 5, 0.75 * min_share * planned):
        return
    message = (
        f"The warmup takes {warmup:,} of {count(planned, facts.run.unit)} ({percent(warmup / planned)})."
    )
    if facts.rates.in_warmup:
        message = (
            f"The learning rate is still rising at {facts.at(rate.steps[-1])} of {planned:,}, having "
            f"reached {number(rate.values[-1])}."
        )
    is_well = outcomes.learned_well(facts)
    is_solved = facts.score.direction > 0 and facts.score.finite.values[-1:].sum() > 0.9 * (
        facts.score.full_scale or math.inf
    )
    is_solved |= len(facts.loss) < 2 or facts.trend(facts.loss).end.value < 0.05 * facts.loss.values[0]
    has_more = warmup >= 0.95 * planned and not is_solved
    # A loss that is as flat long after the warmup was not held back by it.
    later = facts.loss.between(warmup)
    is_cleared = (
        facts.run.last_step > 1.5 * warmup
        and len(later) > 1
        and np.ptp(facts.loss.values) < 0.04 * facts.loss.values[0]
    )
    is_grave = warmup >= min_share * planned and (has_more or not is_well) and not is_cleared
    # The peak of a warmup that never ended may be far above any rate that was tried.
    caution = [Do("Check `learning_rate` first: the run never reached it.")] * (
        is_grave and facts.rates.in_warmup
    )
    yield found(
        "warning" if is_grave else "note",
        message + " The run learned well all the same." * (is_well and not is_grave),
        *(shorter_warmup(facts, facts.run.state.max_steps) if is_grave else []),
        *caution,
        spans=[(0, min(warmup, facts.run.last_step))],
        holds=[(bool(known) and warmup % 50 == 0) or None, None],
        warmup_steps=None if facts.rates.in_warmup else warmup,
        planned_steps=planned,
    )
