"""Faults of arithmetic: NaN, overflow, and gradients that never arrive."""

from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import BF16, rate_change, scaled_rate
from runlore.rules._base import DESCENDING, EVERY_OBJECTIVE, GROUPED, SUPERVISED, rule
from runlore.rules._signals import evaluation_improves, improves, not_finite_at, shift, spans_of, step_before
from runlore.series import Series
from runlore.stats import Flags, Floats, final_stretch, mean, median, true_spans
from runlore.words import count, number, percent

_DEAD_RUN_EFFECTS = (
    "constant-prediction", "divergence", "dpo-stuck-at-ln2", "eval-frozen",
    "eval-loss-nan", "grad-norm-spike", "loss-spike", "not-learning", "preference-nan", "reward-collapse",
    "reward-flat", "zero-gradient", "best-checkpoint-lost", "completions-hit-cap",
    "grpo-zero-reward-variance",
)  # fmt: skip
# Rounded to four decimals, a loss can slide to 0.0, but not from this high in one row.
_ORDINARY_LOSS = 0.01


@rule(EVERY_OBJECTIVE, needs=["loss"], explains=_DEAD_RUN_EFFECTS, seen=True)
def nan_shown_as_zero_loss(facts: Facts, *, min_rows: float = 3) -> Iterator[Finding]:
    """The weights became NaN. By default the Trainer logs that as a loss of 0.0.

    Signature: The loss is 0.0 or NaN to the end of the log, beside a NaN `grad_norm` or `eval_loss`.
    Without those, it must drop to 0.0 from an ordinary value and stay for `min_rows` rows.
    Causes:
    - fp16 overflow in a model pretrained in bf16. If so, the same run is fine with `bf16=True`.
    - Too high a rate. If so, the onset is near the rate's peak, after growing gradient norms.
    - One bad example. If so, the onset comes after as many samples at another batch size.
    Fix: Restart from before the onset with `bf16=True, fp16=False` and a lower `learning_rate`.
    Harmless: A gradual slide to 0.0, or GRPO's zero loss, both with a finite `grad_norm`.
    """
    loss = facts.run["loss"]
    onset = final_stretch((loss.values == 0) | ~np.isfinite(loss.values))
    if onset == len(loss):
        return
    norms = facts.run["grad_norm"].between(loss.steps[onset])
    if final_stretch(~np.isfinite(norms.values)) < len(norms) and np.isfinite(norms.values[0]):
        # A loss that was rightly zero (GRPO's) died only when its gradients did.
        onset = int(loss.steps.searchsorted(norms.steps[final_stretch(~np.isfinite(norms.values))]))
    if onset == len(loss):
        return
    dead = loss[onset:]
    if not onset and len(norms) and not norms.values.any():
        # With the Trainer's filter off, a batch without labels shows as NaN.
        return
    proof = _proof_of_nan(facts, dead)
    # A loss that really reached zero leaves small gradients that still vary.
    late, usual = norms.finite.values[-20:], median(facts.run["grad_norm"].finite.values[: max(onset, 1)])
    converged = len(set(late.tolist())) > 1 and not median(late) > 0.1 * usual
    sudden = (
        onset > 0
        and min(loss.values[onset - 1] * 5, median(loss[max(0, onset - 3) : onset].finite.values))
        > _ORDINARY_LOSS
    )
    if facts.is_reinforcement:
        # A rightly zero loss beside an overflow or two is fp16 finding its scale.
        if not proof or (len(dead) < min_rows and np.isfinite(dead.values).all()):
            return
    elif not proof and (converged or not sudden or len(dead) < min_rows):
        return
    shown = "NaN" if not np.isfinite(dead.values[-1]) else "exactly 0.0"
    before = f", after {number(loss.values[onset - 1])}" if onset else ""
    verdict = f"{proof}: the weights are ruined" if proof else "That is how the Trainer logs NaN"
    yield Finding(
        "error" if len(dead) > 1 else "warning",
        f"The loss is {shown} from {facts.at(dead.steps[0])} on ({count(len(dead), 'row')}){before}. "
        f"{verdict}.",
        f"Restart from before the onset with `bf16=True, fp16=False` and {scaled_rate(facts, 1 / 3)}.",
        (dead.span(),),
        {
            "first_step": dead.span()[0],
            "rows": len(dead),
            "loss_before": loss.values[onset - 1] if onset else None,
        },
        changes=BF16 | rate_change(facts, 1 / 3),
        last_good_step=_last_finite_step(facts, step_before(loss, onset))
        if onset or facts.from_start
        else None,
    )


