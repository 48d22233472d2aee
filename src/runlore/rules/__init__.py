"""The rules, and the way they are run."""

from collections.abc import Collection, Mapping
from importlib import import_module

from runlore.errors import RunloreError
from runlore.recover import Facts
from runlore.report import Finding, NotChecked
from runlore.rules._base import ANY_OUTCOME, BROKE, EVERY_OBJECTIVE, STUCK, WORSE, Rule, Unchecked
from runlore.rules._fold import fold
from runlore.rules._guarded import with_live_findings
from runlore.words import suggestion

__all__ = [
    "ANY_OUTCOME", "BROKE", "EVERY_OBJECTIVE", "NAN_RULE", "RULES", "STUCK", "WORSE", "Rule", "check",
    "rule_named", "voids_loss",
]  # fmt: skip

# Where two findings could each explain the other, the one listed first leads.
_MODULES = (
    "setup.labels_shifted_twice",
    "setup.parameters_unreached",
    "setup.new_weights_frozen",
    "setup.padding_trained",
    "setup.answers_truncated",
    "setup.eos_never_trained",
    "setup.template_mismatch",
    "setup.eval_in_train",
    "setup.prompt_not_masked",
    "numerics.deepspeed_frozen_grad_norm",
    "numerics.fp16_overflow_stall",
    "schedule.learning_rate_unusual",
    "data.all_labels_masked",
    "outcome.nan_shown_as_zero_loss",
    "preference.dpo_stuck_at_ln2",
    "numerics.zero_gradient",
    "schedule.schedule_length_mismatch",
    "schedule.warmup_too_long",
    "schedule.lr_never_decays",
    "schedule.lr_reset_after_resume",
    "numerics.loss_jump_after_resume",
    "data.unshuffled_data",
    "outcome.divergence",
    "numerics.loss_spike",
    "numerics.grad_norm_spike",
    "numerics.uniform_output",
    "evaluation.constant_prediction",
    "numerics.loss_scaled_by_accumulation",
    "data.initial_loss_too_high",
    "outcome.not_learning",
    "data.label_leakage",
    "outcome.train_eval_gap",
    "outcome.overfitting",
    "outcome.eval_regression",
    "data.epoch_staircase",
    "preference.preference_nan",
    "outcome.non_finite_values",
    "outcome.eval_loss_nan",
    "evaluation.eval_loss_missing",
    "evaluation.eval_frozen",
    "evaluation.best_checkpoint_lost",
    "preference.dpo_reference_mismatch",
    "preference.dpo_saturated",
    "preference.dpo_chosen_falling",
    "preference.kto_unstable",
    "policy.sampler_mismatch",
    "policy.ppo_negative_kl",
    "policy.kl_explosion",
    "outcome.reward_collapse",
    "policy.reward_hacking",
    "policy.completions_hit_cap",
    "policy.entropy_collapse",
    "policy.grpo_zero_reward_variance",
    "policy.reward_component_dead",
    "outcome.reward_flat",
    "resources.memory_growth",
    "resources.slowdown",
    "crash.gpu_out_of_memory",
    "crash.host_out_of_memory",
    "crash.disk_full",
    "crash.time_limit",
    "crash.collective_timeout",
    "crash.hardware_fault",
    "crash.index_out_of_range",
    "crash.shape_mismatch",
    "crash.dtype_mismatch",
    "crash.device_mismatch",
    "crash.no_gradient",
    "crash.loss_scale_exhausted",
    "crash.data_loader",
    "crash.checkpoint_unreadable",
    "crash.version_mismatch",
    "resources.run_ended_early",
    "resources.summary_misleading",
)
_FOUND = (getattr(import_module(f"{__name__}.{path}"), path.partition(".")[2]) for path in _MODULES)
RULES: dict[str, Rule] = {rule.name: rule for rule in _FOUND}
NAN_RULE = "nan-shown-as-zero-loss"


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
        if not rule.applies_to(facts):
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
    return finding.rule in RULES and RULES[finding.rule].shows == BROKE and finding.severity == "error"
