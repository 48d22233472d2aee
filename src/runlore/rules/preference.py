"""Faults of preference training: DPO, KTO, ORPO, CPO and reward models."""

import math
from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import (
    scaled_rate,
    supervised_term,
)
from runlore.rules._base import GROUPED, Unchecked, require_rows, rule
from runlore.rules._signals import not_finite_at, shift, spans_of, step_before
from runlore.stats import final_stretch, mean, median, tail, true_spans
from runlore.words import count, number, percent

_PAIR = ["rewards/chosen", "rewards/rejected"]


@rule(["dpo", "kto"], needs=_PAIR, explains=["not-learning", "eval-frozen", "zero-gradient"], seen=True)
def dpo_stuck_at_ln2(facts: Facts, *, min_rows: float = 3) -> Iterator[Finding]:
    """The policy never parts from its reference.

    Signature: Both rewards are exactly 0 in every row, `min_rows` of them at a nonzero rate, or in the last
    ten rows. The loss is then ln 2.
    Causes:
    - The reference shares the policy's weights. If so, `grad_norm` is above 0.
    - `beta=0`, or nothing is trainable. If so, `grad_norm` is 0.
    - Truncation leaves no answer tokens. If so, `logps/chosen` is 0.
    - Chosen and rejected are the same text. If so, their log-probabilities are equal.
    Fix: Load `ref_model` separately, or pass None with a `peft_config`.
    Harmless: The first two rows, before any update has had an effect.
    """
    chosen = facts.run["rewards/chosen"]
    onset = final_stretch((chosen.values == 0) & (facts.run["rewards/rejected"].at(chosen.steps) == 0))
    stuck = chosen[onset:]
    updating = int((facts.run["learning_rate"].at(stuck.steps) != 0).sum())
    if updating < (10 if onset else max(min_rows, 1)) or (facts.run.has_steps and stuck.steps[-1] < 5):
        return
    logps, norm = facts.run["logps/chosen"].at(stuck.steps), facts.run["grad_norm"].at(stuck.steps)
    cause, advice = 0, ""
    if (logps == 0).all():
        cause, advice = 2, "Raise `max_length` above the length of the prompts."
    elif (logps == facts.run["logps/rejected"].at(stuck.steps)).all():
        cause, advice = 3, "Check that chosen and rejected differ after formatting and truncation."
    elif (norm == 0).all():
        cause, advice = 1, "Set `beta=0.1`, and load adapters with `is_trainable=True`."
    causes = dpo_stuck_at_ln2.page.causes
    yield Finding(
        "error",
        f"Both rewards are exactly 0 for {count(len(stuck), 'row')} from {facts.at(stuck.steps[0])} on: "
        "the policy equals its reference.",
        advice,
        (stuck.span(),),
        {"rows": len(stuck)},
        causes=(causes[cause], *causes[:cause], *causes[cause + 1 :]),
        last_good_step=step_before(chosen, onset) if onset or facts.from_start else None,
    )


@rule(["dpo"], needs=_PAIR, seen=True)
def dpo_chosen_falling(facts: Facts, *, min_fall: float = 2, min_growth: float = 0.5) -> Iterator[Finding]:
    """The preferred answers become less likely too, only more slowly than the rejected ones.

    Signature: Over the last fifth, `rewards/chosen` is below minus `min_fall`, or is negative while
    `logps/chosen` has grown by `min_growth` in size. From a quarter of `min_fall` it is a note.
    Causes:
    - DPO rewards only the gap, and too high a rate or too low a `beta` lets both sides sink.
    - Chosen and rejected answers share most of their tokens.
    Fix: Read samples from a few checkpoints. Lower `learning_rate`, raise `beta`, or add a supervised term.
    Harmless: Mildly negative rewards, and those of ORPO and SimPO, which are negative by construction.
    """
    chosen = facts.run["rewards/chosen"].finite
    late, rejected = (
        mean(tail(chosen.values, 0.2)),
        mean(tail(facts.run["rewards/rejected"].finite.values, 0.2)),
    )
    # Rewards that were as low from the first step are not measured against the starting policy.
    if not rejected < late < -min_fall / 4 or (
        facts.from_start and chosen.steps[0] <= 10 and chosen.values[0] < late / 2
    ):
        return
    logps = shift(facts.run["logps/chosen"].finite.values, 0.1)
    growth = logps.late / logps.early - 1 if logps.fell() and logps.early < 0 else 0
    onset = int((chosen.values < late / 2).argmax())
    serious = late < -min_fall or growth > min_growth
    yield Finding(
        "warning" if serious else "note",
        f"rewards/chosen falls to {number(late)} (rejected: {number(rejected)})"
        + (f", and logps/chosen from {number(logps.early)} to {number(logps.late)}" if growth else "")
        + (
            ". Such a fall often comes with worse or repetitive text."
            if serious
            else ". A mild fall is usual in DPO."
        ),
        f"Read samples. Then try {scaled_rate(facts, 1 / 3)}, a higher `beta`, or {supervised_term(facts)}."
        if serious
        else "Nothing yet.",
        (chosen.span(onset),),
        {"chosen": late, "rejected": rejected, "logps_growth": growth},
    )


