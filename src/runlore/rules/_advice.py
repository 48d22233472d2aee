"""Advice: as arguments spelt for the user's release, and as new recipe values."""

import math

from runlore.recover import Facts
from runlore.words import number


def warmup_share(facts: Facts, share: float) -> str:
    old, new = f"`warmup_ratio={share:g}`", f"`warmup_steps={share:g}`"
    if facts.release.before(5, 0):
        return f"{old} with `warmup_steps=0`"
    return new if facts.release.since(5, 0) else f"{new} (transformers 4: {old} with `warmup_steps=0`)"


def evaluate_by_steps(facts: Facts) -> str:
    return '`evaluation_strategy="steps"`' if facts.release.before(4, 41) else '`eval_strategy="steps"`'


def supervised_term(facts: Facts) -> str:
    old, new = "`rpo_alpha=1.0`", '`loss_type=["sigmoid", "sft"]`'
    # TRL began to log entropy for DPO in the release that dropped rpo_alpha.
    if "entropy" in facts.run:
        return new
    return old if facts.release.before(5, 0) else f"{old} (TRL 0.29 and later: {new})"


def scaled_rate(facts: Facts, factor: float) -> str:
    peak = facts.setting("learning_rate")
    if not peak:
        return (
            f"a `learning_rate` about {round(max(factor, 1 / factor))} times "
            f"{'higher' if factor > 1 else 'lower'}"
        )
    return f"`learning_rate={number(rate_change(facts, factor)['learning_rate'])}` (it was {number(peak)})"


def penalty(facts: Facts) -> str:
    name = "kl_coef" if "objective/kl" in facts.run else "beta"
    value = facts.setting(name)
    return f"`{name}={number(2 * value)}` (it was {number(value)})" if value else f"a higher `{name}`"


def rate_change(facts: Facts, factor: float) -> dict[str, float]:
    peak = facts.setting("learning_rate")
    return {"learning_rate": float(f"{peak * factor:.1g}")} if peak else {}


def warmup_change(steps: int | None) -> dict[str, int]:
    """A twentieth of a run of this length."""
    return {"warmup_steps": math.ceil(0.05 * steps)} if steps else {}


def length_change(facts: Facts, steps: int) -> dict[str, int]:
    """A shorter run, with a warmup that still fits it."""
    if not facts.run.has_steps or not steps:
        return {}
    return {"max_steps": steps, **(warmup_change(steps) if facts.warmup_end > 0.1 * steps else {})}


BF16 = {"bf16": True, "fp16": False}
