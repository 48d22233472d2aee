"""For every rule, a log that fires it and a look-alike that must not."""

import math
from math import nan

from logs import after, closed, cosine, descent, dpo_state, grpo_state, learning, make_state, noisy, ppo_state

LOSS = noisy(descent)


def supervised(**metrics):
    return make_state(metrics=metrics)


def evaluated(metrics=None, **arguments):
    scores = {name: arguments.pop(name) for name in list(arguments) if name.startswith("eval_")}
    return make_state(evaluations=scores, metrics=metrics, **arguments)


def during(first, last, inside, outside):
    return after(last + 1, outside, after(first, inside, outside))


def u_shape(step):
    return 1.0 + ((step - 160) / 400) ** 2


def staircase(step):
    return 1.2 * 0.6 ** ((step - 1) // 100)


def two_sources(step):
    return descent(step) + (0.8 if (step - 1) % 200 >= 90 else 0)


def falling_to(level):
    return noisy(lambda step: level + 2.5 * math.exp(-step / 10))


def kto(chosen, rejected, loss):
    return dpo_state(chosen, rejected, metrics={"kl": 0.0, "rewards/accuracies": None, "loss": noisy(loss)})


def saturated(epochs):
    return dpo_state(
        lambda s: min(s / 4, 3),
        lambda s: -min(s / 2, 6),
        metrics={"rewards/accuracies": after(10, 1.0, 0.6)},
        epochs=epochs,
    )


SHRINKING = {"completions/mean_length": lambda s: 200 - 0.4 * s}
RESUMED = {"num_tokens": after(201, lambda s: s - 200, lambda s: s)}
NO_ENTROPY = {"entropy": lambda s: 0.01 + math.exp(-s / 30)}
ASKS_FOR_COSINE = {"args.json": {"lr_scheduler_type": "cosine", "learning_rate": 1e-4}}
EARLY_STOPPING = {
    "EarlyStoppingCallback": {
        "args": {"early_stopping_patience": 2},
        "attributes": {"early_stopping_patience_counter": 2},
    }
}

# Rules whose finding here is a note; all others must alarm.
NOTES = {"epoch-staircase", "summary-misleading", "grad-norm-spike", "label-leakage"}

# rule: (fires, look-alike). A log is a state, or a state and the files beside it.
CASES = {
    "nan-shown-as-zero-loss": (
        supervised(loss=after(200, 0.0, LOSS), grad_norm=after(200, nan, 1.0)),
        supervised(loss=lambda s: round(2 * math.exp(-s / 20), 4), grad_norm=lambda s: math.exp(-s / 20)),
    ),
    "fp16-overflow-stall": (
        supervised(
            learning_rate=after(100, cosine(99, 400), lambda s: cosine(s, 400)),
            grad_norm=after(100, math.inf, 1.0),
        ),
        supervised(learning_rate=lambda s: cosine(max(s - 12, 0), 400), grad_norm=after(13, 1.0, nan)),
    ),
    "deepspeed-frozen-grad-norm": (
        supervised(loss=after(200, 0.0, LOSS), grad_norm=after(200, 1.0, noisy(lambda _: 3))),
        supervised(grad_norm=1.0),
    ),
    "all-labels-masked": (
        supervised(loss=0.0, grad_norm=0.0),
        supervised(loss=lambda s: 0.0 if s == 100 else LOSS(s)),
    ),
    "zero-gradient": (supervised(loss=noisy(lambda _: 2.0), grad_norm=0.0), supervised(grad_norm=0.0)),
    "divergence": (
        supervised(loss=noisy(lambda s: descent(s) + max(0, s - 200) / 40)),
        supervised(loss=noisy(lambda s: 2 * math.exp(-s / 20) + 0.001 + s / 1e5)),
    ),
    "loss-spike": (
        supervised(loss=noisy(lambda s: descent(s) + (5 * math.exp((200 - s) / 10) if s >= 200 else 0))),
        supervised(loss=noisy(lambda s: descent(s) * (1 + (s % 10) / 6))),
    ),
    "not-learning": (
        supervised(loss=noisy(lambda _: 2.0)),
        supervised(loss=noisy(lambda s: 2.0 + 3 * math.exp(-s))),
    ),
    "loss-jump-after-resume": (
        supervised(loss=after(201, lambda s: LOSS(s - 200), LOSS), **RESUMED),
        supervised(**RESUMED),
    ),
    "loss-scaled-by-accumulation": (
        evaluated({"loss": lambda s: 8 * LOSS(s)}, eval_loss=descent),
        evaluated({"loss": lambda s: 100 * LOSS(s)}, eval_loss=lambda s: 80 * descent(s)),
    ),
    "initial-loss-too-high": (
        supervised(loss=noisy(lambda s: 7 + descent(s)), mean_token_accuracy=0.3),
        supervised(loss=noisy(lambda s: 5.5 + 5.3 / (1 + s / 90)), mean_token_accuracy=lambda s: s / 2000),
    ),
    "uniform-output": (
        supervised(loss=noisy(lambda _: math.log(32_000), 1e-4)),
        supervised(loss=lambda s: 3 + 7.37 / (1 + (s / 60) ** 3)),
    ),
    "constant-prediction": (
        evaluated({"loss": noisy(lambda _: 0.693, 0.005)}, eval_accuracy=0.51),
        evaluated({"loss": noisy(lambda s: 100 * descent(s))}, eval_wer=1.0),
    ),
    "label-leakage": (
        supervised(loss=falling_to(0.002), mean_token_accuracy=0.999),
        make_state(metrics={"loss": falling_to(0.002), "mean_token_accuracy": 0.999}, epochs=30),
    ),
    "epoch-staircase": (
        make_state(metrics={"loss": noisy(staircase)}, epochs=4),
        make_state(metrics={"loss": noisy(lambda s: 3 * math.exp(-s / 150))}, epochs=4),
    ),
    "unshuffled-data": (
        make_state(metrics={"loss": noisy(two_sources)}, epochs=2),
        make_state(metrics={"loss": noisy(staircase)}, epochs=4),
    ),
    "grad-norm-spike": (
        supervised(grad_norm=during(100, 100, 50.0, noisy(lambda _: 1))),
        supervised(grad_norm=noisy(lambda _: 500, 0.2)),
    ),
    "overfitting": (
        evaluated(eval_loss=u_shape),
        evaluated(eval_loss=u_shape, eval_wer=lambda s: 0.5 - s / 2000),
    ),
    "eval-regression": (
        evaluated(eval_accuracy=after(240, 0.12, 0.9)),
        evaluated(eval_accuracy=noisy(lambda s: 0.9 - 8 / s, 0.01)),
    ),
    "train-eval-gap": (
        evaluated({"loss": falling_to(0.01)}, eval_accuracy=noisy(lambda _: 0.1), epochs=20),
        evaluated({"loss": falling_to(0.01)}, eval_accuracy=noisy(lambda _: 0.93, 0.005), epochs=20),
    ),
    "non-finite-values": (
        supervised(loss=lambda s: nan if s % 4 else LOSS(s)),
        grpo_state(metrics={"kl": lambda s: nan if s % 50 == 0 else 0.01}),
    ),
    "learning-rate-unusual": (
        supervised(loss=noisy(lambda s: 5.5 + 1 / s), learning_rate=lambda s: cosine(s, 400, 0.5)),
        supervised(learning_rate=lambda s: cosine(s, 400, 3e-3)),
    ),
    "eval-loss-nan": (evaluated(eval_loss=nan), evaluated(eval_loss=descent, eval_pearson=nan)),
    "eval-loss-missing": (evaluated(), evaluated(eval_bleu=0.3)),
    "eval-frozen": (evaluated(eval_loss=1.2345678901), evaluated(eval_loss=1.234)),
    "best-checkpoint-lost": (
        evaluated(eval_wer=lambda s: 40 / s, best_metric=1.0),
        evaluated(eval_loss=descent, eval_wer=lambda s: 40 / s, best_metric=0.1),
    ),
    "schedule-length-mismatch": (
        supervised(learning_rate=lambda s: cosine(s, 200)),
        make_state(4000, until=400),
    ),
    "warmup-too-long": (
        supervised(learning_rate=lambda s: cosine(s, 1000, warmup=500)),
        make_state(10_000, until=400, metrics={"learning_rate": lambda s: cosine(s, 10_000, warmup=500)}),
    ),
    "lr-never-decays": ((supervised(learning_rate=1e-4), ASKS_FOR_COSINE), supervised(learning_rate=1e-4)),
    "lr-reset-after-resume": (
        supervised(learning_rate=after(201, lambda s: cosine(s - 200, 400), lambda s: cosine(s, 400))),
        supervised(learning_rate=lambda s: cosine(s % 200, 200, warmup=0) if s < 400 else 0.0),
    ),
    "run-ended-early": (
        closed(make_state(until=200)),
        closed(make_state(until=200, stateful_callbacks=EARLY_STOPPING)),
    ),
    "summary-misleading": (closed(make_state(until=200)), closed(make_state())),
    "memory-growth": (
        supervised(**{"memory(GiB)": lambda s: 20 + s / 10}),
        supervised(**{"memory(GiB)": lambda s: 20 + min(s, 90) / 3}),
    ),
    "slowdown": (
        supervised(step_time=after(250, 4.0, 2.0)),
        supervised(step_time=lambda s: 30.0 if s < 5 or s % 100 == 0 else 2.0),
    ),
    "dpo-stuck-at-ln2": (
        dpo_state(0.0, 0.0),
        dpo_state(after(5, lambda s: s / 400, 0.0), after(5, lambda s: -s / 400, 0.0)),
    ),
    "dpo-chosen-falling": (
        dpo_state(lambda s: -4 * s / 400, lambda s: -6 * s / 400),
        dpo_state(lambda s: -s / 400),
    ),
    "preference-nan": (
        dpo_state(metrics={"rewards/chosen": lambda s: nan if s % 50 == 0 else 0.1}),
        kto(lambda s: nan if s % 50 == 0 else s / 400, lambda s: -s / 400, lambda s: 0.5 - s / 2000),
    ),
    "dpo-saturated": (saturated(1), saturated(80)),
    "dpo-reference-mismatch": (
        dpo_state(lambda s: 3 + s / 400, lambda s: 2 - s / 400, every=1),
        dpo_state(lambda s: 0.01 + s / 400, every=1),
    ),
    "kto-unstable": (
        kto(lambda s: -s / 40, lambda s: -s / 39, lambda s: 0.5),
        kto(lambda s: s / 100, lambda s: -s / 100, lambda s: 0.5 - s / 1000),
    ),
    "grpo-zero-reward-variance": (
        grpo_state(0.0, 0.0, metrics={"frac_reward_zero_std": 1.0, "reward_std": 0.0}),
        grpo_state(metrics={"frac_reward_zero_std": lambda s: float(s % 6 == 0)}),
    ),
    "reward-component-dead": (grpo_state(form=0.0), grpo_state(form=1.0)),
    "reward-flat": (
        grpo_state(noisy(lambda _: 0.4, 0.1), 1.0),
        grpo_state(noisy(lambda s: min(0.8, 0.2 + s / 50), 0.1), 1.0),
    ),
    "reward-collapse": (
        grpo_state(after(300, 0.0, noisy(learning)), after(300, 0.1, 1.0)),
        grpo_state(during(200, 220, 0.1, noisy(learning, 0.1))),
    ),
    "reward-hacking": (
        grpo_state(noisy(lambda s: 0.4 - s / 1400), lambda s: s / 400, metrics=SHRINKING),
        grpo_state(metrics=SHRINKING),
    ),
    "completions-hit-cap": (
        grpo_state(metrics={"completions/clipped_ratio": 0.95}),
        grpo_state(metrics={"completions/clipped_ratio": 0.15, "clip_ratio/region_mean": 0.9}),
    ),
    "ppo-negative-kl": (ppo_state(lambda s: -s / 20), ppo_state(during(20, 26, -1.5, lambda s: s / 50))),
    "kl-explosion": (
        grpo_state(metrics={"kl": after(350, lambda s: s - 345.0, 0.02)}),
        grpo_state(metrics={"kl": lambda s: 1.5 * s / 400}),
    ),
    "entropy-collapse": (
        grpo_state(noisy(lambda _: 0.3, 0.1), 1.0, metrics=NO_ENTROPY),
        grpo_state(metrics=NO_ENTROPY),
    ),
    "sampler-mismatch": (
        grpo_state(metrics={"sampling/importance_sampling_ratio/mean": 0.3}),
        grpo_state(
            metrics={
                "sampling/importance_sampling_ratio/mean": 0.99,
                "sampling/importance_sampling_ratio/min": 0.0,
            }
        ),
    ),
}
