import numpy as np

from runlore.rules._base import STUCK, SUPERVISED, Facts, Findings, found, require_rows, rule
from runlore.rules._settings import blind_guess
from runlore.rules._spans import last_good, steps_covered
from runlore.stats import final_stretch, median
from runlore.words import number


@rule(SUPERVISED, needs=["loss"], shows=STUCK, explains=[STUCK, "initial-loss-too-high"], seen=True)
def uniform_output(facts: Facts, *, within: float = 0.01) -> Findings:
    """The model gives every token the same probability.

    Signature: The loss stays `within` that share of the logarithm of a usual vocabulary size, with no trend,
    for 50 steps after warmup, or for 3 rows beside a `grad_norm` near 0.
    Causes:
    - The output head is zeroed, badly converted or not loaded. If so, `grad_norm` is near 0.
    - A model trained from scratch at far too low a learning rate.
    Fix: Generate from the model before training, and read the warnings about weights that were not loaded.
    Harmless: A run from scratch that starts there and falls.
    """
    loss = facts.loss
    require_rows(len(loss), 3, loss.name)
    level = median(loss.values[-5:])
    onset = final_stretch(np.abs(loss.values - level) <= 0.004 * abs(level))
    if not (size := blind_guess(level, within)) or len(stuck := loss[onset:]) < 3:
        return
    no_gradient = median(facts.run.signal("grad_norm").finite.between(stuck.steps[0]).values) < 0.01
    warm = stuck.between(facts.warmup_end + 1)
    if abs(facts.trend(loss.only(stuck)).change) < 0.002 and (
        no_gradient or (len(warm) > 2 and steps_covered(facts, warm) >= 50)
    ):
        yield found(
            "error",
            f"The loss stays at {number(level, 4)} from {facts.at(stuck.steps[0])} on, which is a blind "
            f"guess among about {size:,} tokens.",
            spans=[stuck.span()],
            holds=[no_gradient or None, None],
            good_until=last_good(facts, loss, onset),
            loss=level,
            vocabulary=size,
        )
