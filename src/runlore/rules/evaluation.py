"""Faults that evaluation shows, and faults of the evaluation itself."""

import math
from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.recover.selection import evaluation_scores
from runlore.report import Finding
from runlore.roles import direction_of
from runlore.rules._advice import (
    evaluate_by_steps,
    length_change,
    rate_change,
    scaled_rate,
)
from runlore.rules._base import DESCENDING, EVERY_OBJECTIVE, Unchecked, require_rows, rule
from runlore.rules._signals import live_loss, spans_of, task_scores
from runlore.series import Series
from runlore.stats import final_stretch, mean, median, noise, tail
from runlore.words import count, number, percent


def _evaluated(facts: Facts) -> dict[str, Series]:
    """Each set's loss, without a closing evaluation of the reloaded best model."""
    if not facts.eval_loss_names:
        raise Unchecked("no eval_loss")
    series = {name: facts.run[name] for name in facts.eval_loss_names[:50]}
    return {name: one[np.diff(one.steps, prepend=-1) > 0] for name, one in series.items()}


@rule(DESCENDING, explains=["best-checkpoint-lost", "epoch-staircase"], seen=True)
def overfitting(facts: Facts, *, min_rise: float = 0.05) -> Iterator[Finding]:
    """Held-out loss rises while training loss falls.

    Signature: The last two evaluations are above the lowest by `min_rise` and by three times their noise,
    and training loss fell meanwhile. It is a note if a task metric still improves, if only the last one is
    up, or if early stopping ended the run. Without evaluation, 10 epochs that end near zero loss get a note.
    Causes:
    - Too many passes over too little data. If so, the rise begins just after an epoch end.
    - Too high a rate, or held-out data unlike the training data. If so, it begins within the first epoch.
    Fix: Keep the best checkpoint, cut `num_train_epochs`, and set `load_best_model_at_end=True`.
    Harmless: A held-out loss that rises while accuracy or word error rate improves: select on that metric.
    """
    if not facts.eval_loss_names and (suspicion := _memorised(facts)):
        yield suspicion
        return
    sets = _evaluated(facts)
    require_rows(max(len(series.finite) for series in sets.values()), 2, "eval_loss")
    found = [
        finding for name, series in sets.items() if (finding := _rise(facts, name, series.finite, min_rise))
    ]
    if found:
        worst = max(found, key=lambda finding: (finding.reaches("warning"), finding.evidence["rise"]))
        # Among several sets, one that gets worse while most improve is a trade, not overfitting.
        yield (
            worst
            if 2 * len(found) > len(sets)
            else Finding("note", worst.message, worst.advice, worst.spans, worst.evidence)
        )


def _rise(facts: Facts, name: str, held_out: Series, min_rise: float) -> Finding | None:
    if len(held_out) < 2 or held_out.values.min() <= 0:
        return None
    row = int(held_out.values.argmin())
    low, best, last = float(held_out.values[row]), int(held_out.steps[row]), float(held_out.values[-1])
    loss = live_loss(facts)
    then, now = loss.between(0, best).values, loss.between(best + 1).values
    # Where only evaluation lines were pasted, the rise has to speak for itself.
    falling = bool(len(now)) and mean(tail(now, 0.2)) < (mean(tail(then, 0.1)) if len(then) else now[0])
    # Noise is judged on the later half, away from the opening descent.
    least = max(
        min_rise * low,
        3 * noise(tail(held_out.values, 0.5)) * (len(held_out) >= 10),
        0.005 * abs(float(loss.values[0] if len(loss) else held_out.values[0])),
    )
    above = held_out.values[row + 1 :] - low > least
    if not above[-1:].all() or not len(above) or not (falling or "loss" not in facts.run):
        return None
    epoch = float(facts.epochs_at(held_out.steps[row : row + 1])[0])
    where = f"{facts.at(best)}" + (
        f" (epoch {number(epoch, 2 if epoch < 10 else 3)})" if math.isfinite(epoch) else ""
    )
    message = (
        f"{name} is lowest at {where}, {number(low)}, "
        f"and ends {percent(last / low - 1)} higher at "
        f"{number(last)}{', while training loss falls' if falling else ''}."
    )
    evidence = {"metric": name, "best_step": best, "lowest": low, "last": last, "rise": last / low - 1}
    spans = (held_out.span(row),)
    if better := _still_improving(facts, best):
        advice = f'Select on it: `metric_for_best_model="{better}"`.'
        return Finding("note", f"{message} But {better} still improves.", advice, spans, evidence)
    if facts.progress.status == "stopped-early" and facts.run.state.best_metric is not None:
        return Finding(
            "note",
            message,
            "Nothing: the run stopped early and tracked its best checkpoint.",
            spans,
            evidence,
        )
    changes: dict[str, float]
    epochs = math.ceil(epoch - 0.05) if epoch > 0.5 else 0
    if 0 < epochs < (facts.progress.epochs or 0) - 0.1:
        cut, changes = f"`num_train_epochs={epochs}`", {**length_change(facts, round(best * epochs / epoch))}
    else:
        cut, changes = scaled_rate(facts, 1 / 3), {**rate_change(facts, 1 / 3)}
    advice = f"Next time use {cut}, or `load_best_model_at_end=True` with an `EarlyStoppingCallback`."
    confirmed = len(above) > 1 and (
        above[-2] or (held_out.values[-2] - low > least / 2 and last - low > 2 * least)
    )
    return Finding(
        "warning" if confirmed else "note",
        message,
        advice,
        spans,
        evidence,
        last_good_step=best,
        changes=changes,
    )


