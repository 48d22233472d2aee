"""Faults that show in the size of the loss: too high, too low, or that of a guess."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import rate_change, scaled_rate
from runlore.rules._base import DESCENDING, SUPERVISED, Unchecked, require_rows, rule
from runlore.rules._signals import live_loss, shift, step_before, steps_covered
from runlore.series import Series
from runlore.stats import final_stretch, mean, median, running_median, tail
from runlore.words import count, number, percent

_VOCABULARIES = (30_522, 32_000, 49_152, 50_257, 65_024, 100_352, 128_256, 151_936, 200_064, 256_000)
# Real language models lose 3 to 7 nats per wrong token, counting the right ones' share.
_MOST_LOSS_PER_MISS = 14


def _vocabulary_guessed_at(loss: float, within: float) -> int | None:
    size = min(_VOCABULARIES, key=lambda size: abs(loss - math.log(size)))
    return size if abs(loss / math.log(size) - 1) <= within else None


@rule(DESCENDING, needs=["loss"], explains=["initial-loss-too-high"], seen=True)
def loss_scaled_by_accumulation(facts: Facts, *, min_ratio: float = 2.5) -> Iterator[Finding]:
    """The loss is summed over accumulated batches instead of averaged.

    Signature: Training loss is a steady `min_ratio` or more times the `eval_loss` beside it (or twice, if
    the accumulation is 2); or DPO starts at a multiple of ln 2; or the loss is far too high for its token
    accuracy. Releases before 4.46 do not have the fault.
    Causes:
    - transformers 4.46 or 4.47, which scale some models' losses wrongly.
    - A model or `compute_loss` that accepts `num_items_in_batch` and ignores it. If so, the gap vanishes at
      accumulation 1.
    Fix: Divide a custom loss by `num_items_in_batch` or set
    `trainer.model_accepts_loss_kwargs = False`; on 4.46 or 4.47, upgrade. The model usually still converges,
    but clipping bites harder.
    Harmless: A summed loss such as CTC, where `eval_loss` is as large, and the smaller gap that dropout
    leaves.
    """
    loss, steps = live_loss(facts), facts.recipe.get("gradient_accumulation_steps")
    if (
        facts.release.before(4, 46)
        or not len(loss)
        or (steps and steps.value == 1 and steps.certainty != "estimate")
    ):
        return
    # An easy set among several has a low loss of its own, so the hardest one is the judge.
    by_set = [
        ratios for name in facts.eval_loss_names[:50] if len(ratios := _ratios_to(facts.run[name], loss))
    ]
    ratios = min(by_set, key=median, default=np.empty(0))
    accuracy = facts.run["mean_token_accuracy"].finite.at(loss.steps)
    per_miss = (loss.values / np.maximum(1 - accuracy, 0.02))[accuracy > 0.5]
    if len(ratios):
        factor = median(ratios)
        doubled = (
            steps is not None and steps.value == 2 and len(ratios) > 1 and (np.abs(ratios - 2) < 0.25).all()
        )
        if not (
            doubled or (factor >= min_ratio and ratios.min() > 0.6 * factor and median(loss.values) > 0.1)
        ):
            return
        sign = (
            f"Training loss is about {number(factor, 2)} times the eval_loss beside it, "
            f"at {count(len(ratios), 'evaluation')}"
        )
    elif multiple := _multiple_of_ln2(facts, loss):
        factor, sign = (
            multiple,
            f"The loss starts at {number(loss.values[0], 4)}, "
            f"{multiple} times the 0.693 of an untrained pair",
        )
    elif len(per_miss) >= 3 and median(per_miss) > _MOST_LOSS_PER_MISS and median(loss.values) > 2:
        factor, sign = (
            math.nan,
            f"A loss of {number(median(loss.values))} is far too high for its token accuracy",
        )
    elif not np.isfinite(accuracy).any() and facts.objective != "dpo":
        raise Unchecked("no eval_loss")
    else:
        return
    known = (
        f" The accumulation is {'' if steps.certainty in ('given', 'exact') else 'probably '}{steps.value}."
        if steps
        else ""
    )
    yield Finding(
        "warning",
        f"{sign}.{known}",
        evidence={"factor": None if math.isnan(factor) else factor},
        causes=loss_scaled_by_accumulation.page.causes[facts.release.since(4, 48) :],
    )


def _ratios_to(held_out: Series, loss: Series) -> np.ndarray:
    evaluated = held_out.finite[-50:]
    ratios = []
    for step, value in zip(evaluated.steps.tolist(), evaluated.values.tolist(), strict=True):
        row = int(loss.steps.searchsorted(step, side="right"))
        # A row lags a falling loss, so the lower side is the fair one, and the first row is no side at all.
        sides = [loss.values[max(1, row - 5) : row], loss.values[max(1, row) : row + 5]]
        if value > 0 and (levels := [mean(side) for side in sides if len(side)]) and step >= loss.steps[0]:
            ratios.append(min(levels) / value)
    return np.array(ratios)


def _multiple_of_ln2(facts: Facts, loss: Series) -> int | None:
    margin = facts.run["rewards/margins"].at(loss.steps[:1])[0]
    multiple = round(loss.values[0] / math.log(2))
    usual = multiple in (2, 4, 8, 16, 32, 64, facts.setting("gradient_accumulation_steps")) and multiple > 1
    close = abs(loss.values[0] - multiple * math.log(2)) < 0.005 * multiple
    plain = facts.objective == "dpo" and "nll_loss" not in facts.run
    return multiple if plain and usual and close and abs(margin) < 0.02 else None


@rule(SUPERVISED, needs=["loss", "mean_token_accuracy"], seen=False)
def initial_loss_too_high(facts: Facts, *, min_loss: float = 5) -> Iterator[Finding]:
    """A language model starts far worse than a pretrained one should.

    Signature: In a log with token accuracy, the first loss is above `min_loss`. It is a note if the loss
    then comes down, and a warning if it is still that high after 100 steps.
    Causes:
    - Labels shifted twice, or padding counted as labels. If so, a decoded batch shows it.
    - A missing BOS token or the wrong chat template. If so, the base model's own loss on that text is as
      high.
    - New tokens whose embeddings are untrained. If so, it falls quickly.
    Fix: Decode a batch. Pass `labels=input_ids` unshifted with padding at -100, and use the model's own
    template.
    Harmless: Training from scratch, which starts at the logarithm of the vocabulary size, with no accuracy.
    """
    loss = live_loss(facts)
    if not facts.from_start or not len(loss):
        raise Unchecked("the log lacks the start of the run")
    first, last = float(loss.values[0]), median(tail(loss.values, 0.2))
    from_scratch = (
        first < 12.8
        and last < 0.97 * first
        and (_vocabulary_guessed_at(first, 0.03) or facts.run["mean_token_accuracy"].values[0] < 0.1)
    )
    if first > min_loss and not from_scratch:
        stays = last > min_loss and loss.steps[-1] >= max(100, facts.warmup_end)
        yield Finding(
            "warning" if stays else "note",
            f"The loss starts at {number(first)}, where a pretrained model gives 0.5 to 3, "
            f"and is {number(last)} at the end.",
            spans=(loss.span(0, -1 if stays else 0),),
            evidence={"first": first, "last": last},
        )


@rule(
    SUPERVISED,
    needs=["loss"],
    explains=["not-learning", "initial-loss-too-high", "constant-prediction", "eval-frozen", "zero-gradient"],
    seen=True,
)
def uniform_output(facts: Facts, *, within: float = 0.01) -> Iterator[Finding]:
    """The model gives every token the same probability.

    Signature: The loss stays `within` that share of the logarithm of a usual vocabulary size, with no
    trend, for 50 steps after warmup, or for 3 rows beside a `grad_norm` near 0.
    Causes:
    - The output head is zeroed or was not loaded. If so, loading warns of missing weights.
    - A badly converted checkpoint. If so, it generates noise before any training.
    - A model trained from scratch at far too low a rate.
    Fix: Generate from the model before training, and read the warnings about weights that were not loaded.
    Harmless: A run from scratch that starts there and falls.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 3, "loss")
    level = median(loss.values[-5:])
    onset = final_stretch(np.abs(loss.values - level) <= 0.004 * abs(level))
    if not (size := _vocabulary_guessed_at(level, within)) or len(loss) - onset < 3:
        return
    stuck = loss[onset:]
    no_gradient = median(facts.run["grad_norm"].finite.between(stuck.steps[0]).values) < 0.01
    warm = stuck.between(facts.warmup_end + 1)
    if abs(shift(stuck.values).change) < 0.002 * level and (
        no_gradient or (len(warm) > 2 and steps_covered(facts, warm) >= 50)
    ):
        yield Finding(
            "error",
            f"The loss stays at {number(level, 4)} from {facts.at(stuck.steps[0])} on, "
            "which is a blind guess "
            f"among about {size:,} tokens.",
            spans=(stuck.span(),),
            evidence={"loss": level, "vocabulary": size},
            last_good_step=step_before(loss, onset) if onset or facts.from_start else None,
        )


