import numpy as np

from runlore import outcomes
from runlore.rules._base import (
    REINFORCEMENT,
    STUCK,
    WORSE,
    Do,
    Facts,
    Findings,
    Scale,
    found,
    require_rows,
    rule,
)
from runlore.stats import final_stretch, head, median, running_median
from runlore.words import number


@rule(REINFORCEMENT, needs=["entropy"], shows=WORSE, explains=[STUCK, "reward-collapse"], seen=False)
def entropy_collapse(facts: Facts, *, max_entropy: float = 0.1) -> Findings:
    """The policy stopped exploring, or dissolved into noise.

    Signature: Entropy is under `max_entropy` and a fifth of its early level for the last quarter of the run
    or more, with no gain in reward since. It is a note if the reward rose before that, unless a held-out
    score never moves. The opposite fault: entropy doubles to over 1.5 while the reward falls.
    Causes:
    - Updates sharpen the policy faster than it finds better answers. If so, entropy falls.
    - An entropy bonus, or too high a learning rate. If so, entropy climbs.
    Fix: Lower `learning_rate`, and sample at a higher `temperature`.
    Harmless: A moderate fall while the reward rises, and the `entropy` of supervised training.
    """
    entropy, reward = facts.run.signal("entropy").finite, facts.reward
    require_rows(len(entropy), 8, "entropy")
    smooth = running_median(entropy.values, max(3, len(entropy) // 20))
    early, low, late = median(head(entropy.values, 0.1)), float(smooth.min()), float(smooth[-1])
    onset, slower = final_stretch(smooth < min(max_entropy, early / 5)), Scale("learning_rate", 1 / 3)
    if len(entropy) - onset >= len(entropy) / 4 and not outcomes.improves(
        facts, reward, entropy.steps[onset]
    ):
        is_futile = len(facts.score.finite) > 2 and not np.ptp(facts.score.finite.values)
        gained = outcomes.improves(facts, reward) and not is_futile
        yield found(
            "note" if gained else "warning",
            f"Entropy falls from {number(early)} to {number(late)}, and from "
            f"{facts.at(entropy.steps[onset])} on the reward gains nothing{' more' * gained}.",
            slower,
            Do("To keep exploring, sample at a higher `temperature`."),
            spans=[entropy.span(onset)],
            holds=[True, False],
            early=early,
            late=late,
        )
    elif late > max(1.5, 2 * low) and len(reward) > 1 and facts.trend(reward).setback.score > 4:
        yield found(
            "warning",
            f"Entropy climbs from {number(low)} to {number(late)} while the reward falls: samples are "
            "turning into noise.",
            slower,
            Do("Take back any entropy bonus."),
            spans=[entropy.span(final_stretch(smooth > (late + low) / 2))],
            holds=[False, True],
            early=low,
            late=late,
        )
