"""What programs written against the first release use."""

import importlib

import pytest

import runlore

from logs import make_state

EXPORTS = {
    "runlore": "Report Run RunloreError explain load",
    "runlore.rules": "EVERY_OBJECTIVE NAN_RULE RULES Rule check rule_named voids_loss",
    "runlore.story": "salvage tell verdict",
    "runlore.guard": "Guard",
    "runlore.train.settings": "Config Request Say resolve stored",
    "runlore.train.world_action": "Policy WorldActionModel",
}
# Each rule, with its options.
RULES = {
    "deepspeed-frozen-grad-norm": "min_rows",
    "fp16-overflow-stall": "min_steps min_share",
    "nan-shown-as-zero-loss": "min_rows",
    "all-labels-masked": "min_share",
    "dpo-stuck-at-ln2": "min_rows",
    "zero-gradient": "min_rows",
    "schedule-length-mismatch": "min_share",
    "warmup-too-long": "min_share",
    "lr-never-decays": "",
    "lr-reset-after-resume": "min_jump",
    "loss-jump-after-resume": "min_score min_rise",
    "unshuffled-data": "min_shift min_score",
    "divergence": "min_ratio min_score",
    "loss-spike": "min_score min_ratio",
    "grad-norm-spike": "min_ratio min_growth",
    "uniform-output": "within",
    "constant-prediction": "min_evaluations",
    "not-learning": "min_fall",
    "loss-scaled-by-accumulation": "min_ratio",
    "initial-loss-too-high": "min_loss",
    "label-leakage": "max_loss",
    "overfitting": "min_rise",
    "epoch-staircase": "min_drop",
    "eval-loss-nan": "min_share",
    "eval-loss-missing": "",
    "eval-frozen": "min_evaluations",
    "best-checkpoint-lost": "min_gap",
    "dpo-reference-mismatch": "min_reward min_kl",
    "dpo-saturated": "max_epoch min_margin",
    "dpo-chosen-falling": "min_fall min_growth",
    "preference-nan": "",
    "kto-unstable": "min_reward",
    "sampler-mismatch": "min_ratio max_difference",
    "ppo-negative-kl": "min_size",
    "kl-explosion": "min_kl min_ratio",
    "reward-collapse": "min_loss min_score",
    "reward-hacking": "min_fall",
    "completions-hit-cap": "min_share",
    "entropy-collapse": "max_entropy",
    "grpo-zero-reward-variance": "min_share",
    "reward-component-dead": "min_steps",
    "reward-flat": "min_steps",
    "memory-growth": "min_growth",
    "slowdown": "min_ratio",
    "run-ended-early": "min_share",
    "summary-misleading": "min_ratio",
}
REPORT_FIELDS = (
    "schema_version source run verdict story recipe disagreements events findings not_checked salvage "
    "forecast no_forecast"
)
FINDING_FIELDS = "rule severity spans message evidence causes advice changes last_good_step caused_by"


@pytest.mark.parametrize("module", EXPORTS)
def test_its_names_import(module):
    assert all(hasattr(importlib.import_module(module), name) for name in EXPORTS[module].split())


def test_its_rules_and_options_are_accepted():
    options = {rule: dict.fromkeys(names.split(), 3) for rule, names in RULES.items()}
    assert runlore.explain(make_state(), options=options).story
    assert not runlore.explain(make_state(), ignore=list(RULES)).findings


def test_its_classes_and_fields_are_there():
    run = runlore.load(make_state(metrics={"loss": 0.0, "grad_norm": 0.0}))
    report = runlore.explain(run)
    assert isinstance(report, runlore.Report) and isinstance(report.run, runlore.Run)
    assert len(report.run.to_pandas()) == len(run.to_polars()) == len(run["loss"].steps) == 200
    assert report.to_dict().keys() >= set(REPORT_FIELDS.split())
    assert all(hasattr(report.findings[0], name) for name in FINDING_FIELDS.split())
    assert report.to_dict()["findings"][0].keys() >= set(FINDING_FIELDS.split())