def _proof_of_nan(facts: Facts, dead: Series) -> str | None:
    for name in ("grad_norm", *facts.eval_loss_names):
        later = facts.run[name].between(dead.steps[0]).values
        if (
            len(later)
            and not np.isfinite(later[-1])
            and (name == "grad_norm" or not facts.run["grad_norm"].between(dead.steps[0]))
        ):
            return f"{name} is {number(later[-1])} there"
    return None if np.isfinite(dead.values[-1]) else "Nothing finite follows"


def _last_finite_step(facts: Facts, step: int) -> int:
    """The last row before the onset still averages good steps, though its own may have been the fatal one."""
    norms = facts.run["grad_norm"].between(0, step)
    return step_before(norms, final_stretch(~np.isfinite(norms.values))) if len(norms) else step


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate|grad_norm"],
    explains=(
        "nan-shown-as-zero-loss",
        "warmup-too-long",
        "run-ended-early",
        "schedule-length-mismatch",
        *_DEAD_RUN_EFFECTS,
    ),
    seen=True,
)
def fp16_overflow_stall(facts: Facts, *, min_steps: float = 40, min_share: float = 0.1) -> Iterator[Finding]:
    """fp16's loss scaler skips step after step, so nothing is learnt.

    Signature: The rate stays at 0, or stands still inside a moving schedule, or `grad_norm` is not finite,
    for `min_steps` steps; or over `min_share` of a run's steps were skipped. Three rows are enough where
    the loss is 0.0 or in the hundreds too.
    Causes:
    - The forward pass overflows, as in a model pretrained in bf16. If so, the loss is 0.0 or huge.
    - Only the gradients overflow, as with 8-bit weights on a V100. If so, the loss looks sane.
    Fix: Set `bf16=True, fp16=False`. Without bf16 hardware, set `fp16=False`.
    Harmless: A rate of 0 on the first or last row, and up to about 30 early skips while the scaler finds its
    range.
    """
    series = facts.run[facts.run.first_of("learning_rate", "grad_norm")]
    loss = facts.run["loss"].at(series.steps)
    absurd = ((loss == 0) & (not facts.is_reinforcement)) | (np.abs(loss) > 100)
    least = min_steps if facts.run.has_steps else min_steps / 4
    for first, last in true_spans(_stalled_rows(facts, series, loss))[:1000]:
        rows, steps = last - first + 1, series.span(first, last)[1] - int(series.steps[first]) + 1
        # Without steps, a quarter of an epoch stands for "long".
        epochs = 0 if facts.run.has_steps else float(np.ptp(facts.epochs_at(series.steps[[first, last]])))
        if ((steps >= least or epochs >= 0.25) and rows > 2) or (
            rows >= 3 and mean(absurd[first : last + 1]) > 0.5
        ):
            value, to_end = series.values[first], last == len(series) - 1
            still = np.isfinite(value) and value == series.values[last]
            sign = f"The rate stays at {number(value)}" if still else "grad_norm is not finite"
            yield Finding(
                "error" if to_end else "warning",
                f"{sign} from {facts.at(series.steps[first])} to {series.steps[last]:,}: "
                "those optimiser steps were skipped.",
                spans=(series.span(first, last),),
                evidence={"steps": steps},
                changes=BF16,
                last_good_step=step_before(series, first) if to_end and (first or facts.from_start) else None,
            )
            return
    norm = facts.run["grad_norm"]
    overflows = not_finite_at(norm, norm.steps) & (np.abs(facts.run["loss"].finite.at(norm.steps)) > 0)
    if facts.run.crash and facts.run.crash.kind == "loss-scale":
        yield Finding(
            "error", "Gradients overflowed at every loss scale, until DeepSpeed gave up.", changes=BF16
        )
        return
    if not facts.rates.skips and overflows.sum() >= min_steps / 2 and mean(overflows) > 2 * min_share:
        message = (
            f"grad_norm is not finite in {percent(mean(overflows))} of the rows: those steps were skipped."
        )
        yield Finding(
            "warning",
            message,
            spans=spans_of(norm, overflows),
            evidence={"share": mean(overflows)},
            changes=BF16,
        )
        return
    skipped, total = sum(skips for _, skips in facts.rates.skips), max(facts.run.last_step, 1)
    longest = max((event.count for event in facts.events if event.kind == "skipped-step"), default=0)
    if longest >= max(min_steps, 0.01 * total) or (skipped >= min_steps / 2 and skipped > min_share * total):
        yield Finding(
            "warning",
            f"The rate lags its schedule by {count(skipped, 'step')}: "
            f"{percent(skipped / total)} of the run was skipped.",
            spans=((facts.rates.skips[0][0], facts.rates.skips[-1][0]),),
            evidence={"steps": skipped},
            changes=BF16,
        )


