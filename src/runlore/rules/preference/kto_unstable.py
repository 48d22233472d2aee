import numpy as np

from runlore.rules._base import Do, Facts, Findings, Set, found, require_rows, rule
from runlore.stats import median, tail
from runlore.words import number


@rule(
    ["kto"],
    needs=["chosen_reward", "rejected_reward", "loss"],
    explains=["not-learning", "divergence"],
    seen=False,
)
def kto_unstable(facts: Facts, *, min_reward: float = 2) -> Findings:
    """KTO's rewards run off together instead of parting.

    Signature: Over the last fifth both rewards are beyond `min_reward` on the same side of zero, and the loss
    is back above 0.45.
    Causes:
    - Too small a batch per device for the KL estimate. If so, it is under 4.
    - Too high a learning rate for `beta`. If so, it is above 5e-6.
    - Far more examples of one class than of the other.
    Fix: Use a batch of 4 or more per device and a `learning_rate` of at most 5e-6, and balance the classes.
    Harmless: A `kl` of 0.0 beside a growing margin: the estimate is clamped at zero.
    """
    require_rows(len(facts.loss), 5, "loss")
    series = facts.run.signal("chosen_reward").finite
    chosen, rejected, loss = (
        median(tail(one.values, 0.2, 3))
        for one in (series, facts.run.signal("rejected_reward").finite, facts.loss)
    )
    if chosen * rejected > 0 and min(abs(chosen), abs(rejected)) > min_reward and loss > 0.45:
        is_small, is_fast = (facts.setting("per_device_train_batch_size") or 4) < 4, facts.peak_rate > 5e-6
        yield found(
            "warning",
            f"Both rewards ran off the same way, to {number(chosen)} and {number(rejected)}, and the loss "
            f"is {number(loss)}, as if untrained.",
            *[Set("per_device_train_batch_size", 4)] * is_small,
            *[Set("learning_rate", 5e-6)] * is_fast,
            Do("Balance the classes with `desirable_weight` and `undesirable_weight`."),
            spans=[series.span(int((np.abs(series.values) > min_reward).argmax()))],
            holds=[is_small or None, is_fast or None, None],
            chosen=chosen,
            rejected=rejected,
            loss=loss,
        )
