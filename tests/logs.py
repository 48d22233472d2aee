"""Builds synthetic logs for the tests."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np

import runlore

OLD_FIELDS = {
    "best_metric": None,
    "best_model_checkpoint": None,
    "is_hyper_param_search": False,
    "is_world_process_zero": True,
}
RECENT_FIELDS = {
    **OLD_FIELDS,
    "logging_steps": 1,
    "train_batch_size": 4,
    "stateful_callbacks": {},
    "trial_name": None,
}
NEW_FIELDS = {**RECENT_FIELDS, "best_global_step": None}


def cosine(step, total, peak=1e-4, warmup=10):
    if step < warmup:
        return peak * step / warmup
    return peak * 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))


def noisy(curve, spread=0.02, seed=0):
    """The curve with relative noise that depends only on the seed and the step."""
    return lambda step: curve(step) * (1 + spread * np.random.default_rng([seed, step]).standard_normal())


def descent(step):
    return 0.8 + 1.7 / (1 + step / 20) ** 0.7


def after(onset, later, earlier):
    """One curve or constant up to `onset`, and another from there on."""
    return lambda step: _at(later if step >= onset else earlier, step)


def _at(curve, step):
    return curve(step) if callable(curve) else curve


def make_state(
    total=400, *, every=2, until=None, epochs=1, evaluations=None, eval_every=40, metrics=None, **fields
):
    """A healthy supervised state of release 4.41. `metrics` adds or replaces keys; None removes one."""
    until = until or total
    metrics = {
        "epoch": lambda step: epochs * step / total,
        "loss": noisy(descent),
        "grad_norm": noisy(lambda _: 1.0, 0.1, seed=1),
        "learning_rate": lambda step: cosine(step, total),
        **(metrics or {}),
    }
    history = []
    for step in range(1, until + 1):
        if step % every == 0:
            history.append(
                {
                    **{name: _at(curve, step) for name, curve in metrics.items() if curve is not None},
                    "step": step,
                }
            )
        if evaluations is not None and step % eval_every == 0:
            scores = {name: _at(curve, step) for name, curve in evaluations.items()}
            history.append({"eval_runtime": 1.5, **scores, "epoch": epochs * step / total, "step": step})
    return {
        **RECENT_FIELDS,
        "epoch": epochs * until / total,
        "global_step": until,
        "log_history": history,
        "logging_steps": every,
        "max_steps": total,
        "num_train_epochs": math.ceil(epochs),
        "save_steps": 100,
        **fields,
    }


def closed(state, runtime=100.0, batch=8, **summary):
    """The state with the closing summary of a release before 5.19."""
    losses = [row["loss"] for row in state["log_history"] if "loss" in row]
    row = {
        "step": state["global_step"],
        "train_runtime": runtime,
        "train_steps_per_second": round(state["max_steps"] / runtime, 3),
        "train_samples_per_second": round(batch * state["max_steps"] / runtime, 3),
        "train_loss": sum(losses) / len(losses),
    }
    return {**state, "log_history": [*state["log_history"], row | summary]}


def dpo_state(chosen=lambda s: -0.3 * s / 400, rejected=lambda s: -2.0 * s / 400, metrics=None, **arguments):
    def margin(step):
        return _at(chosen, step) - _at(rejected, step)

    base = {
        "loss": noisy(lambda s: math.log1p(math.exp(-margin(s))), 0.002),
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": margin,
        "rewards/accuracies": lambda s: 0.5 + 0.3 * s / 400,
        "logps/chosen": noisy(lambda s: -200 + 10 * _at(chosen, s), 0.05, seed=2),
        "logps/rejected": noisy(lambda s: -220 + 10 * _at(rejected, s), 0.05, seed=3),
    }
    return make_state(metrics=base | (metrics or {}), **arguments)


def learning(step):
    return 0.2 + 0.5 * (1 - math.exp(-step / 150))


def grpo_state(task=None, form=None, metrics=None, **arguments):
    task = noisy(learning, 0.05) if task is None else task
    form = (lambda s: min(1.0, 0.5 + s / 60)) if form is None else form
    kl = noisy(lambda s: 0.05 * s / 400, 0.1, seed=4)
    base = {
        "loss": lambda s: 0.04 * kl(s),
        "kl": kl,
        "reward": lambda s: _at(task, s) + _at(form, s),
        "reward_std": 0.3,
        "frac_reward_zero_std": 0.2,
        "rewards/accuracy/mean": task,
        "rewards/format/mean": form,
        "completions/mean_length": noisy(lambda _: 120, 0.05, seed=5),
        "completions/clipped_ratio": 0.02,
        "entropy": noisy(lambda s: 0.8 - 0.3 * s / 400, seed=6),
    }
    return make_state(metrics=base | (metrics or {}), **arguments)


def ppo_state(kl=lambda s: 8 * s / 400, **arguments):
    scores = noisy(learning, 0.05)
    metrics = {
        "loss": None,
        "grad_norm": None,
        "objective/kl": kl,
        "objective/scores": scores,
        "loss/value_avg": 0.4,
        "loss/policy_avg": -0.01,
        "objective/non_score_reward": lambda s: -0.05 * _at(kl, s),
        "episode": lambda s: 16 * s,
    }
    return make_state(metrics=metrics, **arguments)


def as_text(state):
    return json.dumps(state, indent=2, sort_keys=True) + "\n"


def save(folder, state):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(state if isinstance(state, str) else as_text(state))
    return folder


def grpo_sweep(folder):
    """Four rates, five seeds and two checkpoints each. Run 7 collapses after its first checkpoint."""
    for place in range(20):
        rate = 1 + place % 4
        task = noisy(lambda step, rate=rate: learning(step) * (1 + rate / 10), 0.05, seed=place)
        task = after(300, noisy(lambda _: 0.02), task) if place == 7 else task
        metrics = {"learning_rate": lambda step, rate=rate: cosine(step, 400, float(f"{rate}e-6"))}
        for step in (200, 400):
            save(
                folder / f"run-{place}" / f"checkpoint-{step}", grpo_state(task, metrics=metrics, until=step)
            )
    return folder


def load(content, beside=None, **arguments):
    """Read a state, text or bytes through a real file, with other files beside it."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in {"trainer_state.json": content, **(beside or {})}.items():
            data = as_text(data) if isinstance(data, dict | list) else data
            Path(folder, name).write_bytes(data.encode() if isinstance(data, str) else data)
        return runlore.load(Path(folder, "trainer_state.json"), **arguments)


def explain(content, beside=None, **arguments):
    return runlore.explain(load(content, beside), **arguments)


def values(report):
    return {name: setting.value for name, setting in report.recipe.items()}


def alarms(report):
    return {finding.rule for finding in report.findings if finding.severity != "note"}


def outcome_of_damage(content, edits):
    """The verdict on a log spliced by (place, length, patch) edits, or the error that refuses it."""
    for place, length, patch in edits:
        content = content[:place] + patch + content[place + length :]
    try:
        return explain(content).verdict
    except runlore.RunloreError as error:
        return str(error)


def table(losses, held_out, accuracies=()):
    """A finished notebook run that evaluates once an epoch."""
    columns = [range(1, len(losses) + 1), losses, held_out, *[accuracies] * bool(accuracies)]
    header = ["Epoch", "Training Loss", "Validation Loss", "Accuracy"][: len(columns)]
    lines = ("\t".join(map(str, cells)) + "\n" for cells in (header, *zip(*columns, strict=True)))
    return f"[900/900 05:00, Epoch {len(losses)}/{len(losses)}]\n" + "".join(lines)