def _stalled_rows(facts: Facts, series: Series, loss: Floats) -> Flags:
    norm = facts.run["grad_norm"]
    overflow = not_finite_at(norm, series.steps)
    # Had those gradients been applied, the loss would be NaN too.
    survived: Flags = overflow & (loss != 0) & np.isfinite(loss)
    if series is norm:
        return survived
    rate = series.values
    still = np.diff(rate, prepend=rate[0]) == 0
    unstarted = (rate != 0).cumsum() == 0
    # A rate printed with too few decimals reads 0 in a run that learns.
    if unstarted.any() and improves(
        facts.run["loss"].finite.between(0, series.steps[unstarted][-1]).values, -1
    ):
        unstarted[:] = False
    should_move = not still.all() and (facts.rates.fit is None or bool(facts.rates.skips))
    dead = overflow | ((loss == 0) & (not facts.is_reinforcement) & (not len(norm)))
    # A rate that moves beside such gradients tells of a stall only if nothing is learnt.
    futile = survived & (not improves(loss[survived], -1))
    stalled: Flags = unstarted | futile | (still & (survived | (should_move & (rate > 0) & dead)))
    return stalled


@rule(
    EVERY_OBJECTIVE,
    needs=["grad_norm", "loss"],
    explains=("nan-shown-as-zero-loss", *_DEAD_RUN_EFFECTS),
    seen=False,
)
def deepspeed_frozen_grad_norm(facts: Facts, *, min_rows: float = 5) -> Iterator[Finding]:
    """DeepSpeed logs one constant in place of a NaN gradient norm.

    Signature: `grad_norm` is one nonzero value on the last `min_rows` rows (two, if it is 1.0 or 1.414), and
    the loss is 0.0.
    Causes:
    - ZeRO-2 with both `overlap_comm` and `contiguous_gradients` on. If so, it goes away with the first off.
    - Any cause of `nan-shown-as-zero-loss`, if it stays.
    Fix: Restart from before the onset with `"overlap_comm": false` in DeepSpeed's `zero_optimization`.
    Harmless: A repeated norm beside a loss that moves. It is not clipping at work: the norm is logged before
    that.
    """
    norm = facts.run["grad_norm"]
    frozen = (norm.values == norm.values[-1]) & (facts.run["loss"].at(norm.steps) == 0)
    onset = final_stretch(frozen)
    # A placeholder of 1 for each parameter group adds up to the root of a whole number.
    placeholder = min(abs(norm.values[-1] - groups**0.5) for groups in (1, 2, 3)) < 1e-3
    if (
        norm.values[-1] != 0
        and np.isfinite(norm.values[-1])
        and len(norm) - onset >= (2 if placeholder else min_rows)
    ):
        yield Finding(
            "error",
            f"grad_norm is exactly {number(norm.values[-1], 4)} and the loss 0.0 from "
            f"{facts.at(norm.steps[onset])} on. "
            "Some DeepSpeed versions log a constant where the norm is NaN.",
            spans=(norm.span(onset),),
            evidence={"grad_norm": norm.values[-1], "rows": len(norm) - onset},
            last_good_step=step_before(norm, onset) if onset or facts.from_start else None,
        )


