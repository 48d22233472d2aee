from runlore.rules._base import WORSE, Do, Facts, Findings, Scale, found, rule
from runlore.stats import head, mean, tail
from runlore.words import number


@rule(
    ["dpo"],
    needs=["chosen_reward|eval_rewards/chosen", "rejected_reward|eval_rewards/rejected"],
    shows=WORSE,
    seen=True,
)
def dpo_chosen_falling(facts: Facts, *, min_fall: float = 2, min_growth: float = 0.5) -> Findings:
    """The preferred answers become less likely too, only more slowly than the rejected ones.

    Signature: Over the last fifth, `rewards/chosen` is below minus `min_fall`, or is negative while
    `logps/chosen` has grown by `min_growth` in size. From a quarter of `min_fall` it is a note.
    Causes:
    - DPO rewards only the gap, and too high a learning rate or too low a `beta` lets both sides sink.
    - Chosen and rejected answers share most of their tokens.
    Fix: Read samples from a few checkpoints. Lower `learning_rate`, or add a supervised term to the loss.
    Harmless: Mildly negative rewards, and those of ORPO and SimPO, which are negative by construction.
    """
    # A notebook's table has the held-out rewards alone.
    side = "" if facts.run.signal("chosen_reward") else "eval_"
    chosen = (facts.run.signal("chosen_reward") or facts.run["eval_rewards/chosen"]).finite
    others = (facts.run.signal("rejected_reward") or facts.run["eval_rewards/rejected"]).finite
    logps = facts.run.signal("chosen_logp")
    late, rejected = mean(tail(chosen.values, 0.2)), mean(tail(others.values, 0.2))
    # Rewards that were as low from the first step are not measured against the starting policy.
    if not rejected < late < -min_fall / 4 or (
        facts.from_start and chosen.steps[0] <= 10 and chosen.values[0] < late / 2
    ):
        return
    first, last = mean(head(logps.finite.values, 0.1)), mean(tail(logps.finite.values, 0.1))
    growth = last / first - 1 if last < first < 0 and facts.trend(logps).is_better else 0
    is_grave = late < -min_fall or growth > min_growth
    advice = (
        [Scale("learning_rate", 1 / 3), Do("Read samples from a few checkpoints.")]
        if is_grave
        else [Do("Nothing yet.")]
    )
    yield found(
        "warning" if is_grave else "note",
        f"{side}rewards/chosen averages {number(late)} over the last fifth of the log (rejected: "
        f"{number(rejected)})"
        + f", and logps/chosen goes from {number(first)} to {number(last)}" * bool(growth)
        + (
            ". Such a fall often comes with worse or repetitive text."
            if is_grave
            else ". A mild fall is normal in DPO."
        ),
        *advice,
        spans=[chosen.span(int((chosen.values < late / 2).argmax()))],
        chosen=late,
        rejected=rejected,
        logps_growth=growth,
    )
