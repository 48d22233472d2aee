"""No series makes anything raise, warn or write invalid JSON."""

import json
import math
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runlore.render.markdown import report_markdown
from runlore.render.recipe import recipe_python, recipe_yaml
from runlore.render.terminal import Screen, report_text

from logs import NEW_FIELDS, dpo_state, explain, grpo_state, make_state, ppo_state

EXTRA = [
    "eval_loss", "eval_accuracy", "eval_wer", "eval_runtime", "mean_token_accuracy", "memory(GiB)",
    "step_time", "elapsed_time", "num_tokens", "training_step_time", "kl", "completions/max_length",
    "eval_rewards/chosen", "eval_logps/chosen", "sampling/importance_sampling_ratio/mean",
]  # fmt: skip
FAMILIES = [
    set(state["log_history"][0]) - {"step"}
    for state in (make_state(20), dpo_state(total=20), grpo_state(total=20), ppo_state(total=20))
]
ODD = [0, 0, 1, -1, 0.5, 1e-320, 1e308, -1e308, 1e30, 1e-30, math.nan, math.inf, -math.inf, None, 256, 10.37]


def any_series(pick, length):
    x, level = np.arange(length) / max(length, 1), pick.choice([1, 1, 1e-4, 1e-200, 1e200, -1, 50])
    noise = np.random.default_rng(pick.getrandbits(32)).standard_normal(length)
    shape = pick.choice(
        [
            x,
            1 - x,
            0 * x + 1,
            np.exp(-9 * x),
            np.exp(30 * x),
            np.exp(3 * noise),
            noise,
            1 + x + noise / 50,
            np.abs(x - 0.3),
            (1 + np.cos(9 * x)) / 2,
            np.floor(4 * x),
        ]
    )
    series, odd, onset = (level * shape).tolist(), pick.choice(ODD), pick.randint(0, length)
    return pick.choice(
        [
            series,
            series,
            [odd] * length,
            series[:onset] + [odd] * (length - onset),
            [odd] * onset + series[onset:],
            [pick.choice(ODD) if pick.random() < 0.2 else value for value in series],
        ]
    )


def any_state(seed):
    pick = random.Random(seed)
    length, every = pick.choice([0, 1, 2, 3, 5, 8, 13, 25, 60, 130]), pick.choice([0, 1, 1, 10, 10**12])
    names = [name for name in sorted(pick.choice(FAMILIES)) if pick.random() < 0.85] + pick.sample(
        EXTRA, pick.randint(0, 6)
    )
    columns = {name: any_series(pick, length) for name in names}
    first, repeat = pick.choice([0, 1, 1, 50]), pick.choice([1, 1, 1, 3])
    rows = [
        {"step": (first + row // repeat) * every, **{name: column[row] for name, column in columns.items()}}
        for row in range(length)
    ]
    if pick.random() < 0.4:
        summary = (
            "train_runtime",
            "train_loss",
            "train_steps_per_second",
            "train_samples_per_second",
            "epoch",
        )
        rows.append(
            {"step": pick.choice([0, length * every]), **{name: pick.choice(ODD) for name in summary}}
        )
    fields = (
        "max_steps",
        "global_step",
        "epoch",
        "num_train_epochs",
        "save_steps",
        "logging_steps",
        "best_metric",
        "train_batch_size",
    )
    return {
        **NEW_FIELDS,
        **{name: pick.choice([*ODD, *[length * every, 3 * length * every] * 8]) for name in fields},
        "log_history": rows,
    }


@settings(max_examples=20 * settings().max_examples)
@given(st.integers(0, 10**9))
def test_any_log_gets_a_whole_report(seed):
    report = explain(any_state(seed))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["verdict"] == report.verdict
    assert report.verdict.split()[0] in report_text(report, Screen())
    assert report_markdown(report) and recipe_yaml(report)
    compile(recipe_python(report), "recipe", "exec")
    if report.forecast:
        assert report.forecast.low <= report.forecast.value <= report.forecast.high
