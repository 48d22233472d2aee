import json

import pytest

import runlore
from runlore.roles import assign, direction_of

from logs import closed, descent, dpo_state, explain, grpo_state, load, make_state, noisy


@pytest.mark.parametrize(
    ("role", "keys"),
    [
        ("loss", ["train_loss", "train/loss", "trainLoss", "Training Loss", "Loss/train", "lm_loss"]),
        (
            "eval_loss",
            ["val_loss", "valid/loss", "Loss/validation", "dev_loss", "Evaluation Loss", "val_ppl"],
        ),
        (
            "score",
            ["eval_f1", "val_acc", "eval_rougeL", "eval_mean_IoU", "eval_rewards/accuracies", "test_wer"],
        ),
        ("learning_rate", ["lr", "train/learning_rate", "learningRate"]),
        ("reward", ["objective/scores", "train/reward", "mean_reward"]),
        (None, ["eval_samples_per_second", "loss_scale", "val/ratio", "loss/policy_avg", "ppo/val/error"]),
    ],
)
def test_a_key_gets_its_role(role, keys):
    assert [next(iter(assign((key,))), None) for key in keys] == [role] * len(keys)


@pytest.mark.parametrize(
    ("direction", "keys"),
    [
        (
            1,
            [
                "eval_acc_per_class",
                "eval_recall",
                "eval_f1_PER",
                "eval_ERROR_f1",
                "eval_rouge2",
                "eval_reward",
            ],
        ),
        (-1, ["eval_per", "eval_loss_per_token", "eval_error_rate", "eval_WER", "eval_perplexity"]),
        (0, ["eval_tokens_per_batch", "eval_rewards/chosen", "eval_accumulated"]),
    ],
)
def test_a_key_tells_its_direction(direction, keys):
    assert list(map(direction_of, keys)) == [direction] * len(keys)


def test_the_plainest_key_leads_its_role():
    roles = assign(("aux_loss", "ce_loss", "loss", "eval_nll_loss", "eval_loss", "eval_recall", "eval_f1"))
    assert (roles["loss"][0], roles["eval_loss"], roles["score"][0]) == ("loss", ["eval_loss"], "eval_f1")
    assert "loss" not in assign(("box_loss", "class_loss"))


@pytest.mark.parametrize("counted", [True, False])
def test_rows_with_train_loss_are_training_rows(counted):
    rows = [{"train_loss": descent(step), **({"step": step} if counted else {})} for step in range(1, 41)]
    for run in (runlore.load(rows), load(json.dumps(rows)), load("\n".join(map(str, rows)))):
        assert (len(run.signal("loss")), run.summaries) == (40, ())


def test_a_closing_train_loss_is_no_training_row():
    state = closed(make_state())
    run = runlore.load(state["log_history"][-1:])
    assert not run.signal("loss") and len(run.summaries) == 1


def test_nested_scores_are_read():
    scores = {"eval_accuracy": {"accuracy": 0.5}, "eval_metrics": {"f1": 0.4, "recall": 0.3}}
    run = load(make_state(evaluations=scores))
    assert [run[name].values[0] for name in ("eval_accuracy", "eval_metrics/f1")] == [0.5, 0.4]


SAMPLED = {"completions/mean_length": 12, "completions/clipped_ratio": 0.1, "entropy": 3}


@pytest.mark.parametrize(
    ("state", "objective"),
    [
        (make_state(metrics=SAMPLED), "distillation"),
        (grpo_state(metrics={"loss": noisy(lambda _: 1e-8, 1)}), "rloo"),
        (grpo_state(metrics={"loss": 0.0, "kl": lambda step: (step - 9) / 1e4}), "rloo"),
        (grpo_state(metrics={"loss": 0.0, "kl": lambda step: step / 1e6}), "grpo"),
        (dpo_state(metrics={"objective/kl": 0.3, "objective/scores": 1.0}), "dpo"),
        (make_state(metrics={"train/reward": lambda step: step}), "rl"),
    ],
)
def test_trainers_that_share_keys_are_told_apart(state, objective):
    assert explain(state).objective == objective
