"""Faults in how a policy samples and drifts under reinforcement learning."""

from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.recover.objective import REINFORCEMENT
from runlore.report import Finding
from runlore.rules._advice import penalty, scaled_rate
from runlore.rules._base import GROUPED, require_rows, rule
from runlore.rules._signals import improves, shift, spans_of, steps_covered
from runlore.series import Series
from runlore.stats import final_stretch, head, mean, median, running_median, tail, trailing_median
from runlore.words import count, number, percent

# PPO's KL is summed over a sequence, where GRPO's is a mean over its tokens.
_TOKENS_PER_SEQUENCE = 30
_RATIO = "sampling/importance_sampling_ratio/mean"
_DIFFERENCE = "sampling/sampling_logp_difference/mean"


@rule(
    GROUPED,
    needs=["completions/clipped_ratio|completions/mean_length"],
    explains=["grpo-zero-reward-variance", "reward-component-dead", "reward-flat", "zero-gradient"],
    seen=True,
)
def completions_hit_cap(facts: Facts, *, min_share: float = 0.5) -> Iterator[Finding]:
    """Most completions are cut off before they end.

    Signature: Over the later half of three rows or more, `completions/clipped_ratio` is above `min_share`;
    above 0.9, one row is enough. In older logs, the mean length sits within 2% of a round cap.
    Causes:
    - The cap is too small for the task. If so, it is so from the start.
    - The turn ends on a token that is not counted as EOS. If so, lengths are far below the cap.
    - The policy rambles or has degenerated. If so, the share grows over the run.
    Fix: Raise `max_completion_length`, and check that the chat template's end token is the tokenizer's EOS.
    Harmless: A share under about 0.2. `clip_ratio/*` is another quantity.
    """
    clipped, cap = facts.run["completions/clipped_ratio"].finite, facts.setting("max_completion_length")
    logged = bool(len(clipped))
    if not logged:
        lengths = facts.run["completions/mean_length"].finite
        require_rows(len(lengths), 5, "completions/mean_length")
        cap = float(lengths.values.max())
        if cap < 32 or (cap % 32 and cap % 50):
            return
        clipped = Series(lengths.steps, (lengths.values >= 0.98 * cap).astype(float))
    share = mean(tail(clipped.values, 0.5))
    if share <= min_share:
        return
    onset = final_stretch(running_median(clipped.values, max(3, len(clipped) // 10)) > min_share)
    onset = onset if onset < len(clipped) else int((clipped.values > min_share).argmax())
    what = f"{percent(share)} of completions are cut off" if logged else "Nearly all completions are cut off"
    yield Finding(
        "error"
        if share > 0.9 and len(clipped) > 2
        else "warning"
        if len(clipped) > 2 or share > 0.9
        else "note",
        f"{what}{f' at {cap:,.0f} tokens' if cap else ''} from {facts.at(clipped.steps[onset])} on, "
        "so their answers go unseen.",
        f"Try `max_completion_length={2 * cap:.0f}`, and check that the template's end token is the EOS."
        if cap and not onset
        else "",
        (clipped.span(onset),),
        {"share": share, "cap": cap},
        causes=completions_hit_cap.page.causes[::-1] if onset else (),
    )


@rule(["ppo", "rloo"], needs=["objective/kl"], explains=["reward-collapse", "reward-flat"], seen=True)
def ppo_negative_kl(facts: Facts, *, min_size: float = 1) -> Iterator[Finding]:
    """The KL penalty has turned into a bonus.

    Signature: `objective/kl` is below minus `min_size` for five rows at the end, or ten times as far in the
    last ones.
    Causes:
    - Sampling differs from the policy, through top-k, top-p or a minimum length, and the policy farms the
      gap.
    - General instability. If so, `val/ratio` is far from 1.
    Fix: Generate with `top_k=0, top_p=1.0, do_sample=True, min_length=-1`, and lower `learning_rate`.
    Harmless: Brief, slightly negative values: the estimate is noisy.
    """
    kl = facts.run["objective/kl"].finite
    smooth = running_median(kl.values, 3)
    onset = final_stretch(smooth < -min_size)
    if len(kl) - onset >= 5 or (onset < len(kl) and smooth[-1] < -10 * min_size):
        yield Finding(
            "error" if smooth[-1] < -10 * min_size else "warning",
            f"objective/kl is negative from {facts.at(kl.steps[onset])} on and reaches "
            f"{number(kl.values[onset:].min())}: "
            "the policy is paid for leaving its reference.",
            spans=(kl.span(onset),),
            evidence={"lowest": kl.values[onset:].min()},
        )


@rule(
    REINFORCEMENT,
    needs=["kl|objective/kl"],
    explains=[
        "reward-collapse",
        "grad-norm-spike",
        "completions-hit-cap",
        "entropy-collapse",
        "nan-shown-as-zero-loss",
    ],
    seen=True,
)
def kl_explosion(facts: Facts, *, min_kl: float = 1, min_ratio: float = 10) -> Iterator[Finding]:
    """The policy's distance from its reference shoots up.

    Signature: `kl` is above `min_kl` per token and `min_ratio` times its recent median. It is a warning in
    three rows or more, or in one that is a thousand times `min_kl`, where the penalty swamps the update;
    otherwise a note. PPO's KL is per sequence, so its floor is 30 times higher.
    Causes:
    - Too high a rate or too weak a penalty. If so, the climb is sustained.
    - A few tokens that the reference finds very unlikely, in an exponential estimate. If so, the peaks are
      lone.
    Fix: Lower `learning_rate`, raise `beta` (PPO: `kl_coef`), and keep `num_iterations=1`.
    Harmless: Slow growth while the reward rises, large ratios between tiny values, and a NaN `kl` beside a
    finite loss.
    """
    name = facts.run.first_of("kl", "objective/kl")
    series = facts.run[name]
    kl = Series(series.steps, np.minimum(series.values, 1e100))[~np.isnan(series.values)].finite
    floor = min_kl * (1 if name == "kl" else _TOKENS_PER_SEQUENCE)
    if not (kl.values > floor).any():
        return
    # A long window, so that a climb over some dozens of rows does not raise its own bar.
    usual = trailing_median(kl.values, 101)
    high = (kl.values > floor) & ((kl.values > min_ratio * usual) | (kl.values > 100 * floor))
    if not high.any():
        return
    peak = int((kl.values * high).argmax())
    sustained = kl.values[-1] > floor and (len(kl) < 3 or median(kl.values[-3:]) > floor)
    # The opening rise from zero is a large ratio too, and healthy if it levels off while the reward climbs.
    reward, onset = facts.run[facts.reward_name].finite, kl.steps[high][0]
    fell = mean(reward.between(onset).values) < mean(tail(reward.between(0, onset - 1).values, 0.25))
    settled = kl.values.max() < 10 * floor and improves(reward.values) and not fell
    serious = (
        (high.sum() >= 3 and not settled)
        or kl.values[peak] > 1000 * floor
        or (len(kl) < 5 and kl.values.min() > 100 * floor)
    )
    size = "infinity" if kl.values[peak] >= 1e100 else number(kl.values[peak])
    yield Finding(
        "warning" if serious else "note",
        f"{name} reaches {size} at {facts.at(kl.steps[peak])}"
        + (f", against a usual {number(usual[peak])}" if peak else "")
        + f". It is that far up in {count(int(high.sum()), 'row')}, "
        "and "
        f"{'is high at the end' if kl.values[-1] > floor else 'comes back'}.",
        f"Try {scaled_rate(facts, 1 / 3)}"
        + (f" and {penalty(facts)}." if sustained else ", and keep `max_grad_norm` on.")
        if serious
        else "Nothing, while such peaks stay rare.",
        spans_of(kl, high, bridge=2),
        {"peak": kl.values[peak], "step": kl.steps[peak], "rows": int(high.sum())},
        causes=() if sustained or not serious else kl_explosion.page.causes[::-1],
    )


@rule(
    REINFORCEMENT,
    needs=["entropy|policy/entropy_avg"],
    explains=["grpo-zero-reward-variance", "reward-flat", "reward-collapse"],
    seen=False,
)
def entropy_collapse(facts: Facts, *, max_entropy: float = 0.1) -> Iterator[Finding]:
    """The policy stopped exploring, or dissolved into noise.

    Signature: Entropy is under `max_entropy` and a fifth of its early level for the last quarter of the run
    or more, with no gain in reward since. It is a note if the reward rose before that. The opposite fault:
    entropy doubles to over 1.5 while the reward falls.
    Causes:
    - Updates sharpen the policy faster than it finds better answers. If so, `frac_reward_zero_std` rises with
      it.
    Fix: Raise `temperature` or set `epsilon_high=0.28`, and lower `learning_rate`.
    Harmless: A moderate fall while the reward rises, and the `entropy` of supervised training.
    """
    entropy = facts.run[facts.run.first_of("entropy", "policy/entropy_avg")].finite
    require_rows(len(entropy), 8, "entropy")
    reward = facts.run[facts.reward_name].finite
    smooth = running_median(entropy.values, max(3, len(entropy) // 20))
    early, late = median(head(entropy.values, 0.1)), float(smooth[-1])
    onset = final_stretch(smooth < min(max_entropy, early / 5))
    if len(entropy) - onset >= len(entropy) / 4 and not improves(reward.between(entropy.steps[onset]).values):
        gained = improves(reward.values)
        yield Finding(
            "note" if gained else "warning",
            f"Entropy falls from {number(early)} to {number(late)}, "
            f"and from {facts.at(entropy.steps[onset])} on the reward gains nothing"
            + (" more." if gained else "."),
            spans=(entropy.span(onset),),
            evidence={"early": early, "late": late},
        )
    elif late > max(1.5, 2 * float(smooth.min())):
        onset = final_stretch(smooth > (late + smooth.min()) / 2)
        if shift(reward.between(entropy.steps[smooth.argmin()]).values).fell(4):
            yield Finding(
                "warning",
                f"Entropy climbs from {number(smooth.min())} to {number(late)} while the reward falls: "
                "samples are turning into noise.",
                "Take back any entropy bonus or raised `epsilon_high`, and lower `learning_rate`.",
                (entropy.span(onset),),
                {"early": smooth.min(), "late": late},
                causes=("An entropy bonus, a wide upper clip or too high a rate.",),
            )


@rule(
    GROUPED,
    needs=[f"{_RATIO}|{_DIFFERENCE}"],
    explains=["reward-flat", "zero-gradient", "reward-collapse"],
    seen=False,
)
def sampler_mismatch(
    facts: Facts, *, min_ratio: float = 0.7, max_difference: float = 0.1
) -> Iterator[Finding]:
    """vLLM samples from another distribution than the trainer scores, so updates are shrunk or dropped.

    Signature: Over the later half, the mean importance ratio is under `min_ratio`, or log-probabilities
    differ by over `max_difference` per token. Under three steps it is a note.
    Causes:
    - Small per-token differences add up over a sequence. If so, it worsens as completions grow.
    - Top-p or top-k sampling, or another dtype in the sampler.
    Fix: Set `vllm_importance_sampling_mode="token_truncate"`, `top_p=1.0` and `top_k=0`, with one dtype on
    both sides.
    Harmless: An extreme minimum or maximum beside a mean near 1.
    """
    for name, low, high in ((_RATIO, min_ratio, np.inf), (_DIFFERENCE, -np.inf, max_difference)):
        series = facts.run[name].finite
        level = median(tail(series.values, 0.5))
        if level < low or level > high:
            yield Finding(
                "warning" if steps_covered(facts, series) >= 3 else "note",
                f"{name} is {number(level)}, "
                f"where a matching sampler gives about {1 if name == _RATIO else 0.01}.",
                spans=(series.span(int(((series.values < low) | (series.values > high)).argmax())),),
                evidence={"metric": name, "level": level},
            )
            return
