"""Schedules are recovered from the rates that transformers' own schedulers give."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from runlore.schedules import from_arguments

from logs import NEW_FIELDS, RECENT_FIELDS, explain, values

OPTIONS = {
    "linear": [{}],
    "cosine": [{}, {"num_cycles": 0.45}],
    "constant": [{}],
    "constant_with_warmup": [{}],
    "cosine_with_restarts": [{"num_cycles": 2}, {"num_cycles": 3}],
    "polynomial": [{}, {"power": 2}, {"power": 0.5, "lr_end": 1e-6}, {"lr_end": 1.3e-6}],
    "inverse_sqrt": [{}, {"timescale": 1234}],
    "cosine_with_min_lr": [{"min_lr_rate": 0.1}, {"min_lr": 1.1e-6}],
    "cosine_warmup_with_min_lr": [{"min_lr_rate": 0.1}, {"min_lr_rate": 0.05, "warmup_lr_rate": 0.2}],
    "warmup_stable_decay": [
        {"num_decay_steps": 100},
        {"num_decay_steps": 117, "decay_type": "linear", "min_lr_ratio": 0.1},
        {"num_decay_steps": 120, "decay_type": "1-sqrt", "warmup_type": "cosine"},
        {"num_decay_steps": 200, "num_cycles": 0.25},
        {"num_decay_steps": 200, "num_cycles": 1.5, "min_lr_ratio": 0.1},
    ],
}
CASES = [(name, options) for name, choices in OPTIONS.items() for options in choices]
SEEDS = st.integers(0, 10**6)


def library_rates(name, peak, warmup, total, options):
    """The rate after 0 to `total` updates."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    scheduler = get_scheduler(name, optimizer, warmup, total, dict(options))
    return np.array([peak * scheduler.lr_lambdas[0](step) for step in range(total + 1)])


def state_of(rates, every, offset, skips=(), cast=float):
    total = len(rates) - 1
    rows = [
        {
            "step": step,
            "loss": 1 / step,
            "learning_rate": cast(rates[step - offset - sum(s <= step - offset for s in skips)]),
        }
        for step in range(every, total + 1, every)
    ]
    return {
        **(NEW_FIELDS if offset else RECENT_FIELDS),
        "log_history": rows,
        "max_steps": total,
        "global_step": total,
    }


def draw(seed):
    pick = random.Random(seed)
    peak = pick.choice([1e-5, 2e-4, 3e-3, 2.5e-5, pick.uniform(1e-5, 1e-3)])
    return (
        pick,
        peak,
        pick.randint(35, 120),
        pick.randint(400, 3000),
        pick.choice([1, 2, 5, 10]),
        pick.randint(0, 1),
    )


def rerun(recipe, total):
    name, options = recipe["lr_scheduler_type"], recipe.get("lr_scheduler_kwargs", {})
    return library_rates(
        name, recipe["learning_rate"], recipe["warmup_steps"], recipe.get("schedule_steps", total), options
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *CASES,
        ("warmup_stable_decay", {"num_decay_steps": 90, "num_stable_steps": 200, "num_cycles": 0.3}),
        ("warmup_stable_decay", {"num_decay_steps": 90, "decay_type": "linear", "num_cycles": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_formula_equals_the_library(name, options):
    ours = from_arguments(name, 3e-4, 40, 500, options).rates(np.arange(501.0))
    np.testing.assert_allclose(ours, library_rates(name, 3e-4, 40, 500, options), rtol=1e-12, atol=1e-19)


@pytest.mark.parametrize(("name", "options"), CASES)
@given(SEEDS)
def test_every_type_is_recovered(name, options, seed):
    _, peak, warmup, total, every, offset = draw(seed)
    offset |= name == "cosine_warmup_with_min_lr"
    rates = library_rates(name, peak, warmup, total, options)
    report = explain(state_of(rates, every, offset))
    recipe = values(report)
    assert recipe["lr_scheduler_type"] == name
    assert recipe["learning_rate"] == pytest.approx(peak, rel=1e-9)
    assert recipe["warmup_steps"] == (0 if name == "constant" else warmup)
    assert not report.events
    if recipe.get("schedule_steps", total) == total:
        np.testing.assert_allclose(rerun(recipe, total), rates, rtol=1e-8, atol=1e-16)
    else:
        assert recipe["schedule_steps"] == pytest.approx(warmup + (total - warmup) / 0.9)


@pytest.mark.parametrize(
    ("name", "options"), [(name, choices[0]) for name, choices in OPTIONS.items() if "constant" not in name]
)
@given(SEEDS)
def test_skipped_steps_are_counted(name, options, seed):
    pick, peak, warmup, total, every, offset = draw(seed)
    offset |= name == "cosine_warmup_with_min_lr"
    skips = [1, 2, 3, total - pick.randint(30, 60)]
    report = explain(state_of(library_rates(name, peak, warmup, total, options), every, offset, skips))
    recipe = values(report)
    assert (recipe["learning_rate"], recipe["warmup_steps"]) == (pytest.approx(peak, rel=1e-9), warmup)
    if name == "cosine_warmup_with_min_lr":
        # One more skip makes its rates those of cosine_with_min_lr.
        return
    assert recipe["lr_scheduler_type"] == name
    assert sum(event.count for event in report.events if event.kind == "skipped-step") == len(skips)
    assert recipe["fp16"] is True


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup", "cosine_with_min_lr"])
@pytest.mark.parametrize(
    "cast",
    [lambda v: float(np.float32(v)), lambda v: float(f"{v:.4g}"), lambda v: round(float(v), 8)],
    ids=["float32", "4-digit", "8-decimal"],
)
@given(SEEDS)
def test_rounded_rates_are_fitted_to_their_precision(name, cast, seed):
    _, peak, warmup, total, every, offset = draw(seed)
    report = explain(
        state_of(library_rates(name, peak, warmup, total, OPTIONS[name][0]), every, offset, cast=cast)
    )
    recipe = values(report)
    assert (recipe["lr_scheduler_type"], recipe["warmup_steps"]) == (name, warmup)
    close = 1e-6 if report.recipe["learning_rate"].certainty == "exact" else 1e-3
    assert recipe["learning_rate"] == pytest.approx(peak, rel=close)
    assert not report.events


@pytest.mark.parametrize("name", list(OPTIONS))
@given(SEEDS)
def test_what_is_called_exact_is_right_however_little_is_seen(name, seed):
    pick, peak, _, total, _, offset = draw(seed)
    offset |= name == "cosine_warmup_with_min_lr"
    warmup = (
        0
        if name == "constant"
        else pick.choice([0, 1, 2, 5, 50, 100, math.ceil(0.1 * total), pick.randint(1, 200)])
    )
    skips = [pick.randint(1, pick.choice([10, total])) for _ in range(pick.choice([0, 0, 1, 4]))]
    rates = library_rates(name, peak, warmup, total, pick.choice(OPTIONS[name]))
    state = state_of(rates, pick.choice([1, 10, 50, 100, 250]), offset, set(skips))
    state["log_history"] = state["log_history"][: pick.choice([1, 2, 3, 4, 6, 10, 30, 10_000])]
    state["global_step"] = state["log_history"][-1]["step"]
    exact = {key: s.value for key, s in explain(state).recipe.items() if s.certainty == "exact"}
    assert exact.get("learning_rate", peak) == pytest.approx(peak, rel=1e-6)
    assert exact.get("warmup_steps", warmup) == warmup
    same_values = {"constant_with_warmup": "constant", "cosine_warmup_with_min_lr": "cosine_with_min_lr"}
    assert exact.get("lr_scheduler_type", name) in (name, same_values.get(name))