@rule(SUPERVISED, needs=["loss"], explains=_DEAD_RUN_EFFECTS, seen=True)
def all_labels_masked(facts: Facts, *, min_share: float = 0.05) -> Iterator[Finding]:
    """Batches have no token to learn from.

    Signature: The loss is 0.0 from the first row, with a `grad_norm` of 0 or NaN; or exact zeros make up
    `min_share` of the rows among ordinary losses (a note if fewer).
    Causes:
    - Truncation cuts off the answer. If so, prompts, with their image tokens, are longer than `max_length`.
    - The response marker does not match the chat template. If so, short examples are all -100 too.
    Fix: Decode one batch's labels, then raise `max_length` or correct the response template.
    Harmless: A loss that slides to 0.0, and any reinforcement-learning loss.
    """
    loss, norm = facts.run["loss"], facts.run["grad_norm"]
    zero = (loss.values == 0) | (np.isnan(loss.values) & (norm.at(loss.steps) == 0))
    if zero.all():
        if norm.finite.values.any():
            return
        accuracy = facts.run["mean_token_accuracy"].values
        if accuracy.any() and np.isfinite(accuracy).all():
            return
        if len(norm) or len(accuracy) or len(loss) >= 3:
            gradient = f", and grad_norm is {number(norm.values[0])}" if len(norm) else ""
            shown = "NaN" if np.isnan(loss.values[-1]) else "exactly 0.0"
            doubt = ", or else the weights are NaN" if not len(norm.finite) and not len(accuracy) else ""
            yield Finding(
                "error" if facts.from_start or len(norm) else "warning",
                f"The loss is {shown} in every row{gradient}: no token carries a label{doubt}.",
                spans=(loss.span(),),
                evidence={"rows": len(loss)},
                last_good_step=0 if facts.from_start else None,
            )
        return
    # Zeros to the end are NaN weights, and zeros among tiny losses are rounding.
    rows = np.flatnonzero(zero[: final_stretch(zero)])
    others = np.flatnonzero(~zero)
    after = others[np.minimum(others.searchsorted(rows), len(others) - 1)]
    before = others[np.maximum(others.searchsorted(rows) - 1, 0)]
    isolated = np.zeros(len(loss), bool)
    isolated[rows] = np.minimum(loss.values[before], loss.values[after]) > 5 * _ORDINARY_LOSS
    smallest = np.nanmin(np.abs(np.append(loss.values[others], np.inf)))
    if isolated.sum() >= 3 and smallest > _ORDINARY_LOSS / 10:
        yield Finding(
            "warning" if mean(isolated) >= min_share else "note",
            f"{count(int(isolated.sum()), 'row')} ({percent(mean(isolated))}) show a loss of exactly 0.0 "
            "among ordinary ones: "
            "those batches had no label.",
            spans=spans_of(loss, isolated),
            evidence={"share": mean(isolated)},
        )


@rule((*DESCENDING, *GROUPED), needs=["grad_norm"], explains=_DEAD_RUN_EFFECTS, seen=True)
def zero_gradient(facts: Facts, *, min_rows: float = 5) -> Iterator[Finding]:
    """There is something to learn, but no gradient reaches the weights.

    Signature: `grad_norm` is exactly 0 on the last `min_rows` rows beside a nonzero loss that does not
    fall. In GRPO two rows are enough, if rewards differ within groups and `kl` stays 0. Three get a note.
    Causes:
    - Reentrant gradient checkpointing with frozen inputs. If so, it goes away with checkpointing off.
    - A frozen adapter. If so, `print_trainable_parameters()` shows none.
    - A loss that was detached and then forced to require a gradient.
    Fix: Set `gradient_checkpointing_kwargs={"use_reentrant": False}`, and load adapters with
    `is_trainable=True`.
    Harmless: A norm of 0 beside a loss that clearly falls, which some DeepSpeed stages log.
    """
    norm = facts.run["grad_norm"]
    onset = final_stretch(norm.values == 0)
    if onset == len(norm):
        return
    since, rows = int(norm.steps[onset]), len(norm) - onset
    if facts.is_reinforcement:
        uniform = facts.run["frac_reward_zero_std"].finite.between(since).values
        spread = facts.run["reward_std"].finite.between(since).values
        signal = mean(uniform) < 0.8 if len(uniform) else mean(spread > 0) > 0.5
        kl = facts.run["kl"].finite.between(since).values
        learning = bool(onset == 0 and kl.any()) or improves(facts.run["reward"].finite.between(since).values)
        enough = rows >= (2 if len(kl) and not kl.any() else min_rows)
    else:
        loss = facts.run["loss"].finite.between(since).values
        signal = median(np.abs(loss)) > _ORDINARY_LOSS
        change = shift(loss)
        learning = (improves(loss, -1) and change.late < 0.99 * loss[:3].max()) or evaluation_improves(
            facts, since
        )
        enough = rows >= min_rows
    if signal and (enough or (onset == 0 and rows >= 3)) and not learning:
        why = "rewards differ within groups" if facts.is_reinforcement else "the loss is not"
        yield Finding(
            "error" if enough else "note",
            f"grad_norm is exactly 0 from {facts.at(since)} on ({count(rows, 'row')}), though {why}: "
            "the weights do not change.",
            spans=(norm.span(onset),),
            evidence={"rows": rows},
            last_good_step=step_before(norm, onset) if onset or facts.from_start else None,
        )
