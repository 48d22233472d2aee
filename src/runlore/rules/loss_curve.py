"""Faults in the course of the training loss: it climbs, or never falls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import rate_change, scaled_rate, warmup_change, warmup_share
from runlore.rules._base import DESCENDING, Unchecked, require_rows, rule
from runlore.rules._signals import (
    evaluation_improves,
    live_loss,
    shift,
    step_before,
    step_before_bad_update,
    too_soon_to_tell,
)
from runlore.stats import (
    Floats,
    bin_means,
    final_stretch,
    head,
    mean,
    mean_error,
    median,
    noise,
    running_median,
    tail,
)
from runlore.words import number, percent

BLOW_UP_EFFECTS = (
    "constant-prediction", "grad-norm-spike", "nan-shown-as-zero-loss", "not-learning", "overfitting",
    "uniform-output", "best-checkpoint-lost", "eval-loss-nan", "dpo-chosen-falling", "unshuffled-data",
)  # fmt: skip
BASELINE_ROWS = 31


@rule(DESCENDING, needs=["loss"], explains=("loss-spike", *BLOW_UP_EFFECTS), seen=True)
def divergence(facts: Facts, *, min_ratio: float = 1.5, min_score: float = 6) -> Iterator[Finding]:
    """The loss climbed and did not come back.

    Signature: The smoothed loss ends `min_ratio` times above its lowest level, having given back a fifth of
    what it gained, or a fifth above where it began, or the last rows jump that far. The rise must be
    `min_score` times the smoothed noise.
    Causes:
    - Too high a rate. If so, the onset is near the end of warmup, and `grad_norm` grows first.
    - Too large a LoRA `lora_alpha` for its `r`, which acts like a higher rate.
    - A bad stretch of data. If so, another seed moves the onset.
    Fix: Restart from before the onset with a `learning_rate` 3 to 10 times lower and a longer warmup.
    Harmless: A spike that recovered, harder data while `eval_loss` still falls, and GRPO's rising loss.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 4, "loss")
    climb = _climb_from_start(loss.values, min_ratio, min_score) or _climb(loss.values, min_ratio, min_score)
    # One row is enough where it averages many steps.
    fewest = 1 if facts.run.has_steps and loss.interval >= 100 else 2
    climb = climb or _closing_jump(loss.values, min_ratio, min_score, fewest)
    if not climb:
        return
    onset, low, end = climb.onset, climb.low, climb.end
    low_row = climb.low_row
    if len(loss) < 40:
        # So few rows are read one by one, and the message must match them.
        low_row = int(loss.values[: max(onset, 1)].argmin())
        low, end = float(loss.values[low_row]) if loss.values[low_row] > 0 else low, float(loss.values[-1])
    last_good, best = step_before(loss, onset), int(loss.steps[low_row])
    # Held-out loss also improves on the way back from a blow-up, which does not excuse the blow-up.
    if evaluation_improves(facts, last_good) and loss.values[onset:].max() < 3 * end:
        return
    yield Finding(
        "error" if end > min_ratio * low else "warning",
        f"The loss climbs from {facts.at(loss.steps[onset])} on and ends near {number(end)}, "
        f"{number(end / low, 2)} times its level of {number(low)} around {facts.at(best)}.",
        f"Restart from before the climb with {scaled_rate(facts, 1 / 5)}"
        + ("." if facts.warmup_end else f" and {warmup_share(facts, 0.05)}."),
        (loss.span(onset),),
        {"lowest": low, "lowest_step": best, "final": end},
        last_good_step=step_before_bad_update(facts, loss, onset),
        changes=rate_change(facts, 1 / 5)
        | warmup_change(None if facts.warmup_end else facts.run.state.max_steps),
    )


@dataclass(frozen=True)
class _Climb:
    onset: int
    low_row: int
    low: float
    end: float


