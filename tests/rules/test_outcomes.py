"""A bad run is never called healthy, whatever its cause; and health has to be earned."""

import math
from math import nan

import numpy as np
import pytest

import runlore

from logs import (
    after,
    alarms,
    closed,
    cosine,
    descent,
    dpo_state,
    explain,
    grpo_state,
    make_state,
    noisy,
    table,
)
from rule_cases import EARLY_STOPPING, LOSS, evaluated, supervised, u_shape


def rows(*losses, every=10):
    return [{"step": every * place, "loss": loss} for place, loss in enumerate(losses, 1)]


def flat(level, spread=0.005):
    return noisy(lambda _: level, spread)


FAULTY = {
    "held-out loss explodes beside a flat loss": (
        evaluated({"loss": flat(0.6)}, eval_loss=lambda s: 0.6 * 30 ** (s / 400)),
        "eval-regression",
    ),
    "accuracy collapses": (evaluated(eval_accuracy=lambda s: 0.9 if s < 200 else 0.12), "eval-regression"),
    "only the last evaluation collapses": (evaluated(eval_f1=after(400, 0.1, 0.9)), "eval-regression"),
    "a collapse that early stopping ended": (
        closed(
            evaluated(
                eval_f1=after(200, 0.01, 0.8), until=280, best_metric=0.8, stateful_callbacks=EARLY_STOPPING
            )
        ),
        "eval-regression",
    ),
    "NaN in every second row": (
        supervised(loss=lambda s: nan if s % 4 == 2 else LOSS(s)),
        "non-finite-values",
    ),
    "NaN in every second row and the last": (
        supervised(loss=lambda s: LOSS(s) if s % 4 else nan),
        "non-finite-values",
    ),
    "a reward that is NaN throughout": (grpo_state(metrics={"reward": nan}), "non-finite-values"),
    "a classifier at chance": (
        evaluated({"loss": flat(1.386)}, eval_loss=flat(1.388, 0.002), eval_accuracy=flat(0.25, 0.04)),
        "constant-prediction",
    ),
    "a classifier at chance, with no training loss": (
        evaluated({"loss": None}, eval_loss=flat(0.693, 0.002), eval_accuracy=flat(0.5, 0.02)),
        "constant-prediction",
    ),
    "one answer on unbalanced classes": (
        evaluated({"loss": flat(0.37)}, eval_accuracy=0.88, eval_f1=0.88 / 1.88),
        "constant-prediction",
    ),
    "a loss near zero within a few steps": (
        supervised(loss=noisy(lambda s: 0.001 + 2.5 * math.exp(-s))),
        "label-leakage",
    ),
    "five rows that climb": (rows(2.1, 1.8, 3.5, 7.9, 11.2), "divergence"),
    "five rows that dip and climb": (rows(2, 1.2, 3, 7, 9), "divergence"),
    "five rows that jump": (rows(1.5, 1.2, 1.0, 6.2, 5.9), "divergence"),
    "five rows that only rise": (rows(1.0, 1.4, 2.0, 2.9, 4.1), "divergence"),
    "huge spikes that recur": (
        supervised(loss=lambda s: 24_900 if s % 40 == 0 else flat(0.008, 0.3)(s)),
        "loss-spike",
    ),
    "huge spikes in every third row": (supervised(loss=lambda s: 0.008 if s % 6 else 24_900), "loss-spike"),
    "labels shifted twice": (
        supervised(
            loss=noisy(lambda s: 4 + 5.5 / (1 + s / 30)), mean_token_accuracy=lambda s: 0.08 + s / 2000
        ),
        "initial-loss-too-high",
    ),
    "a noisy loss that rises fifteenfold": (
        supervised(loss=noisy(lambda s: 0.5 * 15 ** (s / 400), 0.3)),
        "divergence",
    ),
    "labels shifted twice, in rows of many steps": (
        make_state(
            10_000, every=500, metrics={"loss": lambda s: 6.8 + 1350 / s, "mean_token_accuracy": flat(0.08)}
        ),
        "initial-loss-too-high",
    ),
    "accuracy at chance while the loss falls": (evaluated(eval_accuracy=flat(0.1, 0.03)), "train-eval-gap"),
    "an error rate at chance": (evaluated(eval_error_rate=flat(0.9, 0.003)), "train-eval-gap"),
    "one of two held-out sets explodes": (
        evaluated(eval_wiki_loss=descent, eval_code_loss=lambda s: 1 + s / 50),
        "overfitting",
    ),
    "a held-out loss that leaps": (evaluated(eval_loss=after(400, 18, descent)), "eval-regression"),
    "the only score is NaN": (evaluated(eval_accuracy=nan), "non-finite-values"),
    "a gradient norm that grows without end": (
        supervised(grad_norm=lambda s: 10 ** max(0, s / 70 - 2)),
        "grad-norm-spike",
    ),
    "a KL that grows without end": (
        grpo_state(metrics={"kl": lambda s: 10 ** max(-2, s / 50 - 6)}, every=1),
        "kl-explosion",
    ),
    "a language model that learns only word frequencies": (
        supervised(loss=noisy(lambda s: 7.2 + 5 * math.exp(-s / 10), 0.002)),
        "not-learning",
    ),
    "a low accuracy that never changes while held-out loss drifts down": (
        evaluated({"loss": None}, eval_loss=lambda s: 0.8 - s / 4000, eval_accuracy=0.45),
        "constant-prediction",
    ),
    "short spikes that recur and grow": (
        supervised(loss=lambda s: {100: 1.5, 240: 5}.get(s) or flat(0.5, 0.02)(s) + 0.2 * math.exp(-s / 50)),
        "loss-spike",
    ),
    "thousands of flat steps, early in a long plan": (
        make_state(100_000, until=8000, every=100, metrics={"loss": flat(1.0986)}),
        "not-learning",
    ),
    "a classifier that falls only as far as chance": (
        evaluated(
            {"loss": noisy(lambda s: 0.688 + 0.15 * math.exp(-s / 30), 0.003)}, eval_accuracy=flat(0.61)
        ),
        "not-learning",
    ),
    "a language model that is still poor after many epochs": (
        make_state(
            epochs=10,
            metrics={
                "loss": noisy(lambda s: 7.4 + 5 * math.exp(-s / 150)),
                "mean_token_accuracy": lambda s: s / 5000,
            },
        ),
        "initial-loss-too-high",
    ),
    "a language model that stays near a blind guess": (
        supervised(loss=lambda s: 10.37 - s / 420),
        "not-learning",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_bad_run_is_named(name):
    log, rule = FAULTY[name]
    report = runlore.explain(log)
    assert rule in alarms(report)
    assert (report.outcome, report.next) == ("faulty", "fix")


@pytest.mark.parametrize("every", [1, 20, 21, 100])
@pytest.mark.parametrize("level", [0.02, 2.303, 300])
def test_a_flat_loss_is_the_same_warning_at_any_interval_and_size(every, level):
    report = runlore.explain(make_state(1000, every=every, metrics={"loss": flat(level)}))
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("not-learning", "warning")]


def test_a_loss_that_rose_is_never_given_a_higher_learning_rate():
    report = runlore.explain(FAULTY["a noisy loss that rises fifteenfold"][0])
    assert "not-learning" not in alarms(report)
    assert report.findings[0].changes["learning_rate"] < 1e-4


def test_a_high_accuracy_that_repeats_is_no_constant_prediction():
    loss = noisy(lambda s: 0.36 + math.exp(-s / 15), 0.01)
    assert explain(evaluated({"loss": loss}, eval_accuracy=0.88)).outcome == "healthy"


def test_a_long_warmup_is_only_a_note_where_the_run_learned_well():
    rate = {"learning_rate": lambda s: cosine(s, 400, warmup=300)}
    assert explain(supervised(**rate)).outcome == "healthy"
    assert alarms(explain(supervised(loss=noisy(lambda s: 2 - s / 2000), **rate))) == {"warmup-too-long"}


def test_five_rows_that_each_fall_show_learning():
    assert runlore.explain(rows(2.1, 1.7, 1.5, 1.45, 1.38)).outcome == "healthy"


def test_a_quick_small_gain_is_not_called_no_gain():
    loss = noisy(lambda s: 1.2 + 0.25 * math.exp(-s / 25), 0.1)
    assert not alarms(explain(make_state(every=1, metrics={"loss": loss})))


def test_a_run_that_never_fitted_does_not_overfit():
    state = evaluated({"loss": flat(1.0, 0.03)}, eval_loss=u_shape)
    assert "eval-regression" in alarms(report := explain(state)) and "overfitting" not in alarms(report)


def test_a_model_that_never_gained_on_its_start_has_no_checkpoint_to_keep():
    report = explain(make_state(evaluations={"eval_loss": lambda s: 0.68 + s / 400}, eval_every=4))
    assert alarms(report) == {"eval-regression"}
    assert (report.salvage.checkpoint, report.findings[0].changes.get("max_steps")) == (None, None)


@pytest.mark.parametrize(
    ("state", "cited"),
    [
        (make_state(), "loss fell from 2.36"),
        (evaluated(eval_loss=descent), "eval_loss fell from 1.59"),
        (evaluated(eval_loss=u_shape, eval_wer=lambda s: 0.5 - s / 2000), "eval_wer fell from 0.48 to 0.3"),
        (evaluated({"loss": None}, eval_f1=lambda s: s / 500), "eval_f1 rose from 0.08 to 0.8"),
        (grpo_state(), "reward rose"),
    ],
)
def test_health_cites_the_highest_signal_that_learned(state, cited):
    report = explain(state)
    assert (report.outcome, report.next) == ("healthy", "done") and cited in report.verdict


@pytest.mark.parametrize(
    ("log", "wanted"),
    [
        (rows(2.0, 1.9), "training loss more often"),
        (make_state(40_000, until=400, metrics={"loss": flat(2.0)}), "Let it run longer"),
        (supervised(loss=None), "Log the training loss"),
        (make_state(60, metrics={"loss": flat(2.0, 0.3)}), "held-out"),
    ],
)
def test_without_evidence_it_is_unclear_and_says_what_to_log(log, wanted):
    report = runlore.explain(log)
    assert report.outcome == "unclear" and wanted in report.verdict


def test_the_report_gives_each_role_its_key_and_ends():
    metrics = runlore.explain(
        [{"step": s, "train/loss": 3 / s, "val_acc": s / 10} for s in (1, 2, 3)]
    ).to_dict()["metrics"]
    assert metrics["loss"] == {"name": "train/loss", "first": 3, "last": 1}
    assert metrics["score"]["name"] == "val_acc"


def test_an_unfinished_healthy_run_is_to_be_resumed():
    assert explain(make_state(until=200)).next == "resume"


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (grpo_state(metrics={"clip_ratio/region_mean": 0.0}), "clip ratio of 0"),
        (grpo_state(metrics={"kl": lambda s: nan if s == 50 else 0.01}), "NaN kl"),
        (dpo_state(), "first loss near 0.693"),
        (dpo_state(), "Mildly negative"),
        (dpo_state(metrics={"rewards/accuracies": lambda s: s % 6 / 4}), "only a few values"),
        (supervised(grad_norm=30.0), "before clipping"),
        (supervised(grad_norm=lambda s: math.inf if s == 50 else 1), "not finite at step 50"),
        (supervised(loss=noisy(lambda s: descent(s) * (1 + (s % 10) / 6))), "repeats a pattern every 10"),
        (
            make_state(epochs=4, metrics={"loss": lambda s: LOSS(s) / (1 if s % 100 else 3)}),
            "each epoch's end",
        ),
        (supervised(loss=noisy(lambda s: descent(s) * (1 + (s % 4) / 6))), "repeats a pattern every 4 "),
        (supervised(loss=noisy(descent, 0.3)), "this noisy"),
        (evaluated(eval_loss=lambda s: 0.9 * descent(s)), "a little below"),
        (evaluated({"loss": lambda s: 200 * LOSS(s)}, eval_wer=lambda s: 20 / s), "CTC"),
        (make_state(num_train_epochs=2**63 - 1), "stream"),
        (closed(supervised(loss=noisy(lambda s: 3 * math.exp(-s / 100)))), "mean of the whole run"),
    ],
)
def test_what_looks_wrong_is_called_normal(state, said):
    report = explain(state)
    assert not alarms(report)
    assert any(said in sentence and "normal" in sentence for sentence in report.story)


