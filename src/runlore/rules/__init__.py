"""The rules, and the way they are run."""

from collections.abc import Collection, Mapping

from runlore.errors import RunloreError
from runlore.recover import Facts
from runlore.report import Finding, NotChecked
from runlore.rules import (
    data_order,
    ending,
    evaluation,
    gradients,
    loss_curve,
    loss_jumps,
    loss_level,
    numerics,
    policy,
    preference,
    resources,
    reward,
    schedule,
)
from runlore.rules._base import EVERY_OBJECTIVE, Rule, Unchecked
from runlore.rules._fold import fold
from runlore.rules._guarded import with_live_findings
from runlore.words import suggestion

__all__ = ["EVERY_OBJECTIVE", "NAN_RULE", "RULES", "Rule", "check", "rule_named", "voids_loss"]

# Where two findings could each explain the other, the one listed first leads.
_ORDER = (
    numerics.deepspeed_frozen_grad_norm,
    numerics.fp16_overflow_stall,
    numerics.nan_shown_as_zero_loss,
    numerics.all_labels_masked,
    preference.dpo_stuck_at_ln2,
    numerics.zero_gradient,
    schedule.schedule_length_mismatch,
    schedule.warmup_too_long,
    schedule.lr_never_decays,
    schedule.lr_reset_after_resume,
    loss_jumps.loss_jump_after_resume,
    data_order.unshuffled_data,
    loss_curve.divergence,
    loss_jumps.loss_spike,
    gradients.grad_norm_spike,
    loss_level.uniform_output,
    loss_level.constant_prediction,
    loss_curve.not_learning,
    loss_level.loss_scaled_by_accumulation,
    loss_level.initial_loss_too_high,
    loss_level.label_leakage,
    evaluation.overfitting,
    data_order.epoch_staircase,
    evaluation.eval_loss_nan,
    evaluation.eval_loss_missing,
    evaluation.eval_frozen,
    evaluation.best_checkpoint_lost,
    preference.dpo_reference_mismatch,
    preference.dpo_saturated,
    preference.dpo_chosen_falling,
    preference.preference_nan,
    preference.kto_unstable,
    policy.sampler_mismatch,
    policy.ppo_negative_kl,
    policy.kl_explosion,
    reward.reward_collapse,
    reward.reward_hacking,
    policy.completions_hit_cap,
    policy.entropy_collapse,
    reward.grpo_zero_reward_variance,
    reward.reward_component_dead,
    reward.reward_flat,
    resources.memory_growth,
    resources.slowdown,
    ending.run_ended_early,
    ending.summary_misleading,
)
RULES = {rule.name: rule for rule in _ORDER}
NAN_RULE = numerics.nan_shown_as_zero_loss.name


def rule_named(name: str) -> Rule:
    if name not in RULES:
        raise RunloreError(
            f"there is no rule {name!r}.{suggestion(name, RULES) or ' `runlore rules` lists them.'}"
        )
    return RULES[name]


def check(
    facts: Facts, ignore: Collection[str], options: Mapping[str, Mapping[str, float]]
) -> tuple[list[Finding], list[NotChecked]]:
    """Run every rule that applies to the run's objective."""
    findings, not_checked = [], []
    for name, rule in RULES.items():
        if facts.objective not in rule.objectives:
            continue
        try:
            if name in ignore:
                raise Unchecked("ignored")
            findings += rule.run(facts, options.get(name, {}))
        except Unchecked as reason:
            not_checked.append(NotChecked(name, str(reason)))
    findings = with_live_findings(facts, findings, RULES, ignore)
    rows = facts.run[facts.main_metric or "loss"]
    return fold(findings, RULES, slack=max(2 * rows.interval, facts.run.last_step // 50)), not_checked


def voids_loss(finding: Finding) -> bool:
    """Whether a logged loss of 0.0 is no loss at all after this."""
    deaths = (NAN_RULE, numerics.all_labels_masked.name, numerics.deepspeed_frozen_grad_norm.name)
    return finding.rule in deaths and finding.severity == "error"
