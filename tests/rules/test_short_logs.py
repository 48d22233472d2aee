"""A notebook's table has a few rows and few columns, and is judged and told by what those show."""

import math

import pytest

from logs import alarms, dpo_state, explain, grpo_state, make_state, noisy, table


def losses(values, every=1, bar=""):
    cells = "".join(f"{every * row}\t{value:.6f}\n" for row, value in enumerate(values, 1))
    return f"{bar}\nStep\tTraining Loss\n{cells}"


def with_f1(*columns):
    return table(*columns).replace("Accuracy", "F1")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (with_f1((1.5, 1.2, 0.9), (1.4, 1.1, 0.8), [0.1842] * 3), "constant-prediction"),
        (with_f1((1.5, 1.2, 0.9), (1.4, 1.1, 0.8), [0.8842] * 3), "healthy"),
        (table((0.3, 0.2, 0.1), (0.5, 0.54, 0.585), (0.71, 0.712, 0.711)), "overfitting"),
        (with_f1(("No log", "No log", 0.2), (0.4, 0.41, 0.47), (0.8, 0.79, 0.785)), "overfitting"),
        (table((0.21, 0.206, 0.202, 0.199), (0.2401, 0.24, 0.2401, 0.24012)), "not-learning"),
        (table((0.3, 0, 0, 0, 0), (0.012, 0.004, 0.002, 0.0021, 0.0022)), "healthy"),
        (table((0.7, 0.4, 0.42, 0.3), (0.7, 0.41, 0.48, 0.37)), "healthy"),
        (losses((0.9, 0.84, 0.79, 0.77), every=50), "healthy"),
        (losses((0.9, 0.84, 0.79, 0.77)), "unclear"),
        (losses([2.6, 2.5, 2.45, *[1.9, 1.2] * 30], every=25), "healthy"),
    ],
)
def test_few_rows_are_judged_by_their_order(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}


def test_an_untrained_models_lucky_score_is_no_checkpoint_to_go_back_to():
    log = table((7, 4, 2.5, 2, 1.7), (6, 3, 2.2, 1.8, 1.6), (0.3, 0.04, 0.05, 0.06, 0.07))
    report = explain(log.replace("Accuracy", "Rouge1"))
    assert (report.outcome, report.salvage) == ("unclear", None)


def test_an_epoch_numbered_zero_has_been_trained():
    log = table((0.6, 0.45, 0.3, 0.2), (0.6, 0.7, 0.8, 0.95))
    for epoch in range(1, 5):
        log = log.replace(f"\n{epoch}\t", f"\n{epoch - 1}\t")
    report = explain(log.replace("Epoch 4/4", "Epoch 3/4"))
    assert report.salvage.wasted_share == 0.75
    assert "num_train_epochs=1" in report.faults[0].advice


@pytest.mark.parametrize(
    ("values", "objective"),
    [
        ([0.3 * math.sin(2.2 * step) for step in range(1, 31)], "rl"),
        ([0.6931, 0.6931, 0.66, 0.5, 0.4, 0.3], "dpo"),
        ([0.6931, 0.7012, 0.66, 0.5, 0.4, 0.3], "supervised"),
        ([4 - step / 5 + 0.4 * (-1) ** step for step in range(20)] + [0.2, -0.2] * 10, "supervised"),
    ],
)
def test_a_loss_alone_can_hint_at_the_objective(values, objective):
    report = explain(losses(values))
    assert report.objective == objective
    assert report.story[0].startswith("Probably") == (objective != "supervised")


def test_a_live_bar_at_epoch_zero_is_no_early_stop():
    report = explain(losses((2.5, 2.1, 1.8, 1.5), 5, "[ 22/100 02:00 < 07:00, 0.2 it/s, Epoch 0.00/1]"))
    assert (report.progress.status, report.progress.epochs) == ("unfinished", None)


def test_a_repeated_loss_beside_scores_alone_is_one_measurement():
    log = table(["No log"] * 3 + [0.3142] * 3, ["No log"] * 6, (0.8, 0.85, 0.87, 0.88, 0.89, 0.9))
    assert "The loss is 0.314 at epoch 4." in explain(log).story