def test_a_warmup_under_another_key_is_told():
    rows = [{"step": 10 * place, "loss": 2 - place / 10, "train/lr": place * 1e-5} for place in range(1, 11)]
    assert "warming up" in " ".join(runlore.explain(rows).story)


def test_a_plain_run_has_nothing_to_reassure_about():
    assert not explain(make_state()).normal


@pytest.mark.parametrize("count", [4, 8, 20, 100])
@pytest.mark.parametrize("spread", [0.01, 0.1])
def test_pure_noise_is_healthy_in_at_most_one_seed_of_100(count, spread):
    logs = (
        rows(*(2 + 2 * spread * np.random.default_rng(seed).standard_normal(count))) for seed in range(100)
    )
    assert sum(runlore.explain(log).outcome == "healthy" for log in logs) <= 1


def in_turn(*values):
    """For evaluations every 40 steps."""
    return lambda step: values[(step // 40 - 1) % len(values)]


@pytest.mark.parametrize(
    ("loss", "evaluations", "expected"),
    [
        (
            1.3,
            {"eval_loss": lambda s: 3 - s / 300, "eval_pearson": in_turn(0.01, math.nan, -0.02)},
            {"constant-prediction"},
        ),
        (
            0.105,
            {
                "eval_loss": in_turn(0.12, 0.1, 0.101, 0.1, 0.099, 0.1, 0.1, 0.101, 0.1, 0.1),
                "eval_accuracy": 0.9821,
            },
            {"constant-prediction"},
        ),
        (0.002, {"eval_loss": in_turn(0.1, 0.099), "eval_accuracy": 0.9821}, set()),
        (
            0.01,
            {
                "eval_loss": in_turn(0.5, 0.1, 0.06, 0.17, 0.04, 0.2, 0.03, 0.1, 0.06, 0.07),
                "eval_f1": lambda s: 0.99 - 4 / s,
            },
            set(),
        ),
    ],
    ids=["no correlation", "the commonest class", "a small held-out set", "a small loss that wobbles"],
)
def test_a_score_tells_a_guess_from_a_model_that_learned(loss, evaluations, expected):
    metrics = {"loss": noisy(lambda step: loss + 0.5 * math.exp(-step / 15), 0.002)}
    report = explain(make_state(metrics=metrics, evaluations=evaluations, eval_every=40))
    assert alarms(report) == expected


def test_evaluations_that_never_regain_the_first_are_overfitting_however_they_scatter():
    later = {"eval_loss": (1.64, *[2.08, 1.82] * 4, 1.8), "eval_pearson": (0.46, *[0.35, 0.41] * 4, 0.42)}
    state = make_state(evaluations={name: in_turn(*values) for name, values in later.items()}, eval_every=40)
    assert "overfitting" in alarms(explain(state))


def test_a_loss_that_only_finds_how_common_each_class_is():
    assert alarms(explain(make_state(metrics={"loss": noisy(after(3, 1.05, 1.097), 0.004)}))) == {
        "not-learning"
    }


def test_a_fall_to_a_useless_level_is_not_health():
    report = explain(make_state(evaluations={"eval_wer": lambda step: 1 - step / 5000}, eval_every=40))
    assert report.outcome == "unclear" and "eval_wer is 0.92 at best. Look at" in report.verdict


def in_rows(every, **columns):
    """A finished run of a recent release, with these values in its rows."""
    metrics = {name: (lambda step, own=own: own[step // every - 1]) for name, own in columns.items()}
    return make_state(every * len(columns["loss"]), every=every, metrics=metrics, best_global_step=None)


@pytest.mark.parametrize(("accuracy", "expected"), [(0.1, {"loss-spike"}), (0.5, set())])
def test_a_pretrained_model_that_is_wrecked_in_its_first_steps_is_not_healthy(accuracy, expected):
    later = np.linspace(1, 0, 10)
    state = in_rows(
        5, loss=[3.0, 16.0, *(0.9 + 2 * later**2)], mean_token_accuracy=[0.55, accuracy, *(0.8 - later / 4)]
    )
    assert alarms(explain(state)) == expected


@pytest.mark.parametrize(("last", "expected"), [(1.83, {"not-learning"}), (1.6, set())])
def test_a_few_rows_in_a_narrow_band_did_not_learn(last, expected):
    assert alarms(explain(in_rows(20, loss=[1.8, 1.85, 1.795, 1.845, 1.79, last]))) == expected


@pytest.mark.parametrize(("scale", "expected"), [(1, set()), (8, {"loss-scaled-by-accumulation"})])
def test_one_last_evaluation_lies_below_a_loss_that_still_falls(scale, expected):
    state = in_rows(10, loss=(scale * 3 * 0.62 ** np.arange(9)).tolist())
    state["log_history"].append({"step": 90, "epoch": 1.0, "eval_loss": 0.045})
    assert alarms(explain(state)) == expected


FALLING = (1.2, 0.9, 0.7, 0.5, 0.4)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (table(FALLING, (1.1, 1.11, 1.12, 1.13, 1.14)), "overfitting"),
        (table((1.3, 0.8, 1.3, 1.0, 0.95), (1.21, 1.2, 1.23, 1.27, 1.29)), "overfitting"),
        (table(FALLING[:3], (0.9, 0.85, 1.05)), "overfitting"),
        (table(FALLING, (0.3, 0.31, 0.35, 0.42, 0.5), (0.88, 0.89, 0.89, 0.888, 0.891)), "overfitting"),
        (table(FALLING, (0.9, 0.88, 0.8, 0.82, 0.97), (0.6, 0.61, 0.65, 0.645, 0.64)), "overfitting"),
        (table((12.1, 12.0, 11.7, 12.2, 12.0), (11.02, 11.01, 11.0, 10.995, 10.99)), "not-learning"),
        (table(FALLING, (0.5, 0.52, 0.55, 0.58, 0.6), (0.8, 0.82, 0.84, 0.85, 0.86)), "healthy"),
        (table((0.06, 0.01, 0.002), (0.003, 0.007, 0.008), (0.999, 0.998, 0.999)), "healthy"),
        (table(["No log"] * 3, (2.2, 2.05, 2.0)), "healthy"),
        (table(["No log"] * 3 + [0.4125] * 4, (0.5, 0.39, 0.4, 0.385, 0.4, 0.38, 0.39)), "healthy"),
        (table((1.9, 1.4), (1.7, 1.76)), "unclear"),
        (
            table((2.9, 2.7, 2.5), (2.8, 2.7, 2.6), (-0.06, -0.02, 0.01)).replace("Accuracy", "Pearson"),
            "unclear",
        ),
    ],
)
def test_a_few_evaluations_are_judged_by_their_order_and_by_the_score(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}


@pytest.mark.parametrize(
    "loss",
    [
        noisy(lambda s: 1.14 if s < 4 else 1.065, 0.01),
        noisy(lambda s: 1.1 if s < 4 else 0.9 if s < 40 else 1.07, 0.01),
        lambda s: math.log(256) + math.exp(-s / 10),
    ],
)
def test_a_loss_that_settles_where_a_guess_does_is_not_learning(loss):
    assert "not-learning" in alarms(explain(supervised(loss=loss)))


def test_a_reward_function_that_always_gives_one_penalty_is_dead():
    state = grpo_state(metrics={"rewards/answer/mean": -1.0, "rewards/other/mean": noisy(lambda s: s / 400)})
    assert "reward-component-dead" in alarms(explain(state))


def test_a_warmup_is_not_blamed_for_a_loss_that_stays_flat_long_after_it():
    state = supervised(loss=flat(1.5, 0.002), learning_rate=lambda s: 1e-4 * min(s / 180, (400 - s) / 220))
    assert alarms(explain(state)) == {"not-learning"}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (table((0.6, 0.57, 0.56), (0.565, 0.563, 0.562), [0.75] * 3), "constant-prediction"),
        (table((0.6, 0.4, 0.3), (0.45, 0.4, 0.38), [0.75] * 3), "healthy"),
        (
            table((6, 3.2, 3, 2.95), (3.3, 3, 2.9, 2.9), [1] * 4).replace("Accuracy", "Wer"),
            "constant-prediction",
        ),
        (table((3, 2.5, 2.3), (2.6, 2.3, 2.2), [0] * 3).replace("Accuracy", "Bleu"), "constant-prediction"),
        (
            table((3, 2.5, 2.3, 2.2), (2.6, 2.3, 2.2, 2.1), (12, 6, 3, 2)).replace("Accuracy", "Bleu"),
            "eval-regression",
        ),
        (table((3, 2.2, 2.05, 1.95, 1.9), (1.15, 1.05, 1.0, 0.97, 0.95)), "loss-scaled-by-accumulation"),
        (table((45, 40, 35, 32, 30), (42, 37, 33, 31, 30)), "unclear"),
        (table((0, 0, 0), (0.002, 0.03, 0.001), (0.999, 0.99, 1)), "unclear"),
    ],
)
def test_the_level_of_a_loss_or_score_counts_beside_its_course(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}


def test_a_loss_of_zero_with_either_sign_is_a_policys():
    report = explain("Step\tTraining Loss\n1\t0.000000\n2\t-0.000000\n3\t-0.000000\n4\t0.000000\n")
    assert (report.outcome, report.objective) == ("unclear", "rl")


def test_a_small_first_gain_of_held_out_loss_excuses_no_long_stall():
    held_out = noisy(lambda s: 1.42 if s <= 10 else 1.387, 0.001)
    state = make_state(metrics={"loss": flat(1.36, 0.02)}, evaluations={"eval_loss": held_out}, eval_every=10)
    assert alarms(explain(state)) == {"not-learning"}


def test_a_loss_of_zero_within_one_pass_is_not_healthy():
    cells = "".join(f"{step}\t{max(5 - step / 7, 1e-4):.4f}\n" for step in range(1, 51))
    assert alarms(explain(f"[50/50 02:00, Epoch 0/1]\nStep\tTraining Loss\n{cells}")) == {"label-leakage"}


def test_a_loss_that_vanishes_with_nothing_held_out_earns_no_health():
    metrics = {
        "loss": lambda s: 0.01 / s**2,
        "rewards/accuracies": 1.0,
        "rewards/margins": lambda s: 6 + s / 40,
    }
    assert "rote learning" in explain(dpo_state(epochs=400, metrics=metrics)).verdict


def test_a_low_share_of_rows_with_every_label_right_is_no_gap():
    log = table((0.6, 0.55, 0.45, 0.3), (0.65, 0.6, 0.61, 0.62), (0.14, 0.13, 0.18, 0.2))
    assert not alarms(explain(log))


def test_a_score_that_is_past_its_peak_excuses_no_overfitting():
    log = table(FALLING, (0.4, 0.5, 0.55, 0.68, 0.8), (0.6, 0.58, 0.74, 0.72, 0.67))
    assert alarms(explain(log)) == {"overfitting"}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("Epoch\tTraining Loss\tWer\n1\tNo log\t0.5\n2\t0.572\t0.7\n", "eval-regression"),
        (
            table((0.5, 0.2, 0.1, 0.05, 0.02), (0.38, 0.31, 0.325, 0.33, 0.33), (0.85, 0.9, 0.9, 0.9, 0.9)),
            "healthy",
        ),
        (table((5, 3, 2, 1), (4, 3, 2, 1), (2.4, 1.7, 1.0, 0.99)).replace("Accuracy", "Wer"), "unclear"),
        (table(["No log"] + [0.6931] * 9, [0.6931 + row % 2 / 1e4 for row in range(10)]), "not-learning"),
        (table((0.009, 0.004, 0.001, 0.0005, -0.0), (0.008, 0.02, 0.04, 0.07, 0.09)), "overfitting"),
    ],
)
def test_look_alikes_of_one_answer_a_percentage_a_stale_loss_and_a_policy(log, expected):
    report = explain(log)
    assert (alarms(report) or {report.outcome}) == {expected}
