import math

from runlore import outcomes
from runlore.detect.spike import Spike, spikes
from runlore.recover.objective import PREFERENCE
from runlore.rules._base import (
    ANY_OUTCOME,
    DESCENDING,
    RECOVER,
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
from runlore.rules._settings import usual_rates
from runlore.rules._spans import step_before
from runlore.stats import median
from runlore.words import number


@rule(
    DESCENDING,
    needs=["loss"],
    shows=WORSE,
    explains=[*ANY_OUTCOME, "unshuffled-data"],
    abrupt=True,
    seen=True,
)
def loss_spike(facts: Facts, *, min_score: float = 7, min_ratio: float = 1.5) -> Findings:
    """The loss jumped far above its recent level.

    Signature: A row lies `min_score` robust deviations and `min_ratio` times above the median of the rows
    before it. It is a warning if the loss doubled and took 5 rows (or two rows and 100 steps) to come back,
    if it leaps to ten times its start more than once, or if it doubles more than once and once reaches five
    times its start; or if in the first rows a pretrained model's loss doubles to above a blind guess and its
    token accuracy halves. Otherwise it is a note.
    Causes:
    - A learning rate near the limit of stability. If so, the loss takes several rows to come back.
    - Bad batches, such as rows with corrupt targets. If so, each spike is over within two rows.
    Fix: Restart from before the first spike with a lower `learning_rate`, and look at the batches there.
    Harmless: One hard batch with no tail, the noise of a tiny batch, a regular sawtooth and the first rows.
    """
    loss = facts.loss
    require_rows(len(loss), 4, loss.name)
    if loss.values.min() <= 0:
        raise Unchecked("the loss takes negative values")
    every = spikes(loss.values, min_ratio, min_score)
    if not every:
        yield from _wrecked_at_start(facts)
    if facts.objective in PREFERENCE and loss.interval <= 2:
        # One pair that is ranked wrongly lifts a small batch's loss from near 0 to several times ln 2.
        every = [spike for spike in every if spike.peak > 10 * math.log(2) or spike.last > spike.first + 1]
    gross = [spike for spike in every if spike.is_gross]
    grave = [
        s
        for s in every
        if _lasts(facts, s) or (s.is_gross and (len(gross) > 1 or s.peak > 100 * loss.values[0]))
    ]
    doubled = [spike for spike in every if spike.peak > 2 * spike.level]
    if len(doubled) > 1 and any(s.peak > 5 * max(s.level, median(loss.values[:5])) for s in doubled):
        grave = [spike for spike in every if spike in doubled or spike in grave]
    grave = [
        spike for spike in grave if not outcomes.unharmed_loss(facts, *loss.span(spike.first, spike.last))
    ]
    shown = grave or doubled
    if not shown or (not grave and len(shown) > 3 + len(loss) // 200):
        return
    worst = max(shown, key=lambda spike: spike.peak)
    first, last = loss.span(worst.onset, worst.last)
    top = loss.steps[worst.first + loss.values[worst.first : worst.last + 1].argmax()]
    has_tail = 3 * sum(spike.last - spike.onset >= 2 for spike in shown) >= len(shown)
    ending = (
        f"is down to {number(loss.values[worst.last + 1])} by {facts.at(loss.steps[worst.last + 1])}"
        if worst.recovered
        else "is not back when the log ends"
    )
    advice = (
        [Scale("learning_rate", 1 / 2), RECOVER]
        if has_tail or len(shown) == 1
        else [Do("Decode the batches of those steps, and drop or correct the rows at fault.")]
    )
    yield found(
        "warning" if grave else "note",
        f"The loss jumps from about {number(worst.level)} to a peak of {number(worst.peak)} at "
        f"{facts.at(top)}, and {ending}."
        + (f" It is the highest of {len(shown):,} or more spikes." if len(shown) > 1 else ""),
        *(advice if grave else [Do("Nothing, unless spikes grow more frequent.")]),
        spans=[loss.span(spike.onset, spike.last) for spike in shown[:50]],
        holds=[has_tail or None, (not has_tail and len(shown) > 1) or None],
        doubt=not worst.recovered and last - step_before(loss, worst.first) > 1,
        level=worst.level,
        peak=worst.peak,
        step=first,
        recovered=worst.recovered,
        spikes=len(shown),
    )


def _wrecked_at_start(facts: Facts) -> Findings:
    """The first rows have no level to stand out from. What the model knew is lost, though it learns anew."""
    loss = facts.loss
    accuracy, row = facts.run.signal("token_accuracy").finite.at(loss.steps), int(loss.values[:10].argmax())
    start, peak = loss.values[0], loss.values[row]
    if (
        facts.from_start
        and peak > max(2 * start, outcomes.BLIND_GUESS)
        and accuracy[0] > max(0.2, 2 * accuracy[row])
    ):
        usual = usual_rates(facts)[2]
        yield found(
            "warning",
            f"The loss jumps from {number(start)} to {number(peak)} by {facts.at(loss.steps[row])}, which is "
            f"worse than a blind guess, and token accuracy falls from {number(accuracy[0], 2)} to "
            f"{number(accuracy[row], 2)}.",
            Scale("learning_rate", usual / max(facts.peak_rate or 0, 2 * usual)),
            spans=[loss.span(1, row)],
            level=start,
            peak=peak,
            step=int(loss.steps[row]),
            recovered=bool(loss.values[-1] < start),
            spikes=1,
        )


def _lasts(facts: Facts, spike: Spike) -> bool:
    steps = int(facts.loss.steps[spike.last]) - step_before(facts.loss, spike.first)
    is_long = spike.last - spike.first >= 4 or (
        spike.last > spike.first and facts.run.has_steps and steps >= 100
    )
    # A loss near zero doubles easily. The last step of a log may be one hard batch, as any other may.
    is_high = spike.peak >= max(2 * spike.level, 0.5 * median(facts.loss.values[:5]))
    is_unhealed = (
        not spike.recovered and spike.peak >= 4 * spike.level and (steps > 1 or not facts.run.has_steps)
    )
    return is_high and (is_long or is_unhealed)