@rule(SUPERVISED, explains=["not-learning", "best-checkpoint-lost", "overfitting"], seen=False)
def constant_prediction(facts: Facts, *, min_evaluations: float = 3) -> Iterator[Finding]:
    """The model gives one answer to everything.

    Signature: Over the last `min_evaluations` evaluations the loss is flat, and accuracy repeats exactly
    at the loss of a guess or below its earlier best, or F1 or MCC is 0, or the word error rate is 1.
    Causes:
    - Too high a rate for a large encoder. If so, it was good first and then collapsed, or another seed works.
    - Wrong or shuffled labels. If so, it was never good, at any rate.
    Fix: Lower `learning_rate`, warm up over a tenth of the run, and check a few labels by eye.
    Harmless: The first steps, and a word error rate of 1 while a CTC loss still falls.
    """
    names = [
        name for name in facts.run.metrics if name.startswith("eval_") and name.endswith(tuple(_BLANK_SIGNS))
    ]
    if not names:
        raise Unchecked("no eval_accuracy")
    for name in names[:50]:
        score = facts.run[name].finite
        onset = final_stretch(np.abs(score.values - score.values[-1:]) < 1e-9)
        if len(score) - onset < max(min_evaluations, 2) or "token" in name:
            continue
        loss = live_loss(facts).between(score.steps[onset] + 1).values
        if len(loss) < 2 or shift(loss, 0.3).change < -0.03 * abs(median(loss)):
            continue
        blank = next(test for suffix, test in _BLANK_SIGNS.items() if name.endswith(suffix))
        if blank(float(score.values[-1]), float(score.values.max()), median(loss)):
            yield Finding(
                "error",
                f"{name} is exactly {number(score.values[-1], 4)} at "
                f"{count(len(score) - onset, 'evaluation')} from "
                f"{facts.at(score.steps[onset])} on, and the loss is flat at {number(median(loss))}.",
                f"Try {scaled_rate(facts, 1 / 4)} with a tenth of the run as warmup, "
                "and check a few labels by eye.",
                (score.span(onset),),
                {"metric": name, "value": score.values[-1], "loss": median(loss)},
                changes=rate_change(facts, 1 / 4),
                last_good_step=step_before(score, onset),
            )
            return