def test_an_excerpt_says_where_it_begins():
    cells = "".join(f"{9000 + 100 * row}\t{1 - row / 100}\n" for row in range(9))
    assert "The log begins at step 9,000." in explain(f"Step\tTraining Loss\n{cells}").story


def test_noise_without_a_trend_is_told_by_thirds():
    report = explain(make_state(metrics={"loss": noisy(lambda _: 2.0, 0.2)}))
    assert "The loss averages" in " ".join(report.story)


def test_a_loss_that_repeats_brought_near_zero_may_be_rote():
    metrics = {"loss": noisy(lambda step: 3 * 0.99**step)}
    assert "rote learning" in explain(make_state(epochs=4, metrics=metrics)).verdict
    assert "rote learning" not in explain(make_state(epochs=1, metrics=metrics)).verdict


def test_memorising_beside_a_score_that_never_gains_earns_no_health():
    evaluations = {"eval_rouge1": noisy(lambda _: 0.2)}
    metrics = {"loss": noisy(lambda step: 2 * 0.98**step)}
    assert explain(make_state(epochs=20, metrics=metrics, evaluations=evaluations)).outcome == "unclear"


def test_pairs_that_tie_for_good_are_counted():
    def tied(step):
        return (0.25, 0.5)[step // 2 % 2]

    metrics = {
        "loss": lambda s: math.log(2) * tied(s) + 0.3 / s**2,
        "rewards/accuracies": lambda s: 1 - tied(s),
    }
    (fault,) = explain(dpo_state(metrics=metrics)).faults
    assert fault.rule == "dpo-stuck-at-ln2" and "about 38% of the pairs" in fault.message


def test_dpo_that_stays_worse_than_a_tie_is_not_learning():
    def loss(step):
        return math.log(2) if step == 2 else (0.01, 0.3, 4.0, 1e-4, 2.5)[step // 2 % 5]

    assert "not-learning" in alarms(explain(dpo_state(total=60, metrics={"loss": loss})))


def test_a_wrongly_ranked_pair_is_no_spike():
    metrics = {"loss": lambda s: 3.0 if s % 100 == 0 and s < 400 else 0.69 * 0.9**s + 1e-4}
    assert "loss-spike" not in alarms(explain(dpo_state(metrics=metrics)))


def test_a_length_that_many_rows_reach_and_none_passes_is_a_cap():
    metrics = {
        "completions/clipped_ratio": None,
        "completions/mean_length": lambda s: 913 if s % 6 else 700,
    }
    assert "completions-hit-cap" in alarms(explain(grpo_state(metrics=metrics)))


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (table(["No log"] * 5, (0.2401, 0.24, 0.2401, 0.2402, 0.2401)), "not-learning"),
        (table(["No log"] * 4 + [0.01], (0.2401, 0.24, 0.2401, 0.2402, 0.2401)), "unclear"),
        (table((3.9, 3.87, 3.84, 3.8), (3.88, 3.85, 3.82, 3.8), (0.02, 0.04, 0.06, 0.07)), "not-learning"),
        (with_f1((0.3, 0.2, 0.15), (0.3, 0.25, 0.24), (0, 0, 0.01)), "constant-prediction"),
        (
            losses(
                (6.9, 6.5, 6.3, 6.26, 6.25, 6.243, 6.241, 6.24, 6.239, 6.239, 6.238),
                bar="[11/11 01:00, Epoch 1/1]",
            ),
            "not-learning",
        ),
        (table((0.02, 1.1, 0.2, 0.01, 0.9), (0.4, 0.36, 0.35, 0.34, 0.335)), "healthy"),
    ],
)
def test_evaluations_speak_where_the_training_loss_cannot(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}


def test_a_row_that_lacks_a_classs_scores_keeps_the_others():
    log = (
        "Epoch\tTraining Loss\tValidation Loss\tF1\tDate f1\tPlace f1\n"
        "1\t0.5\t0.4\t0.7\t0.11\n2\t0.3\t0.3\t0.8\t0.22\n3\t0.2\t0.25\t0.85\t0.5\t0.33\n"
    )
    run = explain(log).run
    assert run["eval_f1"].values.tolist() == [0.7, 0.8, 0.85]
    assert run["eval_date_f1"].values.tolist() == [0.5]