def _still_improving(facts: Facts, since: int) -> str | None:
    """A task metric that ends better than at `since` and near its best, if most of them do."""
    scores = task_scores(facts)
    chosen = facts.recipe.get("metric_for_best_model")
    scores = {chosen.value: scores[chosen.value]} if chosen and chosen.value in scores else scores
    better = []
    for name, sign in scores.items():
        series = facts.run[name].finite
        then, later = sign * series.between(0, since).values, sign * series.between(since + 1).values
        if len(then) and len(later):
            gain = mean(tail(later, 0.3)) - then.max()
            if gain > 0.002 * abs(then.max()) and gain > 0.3 * (later.max() - then.max()):
                better.append(name)
    return better[0] if better and 2 * len(better) >= len(scores) else None


def _memorised(facts: Facts) -> Finding | None:
    loss, epochs = facts.run["loss"].finite.values, facts.progress.epochs or 0
    if (
        epochs < 9.5
        or len(loss) < 3
        or not 0 <= (last := median(tail(loss, 0.1))) < min(0.05, 0.05 * loss[0])
    ):
        return None
    return Finding(
        "note",
        f"After {number(epochs)} epochs the loss is {number(last, 2)}. "
        "The model may have memorised its data; "
        "with no evaluation, the log cannot tell.",
        f"Add an `eval_dataset` and {evaluate_by_steps(facts)}.",
        evidence={"epochs": epochs, "loss": last},
    )


@rule(EVERY_OBJECTIVE, explains=["best-checkpoint-lost"], seen=True)
def eval_loss_nan(facts: Facts, *, min_share: float = 0.25) -> Iterator[Finding]:
    """Held-out loss is NaN while training goes on normally.

    Signature: `eval_loss` is not finite at the last evaluation, or at `min_share` of them (a note if fewer).
    Causes:
    - One evaluation batch has no labelled token, usually after truncation. If so, every evaluation is NaN.
    - fp16 overflow in evaluation. If so, it starts later, or comes and goes.
    Fix: Drop or shorten held-out rows longer than `max_length`, or use `bf16=True`. Until then, best-model
    selection and early stopping are blind.
    Harmless: NaN in an auxiliary metric.
    """
    for name, series in _evaluated(facts).items():
        broken = ~np.isfinite(series.values)
        if broken.any():
            how_often = (
                "every evaluation" if broken.all() else f"{broken.sum():,} of {len(series):,} evaluations"
            )
            yield Finding(
                "warning" if broken[-1] or mean(broken) >= min_share else "note",
                f"{name} is {number(series.values[broken][0])} at {how_often}.",
                spans=spans_of(series, broken),
                evidence={"metric": name, "share": mean(broken)},
                causes=() if broken.all() else eval_loss_nan.page.causes[::-1],
            )
            return


@rule(EVERY_OBJECTIVE, seen=True)
def eval_loss_missing(facts: Facts) -> Iterator[Finding]:
    """Evaluation runs but measures nothing.

    Signature: Evaluation rows hold a run time and speeds, and no loss or other score.
    Causes:
    - The Trainer finds no label argument, typically behind a PEFT wrapper. If so, `trainer.label_names` is
      empty.
    - The held-out rows carry no labels.
    Fix: Set `label_names=["labels"]`, and check that held-out rows have labels.
    Harmless: Evaluation by generation alone, which logs its own scores.
    """
    timed = [name for name in facts.run.metrics if name.startswith("eval_") and name.endswith("_runtime")]
    if not timed:
        raise Unchecked("no eval_runtime")
    if not evaluation_scores(facts.run):
        rows = facts.run[timed[0]]
        yield Finding(
            "warning",
            f"{count(len(rows), 'evaluation')} ran and logged no loss or score.",
            evidence={"evaluations": len(rows)},
        )