def _majority_guess(accuracy: float, best: float, loss: float) -> bool:
    """The loss of always giving the label frequencies is at least the entropy of "majority or not"."""
    if not 0 < accuracy < 0.97:
        return False
    entropy = -accuracy * math.log(accuracy) - (1 - accuracy) * math.log(1 - accuracy)
    return best > accuracy + 0.1 or loss > 0.93 * max(entropy, -math.log(accuracy))


# Each takes the repeated score, the highest it ever was, and the loss.
_BLANK_SIGNS: dict[str, Callable[[float, float, float], bool]] = {
    "accuracy": _majority_guess,
    "f1": lambda score, _, __: score == 0,
    "matthews_correlation": lambda score, _, __: score == 0,
    "mcc": lambda score, _, __: score == 0,
    "wer": lambda score, _, __: score in (1, 100),
    "cer": lambda score, _, __: score in (1, 100),
}


@rule(SUPERVISED, needs=["loss", "mean_token_accuracy"], seen=False)
def label_leakage(facts: Facts, *, max_loss: float = 0.05) -> Iterator[Finding]:
    """A language model predicts unseen text almost perfectly, so it may be seeing its targets.

    Signature: Within the first third of the first epoch the loss falls below `max_loss` and stays, with
    token accuracy over 0.98. It is a note, or a warning if the model began no better than a blind guess.
    Causes:
    - A broken causal mask. If so, generation is poor despite the loss, and another `attn_implementation`
      changes it.
    - Duplicated rows, or padding counted as labels. If so, a decoded batch shows it.
    Fix: Generate from a checkpoint. If the text is poor, try `attn_implementation="eager"` and inspect the
    labels.
    Harmless: Short, fixed answers, which a model does learn that fast.
    """
    loss = live_loss(facts)
    require_rows(len(loss), 5, "loss")
    onset = final_stretch(running_median(loss.values, 3) < max_loss)
    if len(loss) - onset < 3 or not facts.from_start or loss.values[0] < 10 * max_loss:
        return
    epoch = float(facts.epochs_at(loss.steps[onset : onset + 1])[0])
    accuracy = median(facts.run["mean_token_accuracy"].finite.between(loss.steps[onset]).values)
    if epoch < 1 / 3 and accuracy > 0.98:
        yield Finding(
            "warning" if loss.values[0] > 8 else "note",
            f"The loss is under {number(max_loss)} from {facts.at(loss.steps[onset])}, "
            f"{percent(epoch)} into the first epoch, "
            f"with token accuracy {number(accuracy)}. Are the answers that easy, or can the model see them?",
            spans=(loss.span(onset),),
            evidence={"epoch": epoch, "token_accuracy": accuracy},
        )
