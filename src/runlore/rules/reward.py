"""Faults in the reward of reinforcement learning."""

import re
from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.recover.objective import REINFORCEMENT
from runlore.report import Finding
from runlore.rules._advice import penalty, scaled_rate
from runlore.rules._base import GROUPED, Unchecked, require_rows, rule
from runlore.rules._signals import improves, shift, step_before_bad_update, steps_covered, too_soon_to_tell
from runlore.series import Series
from runlore.stats import bin_means, bin_starts, final_stretch, mean, mean_error, median, running_median, tail
from runlore.words import count, listing, number, percent

_REWARD = "reward|objective/scores|env/reward_mean|objective/rlhf_reward"
# Functions that rightly pay nothing: a penalty that is never due, or a hook that only prints.
_PASSIVE = re.compile(r"penal|repetit|overlong|punish|print|debug|(?:^|_)log(?:ging|ger)?(?:_|$)", re.I)
_COSMETIC = re.compile(r"format|xml|tag|struct|think|length", re.I)


@rule(
    GROUPED,
    needs=["frac_reward_zero_std|reward_std"],
    explains=["reward-flat", "zero-gradient", "entropy-collapse"],
    seen=True,
)
def grpo_zero_reward_variance(facts: Facts, *, min_share: float = 0.75) -> Iterator[Finding]:
    """All samples of a prompt get the same reward, so there is nothing to learn from.

    Signature: Over the later half of 10 rows or more, `min_share` of the groups have equal rewards (in older
    logs: that share of rows has a `reward_std` of 0). Five rows are enough if every group does; fewer get a
    note.
    Causes:
    - The task is too hard, or the answer is not parsed. If so, reward sits at its floor.
    - The task is too easy. If so, reward sits at its ceiling.
    - Samples within a group are alike. If so, reward is in between, and differs from prompt to prompt.
    Fix: Read samples with `log_completions=True`. Then raise `temperature` or `num_generations`, give partial
    credit, or filter prompts by difficulty.
    Harmless: Scattered rows of zero where a step holds one prompt.
    """
    shares = facts.run["frac_reward_zero_std"].finite
    if not len(shares):
        spread = facts.run["reward_std"].finite
        shares = Series(spread.steps, 1.0 * (spread.values == 0))
    share = mean(tail(shares.values, 0.5))
    if not share >= min_share:
        return
    onset = min(
        final_stretch(running_median(shares.values, max(3, len(shares) // 10)) >= min_share), len(shares) // 2
    )
    reward = facts.run["reward"].finite.values
    solved = (len(reward) > 3 and shift(reward, 0.1).rose()) or improves(reward)
    causes = grpo_zero_reward_variance.page.causes
    yield Finding(
        "note"
        if len(shares) < (5 if shares.values.min() == 1 else 10) and steps_covered(facts, shares) < 50
        else "error"
        if share > 0.98 and not solved
        else "warning",
        f"From {facts.at(shares.steps[onset])} on, "
        f"{percent(share)} of groups give all their samples the same reward"
        + (f" (mean {number(mean(tail(reward, 0.5)))})" if len(reward) else "")
        + ", and so no gradient.",
        spans=(shares.span(onset),),
        evidence={"share": share},
        causes=(causes[1], causes[2]) if solved else (),
    )


@rule(GROUPED, seen=True)
def reward_component_dead(facts: Facts, *, min_steps: float = 50) -> Iterator[Finding]:
    """One reward function never pays.

    Signature: A component is 0 in every row of `min_steps` steps or more, while another one moves.
    Causes:
    - Its pattern is too strict, as when `.` must match a newline. If so, it gives 0 on a good logged
      completion.
    - It expects an opening tag that the chat template already supplied.
    - It cannot parse the reference answer, and falls back to 0.
    Fix: Run that function on completions logged with `log_completions=True`, and mend or drop it.
    Harmless: A component at its maximum, and one named as a penalty or a logging hook, which gets a note.
    """
    parts = {name: series.finite for name, series in facts.components.items() if len(series.finite)}
    if len(parts) < 2:
        raise Unchecked("no rewards/<function> for two or more functions")
    rows = max(parts.values(), key=len)
    if len(rows) < 3 or steps_covered(facts, rows) < min_steps:
        raise Unchecked(f"needs {min_steps:g} steps")
    dead = [name for name, series in parts.items() if not series.values.any()]
    active = [name for name in dead if not _PASSIVE.search(name)]
    if dead and any(np.ptp(series.values) for series in parts.values()):
        named = active or dead
        yield Finding(
            "warning" if active else "note",
            f"{listing(named)} paid exactly 0 in all {count(len(rows), 'row')}, "
            f"so {'they teach' if len(named) > 1 else 'it teaches'} nothing.",
            "" if active else "Nothing, if it is a penalty that was never due or only logs.",
            evidence={"components": named},
        )


@rule(REINFORCEMENT, needs=[_REWARD], seen=True)
def reward_flat(facts: Facts, *, min_steps: float = 100) -> Iterator[Finding]:
    """The reward never rose.

    Signature: Over `min_steps` steps and 10 rows after warmup, the reward shows no rise beyond its noise,
    early or overall, and the noise is too small to hide a rise of half the spread between samples (or, where
    that is not logged, between rows). It is a note if a task component rises, or in the first half of the
    plan.
    Causes:
    - Too low a rate, such as 1e-6 on LoRA. If so, `kl` stays under about 0.001.
    - A noisy or uninformative reward, or stale weights in the sampler. If so, `kl` grows all the same.
    Fix: Raise `learning_rate` (about 1e-5 for LoRA), and use more prompts and `num_generations` per step.
    Harmless: A short run, and a plateau after a rise.
    """
    reward = facts.run[facts.reward_name].finite
    if not facts.from_start:
        raise Unchecked("the log lacks the start of the run")
    warm = reward.between(facts.warmup_end)
    if len(warm) < 10 or steps_covered(facts, warm) < min_steps:
        raise Unchecked(f"needs {min_steps:g} steps after warmup")
    change, spread = shift(reward.values, 0.3), facts.run["reward_std"].finite.values
    scale = mean(spread) if len(spread) else 2 * float(reward.values.std())
    if improves(reward.values) or change.rose(2) or not change.change + 2 * change.error <= scale / 2:
        return
    if mean(reward.values) < bin_means(reward.values, 10).max() - 5 * mean_error(
        reward.values, len(reward) // 10
    ):
        return
    rising = [
        name
        for name, part in list(facts.components.items())[:50]
        if shift(part.finite.values).rose(4) and not _COSMETIC.search(name)
    ]
    kl = median(tail(facts.run["kl"].finite.values, 0.2))
    yield Finding(
        "note" if rising or too_soon_to_tell(facts) else "warning",
        f"{facts.reward_name} is {number(change.early)} early and {number(change.late)} late in "
        f"{count(int(reward.steps[-1]), facts.run.unit)}, with no rise beyond its noise."
        + (f" Only {listing(rising)} rose." if rising else ""),
        "Check on logged completions that the reward tells good from bad, and use more prompts per step."
        if kl > 0.01
        else f"Try {scaled_rate(facts, 5)}, and more prompts per step.",
        (reward.span(),),
        {"early": change.early, "late": change.late},
        causes=reward_flat.page.causes[::-1] if kl > 0.01 else (),
    )


@rule(
    REINFORCEMENT,
    needs=[_REWARD],
    explains=[
        "completions-hit-cap",
        "grpo-zero-reward-variance",
        "entropy-collapse",
        "reward-flat",
        "grad-norm-spike",
        "kl-explosion",
    ],
    seen=False,
)
def reward_collapse(facts: Facts, *, min_loss: float = 0.5, min_score: float = 6) -> Iterator[Finding]:
    """The reward fell and stayed down.

    Signature: The smoothed reward ends having given back `min_loss` of its gain, or below its start, by
    `min_score` times its smoothed noise and a tenth of its size.
    Causes:
    - An unstable update, often with no KL penalty. If so, `kl` or `grad_norm` surged first.
    - NaN weights. If so, samples became one repeated character, at the length cap.
    - A length bias in the loss. If so, completions grew or shrank steadily beforehand.
    Fix: Go back to the checkpoint at the peak, lower `learning_rate`, and set `beta` above 0.
    Harmless: A dip within the noise, and prompts that get harder by design.
    """
    reward = facts.run[facts.reward_name].finite
    require_rows(len(reward), 6, facts.reward_name)
    bins = min(20, len(reward) // (3 if len(reward) >= 15 else 2))
    levels, starts = bin_means(reward.values, bins), bin_starts(len(reward), bins)
    top = int(levels.argmax())
    peak, end = float(levels[top]), float(levels[-1])
    # The noise is taken from before the fall, which would otherwise count as noise itself.
    calm = reward.values[: max(8, starts[min(top + 1, bins - 1)])]
    error = min(mean_error(calm, len(reward) // bins) * 1.5, mean_error(reward.values, len(reward) // bins))
    if not peak - end > max(min_loss * (peak - float(levels[0])), min_score * error, 0.1 * abs(peak)):
        return
    fallen = final_stretch(
        running_median(reward.values, max(3, len(reward) // 40)) < peak - 0.25 * (peak - end)
    )
    onset = min(fallen, int(starts[-1]))
    yield Finding(
        "error",
        f"{facts.reward_name} reaches {number(peak)} near {facts.at(reward.steps[starts[top]])}, falls from "
        f"{facts.at(reward.steps[onset])} on and ends at {number(end)}. It began at {number(levels[0])}.",
        f"Go on from before the fall with {scaled_rate(facts, 1 / 3)} and {penalty(facts)}.",
        (reward.span(onset),),
        {"start": levels[0], "peak": peak, "final": end},
        last_good_step=step_before_bad_update(facts, reward, onset),
    )


@rule(
    GROUPED,
    needs=["reward", "completions/mean_length"],
    explains=["grpo-zero-reward-variance", "entropy-collapse", "reward-flat"],
    seen=False,
)
def reward_hacking(facts: Facts, *, min_fall: float = 0.33) -> Iterator[Finding]:
    """The policy may be earning its reward the cheap way. A log can only raise the suspicion.

    Signature: Completions shrink by a quarter and a format component rises, while a task component falls by
    `min_fall`. Or the reward rises while completions shrink to a tenth and under 10 tokens.
    Causes:
    - The format component pays more reliably than the task does.
    - A lenient matcher accepts empty answers, or several at once.
    Fix: Read completions. Pay for format only when the answer is right, or lower its entry in
    `reward_weights`.
    Harmless: Format saturating while accuracy holds, and shorter answers with better accuracy.
    """
    reward = facts.run["reward"].finite
    require_rows(len(reward), 6, "reward")
    length = shift(facts.run["completions/mean_length"].finite.values, 0.15)
    if not length.late < 0.75 * length.early or shift(reward.values, 0.15).fell():
        return
    changes = {name: shift(part.finite.values, 0.15) for name, part in list(facts.components.items())[:50]}
    cheap = [name for name, change in changes.items() if _COSMETIC.search(name) and change.rose()]
    lost = [
        name
        for name, c in changes.items()
        if not _COSMETIC.search(name) and c.fell(4) and 0 <= c.late < (1 - min_fall) * c.early
    ]
    shrunk = f"completions shrink from {number(length.early)} to {number(length.late)} tokens"
    if cheap and lost:
        task = changes[lost[0]]
        message = (
            f"{cheap[0]} rises while {lost[0]} falls from {number(task.early)} to {number(task.late)}, "
            f"and {shrunk}."
        )
    elif length.late < min(10, 0.1 * length.early) and shift(reward.values, 0.15).rose():
        message = f"The reward rises while {shrunk}. Can so short an answer be right?"
    else:
        return
    yield Finding(
        "warning",
        message,
        evidence={"falling": lost, "early_length": length.early, "late_length": length.late},
    )
