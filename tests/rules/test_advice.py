"""Advice is one plan, of options that exist and take effect."""

import json
import math
import re

import pytest
import yaml

from runlore.rules import RULES

from logs import after, cosine, descent, explain, make_state, noisy
from rule_cases import CASES, LOSS, evaluated, supervised, u_shape

SEVERAL = {
    "spike and climb": supervised(
        loss=noisy(lambda s: descent(s) + 6 * (100 < s < 130) + max(0, s - 250) / 30),
        grad_norm=lambda s: 1 + 30 * (s > 350),
    ),
    "flat and regressing": evaluated(
        {"loss": noisy(lambda _: 2.0, 0.005), "learning_rate": 1e-5}, eval_loss=after(200, math.nan, 2.0)
    ),
    "overfitting and ended early": make_state(until=360, evaluations={"eval_loss": u_shape}, epochs=5),
}
LOGS = {name: pair[0] for name, pair in CASES.items()} | SEVERAL
# Ours, in a recipe.
NO_ARGUMENTS = {"schedule_steps", "kl_coef"}


def report_of(name):
    return explain(*LOGS[name]) if isinstance(LOGS[name], tuple) else explain(LOGS[name])


@pytest.mark.parametrize("name", LOGS)
def test_text_and_json_give_one_plan(name):
    report, settings = report_of(name), []
    for finding in json.loads(json.dumps(report.to_dict()))["findings"]:
        written = {
            key: yaml.safe_load(re.sub(r"^(\d)e", r"\1.0e", text))
            for key, text in re.findall(r"`(\w+)=([^`]+)`", finding["advice"])
        }
        assert written == finding["changes"]
        assert ('Guard("recover")' in finding["advice"]) == (finding["guard"] == "recover")
        assert not written or (finding["severity"] != "note" and not finding["caused_by"])
        assert all(
            key not in report.recipe or report.recipe[key].value != value for key, value in written.items()
        )
        settings += written
    assert len(settings) == len(set(settings))


def test_every_option_that_is_named_exists_and_is_current():
    from trl import DPOConfig, GRPOConfig, KTOConfig, SFTConfig

    fields = {
        name: field
        for kind in (SFTConfig, DPOConfig, GRPOConfig, KTOConfig)
        for name, field in kind.__dataclass_fields__.items()
    }
    findings = [finding for name in LOGS for finding in report_of(name).findings]
    assert {key for finding in findings for key in finding.changes} <= fields.keys() | NO_ARGUMENTS
    texts = [*(finding.advice for finding in findings), *(rule.page.fix for rule in RULES.values())]
    named = {name for text in texts for name in re.findall(r"`(\w+)[=`]", text)}
    idle = {"num_train_epochs", "label_smoothing", "epsilon_high"}
    assert not named & idle
    assert not [
        name
        for name in named & fields.keys()
        if "deprecated" in fields[name].metadata.get("help", "").lower()
    ]


def test_the_learning_rate_never_rises_where_something_broke():
    changes = [
        finding.changes.get("learning_rate", 0) for finding in report_of("flat and regressing").findings
    ]
    assert max(changes) < 1e-5
    assert explain(supervised(loss=noisy(lambda _: 2.0, 0.005), learning_rate=1e-5)).findings[0].changes == {
        "learning_rate": 1e-4
    }


@pytest.mark.parametrize(("rate", "loss"), [(0.5, lambda s: 5.6 + 9 / s), (2e-6, lambda s: 6.93 - s / 4000)])
def test_a_rate_far_off_is_named_and_changed_the_whole_way(rate, loss):
    metrics = {"loss": noisy(loss, 0.002), "learning_rate": lambda s: cosine(s, 600, rate)}
    lead = explain(make_state(600, metrics=metrics, total_flos=6e11)).findings[0]
    assert (lead.rule, lead.severity) == ("learning-rate-unusual", "warning")
    assert 1e-3 <= lead.changes["learning_rate"] <= 4e-3


def test_bf16_is_not_advised_to_a_run_that_has_it():
    finding = explain(CASES["fp16-overflow-stall"][0], {"args.json": {"bf16": True, "fp16": False}}).findings[
        0
    ]
    assert finding.changes == {} and "not in fp16" in finding.advice


def test_a_warmup_comes_with_a_schedule_that_has_one():
    state = supervised(loss=noisy(lambda s: descent(s) + max(0, s - 200) / 40), learning_rate=1e-4)
    assert explain(state).findings[0].changes == {
        "learning_rate": 2e-5,
        "warmup_steps": 20,
        "lr_scheduler_type": "constant_with_warmup",
    }


def test_without_a_logged_learning_rate_the_advice_is_a_factor():
    finding = explain(
        supervised(loss=noisy(lambda s: descent(s) + max(0, s - 200) / 40), learning_rate=None)
    ).findings[0]
    assert "5 times lower" in finding.advice and "learning_rate" not in finding.changes


def test_causes_are_tested_against_the_log():
    always, later = (
        explain(evaluated(eval_loss=loss)).findings[0].causes
        for loss in (math.nan, after(200, math.nan, descent))
    )
    assert len(always) == len(later) == 1
    assert "no labelled token" in always[0] and "overflow" in later[0]
    assert (
        explain(supervised(loss=after(200, 0.0, LOSS)))
        .findings[0]
        .causes[0]
        .startswith("The log does not show the cause.")
    )
