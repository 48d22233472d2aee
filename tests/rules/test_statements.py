"""A report states no more than its numbers show."""

import math
from math import nan

import pytest

import runlore

from logs import NEW_FIELDS, after, closed, cosine, descent, explain, grpo_state, make_state, noisy
from rule_cases import LOSS, evaluated, saturated, supervised


def story(log):
    return " ".join(runlore.explain(log).story)


def rows(*losses):
    return [{"step": 500 * place, "loss": loss} for place, loss in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (rows(0.249, 0.162, 0.148), "The loss falls from 0.249 to 0.148."),
        (rows(0.7025, 0.6993, 0.6965), "The loss stays between 0.6965 and 0.7025."),
        (rows(1.0, 1.06, 0.98, 1.02), "The loss stays between 0.98 and 1.06."),
        (rows(1.0, 1.6, 0.7, 1.3, 0.9), "goes from 1 to 0.9, with rows between 0.7 and 1.6."),
        (supervised(loss=noisy(lambda s: descent(s) + max(0, s - 200) / 40)), "then climbs to"),
        (
            evaluated(eval_loss=lambda s: 0.6869 + s / 1e6),
            "best at its first evaluation, 0.6869, and ends at 0.6873.",
        ),
    ],
)
def test_trend_words_follow_the_numbers(log, said):
    assert said in story(log)


def test_one_lucky_row_of_a_reward_at_its_floor_is_no_fall():
    reward = lambda s: 0.125 if s <= 4 else 0.0625 * (s % 22 == 0)  # noqa: E731
    report = explain(grpo_state(reward, 0.0))
    assert "reward-collapse" not in {finding.rule for finding in report.findings}
    assert "reward falls" not in " ".join(report.story)


@pytest.mark.parametrize(
    "loss",
    [
        noisy(lambda _: 2.0),
        noisy(lambda s: descent(s) + max(0, s - 100) / 150),
        lambda s: nan if s % 4 else LOSS(s),
    ],
)
def test_a_broken_run_gets_no_forecast(loss):
    report = explain(make_state(until=300, metrics={"loss": loss}))
    assert report.forecast is None and "assumes sound training" in report.no_forecast


def test_the_forecast_starts_from_the_level_that_the_story_gives():
    report = explain(make_state(until=100))
    present = report.forecast.verdict.split("present ")[1].split(",")[0]
    assert f" to {present}" in " ".join(report.story)


def test_going_on_is_judged_by_held_out_data():
    report = explain(
        make_state(2000, until=800, evaluations={"eval_loss": lambda s: 1.2 + math.exp(-s / 50)})
    )
    assert (
        not report.forecast.worth_continuing and "best eval_loss has moved little" in report.forecast.verdict
    )


def test_no_checkpoint_from_after_the_fault_is_kept():
    report = explain(
        evaluated(eval_loss=lambda s: 1 + abs(s - 80) / 200, best_model_checkpoint="checkpoint-100")
    )
    assert (report.salvage.last_good_step, report.salvage.checkpoint) == (80, None)


def test_a_model_that_never_learned_has_no_checkpoint_to_keep():
    state = evaluated({"loss": noisy(lambda _: 4.6, 0.005)}, eval_accuracy=after(200, 0.01, 0.012))
    assert explain(state).salvage.wasted_share == 1


def test_nan_from_the_first_row_blames_neither_the_learning_rate_nor_its_schedule():
    report = explain(supervised(loss=0.0, grad_norm=nan, learning_rate=5e-5))
    assert "lr_scheduler_type" not in report.recipe
    assert [finding.rule for finding in report.faults] == ["nan-shown-as-zero-loss"]
    assert "learning_rate" not in report.faults[0].changes and "Restart" not in report.faults[0].advice


def test_an_evaluation_of_the_training_set_is_no_resume():
    state = make_state(total_flos=1e15)
    state["log_history"].insert(
        100, {"step": 200, "train_loss": 1.1, "train_runtime": 3, "train_steps_per_second": 9}
    )
    assert not explain(closed(state, total_flos=1e15)).events


def test_a_schedule_of_ever_longer_cycles_is_no_resume():
    def rate(step):
        start = max(start for start in (0, 50, 150, 350) if start < step)
        return cosine(step - start, start + 50, warmup=0)

    report = explain(make_state(750, metrics={"learning_rate": rate}))
    assert report.outcome == "healthy" and "resumed" not in " ".join(report.story)


def test_a_warmup_that_the_first_row_rules_out_is_not_called_unseen():
    state = make_state(
        every=1, metrics={"learning_rate": lambda s: 1e-4 * (401 - s) / 400}, best_global_step=None
    )
    assert "unseen" not in explain(state).recipe["warmup_steps"].why


