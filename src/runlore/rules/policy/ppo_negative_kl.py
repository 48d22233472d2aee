from runlore.rules._base import Facts, Findings, Scale, found, rule
from runlore.stats import final_stretch, median, running_median
from runlore.words import number


@rule(["ppo", "rloo"], needs=["objective/kl"], explains=["reward-collapse", "reward-flat"], seen=True)
def ppo_negative_kl(facts: Facts, *, min_size: float = 1) -> Findings:
    """The KL penalty has turned into a bonus.

    Signature: `objective/kl` is below minus `min_size` for five rows at the end, or ten times as far in the
    last ones.
    Causes:
    - Sampling differs from the policy, through top-k, top-p or a minimum length, and the policy farms the
      gap.
    - General instability. If so, `val/ratio` is far from 1.
    Fix: Sample from the policy as it is, with no top-k, top-p or minimum length.
    Harmless: Brief, slightly negative values: the estimate is noisy.
    """
    kl = facts.run["objective/kl"].finite
    smooth = running_median(kl.values, 3)
    onset = final_stretch(smooth < -min_size)
    is_deep = onset < len(kl) and smooth[-1] < -10 * min_size
    # A few pasted lines cannot show that it lasts.
    is_plain = not facts.from_start and 0 < len(kl) < 5 and kl.values.max() < -3 * min_size
    if len(kl) - onset >= 5 or is_deep or is_plain:
        lowest, drift = kl.values[onset:].min(), abs(median(facts.run["val/ratio"].finite.values[-5:]) - 1)
        yield found(
            "error" if is_deep else "warning",
            f"objective/kl is negative from {facts.at(kl.steps[onset])} on and reaches {number(lowest)}: "
            "the policy is paid for leaving its reference.",
            *[Scale("learning_rate", 1 / 3)] * (drift > 0.5),
            spans=[kl.span(onset)],
            holds=[None, drift > 0.5 or None],
            lowest=lowest,
        )
