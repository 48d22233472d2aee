"""Rounding a log's rates may hide what happened, but never adds to it."""

import math
import random

import numpy as np
import pytest

from runlore.schedules import from_arguments

from logs import alarms, cosine, descent, explain, make_state, noisy, values

SCHEDULES = [
    ("linear", {}),
    ("cosine", {}),
    ("constant_with_warmup", {}),
    ("cosine_with_restarts", {"num_cycles": 2}),
    ("polynomial", {}),
    ("inverse_sqrt", {}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 100}),
]


def printed(name, peak, warmup, total, spec, options=None, skips=()):
    """The rate at each step, as it reads in this format."""
    updates = np.arange(total + 1.0) - np.searchsorted(skips, np.arange(total + 1), side="right")
    rates = from_arguments(name, peak, warmup, total, options or {}).rates(updates)
    return lambda step: float(format(rates[step], spec))


def as_csv(state):
    rows = (f"{row['step']},{row['loss']},{row['learning_rate']}\n" for row in state["log_history"])
    return "step,loss,learning_rate\n" + "".join(rows)


def called(report, certainty):
    return {name: setting.value for name, setting in report.recipe.items() if setting.certainty == certainty}


def test_a_cosine_saved_by_a_spreadsheet():
    rate = printed("cosine", 5e-5, 853, 4264, ".2e")
    report = explain(as_csv(make_state(4264, every=10, metrics={"learning_rate": rate})))
    expected = {
        "lr_scheduler_type": "cosine",
        "learning_rate": 5e-5,
        "warmup_steps": 853,
        "schedule_steps": 4264,
    }
    assert called(report, "likely").items() >= expected.items()


@pytest.mark.parametrize("spec", [".1e", ".2e", ".3e", ".4f", ".5f", ".6f"])
@pytest.mark.parametrize("seed", range(len(SCHEDULES)))
def test_rounding_invents_nothing(spec, seed):
    pick, (name, options) = random.Random(f"{seed}{spec}"), SCHEDULES[seed]
    peak, total = pick.choice([2e-4, 3e-4, 1e-3, 1.41e-4]), pick.randint(500, 3000)
    warmup = pick.choice([50, math.ceil(0.1 * total), pick.randint(30, 100)])
    metrics = {
        "learning_rate": printed(name, peak, warmup, total, spec, options),
        "loss": noisy(lambda step: descent(step * 400 / total)),
    }
    state = make_state(total, every=pick.choice([5, 10]), until=pick.choice([total, 400]), metrics=metrics)
    truth = {"lr_scheduler_type": name, "learning_rate": peak, "warmup_steps": warmup}
    stated = explain(state, {"args.json": truth | {"lr_scheduler_kwargs": options}})
    assert called(stated, "given").items() >= truth.items() and not stated.disagreements
    for report in (stated, explain(state), explain(as_csv(state))):
        assert (report.events, alarms(report), "fp16" in report.recipe) == ((), set(), False)
        exact = called(report, "exact")
        assert not exact.keys() & {"lr_scheduler_type", "learning_rate", "schedule_steps"}
        assert exact.get("warmup_steps", warmup) == warmup


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_rate_that_reads_zero_early_is_no_short_schedule(name):
    report = explain(make_state(metrics={"learning_rate": printed(name, 6e-5, 10, 400, ".4f")}))
    assert (values(report)["schedule_steps"], alarms(report)) == (400, set())


def test_four_digits_still_show_skips_and_a_short_warmup():
    rate = printed("linear", 2e-4, 30, 400, ".3e", skips=[5, 301])
    report = explain(make_state(metrics={"learning_rate": rate}))
    assert [(event.kind, event.step) for event in report.events] == [
        ("skipped-step", 6),
        ("skipped-step", 302),
    ]
    report = explain(make_state(metrics={"learning_rate": printed("cosine", 2e-4, 30, 400, ".3e")}))
    assert called(report, "exact")["warmup_steps"] == 30


def test_six_decimals_still_show_a_stall():
    rate = printed("linear", 2e-4, 30, 400, ".6f", skips=range(201, 301))
    report = explain(make_state(every=10, metrics={"learning_rate": rate}))
    assert [(event.kind, event.step) for event in report.events] == [("skipped-step", 210)]
    assert report.events[0].count == pytest.approx(100, abs=2)


def test_six_decimals_still_show_a_short_schedule_and_a_fresh_start():
    short = make_state(metrics={"learning_rate": lambda s: round(cosine(s, 200), 6)})
    assert alarms(explain(short)) == {"schedule-length-mismatch"}
    afresh = make_state(metrics={"learning_rate": lambda s: round(cosine(s - 200 * (s > 200), 400), 6)})
    assert [(event.kind, event.step) for event in explain(afresh).events] == [
        ("resume", 200),
        ("schedule-change", 200),
    ]


def test_one_rate_makes_no_type_likely():
    report = explain(make_state(every=100, until=100))
    assert {report.recipe[name].certainty for name in ("lr_scheduler_type", "learning_rate")} == {"estimate"}
