"""What must not change a diagnosis. These stand in for the runs that nobody has seen."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import runlore
from runlore.report import SEVERITIES
from runlore.roles import role_of
from runlore.rules import RULES

from lab.cases import CONTROLS
from logs import after, alarms, descent, explain, grpo_state, make_state, noisy
from replay import replay
from rule_cases import CASES, evaluated, supervised

LAB = {
    path.stem: json.loads(path.read_bytes())
    for path in sorted(Path(__file__).parents[1].glob("lab_logs/*.json"))
}
LOGS = {
    f"{name}/{side}": log
    for name, pair in CASES.items()
    for side, log in enumerate(pair)
    if isinstance(log, dict)
} | LAB
# The outcomes that last, and whose rules hold no number with a unit.
LASTING = ("divergence", "not-learning", "overfitting", "eval-regression", "reward-collapse", "eval-loss-nan")
HEALTHY = [
    make_state(),
    evaluated(eval_loss=descent),
    grpo_state(),
    *(LAB[name] for name in LAB if name in CONTROLS),
]

any_log = st.sampled_from(sorted(LOGS)).map(LOGS.get)
lasting_or_healthy = st.sampled_from([*(CASES[name][0] for name in LASTING), *HEALTHY])
more = settings(max_examples=4 * settings().max_examples)


def said(report):
    return report.outcome, sorted((finding.rule, finding.severity) for finding in report.findings)


def with_rows(state, change):
    return state | {"log_history": [change(row) for row in state["log_history"]]}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMS = {
    "json lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "printed": lambda rows: "".join(f"INFO loading shard {place}\n{row}\n" for place, row in enumerate(rows)),
    "csv": as_csv,
    "utf-16": lambda rows: json.dumps(rows).encode("utf-16"),
}


@more
@given(any_log, st.sampled_from(sorted(FORMS)))
def test_the_same_findings_in_any_format(state, form):
    rows = state["log_history"]
    assert said(explain(FORMS[form](rows))) == said(runlore.explain(rows))


@more
@given(
    any_log,
    st.sampled_from(["train_loss", "train/loss", "trainLoss", "Training Loss"]),
    st.sampled_from(["val_", "valid/", "dev_", "Validation "]),
)
def test_the_same_findings_under_other_keys_and_beside_unrelated_ones(state, loss, prefix):
    def respelt(row):
        names = {"loss": loss, "learning_rate": "lr", "grad_norm": "gradient_norm"}
        names |= {
            name: name.replace("eval_", prefix) for name in row if name.startswith("eval_") and role_of(name)
        }
        return {names.get(name, name): value for name, value in row.items()} | {
            "gpu_temperature": row["step"] % 7
        }

    assert said(runlore.explain(with_rows(state, respelt))) == said(runlore.explain(state))


@more
@given(lasting_or_healthy, st.sampled_from([3, 21, 1000]))
def test_the_same_outcomes_with_every_step_multiplied(state, factor):
    def outcomes(times):
        rows = [
            {name: value for name, value in row.items() if name != "learning_rate"}
            | {"step": times * row["step"]}
            for row in state["log_history"]
        ]
        report = runlore.explain(
            {
                "log_history": rows,
                "max_steps": times * state["max_steps"],
                "global_step": times * state["global_step"],
            }
        )
        return report.outcome, alarms(report) & {*LASTING}

    assert outcomes(factor) == outcomes(1)


@more
@given(lasting_or_healthy, st.floats(-4, 4))
def test_the_same_outcomes_with_the_loss_or_reward_multiplied(state, exponent):
    def scaled(row):
        return {
            name: value * 10**exponent if re.search("loss|^reward|scores", name) else value
            for name, value in row.items()
        }

    report, other = runlore.explain(state), runlore.explain(with_rows(state, scaled))
    assert alarms(other) & {*LASTING} == alarms(report) & {*LASTING}
    assert (report.outcome == "faulty") <= (other.outcome == "faulty")


@more
@given(st.floats(0.3, 0.9), st.floats(0, 0.28), st.integers(0, 99))
def test_the_same_outcomes_for_an_accuracy_a_percentage_and_an_error_rate(top, fall, seed):
    share = noisy(lambda s: top - 8 / s - fall * (s > 240), 0.005, seed)
    forms = {
        "eval_accuracy": share,
        "eval_acc": lambda s: 100 * share(s),
        "eval_error_rate": lambda s: 1 - share(s),
    }
    assert len({str(said(runlore.explain(evaluated(**{name: curve})))) for name, curve in forms.items()}) == 1


@more
@given(lasting_or_healthy, st.integers(2, 12), st.booleans())
def test_less_evidence_never_reverses_a_verdict(state, every, averaged):
    def trains(row):
        return "learning_rate" in row or "lr" in row

    training = list(filter(trains, state["log_history"]))
    groups = [training[end - every : end] for end in range(every, len(training) + 1, every)]
    means = ("loss", "reward", "objective/scores")
    kept = [
        group[-1]
        | {n: float(np.mean([row[n] for row in group])) for n in means if averaged and n in group[-1]}
        for group in groups
    ]
    rows = sorted(
        [*kept, *(row for row in state["log_history"] if not trains(row))], key=lambda row: row["step"]
    )
    reverse = "healthy" if runlore.explain(state).outcome == "faulty" else "faulty"
    assert runlore.explain(state | {"log_history": rows}).outcome != reverse


@given(
    st.sampled_from([name for name, rule in RULES.items() if len(rule.needs) == 1 and name + "/0" in LOGS])
)
def test_a_rule_that_loses_its_input_says_so(name):
    needs = RULES[name].needs[0].split("|")
    state = with_rows(
        LOGS[f"{name}/0"],
        lambda row: {k: v for k, v in row.items() if k not in needs and (role_of(k) or [""])[0] not in needs},
    )
    report = runlore.explain(state)
    assert (
        name in {item.rule for item in report.not_checked} or report.objective not in RULES[name].objectives
    )


PLANTED = {
    "climb": lambda size, seed: supervised(
        loss=noisy(lambda s: descent(s) * (1 + size * max(0, s - 200) / 200), seed=seed)
    ),
    "jump": lambda size, seed: supervised(
        loss=noisy(lambda s: descent(s) * (1 + size * (s > 300)), seed=seed)
    ),
    "spike": lambda size, seed: supervised(
        loss=noisy(lambda s: descent(s) * (1 + size * (200 < s < 220)), seed=seed)
    ),
    "rise": lambda size, seed: evaluated(
        eval_loss=noisy(lambda s: 1 + 10 / s + size * max(0, s - 160) / 240, 0.003, seed)
    ),
    "fall": lambda size, seed: evaluated(
        eval_accuracy=noisy(lambda s: (0.9 - 8 / s) / (1 + size * (s > 240)), 0.003, seed)
    ),
    "collapse": lambda size, seed: grpo_state(
        after(300, noisy(lambda _: 0.6 / (1 + size), seed=seed), noisy(lambda s: min(0.6, s / 200))), 0.1
    ),
}


@more
@given(st.sampled_from(sorted(PLANTED)), st.floats(-1.5, 2), st.floats(1.5, 30), st.integers(0, 99))
def test_worse_is_never_milder(kind, exponent, factor, seed):
    def gravity(size):
        return SEVERITIES.index(runlore.explain(PLANTED[kind](size, seed)).severity or "note")

    assert gravity(factor * 10**exponent) >= gravity(10**exponent)


@given(st.sampled_from([name for name in LASTING if name != "reward-collapse"]))
def test_live_and_afterwards_agree(name):
    state = CASES[name][0]
    assert {item.rule for item in replay(state, "warn")} >= {
        f.rule for f in runlore.explain(state).faults if not f.caused_by
    }
