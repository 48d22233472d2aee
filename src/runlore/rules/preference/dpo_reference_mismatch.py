import math

import numpy as np

from runlore.rules._base import GROUPED, Facts, Findings, Unchecked, found, rule
from runlore.stats import median
from runlore.words import listing, number


@rule(
    ["dpo", *GROUPED],
    needs=["chosen_reward|kl"],
    explains=["dpo-chosen-falling", "dpo-saturated", "kl-explosion"],
    abrupt=True,
    seen=False,
)
def dpo_reference_mismatch(facts: Facts, *, min_reward: float = 0.5, min_kl: float = 0.1) -> Findings:
    """The reference model is not the policy that training began with.

    Signature: At step 1, or in a first row at a learning rate near 0, a DPO reward exceeds `min_reward` in
    size, or GRPO's `kl` exceeds `min_kl`.
    Causes:
    - The reference is the base model with the SFT adapter switched off.
    - `ref_model` is another checkpoint or another model.
    Fix: Use the SFT checkpoint as both policy and reference, merging its adapter first.
    Harmless: Rewards near 0.01 from differing precision, a first row that averages many steps, and
    reference-free losses.
    """
    run, rates = facts.run, facts.run.signal("learning_rate").values[:2]
    signals = (
        [run["kl"]]
        if facts.is_reinforcement
        else [run.signal("chosen_reward"), run.signal("rejected_reward")]
    )
    # The opening row of a warmup, at a rate too small to have moved anything.
    is_unmoved = facts.from_start and len(rates) > 0 and rates[0] <= min(2e-8, rates[-1] / 1.5)
    if not len(first := signals[0][:1]) or not (is_unmoved or (run.has_steps and first.steps[0] <= 1)):
        raise Unchecked("no row at step 1 (logging_first_step=True)")
    values = [float(signal.at(first.steps)[0]) for signal in signals]
    size = max((abs(value) for value in values if math.isfinite(value)), default=0)
    # Without a reference, both rewards are one positive multiple of their log-probabilities.
    steps = signals[0].steps[:20]
    chosen, rejected = (
        run[f"rewards/{side}"].at(steps) / run[f"logps/{side}"].at(steps) for side in ("chosen", "rejected")
    )
    is_free = median(chosen) > 0 and median(np.abs(rejected / chosen - 1)) < 0.01
    if size > (min_kl if facts.is_reinforcement else min_reward) and not is_free:
        what = "kl is" if facts.is_reinforcement else "the two rewards are"
        yield found(
            "warning",
            f"Before any update, {what} {listing(list(map(number, values)))}, where equal models give 0.",
            spans=[first.span()],
            size=size,
        )
