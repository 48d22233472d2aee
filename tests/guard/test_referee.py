"""The live rules, on logs that are replayed."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from runlore.live.history import History
from runlore.readers.guard_record import as_line
from runlore.run import Intervention

from logs import after, descent, explain, grpo_state, load, make_state, noisy
from replay import replay

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"


def done(state, mode):
    return [(item.action, item.step, item.rule) for item in replay(state, mode)]


@pytest.mark.parametrize("state", [make_state(1500, every=1), grpo_state(every=1)])
def test_a_healthy_run_gets_no_word(state):
    assert not done(state, "recover")


@pytest.mark.parametrize("onset", [50, 700, 3001])
def test_a_blow_up_is_caught_as_soon_at_any_step(onset):
    state = make_state(5000, every=1, until=onset + 3, metrics={"loss": noisy(after(onset, 9.0, descent))})
    assert ("rollback", onset + 1, "divergence") in done(state, "recover")


@pytest.mark.parametrize(("last", "is_fault"), [(7.23, False), (1000, True)])
def test_the_first_steps_of_small_batches_may_scatter(last, is_fault):
    losses = [8.26, 1.11, 1.8, 2.54, 5.15, 4.68, 1.1 * last, last]
    state = make_state(1000, every=1, until=8, metrics={"loss": lambda step: losses[int(step) - 1]})
    assert bool(done(state, "recover")) == is_fault


@pytest.mark.parametrize("seed", range(3))
def test_batches_of_one_are_no_fault_and_hide_none(seed):
    losses = np.random.default_rng(seed).exponential(size=301)

    def state(factor):
        return make_state(
            every=1, until=220, metrics={"loss": lambda s: losses[s] * (factor if s > 200 else 1)}
        )

    assert not done(state(1), "recover")
    assert "rollback" in [action for action, *_ in done(state(300), "recover")]


def test_a_jump_of_the_rate_is_no_warmup_and_its_blow_up_is_dated_rightly():
    metrics = {
        "loss": noisy(after(302, 4000, descent), 0.3),
        "learning_rate": after(304, 3e-3, after(301, 5, 3e-3)),
    }
    report = explain(make_state(600, every=1, until=323, metrics=metrics))
    assert "warmup_steps" not in report.recipe and report.recipe["learning_rate"].value == 3e-3
    assert [f.spans[0][0] for f in report.findings if f.rule == "divergence"] == [302]


def test_a_spike_that_heals_does_not_stop_a_run():
    state = make_state(every=1, metrics={"loss": noisy(after(100, after(110, descent, 9.0), descent))})
    assert {action for action, *_ in done(state, "stop")} == {"warning"}


def test_history_is_bounded_and_its_means_are_true():
    history = History()
    for step in range(1, 20_001):
        history.add({"step": step, "loss": math.nan if step == 3 else float(step), "learning_rate": 1 / step})
        if step % 10 == 0:
            history.add_evaluation({"step": step, "eval_loss": 1.0})
    assert sum(len(rows) for rows in asdict(history).values() if isinstance(rows, list)) < 650
    assert history.averaged[5] == {"step": 768, "loss": 704.5, "learning_rate": 1 / 768}
    assert math.isfinite(history.averaged[0]["loss"])
    assert [row["step"] for row in history.recent[15:17]] == [16, 19_761]


def test_the_guards_lines_in_a_console_log_are_events():
    item = Intervention("lower-rate", 12, 9, "It recurred.", "divergence", 0.5)
    assert load(f"{{'loss': 1.0, 'step': 10}}\n{as_line(item)}\n").interventions == (item,)


def test_a_record_that_is_damaged_is_passed_over():
    actions = [7, {"action": "stop", "step": "x"}, {"action": "skip", "step": 5, "first_step": 9}]
    state = make_state(stateful_callbacks={"runlore.Guard": {"version": 1, "actions": actions}})
    assert not explain(state).events


@pytest.mark.skipif(not CORPUS.exists(), reason="the corpus of real logs is not beside the checkout")
def test_real_healthy_runs_are_never_acted_on():
    labels = map(json.loads, (CORPUS / "labels.jsonl").read_text().splitlines())
    paths = [CORPUS / "runs" / label["id"] / "trainer_state.json" for label in labels if label.get("healthy")]
    # The long ones are left to benchmarks/replay.py.
    states = [json.loads(path.read_bytes()) for path in paths if path.stat().st_size < 40_000]
    assert states and not [state for state in states if done(state, "recover")]
