"""What looks wrong in a log and is normal: people come to ask exactly that."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from runlore.detect.non_finite import non_finite
from runlore.engines.wording import in_own_words
from runlore.recover import Facts
from runlore.recover.objective import PREFERENCE
from runlore.recover.progress import STREAMING_EPOCHS
from runlore.report import Finding
from runlore.series import Series
from runlore.stats import mean, median, noise, tail
from runlore.words import count, listing, number


def looks_wrong_is_normal(facts: Facts, findings: Sequence[Finding]) -> tuple[str, ...]:
    """Nothing for a ruined run, where the same signs may be symptoms."""
    if any(finding.severity == "error" and finding.last_good_step is not None for finding in findings):
        return ()
    faults = {finding.rule for finding in findings if finding.reaches("warning")}
    own = (
        _of_policies if facts.is_reinforcement else _of_pairs if facts.objective in PREFERENCE else _of_losses
    )
    said = (in_own_words(facts.engine, text) for text in (*own(facts, faults), *_of_any_run(facts, faults)))
    return (*facts.run.harmless, *filter(None, said))


def _of_policies(facts: Facts, faults: set[str]) -> Iterator[str]:
    run, beta = facts.run, facts.recipe.get("beta")
    loss, clipped = run.signal("loss"), run[run.first_of("clip_ratio/region_mean", "clip_ratio")]
    is_sound = len(loss) and not non_finite(loss).any()
    if is_sound and faults.isdisjoint(("kl-explosion", "grpo-zero-reward-variance", "zero-gradient")):
        if facts.objective == "grpo" and beta and beta.value and beta.why.endswith("in every row"):
            yield f"Its loss is only {beta.value:g} x kl, so even a rise is normal: judge by the reward."
        else:
            yield "A policy's loss near zero, negative or rising is normal: judge by the reward."
    if len(clipped) and not clipped.values.any():
        yield "A clip ratio of 0 is normal with one update for each batch of samples."
    if is_sound and np.isnan(run["kl"].values).any():
        yield "A NaN kl beside a finite loss is normal: a fully masked completion breaks only the metric."
    if len(run["val/num_eos_tokens"]) and not run["val/num_eos_tokens"].values.any():
        yield "No end tokens are normal where responses have a fixed length."


def _of_pairs(facts: Facts, faults: set[str]) -> Iterator[str]:
    loss, accuracy = facts.loss.values, facts.run.signal("accuracy").finite.values
    chosen = mean(tail(facts.run.signal("chosen_reward").finite.values, 0.2))
    if facts.objective == "dpo" and not faults and len(loss) and abs(loss[0] - math.log(2)) < 0.01:
        yield "A first loss near 0.693 is normal: the policy starts as its reference."
    if facts.objective == "dpo" and not faults and -0.5 < chosen < -0.02:
        yield "Mildly negative rewards are normal: only their gap is trained."
    if len(accuracy) >= 10 and 1 < len(set(accuracy[:500].tolist())) <= 3 and not (4 * accuracy % 1).any():
        yield "An accuracy of only a few values is normal where a row covers a pair or two."
    if facts.objective == "kto" and not faults and mean(facts.run["kl"].values == 0) > 0.3:
        yield "A kl of 0.0 is normal in KTO, which clamps its estimate at zero."


def _of_losses(facts: Facts, faults: set[str]) -> Iterator[str]:
    loss = facts.loss
    if len(loss) < 2 or faults:
        return
    if _dips_at_epoch_ends(facts):
        yield "One low row at each epoch's end is normal: its last, short accumulation counts as a whole one."
    elif period := _sawtooth_period(loss):
        yield (
            f"The loss repeats a pattern every {count(period, facts.run.unit)}, which is normal with "
            "batches grouped by length, or other data that comes in cycles."
        )
    elif len(loss) >= 20 and loss.interval <= 25 and noise(loss.values) > 0.2 * mean(loss.values) > 0:
        yield "A loss this noisy is normal where a row covers few examples: judge by its mean."
    held_out = facts.eval_losses[0].finite if facts.eval_losses else loss[:0]
    beside = mean(tail(loss.between(0, held_out.steps[-1]).values, 0.05)) if len(held_out) else math.nan
    if len(held_out) and max(0.05, 0.85 * beside) < held_out.values[-1] < 0.95 * beside:
        yield "A last held-out loss a little below the training loss is normal: any dropout is off there."
    if loss.values[0] > 100 and any(score.measure in ("wer", "cer") for score in facts.scores):
        yield "A loss in the hundreds is normal for CTC, which sums over each clip."


def _of_any_run(facts: Facts, faults: set[str]) -> Iterator[str]:
    run, progress, norm = facts.run, facts.progress, facts.run.signal("grad_norm")
    odd, rates = norm.steps[non_finite(norm)], run.signal("learning_rate").values
    is_sane = np.isfinite(run.signal("loss").at(odd)).all()
    if "fp16-overflow-stall" not in faults and is_sane and len(odd) and len(odd) <= max(3, len(norm) // 5):
        steps = listing([f"{step:,}" for step in odd[:100].tolist()], 3)
        yield (
            f"grad_norm is not finite at {run.unit}{'s' * (len(odd) > 1)} {steps}. Beside a sane loss "
            "that is normal: mixed precision skips a step that overflows."
        )
    elif not faults and run.is_trainers and len(rates) > 2 and not rates[:2].any() and rates.any():
        yield (
            "A learning rate of 0 in the first rows is normal: mixed precision skips steps until it "
            "finds its scale."
        )
    if not faults and 0 < (clip := facts.setting("max_grad_norm") or 0) < median(norm.finite.values):
        yield (
            f"A grad_norm above the `max_grad_norm` of {number(clip)} is normal: it is logged before "
            "clipping."
        )
    elif (
        not faults
        and run.is_trainers
        and "max_grad_norm" not in facts.recipe
        and 5 < median(norm.finite.values) < 100
    ):
        yield "A grad_norm above `max_grad_norm` is normal: it is logged before clipping."
    whole = run.summaries[-1].get("train_loss", 0) if run.summaries else 0
    if (
        len(facts.loss) > 1
        and not (facts.is_reinforcement or facts.resumes or facts.rates.changes)
        and whole > max(1.3 * facts.trend(facts.loss).end.value, *facts.loss.values[-2:]) > 0
    ):
        yield (
            f"The summary's train_loss of {number(whole)} is above the last losses, which is normal: it "
            "is the mean of the whole run."
        )
    if (run.state.num_train_epochs or 0) > STREAMING_EPOCHS:
        yield "Its huge number of epochs is normal: a stream has no length, so the plan is in steps."
    asked = facts.setting("num_train_epochs")
    if (
        progress.last_step == progress.planned_steps
        and asked
        and 0.9 * asked <= (progress.epochs or 0) < asked - 0.005
    ):
        yield (
            f"Ending just short of epoch {number(asked)} is normal: steps are rounded down under "
            "accumulation."
        )


def _dips_at_epoch_ends(facts: Facts) -> bool:
    values, epochs = facts.loss.values, facts.epochs_at(facts.loss.steps)
    rows = np.flatnonzero(np.diff(np.floor(epochs[:-1] + 1e-9)) > 0) + 1
    dips = (values[rows] > 0) & (values[rows] < 0.75 * np.minimum(values[rows - 1], values[rows + 1]))
    return 2 <= len(rows) <= len(values) / 4 and mean(dips) > 0.8


def _sawtooth_period(loss: Series) -> int | None:
    changes = np.diff(loss.values[-400:])
    changes = changes - mean(changes)
    if len(changes) < 12 or not (power := float((changes**2).sum())):
        return None
    for lag in range(3, min(len(changes) // 3, 60) + 1):
        if float((changes[lag:] * changes[:-lag]).sum()) / power * len(changes) / (len(changes) - lag) > 0.75:
            # Two rows that alternate are too like noise to count, until they match at four as well.
            is_halved = lag == 4 and np.corrcoef(changes[2:], changes[:-2])[0, 1] > 0.75
            # A smooth curve resembles itself at every lag.
            return (
                (2 if is_halved else lag) * loss.interval
                if mean(changes[1:] * changes[:-1] < 0) > 1.5 / lag
                else None
            )
    return None