def test_a_loops_own_training_loss_is_read_beside_evaluations_in_dicts():
    log = "".join(
        f"Epoch: {n}\nTrain loss: {3 / n}\nEval Metrics: {{'loss': {3.3 / n}}}\n" for n in (1, 2, 3)
    )
    assert len(explain(log).run.signal("loss")) == 3


def test_a_live_bar_is_a_step_ahead_of_its_epoch():
    report = explain(losses((3, 2.5, 2.2), 8, "[ 26/44 01:00 < 00:43, 0.4 it/s, Epoch 2.27/4]"))
    assert report.recipe["steps_per_epoch"].value == 11


def test_an_unfinished_table_is_shortened_to_its_best_epoch():
    log = table((0.6, 0.45, 0.3, 0.2), (0.62, 0.6, 0.8, 0.95))
    report = explain(log.replace("900/900 05:00, Epoch 4/4", "880/900 05:00 < 00:07, 3 it/s, Epoch 4.88/5"))
    assert "num_train_epochs=2" in report.faults[0].advice


def test_beta_is_read_from_the_rows_whose_rewards_tie():
    def is_tied(step):
        return step % 6 == 0

    metrics = {
        "kl": lambda s: 0.05 + s / 4000,
        "reward_std": lambda s: 0.0 if is_tied(s) else 0.3,
        "loss": lambda s: 0.04 * (0.05 + s / 4000) + (0 if is_tied(s) else 0.03 + 0.01 * math.sin(s)),
    }
    assert explain(grpo_state(metrics=metrics)).recipe["beta"].value == 0.04


def scored(name, *columns):
    return table(*columns).replace("Accuracy", name)


FITTING = (1.4, 0.9, 0.6, 0.4, 0.3, 0.2)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            scored("R2", (1.7, 1.3, 1.3, 1.3), (1.32, 1.3, 1.3, 1.3), (-0.02, -0.01, -0.004, 0)),
            "constant-prediction",
        ),
        (scored("R2", (3, 2.5, 2.2, 2), (2.8, 2.4, 2.2, 2.1), (0.01, 0.02, 0.03, 0.04)), "unclear"),
        (
            scored("Bleu", FITTING, (2.2, 1.9, 1.8, 1.87, 1.95, 2.02), (12, 17, 19, 18.5, 18, 17.4)),
            "overfitting",
        ),
        (
            table((1.3, 1.2, 1.15, 1.1, 1.05), (1.25, 1.2, 1.15, 1.11, 1.08), (0.44, 0.47, 0.5, 0.52, 0.53)),
            "healthy",
        ),
        (table((2.1, 1.8, 0, 0, 0), (2, 1.8, 1.79, 1.7951, 1.7952)), "nan-shown-as-zero-loss"),
        (table((1, 0.9, 9, 25, 60), (1, 0.9, 0.8999, 0.8998, 0.8997)), "divergence"),
        (table((0.0002, 0.0003, 0.0009), (0.031, 0.0309, 0.032)), "unclear"),
        (table(["No log"] * 4, (0.152, 0.149, 0.15, 0.151), (0.952, 0.955, 0.956, 0.957)), "unclear"),
    ],
)
def test_a_score_and_the_size_of_a_loss_tell_a_fault_from_its_look_alike(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}


def test_numbers_below_a_table_are_not_its_rows():
    header = "Epoch\tTraining Loss\tValidation Loss\tMacro F1\tMacro Recall\tMacro Precision\n"
    cells = "".join(f"{n}\t{1 / n}\t{1.1 / n}\t0.8\t0.8\t0.8\n" for n in (1, 2, 3))
    run = explain(f"{header}{cells}\nConfusion matrix\n40 0 0 1\n0 38 0 2\n1 0 44 0\n0 0 3 29\n").run
    assert run["loss"].steps.tolist() == [1, 2, 3]