@rule(
    ["dpo", "kto", "orpo", "cpo"],
    needs=["rewards/chosen|rewards/rejected"],
    explains=["nan-shown-as-zero-loss", "eval-loss-nan"],
    seen=False,
)
def preference_nan(facts: Facts) -> Iterator[Finding]:
    """Rewards or log-probabilities are NaN.

    Signature: `rewards/*`, `logps/*` or `log_odds_ratio` is not finite: an error if to the end, a warning if
    in two rows or more, and a note if in one.
    Causes:
    - A prompt longer than `max_length` leaves no answer to average over. If so, values come back afterwards.
    - ORPO's log-odds on a very confident model, in older TRL.
    - NaN weights. If so, values never come back.
    Fix: Filter out prompts near `max_length` or raise it, upgrade TRL, and use `bf16=True`.
    Harmless: Older KTO logs, where a window without one class shows NaN for that side beside a finite loss.
    """
    rows = facts.run[facts.run.first_of(*_PAIR)]
    names = [
        name for name in (*_PAIR, "logps/chosen", "logps/rejected", "log_odds_ratio") if name in facts.run
    ]
    broken = np.zeros(len(rows), bool)
    for name in names:
        broken |= not_finite_at(facts.run[name], rows.steps)
    loss = facts.run["loss"].at(rows.steps)
    dead = (loss == 0) | ~np.isfinite(loss)
    if facts.objective == "kto":
        broken &= dead
    if broken.any():
        onset = final_stretch(broken)
        lasting = len(rows) - onset >= 2
        yield Finding(
            "error" if lasting else "warning" if broken.sum() > 1 or dead[broken].all() else "note",
            f"Rewards or log-probabilities are NaN in {broken.sum():,} of {count(len(rows), 'row')}, "
            "first at "
            f"{facts.at(rows.steps[broken][0])}{', and never recover' if lasting else ''}.",
            spans=spans_of(rows, broken),
            evidence={"share": mean(broken)},
            last_good_step=step_before(rows, onset) if lasting else None,
        )


@rule(
    ["dpo", "cpo", "reward"],
    needs=["loss", "epoch", "rewards/accuracies|accuracy", "rewards/margins|margin"],
    explains=["dpo-chosen-falling"],
    seen=False,
)
def dpo_saturated(facts: Facts, *, max_epoch: float = 0.1, min_margin: float = 5) -> Iterator[Finding]:
    """The pairs are told apart almost at once, so something trivial separates them.

    Signature: Five rows in a row have accuracy of 0.99 and a loss under 0.05, beginning before epoch
    `max_epoch`, and the margin passes `min_margin`.
    Causes:
    - A surface cue such as length or source model. If so, `logps/chosen` and `logps/rejected` are far apart
      from the start.
    - Far too high a rate.
    Fix: Use harder pairs of matched length, lower `learning_rate` or set `label_smoothing=0.1`, and read
    samples.
    Harmless: An accuracy of 1.0 in later epochs, or flipping between 0, 0.5 and 1 at a tiny batch.
    """
    run, loss = facts.run, facts.run["loss"]
    require_rows(len(loss), 5, "loss")
    solved = (run[run.first_of("rewards/accuracies", "accuracy")].at(loss.steps) >= 0.99) & (
        loss.values < 0.05
    )
    first = next((first for first, last in true_spans(solved) if last - first >= 4), None)
    if first is None:
        return
    epoch = float(facts.epochs_at(loss.steps[first : first + 1])[0])
    margin = median(run[run.first_of("rewards/margins", "margin")].finite.between(loss.steps[first]).values)
    if epoch <= max_epoch and margin > min_margin and mean(solved[first:]) > 0.7:
        yield Finding(
            "warning",
            f"From {facts.at(loss.steps[first])}, {percent(epoch)} into the first epoch, "
            "unseen pairs are all ranked right, "
            f"by a margin of {number(margin)}.",
            spans=(loss.span(first),),
            evidence={"epoch": epoch, "margin": margin},
        )