@rule(DESCENDING, explains=["not-learning", "constant-prediction"], seen=False)
def eval_frozen(facts: Facts, *, min_evaluations: float = 3) -> Iterator[Finding]:
    """Held-out loss does not change in any digit.

    Signature: The last `min_evaluations` values of `eval_loss` are identical at full precision, while the
    rate is above a twentieth of its peak.
    Causes:
    - The weights do not change. If so, training loss is flat too, or repeats each epoch.
    - Evaluation sees stale weights. If so, training loss still falls.
    Fix: Compare two checkpoints' weights, and evaluate one in a fresh process.
    Harmless: Values rounded for the console or to half precision, a rate near 0, and a repeated last
    evaluation.
    """
    rate = facts.run["learning_rate"].finite
    for name, series in _evaluated(facts).items():
        value = float(series.values[-1])
        onset = final_stretch(series.values == value)
        if len(series) - onset < max(min_evaluations, 2) or not 0 < abs(value) < 1e30:
            continue
        # A loss computed in half precision has 11 bits, and repeats by chance.
        coarse = float(f"{value:.5g}") == value or (math.frexp(value)[0] * 2**11).is_integer()
        moving = rate.between(series.steps[onset + 1]).values
        if not coarse and not (len(moving) and moving.max() <= 0.05 * rate.values.max()):
            yield Finding(
                "warning",
                f"{name} is {value!r} to the last digit at {count(len(series) - onset, 'evaluation')} "
                f"from {facts.at(series.steps[onset])} on.",
                spans=(series.span(onset),),
                evidence={"metric": name, "value": value},
            )
            return


@rule(EVERY_OBJECTIVE, seen=False)
def best_checkpoint_lost(facts: Facts, *, min_gap: float = 0.05) -> Iterator[Finding]:
    """The checkpoint that the run keeps as its best is not its best.

    Signature: `best_metric` is the worst value of a metric whose name tells its direction. Or the best
    evaluation is `min_gap` better than the tracked best (or, untracked, the last) and its step was not
    saved: a warning if the folder shows that, and otherwise a note.
    Causes:
    - `greater_is_better` is true by default for any name not ending in "loss", so WER and perplexity are
      inverted.
    - Saves and evaluations are out of step, or `save_total_limit` deleted the best.
    - The best is not tracked unless asked for.
    Fix: Set `load_best_model_at_end=True` and `metric_for_best_model`, with `save_steps` equal to
    `eval_steps`.
    Harmless: A run whose last evaluation is its best, or that selects on another metric.
    """
    chosen, state = facts.recipe.get("metric_for_best_model"), facts.run.state
    if facts.is_reinforcement and not chosen:
        raise Unchecked("no best_metric")
    name = str(chosen.value) if chosen else next(iter(_evaluated(facts)))
    series, sign = facts.run[name].finite, direction_of(name)
    # With a task metric at hand, nobody need be choosing by the loss.
    if not sign or len(series) < 2 or (not chosen and (state.best_metric is not None or task_scores(facts))):
        return
    row = int((sign * series.values).argmax())
    best, step = float(series.values[row]), int(series.steps[row])
    kept = float(series.values[-1]) if state.best_metric is None else state.best_metric
    evidence = {"metric": name, "best_step": step, "best": best, "kept": kept}
    if not abs(kept - best) > min_gap * abs(best):
        return
    if state.best_metric is not None and len(series) > 2 and sign * kept == (sign * series.values).min():
        yield Finding(
            "warning",
            f"best_metric is {number(kept)}, the worst {name} of the run; "
            f"the best is {number(best)} at {facts.at(step)}.",
            f"Set `greater_is_better={sign > 0}`. If `load_best_model_at_end` was on, "
            "the final model is the worst one.",
            evidence=evidence,
        )
    elif facts.run.checkpoints is not None and step not in facts.run.checkpoints:
        message = (
            f"{name} is best at {facts.at(step)} ({number(best)} against {number(kept)}), "
            "and no checkpoint of that step is there."
        )
        yield Finding(
            "warning",
            message,
            evidence=evidence,
            causes=best_checkpoint_lost.page.causes[1:],
        )
    elif state.best_metric is not None or (
        facts.run.checkpoints is None and state.save_steps and step % state.save_steps
    ):
        message = (
            f"{name} is best at {facts.at(step)} ({number(best)} against {number(kept)}), "
            "which may not have been saved."
        )
        yield Finding("note", message, evidence=evidence)