def test_a_gradient_norm_among_larger_ones_is_no_spike():
    norms = dict(
        zip(range(40, 401, 40), [12.8, 3, 0.02, 0.005, 0.004, 0.02, 0.003, 0.31, 0.0002, 0.001], strict=True)
    )
    assert not explain(make_state(every=40, metrics={"grad_norm": norms.get})).findings


def test_the_margin_of_unseen_pairs_comes_from_the_first_epoch():
    state = saturated(3)
    for row in state["log_history"]:
        row["rewards/margins"] += 20 * (row["epoch"] > 1)
    assert explain(state, options={"dpo-saturated": {"max_epoch": 0.2}}).faults[0].evidence["margin"] == 9


def test_a_slow_collapse_is_dated_from_its_peak():
    reward = noisy(lambda s: 0.2 + s / 333 if s < 200 else max(0.1, 0.8 - (s - 200) / 140))
    finding = explain(grpo_state(reward, 0.0)).findings
    collapse = next(one for one in finding if one.rule == "reward-collapse")
    assert collapse.evidence["peak"] > 0.7 and collapse.spans[0][0] < 250
    assert "reward-flat" not in {one.rule for one in finding}


def test_the_story_and_the_finding_give_one_final_loss():
    report = explain(supervised(loss=noisy(after(160, lambda s: 9 - (s - 160) / 45, descent))))
    final = report.findings[0].message.split("ends near ")[1].split(",")[0]
    assert f"jumps back, and comes to {final}" in " ".join(report.story)


def test_no_steps_are_called_wasted_that_gave_the_best_score():
    report = explain(
        evaluated(eval_loss=lambda s: 0.35 + s / 400, eval_accuracy=lambda s: 0.82 + s / 24_000, epochs=10)
    )
    assert report.faults[0].rule == "overfitting" and report.salvage is None


def test_an_evaluation_from_long_before_the_end_is_not_called_the_end():
    log = [{"step": s, "loss": 3 - s / 50} for s in range(10, 101, 10)]
    log += [{"step": s, "eval_loss": v} for s, v in ((20, 2.6), (40, 2.2), (60, 2.21))]
    assert "2.21 at its last evaluation, step 60" in story(sorted(log, key=lambda row: row["step"]))


def test_a_spike_is_dated_from_the_first_row_of_its_rise():
    state = supervised(loss=lambda s: {200: 0.7, 202: 2, 204: 3}.get(s) or noisy(lambda _: 0.5, 0.01)(s))
    assert [f.spans for f in explain(state).findings if f.rule == "loss-spike"] == [((200, 204),)]


def test_health_by_the_training_loss_says_that_held_out_loss_gained_nothing():
    verdict = explain(evaluated(eval_loss=lambda s: 1 + s / 40_000)).verdict
    assert verdict.startswith("Healthy: loss fell") and "eval_loss shows no gain" in verdict


@pytest.mark.parametrize(("epochs", "is_hedged"), [(1, False), (8, True)])
def test_saving_each_epoch_is_only_suggested_where_an_epoch_had_passed(epochs, is_hedged):
    state = make_state(epochs=epochs, save_steps=500, metrics={"loss": after(200, nan, LOSS)})
    assert ("each epoch" in explain(state).salvage.advice) == is_hedged


def test_a_run_with_held_out_scores_is_not_told_to_add_an_evaluation():
    loss = noisy(lambda s: 2 * math.exp(-s / 50))
    state = make_state(epochs=20, metrics={"loss": loss}, evaluations={"eval_bleu": 0.3}, eval_every=100)
    [advice] = [f.advice for f in explain(state).findings if f.rule == "overfitting"]
    assert "eval_bleu" in advice and "eval_dataset" not in advice


def test_the_verdict_and_the_story_agree_on_a_loss_that_is_rounded_to_zero():
    report = runlore.explain(rows(0.18, 0.03, 0.004, 0.001, 0.0004, 0.0002, 0.0001, 0.0001, 0.0001, 0.0))
    assert "from 0.18 to 0," in report.verdict and "from 0.18 to 0." in " ".join(report.story)


def test_the_gradient_spikes_listed_are_the_places_counted():
    state = supervised(grad_norm=lambda s: 50 if s in (100, 102, 300) else 1)
    [finding] = explain(state).findings
    assert len(finding.spans) == 2 and "steps 100 and 300," in finding.message


def test_a_spike_that_healed_is_not_the_cause_of_later_overfitting():
    state = evaluated(
        {"loss": lambda s: LOSS(s) * (4 if 60 <= s <= 72 else 1)}, eval_loss=lambda s: 1 + abs(s - 240) / 400
    )
    causes = {finding.rule: finding.caused_by for finding in explain(state).faults}
    assert causes == {"loss-spike": None, "overfitting": None}