def _climb(values: Floats, min_ratio: float, min_score: float) -> _Climb | None:
    window = max(3, len(values) // 20) | 1
    smooth = running_median(values, window)
    low, end = float(smooth.min()), float(smooth[-1])
    start = median(head(values, 0.01, 3))
    scatter = max(noise(values), noise(tail(values, 0.25, 8)))
    beyond_noise = end - low > min_score * 1.25 * scatter / math.sqrt(min(window, 25))
    # A loss near zero can triple and mean nothing, so the rise is weighed against the whole descent.
    climbed = end > min_ratio * low and end - low > 0.2 * (start - low)
    above_start = end > 1.2 * max(start, smooth[0]) and len(values) >= 20
    if low <= 0 or len(values) < 5 or not beyond_noise or not (climbed or above_start):
        return None
    onset = min(final_stretch(smooth > low + 0.15 * (end - low)), len(values) - 1)
    onset -= bool(onset > 0 and values[onset - 1] > low + 0.5 * (end - low))
    return (
        None
        if _flickers(values[:onset][-60:], (low + end) / 2)
        else _Climb(onset, int(smooth.argmin()), low, end)
    )


def _flickers(values: Floats, level: float) -> bool:
    """Whether the loss keeps crossing this level, as that of small batches from a mix of sources does."""
    above = values > level
    return int((above[1:] & ~above[:-1]).sum()) >= 5


def _closing_jump(values: Floats, min_ratio: float, min_score: float, fewest: int) -> _Climb | None:
    """A blow-up in the last few rows, which smoothing would hide."""
    backwards = values[:-202:-1]
    # A jump is where all later rows are above the one before them.
    jumps = np.flatnonzero(np.minimum.accumulate(backwards)[:-1] > backwards[1:]) + 1
    for rows in jumps[(jumps >= fewest) & (jumps < min(len(values) - 1, 200))].tolist():
        before, later = values[:-rows][-BASELINE_ROWS:], values[-rows:]
        if before.min() <= 0 or later.min() <= before[-10:].max():
            continue
        level, end = median(before[-10:]), median(later)
        # The fewer the rows on either side, the further apart they must lie.
        ratio = min_ratio * (1 if min(rows, len(before)) >= 5 else 3)
        clear = (
            math.log(later.min() / level) > min_score * noise(np.log(before))
            and later.min() > 0.6 * ratio * before[-10:].max()
        )
        if end > ratio * level and clear and end - level > 0.2 * (values[0] - level):
            return _Climb(len(values) - rows, len(values) - rows - 1, level, end)
    return None


def _climb_from_start(values: Floats, min_ratio: float, min_score: float) -> _Climb | None:
    """A blow-up in the first few steps, which smoothing would take for the starting level."""
    start, end = float(values[:4].max()), median(tail(values, 0.1))
    if (
        len(values) < 100
        or values.min() <= 0
        or math.log(end / start) < max(math.log(min_ratio), min_score * noise(np.log(values)) / 2)
    ):
        return None
    onset = final_stretch(running_median(values, 5) > start)
    return _Climb(max(onset, 4), 0, mean(values[:4]), end) if onset < len(values) // 20 else None


@rule(DESCENDING, needs=["loss"], explains=["eval-frozen"], seen=True)
def not_learning(facts: Facts, *, min_fall: float = 0.02) -> Iterator[Finding]:
    """The loss never fell.

    Signature: After warmup and 20 rows (8 over two epochs), the last fifth of the loss is within `min_fall`
    of the first fifth and of the very first rows, and the noise is too small to hide a fall twice that. It is
    only a note where the first row averages over 20 steps, since a quick start would not show, or where the
    fall is real and half that large, or in the first half of the plan.
    Causes:
    - Too low a rate, such as a full-tuning rate on LoRA. If so, ten times more moves the loss.
    - Weights held in bf16 with no fp32 copy, which loses small updates.
    - Gradients reach few layers. If so, the count of trainable parameters is small.
    Fix: Raise `learning_rate` about tenfold, and keep the trainable weights in fp32.
    Harmless: A loss that is already low, or an `eval_loss` that still improves.
    """
    loss = live_loss(facts)
    if not facts.from_start:
        raise Unchecked("the log lacks the start of the run")
    require_rows(
        len(loss.between(facts.warmup_end)),
        8 if (facts.progress.epochs or 0) >= 2 else 20,
        "loss after warmup",
    )
    change = shift(loss.values)
    allowed = min_fall * abs(change.early)
    starts = {max(1, len(loss) // part) for part in (10, 25, 100, 1000, len(loss))}
    best_start = max(mean(loss.values[:rows]) - 2 * mean_error(loss.values, rows) for rows in starts)
    flat = (
        max(change.early, best_start) - change.late < allowed
        and 2 * change.error - change.change < 2 * allowed
    )
    too_soon = loss.steps[-1] < (50 if facts.run.has_steps else 8)
    learnt_once = bin_means(loss.values, 10).min() < 0.9 * change.early - 4 * min(
        change.error, noise(loss.values)
    )
    # A run that is half done need only have made half the gain.
    done = min(1.0, facts.run.last_step / (facts.progress.planned_steps or 1))
    if (
        not flat
        or too_soon
        or learnt_once
        or change.late < 0.1
        or evaluation_improves(facts, fall=0.01 * done)
    ):
        return
    creeping = change.fell() and change.change < -allowed / 2
    # A preference loss starts at a known value, so no quick start can hide.
    hidden = (loss.steps[0] > 20 or not facts.run.has_steps) and not (
        facts.objective != "supervised" and change.late > 0.68
    )
    yield Finding(
        "note" if hidden or creeping or too_soon_to_tell(facts) else "warning",
        f"The loss is {number(change.early)} over the first fifth and {number(change.late)} over the last "
        f"({percent(abs(change.change / change.early)) if change.early else 'not'} "
        f"{'higher' if change.change > 0 else 'lower'})."
        + (" A quick early fall could hide in the first row." if hidden else ""),
        f"Try {scaled_rate(facts, 10)}, and keep the trainable weights in fp32.",
        (loss.span(),),
        {"first_fifth": change.early, "last_fifth": change.late},
        changes=rate_change(facts, 10),
    )