def test_held_out_rewards_alone_show_the_chosen_answers_sinking():
    header = "Step\tTraining Loss\tValidation Loss\tRewards/chosen\tRewards/rejected\n"
    cells = "".join(
        f"{100 * n}\t{0.7 - n / 30}\t{0.68 - n / 40}\t{-0.9 * n}\t{-1.2 * n}\n" for n in range(1, 7)
    )
    assert alarms(explain(header + cells)) == {"dpo-chosen-falling"}


def test_the_example_scripts_closing_evaluation_is_read():
    printed = "".join(
        f"{{'loss': {2 / n}, 'learning_rate': {4 - n}e-05, 'epoch': {n}.0}}\n" for n in (1, 2, 3)
    )
    closing = "{'train_runtime': 60.0, 'train_steps_per_second': 5.0, 'train_loss': 1.2, 'epoch': 3.0}\n"
    results = "***** eval metrics *****\n  epoch = 3.0\n  eval_accuracy = 0.8125\n  eval_loss = 0.71\n"
    run = explain(printed + closing + results).run
    assert (run["eval_loss"].values.tolist(), run["eval_accuracy"].values.tolist()) == ([0.71], [0.8125])


def test_a_checkpoint_is_not_called_waste_beside_a_better_held_out_loss():
    report = explain(table((0.2, 0.9, 1.6, 1.7, 1.7), (0.3, 0.25, 1.5, 1.7, 1.7)))
    assert "By eval_loss alone, epoch 2 is better." in report.salvage.advice


def test_a_loss_that_was_lower_early_on_is_told_to_lower_its_rate():
    metrics = {"loss": noisy(lambda s: 0.9 if 20 < s < 50 else 1.09, 0.003), "learning_rate": None}
    (fault,) = explain(make_state(total=4000, metrics=metrics)).faults
    assert fault.rule == "not-learning" and "lower" in fault.advice


def test_a_few_printed_rows_show_a_warmup_that_never_ends():
    printed = "".join(
        f"{{'loss': {1.2 - n / 50}, 'learning_rate': {n}e-06, 'epoch': {round(n * 0.42, 2)}}}\n"
        for n in range(1, 8)
    )
    assert "warmup-too-long" in alarms(explain(printed + "{'train_runtime': 60.0, 'epoch': 3.0}\n"))


def test_a_best_value_that_only_prints_like_the_last_is_not_the_last():
    report = explain(table((3, 2, 1.5, 1.2), (2.5, 2.000011, 2.000052, 2.000034)))
    assert "is best at epoch 2" in " ".join(report.story)


def test_a_fall_within_the_first_pass_is_not_called_rote():
    metrics = {"loss": noisy(lambda step: 0.2 + 3 * 0.9**step)}
    assert "rote" not in explain(make_state(epochs=4, metrics=metrics)).verdict


def test_a_score_just_short_of_perfect_is_not_rounded_to_it():
    assert "to 0.9996," in explain(with_f1((1, 0.5, 0.2), (1, 0.5, 0.2), (0.8, 0.95, 0.9996))).verdict


def test_a_score_that_is_next_to_nothing_does_not_soften_overfitting():
    log = scored("Rouge1", FITTING[:5], (2.3, 2.25, 2.31, 2.38, 2.45), (0.013, 0.01, 0.006, 0.013, 0.017))
    assert alarms(explain(log)) == {"overfitting"}


def test_a_loss_that_is_gone_by_its_second_row_is_asked_about():
    log = losses([1.8, 0.0004, *[0.0001] * 38], 100, "[4000/4000 50:00, Epoch 0/1]")
    assert alarms(explain(log)) == {"label-leakage"}


def test_evaluations_alone_take_their_steps_from_the_bar():
    lines = (
        f"{20 * n}%|##  | {30 * n}/150 [00:{10 * n}<00:09, 3.00it/s]"
        f"{{'eval_loss': {3 - n / 5}, 'eval_runtime': 0.4, 'epoch': {n}.0}}\n"
        for n in range(1, 6)
    )
    assert explain("".join(lines)).run["eval_loss"].steps.tolist() == [30, 60, 90, 120, 150]
