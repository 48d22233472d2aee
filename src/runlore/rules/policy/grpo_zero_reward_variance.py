from runlore import outcomes
from runlore.rules._base import GROUPED, STUCK, Do, Facts, Findings, found, rule
from runlore.rules._spans import steps_covered
from runlore.series import Series
from runlore.stats import final_stretch, mean, running_median, tail
from runlore.words import number, percent


@rule(
    GROUPED,
    needs=["zero_std_share|reward_std|critic/advantages/max"],
    shows=STUCK,
    explains=["reward-flat", "zero-gradient", "entropy-collapse"],
    seen=True,
)
def grpo_zero_reward_variance(facts: Facts, *, min_share: float = 0.75) -> Findings:
    """All samples of a prompt get the same reward, so there is nothing to learn from.

    Signature: Over the later half of 10 rows or more, `min_share` of the groups have equal rewards (in older
    logs: that share of rows has a `reward_std` of 0). Five rows are enough if every group does; fewer get a
    note.
    Causes:
    - The task is too hard, or the answer is not parsed. If so, the reward sits near 0.
    - The task has become too easy. If so, the reward rose first.
    - The task is too easy from the start, or samples within a group are alike.
    Fix: Read some completions (`log_completions`). Then give partial credit, filter prompts by difficulty, or
    sample more of them at a higher `temperature`.
    Harmless: Scattered rows of zero where a step holds one prompt.
    """
    shares, spread = facts.run.signal("zero_std_share").finite, facts.run.signal("reward_std").finite
    # verl logs only the largest advantage of a step, which has hundreds of samples.
    is_verls = not (shares or spread)
    spread = facts.run["critic/advantages/max"].finite if is_verls else spread
    shares = shares or Series(spread.steps, 1.0 * (spread.values == 0))
    if not (share := mean(tail(shares.values, 0.5))) >= min_share:
        return
    onset = min(
        final_stretch(running_median(shares.values, max(3, len(shares) // 10)) >= min_share), len(shares) // 2
    )
    is_solved, later = outcomes.improves(facts, facts.reward), shares[len(shares) // 2 :]
    # Only where a row is one group, or all of its groups tie, is its mean that of the ties.
    is_whole = not (later.values % 1).any()
    level = mean(facts.reward.at(later.steps[later.values == 1] if is_whole else later.steps))
    is_brief = len(shares) < (5 if shares.values.min() == 1 else 10) and steps_covered(facts, shares) < 50
    yield found(
        "note" if is_brief and not is_verls else "error" if share > 0.98 and not is_solved else "warning",
        f"In the later half of the log, {percent(share)} of groups give all their samples the same "
        f"reward{f' (about {number(level)})' * (is_whole and level == level)}, and so no gradient.",
        *[Do("Stop here, or go on with harder prompts.")] * is_solved,
        spans=[shares.span(onset)],
        holds=[not is_solved if abs(level) < 0.1 else False if level > 0.5 else None, is_solved, None],
        share=share,
    )
