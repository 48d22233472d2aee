"""Batches, resumes, objectives, identities and dates."""

import math

import pytest

from logs import (
    NEW_FIELDS,
    OLD_FIELDS,
    after,
    closed,
    cosine,
    descent,
    dpo_state,
    explain,
    grpo_state,
    learning,
    make_state,
    noisy,
    ppo_state,
    values,
)


def epoch_driven(samples, micro, accumulation, devices, epochs):
    """As transformers 4.27 to 4.46 count."""
    batches = math.ceil(samples / (micro * devices))
    total = epochs * (batches // accumulation)
    state = make_state(total, metrics={"epoch": lambda s: s * accumulation / batches}, train_batch_size=micro)
    state |= {"num_train_epochs": epochs, "epoch": total * accumulation / batches}
    return closed(state, train_samples_per_second=round(samples * epochs / 100, 3))


@pytest.mark.parametrize(
    "setup", [(1019, 2, 8, 1, 3), (5003, 4, 4, 2, 2), (777, 8, 1, 1, 5), (9001, 3, 5, 4, 1)]
)
def test_batch_and_dataset_size(setup):
    samples, micro, accumulation, devices, epochs = setup
    recipe = values(explain(epoch_driven(*setup)))
    assert recipe["effective_batch_size"] == micro * accumulation * devices
    assert (recipe["dataset_size"], recipe["num_train_epochs"]) == (samples, epochs)


def test_accumulation_from_the_epoch_counter_alone():
    setting = explain(make_state(100, metrics={"epoch": lambda s: s * 10 / 1019})).recipe[
        "gradient_accumulation_steps"
    ]
    assert (setting.value, setting.certainty) == (10, "likely")


def test_a_stream_has_no_epochs():
    report = explain(make_state(num_train_epochs=2**63 - 1))
    assert report.progress.epochs is None
    assert not {"steps_per_epoch", "dataset_size"} & report.recipe.keys()


@pytest.mark.parametrize(
    ("state", "status"),
    [
        (make_state(), "finished"),
        (make_state(until=200), "unfinished"),
        (closed(make_state(until=200)), "stopped-early"),
        (make_state(every=7, global_step=0), "finished"),
        (make_state(max_steps=0), "unknown"),
    ],
)
def test_status(state, status):
    assert explain(state).progress.status == status


def test_true_speed_counts_only_steps_that_ran():
    progress = explain(closed(make_state(until=100), runtime=50.0, batch=8)).progress
    assert (progress.steps_per_second, progress.samples_per_second) == (2, 16)


def test_time_left_sums_the_micro_batches_of_a_step():
    state = make_state(until=100)
    state["log_history"] = sorted(
        state["log_history"] + [{"step": step, "training_step_time": 1.5} for step in range(100)] * 2,
        key=lambda row: row["step"],
    )
    assert explain(state).progress.seconds_left == pytest.approx(900)


def summary_after_resume():
    state = make_state()
    later = [row["loss"] for row in state["log_history"] if row["step"] > 200]
    return closed(state, train_loss=2 * sum(later) / 400)


@pytest.mark.parametrize(
    "state",
    [
        make_state(metrics={"epoch": after(201, lambda s: (s - 200) / 400, lambda s: s / 400)}),
        make_state(metrics={"num_tokens": after(201, lambda s: 99 * (s - 200), lambda s: 99 * s)}),
        summary_after_resume(),
        make_state()
        | {"log_history": make_state(until=230)["log_history"] + make_state()["log_history"][100:]},
    ],
    ids=["epoch", "tokens", "train_loss", "repeated steps"],
)
def test_each_clue_to_a_resume(state):
    assert [(event.kind, event.step) for event in explain(state).events] == [("resume", 200)]


def reference_free(extra):
    logps = noisy(lambda _: -1.5, 0.2)
    return dpo_state(lambda s: 0.2 * logps(s), metrics={"logps/chosen": logps, **extra})


def rloo_state():
    state = grpo_state()
    for row in state["log_history"]:
        row["reward"] -= 0.05 * row["kl"] * row["completions/mean_length"]
    return state


@pytest.mark.parametrize(
    ("state", "objective", "settings"),
    [
        (make_state(), "supervised", {}),
        (
            dpo_state(
                evaluations={
                    "eval_rewards/chosen": lambda s: -s / 400,
                    "eval_logps/chosen": lambda s: -90 - s / 120,
                }
            ),
            "dpo",
            {"beta": 0.3},
        ),
        (dpo_state(metrics={"kl": 0.1, "rewards/accuracies": None}), "kto", {}),
        (reference_free({"log_odds_ratio": -0.6}), "orpo", {"beta": 0.2}),
        (reference_free({}), "cpo", {"beta": 0.2}),
        (make_state(metrics={"mean_reward": 0.1, "margin": 1.0, "accuracy": 0.7}), "reward", {}),
        (ppo_state(), "ppo", {"kl_coef": 0.05, "effective_batch_size": 16}),
        (rloo_state(), "rloo", {}),
        (grpo_state(), "grpo", {"beta": 0.04, "reward_weights": {"accuracy": 1, "format": 1}}),
        (
            grpo_state(
                learning, metrics={"reward": lambda s: 2 * learning(s) + 0.25 * min(1.0, 0.5 + s / 60)}
            ),
            "grpo",
            {"reward_weights": {"accuracy": 2, "format": 0.25}},
        ),
    ],
)
def test_objective_and_identities(state, objective, settings):
    report = explain(state)
    assert report.objective == objective
    assert {name: values(report).get(name) for name in settings} == settings


def test_no_beta_is_claimed_from_an_unrelated_loss():
    assert "beta" not in explain(grpo_state(metrics={"loss": lambda s: math.sin(s) / 10})).recipe
    assert "beta" not in explain(dpo_state()).recipe


def test_the_metric_that_chose_the_best_checkpoint():
    scores = {"eval_loss": descent, "eval_f1": lambda s: 0.9 - abs(s - 240) / 1000}
    recipe = values(explain(make_state(evaluations=scores, best_metric=0.9)))
    assert (recipe["metric_for_best_model"], recipe["greater_is_better"]) == ("eval_f1", True)


def dated(fields, loss, offset):
    rows = [
        {"step": s, "loss": loss(descent(s)), "learning_rate": cosine(s - offset, 400)} for s in range(1, 401)
    ]
    return {**fields, "log_history": rows, "max_steps": 400, "global_step": 400}


@pytest.mark.parametrize(
    ("state", "oldest", "newest"),
    [
        (dated(OLD_FIELDS, lambda v: round(v, 4), 0), "4.2", "4.31"),
        (dated(NEW_FIELDS, lambda v: round(v, 4), 1), "4.51", "4.57"),
        (dated(NEW_FIELDS, float, 1), "5.0", None),
        (dated({}, float, 1), None, None),
    ],
)
def test_release_range(state, oldest, newest):
    assert explain(state).release.to_dict() == {"oldest": oldest, "newest": newest}


@pytest.mark.parametrize(("batches", "accumulation", "every"), [(25, 4, 10), (63, 8, 20), (25, 4, 2)])
def test_epochs_that_each_start_afresh(batches, accumulation, every):
    whole = math.ceil(batches / accumulation)
    state = make_state(
        60, every=every, metrics={"epoch": lambda s: s // whole + s % whole * accumulation / batches}
    )
    recipe = values(explain(state | {"epoch": state["log_history"][-1]["epoch"]}))
    assert (recipe["steps_per_epoch"], recipe["gradient_accumulation_steps"]) == (
        batches / accumulation,
        accumulation,
    )


def test_a_summary_that_counts_only_the_last_launch():
    report = explain(closed(make_state(best_global_step=None), train_steps_per_second=1.0, train_loss=0.9))
    assert [(event.kind, event.step) for event in report.events] == [("resume", 300)]
    assert (report.progress.steps_per_second, report.findings) == (1, ())


def test_a_resume_under_the_default_intervals():
    state = make_state(3000, every=500, save_steps=500)
    report = explain(closed(state, train_loss=state["log_history"][-1]["loss"] / 6))
    assert [(event.kind, event.step) for event in report.events] == [("resume", 2500)]