def test_an_overflow_among_zero_gradients_does_not_move_their_onset():
    norm = after(200, lambda s: nan if s == 300 else 0, 1)
    [finding] = explain(make_state(metrics={"grad_norm": norm, "loss": after(200, LOSS(200), LOSS)})).faults
    assert (finding.rule, finding.spans[0][0]) == ("zero-gradient", 200)
    assert "an overflow or a surge came first" in finding.causes[0]


def test_evaluations_that_are_nan_are_counted_beside_the_best():
    told = story(make_state(evaluations={"eval_loss": after(120, nan, descent)}))
    assert "eval_loss is not finite at 8 of 10 evaluations. Otherwise it goes from" in told


def test_the_metric_that_chose_the_best_checkpoint_is_the_score_whatever_its_name():
    scores = {"eval_average": lambda s: s / 500, "eval_a_f1": lambda s: s / 900}
    report = explain(make_state(evaluations=scores, best_metric=0.8))
    assert report.verdict.startswith("Healthy: eval_average rose")


def test_a_steady_descent_has_no_plateau():
    loss = lambda s: 0.9 - s / 1500 + 0.3 * math.exp(-s / 10) - 0.03 * (s > 300)  # noqa: E731
    assert "lingers" not in story(make_state(metrics={"loss": loss}))


def test_short_last_batches_do_not_count_as_whole_in_the_speed():
    state = closed(make_state(epochs=100, train_batch_size=8), train_samples_per_second=30.0)
    assert explain(state).progress.samples_per_second == 30


@pytest.mark.parametrize(("eval_every", "checkpoint"), [(500, 500), (700, None)])
def test_the_default_save_steps_name_no_checkpoint_of_a_run_that_evaluates_by_epoch(eval_every, checkpoint):
    rising = {"eval_loss": lambda step: 1.5 + step / 4000}
    metrics = {"loss": noisy(lambda step: descent(step / 9))}
    state = make_state(
        3500, every=50, epochs=5, metrics=metrics, evaluations=rising, eval_every=eval_every,
        save_steps=500, eval_steps=500,
    )  # fmt: skip
    assert explain(state).salvage.checkpoint == checkpoint


@pytest.mark.parametrize(("own", "oldest"), [({}, "5.0"), ({"memory(GiB)": 3.0}, "4.50")])
def test_a_trainer_that_writes_its_own_rows_is_not_dated_by_them(own, oldest):
    state = make_state(metrics={"loss": lambda step: descent(step) / 3, **own}, **NEW_FIELDS)
    assert explain(state).release.to_dict()["oldest"] == oldest


def test_a_balanced_set_is_not_blamed_for_one_answer():
    report = explain(evaluated({"loss": noisy(lambda _: 0.694, 0.002)}, eval_accuracy=0.5))
    assert report.faults[0].rule == "constant-prediction" and "so common" not in " ".join(
        report.faults[0].causes
    )


def test_a_norm_that_often_swings_high_has_no_spikes():
    def norm(step):
        return 1.0 if step < 20 else 40.0 if step % 50 == 0 else 15.0 if step % 8 == 0 else 1 + step % 3

    assert "grad-norm-spike" not in [finding.rule for finding in explain(supervised(grad_norm=norm)).findings]


def test_gradients_that_end_without_a_warning_sign_get_no_change_of_setting():
    state = supervised(loss=noisy(lambda s: descent(min(s, 200))), grad_norm=after(200, 0.0, 1.0))
    assert [(f.rule, f.changes) for f in explain(state).faults] == [("zero-gradient", {})]


def test_a_kl_that_stays_far_above_its_old_level_has_not_come_back():
    kl = after(200, lambda s: 12 if s < 240 else 0.7, 0.03)
    finding = next(f for f in explain(grpo_state(metrics={"kl": kl})).faults if f.rule == "kl-explosion")
    assert "comes back" not in " ".join(finding.causes)


def test_a_fall_of_the_training_loss_is_never_denied():
    held_out = dict(zip(range(40, 401, 40), (0.3, 0.4, 0.3, 0.5, 0.1, 0.95, 0.3, 0.9, 0.8, 0.9), strict=True))
    state = evaluated({"loss": noisy(lambda s: 0.01 + math.exp(-s / 20))}, eval_loss=held_out.get)
    assert "does not fall either" not in " ".join(c for f in explain(state).faults for c in f.causes)


def test_steps_that_held_out_loss_calls_wasted_are_not_called_so_for_a_score_that_peaks_there():
    state = evaluated(eval_loss=lambda s: 0.3 + s / 500, eval_accuracy=lambda s: 0.8 + s / 1e5)
    said = explain(state).salvage.advice
    assert said.startswith("By held-out loss") and "By eval_accuracy alone, step 400 is better" in said


def test_a_loss_that_scatters_near_zero_has_still_fallen():
    assert explain(rows(7.0, 1.1, 0.5, 0.1, 0.01, 0.02, 1e-4, 0.1, 2e-5, 0.15, 1e-3)).outcome == "healthy"
