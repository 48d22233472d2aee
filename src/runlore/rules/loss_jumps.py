"""Sudden jumps of the training loss: spikes, and a step up at a resume."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import rate_change, scaled_rate
from runlore.rules._base import DESCENDING, Unchecked, require_rows, rule
from runlore.rules._signals import (
    live_loss,
    step_before,
)
from runlore.rules.loss_curve import BASELINE_ROWS, BLOW_UP_EFFECTS
from runlore.series import Series
from runlore.stats import (
    Floats,
    mean,
    median,
    noise,
    trailing_median,
)
from runlore.words import count, number

_MOST_SPIKES = 200


@dataclass(frozen=True)
class _Spike:
    first: int
    last: int
    level: float
    peak: float
    recovered: bool


@rule(DESCENDING, needs=["loss"], explains=("divergence", *BLOW_UP_EFFECTS), seen=True)
def loss_spike(facts: Facts, *, min_score: float = 7, min_ratio: float = 1.5) -> Iterator[Finding]:
    """The loss jumped far above its recent level.

    Signature: A row lies `min_score` robust deviations and `min_ratio` times above the median of the rows
    before it. It is a warning if the loss doubled and took 5 rows or 100 steps to come back, and otherwise a
    note.
    Causes:
    - A rate near the limit. If so, spikes have a slow tail, and `grad_norm` surges with them.
    - A bad stretch of data. If so, the spike comes at the same place in each epoch, or moves with the seed.
    Fix: If spikes recur, restart from before the first with a lower `learning_rate` or another `data_seed`.
    Harmless: One hard batch with no tail, the noise of a tiny batch, a regular sawtooth and the first few
    rows.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 8, "loss")
    if loss.values.min() <= 0:
        raise Unchecked("the loss takes negative values")
    spikes = _spikes(loss.values, min_score, min_ratio)

    lasting = [spike for spike in spikes if _lasts(spike, loss, facts)]
    shown = lasting or [spike for spike in spikes if spike.peak > 2 * spike.level]
    if not shown or (not lasting and len(shown) > 3 + len(loss) // 200):
        return
    worst = max(shown, key=lambda spike: spike.peak / spike.level)
    first, last = loss.span(worst.first, worst.last)
    length = count(last - step_before(loss, worst.first), facts.run.unit)
    ending = f"was back after {length}" if worst.recovered else "is not back when the log ends"
    others = f" It is the worst of {len(shown):,} spikes." if len(shown) > 1 else ""
    yield Finding(
        "warning" if lasting else "note",
        f"The loss jumped from {number(worst.level)} to {number(worst.peak)} at {facts.at(first)} and "
        f"{ending}.{others}",
        f"Restart from before the first spike with {scaled_rate(facts, 1 / 3)}."
        if lasting
        else "Nothing, unless spikes grow more frequent.",
        tuple(loss.span(spike.first, spike.last) for spike in shown[:50]),
        {
            "level": worst.level,
            "peak": worst.peak,
            "step": first,
            "recovered": worst.recovered,
            "spikes": len(shown),
        },
        changes=rate_change(facts, 1 / 3) if lasting else {},
    )


def _spikes(values: Floats, min_score: float, min_ratio: float) -> list[_Spike]:
    levels = trailing_median(values, BASELINE_ROWS)
    high = values > min_ratio * levels
    high[:4] = False
    if not high.any():
        return []
    # Noise grows with the loss, so it is measured on the logarithm; a spike must also show on the plain
    # curve.
    logs = np.log(values)
    scatter, visible = noise(logs), 0.15 * median(values[:5])
    rows = np.flatnonzero(
        high & (logs - np.log(levels) > min_score * scatter / 2) & (values - levels > visible)
    )
    spikes: list[_Spike] = []
    for _ in range(_MOST_SPIKES):
        if not len(rows):
            break
        first, level = int(rows[0]), float(levels[rows[0]])
        local = max(scatter, noise(logs[max(0, first - BASELINE_ROWS) : first]))
        rows = rows[1:]
        later = values[first:]
        slack = np.maximum(
            level * max(0.15, math.expm1(min(local, 50))), 0.05 * (np.maximum.accumulate(later) - level)
        )
        back = later < level + slack
        # A climb that never ends is divergence.
        if not back.any() and len(later) > max(5, len(values) // 20):
            rows = rows[rows > first + BASELINE_ROWS]
            continue
        last = first + (int(back.argmax()) if back.any() else len(back)) - 1
        peak = float(values[first : last + 1].max(initial=level))
        if math.log(peak / level) > min_score * local and peak > values[:first][-BASELINE_ROWS:].max():
            spikes.append(_Spike(first, last, level, peak, bool(back.any())))
            rows = rows[rows > last]
    return spikes


def _lasts(spike: _Spike, loss: Series, facts: Facts) -> bool:
    raised = loss.values[spike.first : spike.last + 1]
    steps = int(loss.steps[spike.last]) - step_before(loss, spike.first)
    long_enough = len(raised) >= 5 or (facts.run.has_steps and steps >= 100)
    # The last step of a log may be one hard batch, as any other may.
    unhealed = (
        not spike.recovered and spike.peak >= 4 * spike.level and (steps > 1 or not facts.run.has_steps)
    )
    return spike.peak >= 2 * spike.level and (long_enough or unhealed)


@rule(
    DESCENDING,
    needs=["loss"],
    explains=["divergence", "loss-spike", "unshuffled-data", "grad-norm-spike"],
    seen=False,
)
def loss_jump_after_resume(
    facts: Facts, *, min_score: float = 5, min_rise: float = 0.15
) -> Iterator[Finding]:
    """The loss is higher after a resume than before it.

    Signature: The rows just after a resume lie `min_rise` and `min_score` noise widths above those before.
    Where no resume is known, a jump back to the starting loss right after a saved step counts too.
    Causes:
    - Weights or adapter were not restored. If so, the loss is back at its starting value.
    - The optimiser's state is missing, as with `save_only_model=True`. If so, the bump fades.
    - The data order or batch size changed. If so, the shift lasts.
    Fix: Build the model as in the first launch, then call `trainer.train(resume_from_checkpoint=...)` with
    the same arguments and number of devices.
    Harmless: A change within the noise.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 6, "loss")
    start = mean(loss.values[: 1 + len(loss) // 200])
    for step in facts.resumes or _saved_steps_before_jumps(facts, loss):
        before, after = loss.between(0, step).values[-20:], loss.between(step + 1)[:3]
        if len(before) < 3 or not len(after):
            continue
        level, raised = (
            median(before[-7:]),
            median(after.values) if loss.interval < 10 else float(after.values[0]),
        )
        if raised - level < max(min_rise * abs(level), min_score * max(noise(before), noise(loss.values))):
            continue
        reset = (
            facts.from_start
            and level < 0.8 * start
            and 0.8 * start + 0.2 * level < after.values[0] < 1.25 * start
        )
        if step in facts.resumes or reset:
            where = "the resume at" if step in facts.resumes else "what looks like a resume from"
            yield Finding(
                "error" if reset and step in facts.resumes else "warning",
                f"After {where} {facts.at(step)} the loss goes from {number(level)} to {number(raised)}"
                + (", back to where the run began." if reset else "."),
                spans=(after.span(),),
                evidence={"step": step, "before": level, "after": raised, "back_at_start": bool(reset)},
            )


def _saved_steps_before_jumps(facts: Facts, loss: Series) -> list[int]:
    save = facts.run.state.save_steps
    # With a save every few rows, any spike would follow one.
    if not save or save < 10 * loss.interval:
        return []
    rows = np.flatnonzero((loss.steps[:-1] % save == 0) & (loss.values[1:] > 1.25 * loss.values[:-1]))
    return [int(step) for step in loss.steps[rows[:100]]]