@rule(
    ["dpo", *GROUPED],
    needs=["rewards/chosen|kl"],
    explains=["dpo-chosen-falling", "dpo-saturated", "kl-explosion"],
    seen=False,
)
def dpo_reference_mismatch(
    facts: Facts, *, min_reward: float = 0.5, min_kl: float = 0.1
) -> Iterator[Finding]:
    """The reference model is not the policy that training began with.

    Signature: At step 1, or in a first row at a rate near 0, a DPO reward exceeds `min_reward` in size, or
    GRPO's `kl` exceeds `min_kl`.
    Causes:
    - The reference is the base model with the SFT adapter switched off.
    - `ref_model` is another checkpoint or another model.
    Fix: Use the SFT checkpoint as both policy and reference, merging its adapter first.
    Harmless: Rewards near 0.01 from differing precision, a first row that averages many steps, and
    reference-free losses.
    """
    names = ["kl"] if facts.is_reinforcement else _PAIR
    first = facts.run[names[0]][:1]
    rates = facts.run["learning_rate"].values[:2]
    # The opening row of a warmup, at a rate too small to have moved anything.
    unmoved = (
        facts.from_start and len(rates) > 0 and (rates[0] == 0 or rates[0] <= min(2e-8, rates[-1] / 1.5))
    )
    if not len(first) or not (unmoved or (facts.run.has_steps and first.steps[0] <= 1)):
        raise Unchecked("no row at step 1 (logging_first_step=True)")
    values = [float(facts.run[name].at(first.steps)[0]) for name in names]
    size = max((abs(value) for value in values if math.isfinite(value)), default=0)
    if size > (min_kl if facts.is_reinforcement else min_reward) and not _reference_free(facts):
        shown = " and ".join(f"{name} is {number(value)}" for name, value in zip(names, values, strict=True))
        yield Finding(
            "warning",
            f"Before any update, {shown}, where equal models give 0.",
            spans=(first.span(),),
            evidence={"size": size},
        )


def _reference_free(facts: Facts) -> bool:
    """Without a reference, both rewards are one positive multiple of their log-probabilities."""
    steps = facts.run["rewards/chosen"].steps[:20]
    chosen, rejected = (
        facts.run[f"rewards/{side}"].at(steps) / facts.run[f"logps/{side}"].at(steps)
        for side in ("chosen", "rejected")
    )
    return bool(len(steps)) and bool(median(chosen) > 0 and median(np.abs(rejected / chosen - 1)) < 0.01)


@rule(["kto"], needs=[*_PAIR, "loss"], explains=["not-learning", "divergence"], seen=False)
def kto_unstable(facts: Facts, *, min_reward: float = 2) -> Iterator[Finding]:
    """KTO's rewards run off together instead of parting.

    Signature: Over the last fifth both rewards are beyond `min_reward` on the same side of zero, and the
    loss is back above 0.45.
    Causes:
    - Too small a batch per device for the KL estimate. If so, it is under 4.
    - Too high a rate for `beta`.
    - Far more examples of one class than of the other.
    Fix: Use `per_device_train_batch_size=4` or more and a `learning_rate` under 5e-6, and balance the classes
    with `desirable_weight` and `undesirable_weight`.
    Harmless: A `kl` of 0.0 beside a growing margin: the estimate is clamped at zero.
    """
    require_rows(len(facts.run["loss"].finite), 5, "loss")
    chosen, rejected, loss = (
        median(tail(facts.run[name].finite.values, 0.2, 3)) for name in (*_PAIR, "loss")
    )
    if chosen * rejected > 0 and min(abs(chosen), abs(rejected)) > min_reward and loss > 0.45:
        series = facts.run["rewards/chosen"].finite
        yield Finding(
            "warning",
            f"Both rewards ran off the same way, to {number(chosen)} and {number(rejected)}, "
            f"and the loss is {number(loss)}, as if untrained.",
            spans=(series.span(int((np.abs(series.values) > min_reward).argmax())),),
            evidence={"chosen": chosen, "rejected": rejected, "loss": loss},
        )
