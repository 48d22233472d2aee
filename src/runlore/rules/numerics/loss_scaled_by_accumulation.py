import math

import numpy as np

from runlore.rules._base import DESCENDING, Do, Facts, Findings, Unchecked, found, rule
from runlore.series import Series
from runlore.stats import Floats, mean, median
from runlore.words import count, number

# Real language models lose 3 to 7 nats per wrong token, counting the right ones' share.
_MOST_LOSS_PER_MISS = 14


@rule(DESCENDING, needs=["loss"], explains=["initial-loss-too-high"], trainer_only=True, seen=True)
def loss_scaled_by_accumulation(facts: Facts, *, min_ratio: float = 2.5) -> Findings:
    """The loss is summed over accumulated batches instead of averaged.

    Signature: Training loss is a steady `min_ratio` or more times the `eval_loss` beside it (0.7 of that, if
    the accumulation is 2 or 3, or the ratio always 2); or DPO starts at a multiple of ln 2; or the loss is
    far too high for its token accuracy. Releases before 4.46 do not have the fault.
    Causes:
    - transformers 4.46 or 4.47, which scale some models' losses wrongly.
    - A model or `compute_loss` that accepts `num_items_in_batch` and ignores it.
    Fix: Divide a custom loss by `num_items_in_batch`, or upgrade if you are on transformers 4.46 or 4.47. The
    model usually still converges, but clipping bites harder.
    Harmless: A summed loss such as CTC, where `eval_loss` is as large, and the smaller gap that dropout
    leaves.
    """
    loss, steps = facts.loss, facts.recipe.get("gradient_accumulation_steps")
    if (
        facts.release.before(4, 46)
        or not len(loss)
        or (steps and steps.value == 1 and steps.certainty != "estimate")
    ):
        return
    # An easy set among several has a low loss of its own, so the hardest one is the judge.
    ratios = min(
        filter(len, (_ratios(loss, one) for one in facts.eval_losses)), key=median, default=np.empty(0)
    )
    accuracy = facts.run.signal("token_accuracy").finite.at(loss.steps)
    per_miss = (loss.values / np.maximum(1 - accuracy, 0.02))[accuracy > 0.5]
    factor: float | None = median(ratios)
    if len(ratios):
        # The loss cannot be more times too high than the accumulation is.
        is_doubled = (
            not steps
            and len(ratios) > 2
            and np.abs(ratios / 2 - 1).max() < 0.12
            and abs(median(ratios) - 2) < 0.1
        )
        least = min_ratio * (
            0.7 if is_doubled or (steps and steps.value in (2, 3) and len(ratios) > 1) else 1
        )
        if median(ratios) < least or ratios.min() <= 0.6 * median(ratios) or median(loss.values) <= 0.1:
            return
        sign = (
            f"Training loss is roughly {number(ratios.min(), 2)} times the held-out loss or more, at "
            f"{count(len(ratios), 'evaluation')}"
        )
    elif factor := _multiple_of_ln2(facts):
        sign = (
            f"The loss starts at {number(loss.values[0], 4)}, {factor} times the 0.693 of an untrained pair"
        )
    elif len(per_miss) >= 3 and median(per_miss) > _MOST_LOSS_PER_MISS and median(loss.values) > 2:
        sign = f"A loss of {number(median(loss.values))} is far too high for its token accuracy"
    elif not np.isfinite(accuracy).any() and facts.objective != "dpo":
        raise Unchecked(
            "needs an eval_loss between two rows of loss" if facts.eval_losses else "no eval_loss"
        )
    else:
        return
    known = (
        f" The accumulation is {'probably ' * (steps.certainty not in ('given', 'exact'))}"
        f"{steps.value}{' or a multiple' * ('multiple' in steps.why)}."
        # One that was worked out from the batch may be the devices' doing.
        if steps and (steps.certainty in ("given", "exact") or 0.7 < (factor or 0) / steps.value < 1.3)
        else ""
    )
    # Before transformers 5 the loss was logged with four decimals.
    is_later = facts.release.since(4, 48) or bool((np.abs(loss.values - loss.values.round(4)) > 1e-6).any())
    yield found(
        "warning",
        f"{sign}.{known}",
        *[Do("Divide a custom loss by `num_items_in_batch`.")] * is_later,
        holds=[False if is_later else None, None],
        factor=factor,
    )


def _ratios(loss: Series, held_out: Series) -> Floats:
    evaluated, ratios = held_out.finite.between(loss.steps[0])[-50:], []
    for step, value in zip(evaluated.steps.tolist(), evaluated.values.tolist(), strict=True):
        row = int(loss.steps.searchsorted(step, side="right"))
        # A row lags a falling loss, so the lower side is the fair one, and the first row is no side at all.
        sides = [loss.values[max(1, row - 5) : row], loss.values[max(1, row) : row + 5]]
        # One evaluation at the end has only rows before it, and nothing to confirm it.
        level = np.min if len(evaluated) == 1 and not len(sides[1]) else mean
        if value > 0 and (levels := [level(side) for side in sides if len(side)]):
            ratios.append(min(levels) / value)
    return np.array(ratios)


def _multiple_of_ln2(facts: Facts) -> int | None:
    first, margin = facts.loss.values[0], facts.run.signal("margin").at(facts.loss.steps[:1])[0]
    multiple = round(first / math.log(2))
    is_usual = (
        multiple in (2, 4, 8, 16, 32, 64, facts.setting("gradient_accumulation_steps")) and multiple > 1
    )
    is_plain = facts.objective == "dpo" and "nll_loss" not in facts.run and abs(margin) < 0.02
    return (
        multiple if is_plain and is_usual and abs(first - multiple * math.log(2)) < 0.005 * multiple else None
    )
