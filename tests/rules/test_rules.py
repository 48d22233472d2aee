import math

import pytest

from runlore.rules import ANY_OUTCOME, RULES

from logs import after, alarms, closed, descent, dpo_state, explain, grpo_state, make_state, noisy, ppo_state
from rule_cases import CASES, LOSS, NOTES, evaluated, supervised, u_shape


def report_of(log):
    return explain(*log) if isinstance(log, tuple) else explain(log)


def test_every_rule_has_its_cases():
    assert CASES.keys() == {
        name for name, rule in RULES.items() if not (rule.is_crash or rule.before_training)
    }


@pytest.mark.parametrize("name", CASES)
def test_fires_and_leads_the_diagnosis(name):
    own = [finding for finding in report_of(CASES[name][0]).findings if finding.rule == name]
    assert [(finding.severity == "note", finding.caused_by) for finding in own] == [(name in NOTES, None)]


@pytest.mark.parametrize("name", CASES)
def test_stays_quiet_on_its_look_alike(name):
    report = report_of(CASES[name][1])
    assert name not in {item.rule for item in report.not_checked}
    assert not alarms(report)
    assert name not in NOTES or name not in {finding.rule for finding in report.findings}


@pytest.mark.parametrize("rule", RULES.values(), ids=list(RULES))
def test_documents_itself(rule):
    page = rule.page
    assert all([page.summary, page.signature, page.causes, page.fix, page.harmless])
    assert all(f"`{option}`" in page.signature for option in rule.options)
    assert set(rule.explains) <= {*RULES, *ANY_OUTCOME}


@pytest.mark.parametrize(
    "state", [make_state(), closed(make_state()), dpo_state(), grpo_state(), ppo_state()]
)
def test_healthy_runs_have_no_findings(state):
    assert explain(state).findings == ()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("total", [24, 100, 1000])
def test_the_noise_of_a_tiny_batch_is_no_fault(seed, total):
    loss = noisy(lambda step: 1.0, 0.45, seed)
    assert not alarms(
        explain(
            make_state(
                total, metrics={"loss": lambda s: descent(s) * math.exp(loss(s) - 1), "learning_rate": 1e-4}
            )
        )
    )


def test_effects_fold_under_the_earliest_cause():
    loss = after(260, 0.0, noisy(lambda s: descent(s) + max(0, s - 150) / 15))
    report = explain(
        evaluated(
            {"loss": loss, "grad_norm": after(260, math.nan, 1.0)}, eval_loss=after(260, math.nan, loss)
        )
    )
    assert [(finding.rule, finding.caused_by) for finding in report.findings] == [
        ("divergence", None),
        ("eval-regression", "divergence"),
        ("nan-shown-as-zero-loss", "divergence"),
        ("eval-loss-nan", "divergence"),
        ("best-checkpoint-lost", "divergence"),
    ]
    assert (report.salvage.checkpoint, report.salvage.confirmed) == (100, False)


def test_a_blow_up_in_the_first_steps_is_divergence():
    loss = noisy(after(6, lambda s: 1.2 + 10 * math.exp(-s / 60), 0.4))
    assert "divergence" in alarms(explain(make_state(1000, every=1, metrics={"loss": loss})))


def test_no_checkpoint_is_named_when_saves_went_by_epoch():
    state = make_state(until=333, metrics={"loss": after(251, 0.0, LOSS)})
    assert explain(state).salvage.checkpoint is None


def test_no_checkpoint_is_named_that_was_rotated_out():
    state = make_state(metrics={"loss": after(251, 0.0, LOSS)})
    assert explain(state, {"args.json": {"save_total_limit": 3}}).salvage.checkpoint == 200
    assert explain(state, {"args.json": {"save_total_limit": 2}}).salvage.checkpoint is None


def test_a_missing_input_names_the_key_to_log():
    unchecked = {item.rule: item.why for item in explain(supervised(grad_norm=None)).not_checked}
    assert (unchecked["overfitting"], unchecked["zero-gradient"]) == ("no eval_loss", "no grad_norm")
    assert "reward-flat" not in unchecked


def test_a_rising_grpo_loss_is_explained_not_alarmed():
    assert "even a rise is normal" in " ".join(explain(grpo_state()).story)


def test_options_and_ignore_change_the_outcome():
    state = evaluated(eval_loss=u_shape)
    assert "overfitting" not in alarms(explain(state, options={"overfitting": {"min_rise": 0.9}}))
    assert "overfitting" not in alarms(explain(state, ignore=["overfitting"]))


def test_the_story_tells_of_phases():
    plateau = make_state(
        2000,
        metrics={
            "loss": noisy(lambda s: 3 + 4 * math.exp(-s / 40) + 3 / (1 + math.exp((s - 1100) / 70)), 0.003)
        },
    )
    assert "lingers near 6 " in " ".join(explain(plateau).story)
    parts = " ".join(explain(grpo_state(noisy(lambda s: min(0.35, s / 300), 0.1))).story)
    assert "format saturates at 1 by step 2" in parts
    assert "stalls near 0.35" in parts


def test_a_blow_up_in_the_last_rows_is_divergence():
    assert "divergence" in alarms(
        explain(make_state(1000, every=1, metrics={"loss": noisy(after(980, 1.6, descent))}))
    )
    assert "divergence" in alarms(
        explain(make_state(3000, every=500, metrics={"loss": after(3000, 7.6, descent)}))
    )


def test_frequent_overflows_under_a_constant_rate():
    state = supervised(learning_rate=1e-4, grad_norm=lambda step: math.inf if step % 6 == 0 else 1.0)
    assert alarms(explain(state)) == {"fp16-overflow-stall"}


def test_an_easy_evaluation_set_is_no_sign_of_a_scaled_loss():
    scores = {
        "eval_a_loss": lambda s: descent(s) / 5,
        "eval_a_runtime": 1,
        "eval_b_loss": descent,
        "eval_b_runtime": 1,
    }
    assert not alarms(explain(evaluated(**scores)))


def test_a_short_log_is_not_cleared_outright():
    report = explain(make_state(until=8))
    assert report.outcome == "unclear" and "log the training loss more often" in report.verdict


def test_a_preference_log_without_its_rewards_is_not_checked():
    report = explain(dpo_state(metrics={"rewards/chosen": None, "kl": 0.1}))
    assert "dpo-reference-mismatch" in {item.rule for item in report.not_checked}
