"""Faults of the learning-rate schedule."""

from collections.abc import Iterator

import numpy as np

from runlore.recover import Facts
from runlore.recover.rate import Change
from runlore.report import Finding
from runlore.rules._advice import warmup_change, warmup_share
from runlore.rules._base import EVERY_OBJECTIVE, Unchecked, require_rows, rule
from runlore.schedules import ENDLESS_KINDS
from runlore.stats import final_stretch, median
from runlore.words import count, number, percent

_REBOUNDING = ("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "WarmupCosineLR")
_DECAYING = ("linear", "polynomial", "cosine_with_restarts", "inverse_sqrt", *_REBOUNDING)


def _planned(facts: Facts) -> int:
    planned = facts.run.state.max_steps
    if not planned:
        raise Unchecked("no max_steps")
    return (
        facts.run.last_step
        if facts.progress.status == "finished" and facts.run.last_step < 0.9 * planned
        else planned
    )


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=["not-learning", "reward-flat", "eval-frozen"],
    seen=True,
)
def schedule_length_mismatch(facts: Facts, *, min_share: float = 0.05) -> Iterator[Finding]:
    """The scheduler was built for another number of steps than the run has.

    Signature: The decay ends with over `min_share` of the plan left, so the rate sits at 0 or a cosine
    climbs back; or a finished run's decay is so long that it ends above half its peak.
    Causes:
    - A scheduler passed to `accelerator.prepare` steps once per process. If so, the run is a whole multiple
      of it.
    - A fixed total, such as DeepSpeed's `total_num_steps`, or a length estimated before packing.
    Fix: Let the Trainer build the scheduler, or give it the run's true length (DeepSpeed: `"total_num_steps":
    "auto"`).
    Harmless: A floor under the rate, deliberate restarts, and a run that is not over yet.
    """
    rate = facts.run["learning_rate"].finite
    require_rows(len(rate), 3, "learning_rate")
    planned = (facts.run.state.max_steps and _planned(facts)) or facts.run.last_step
    if not (decay := _decay_end(facts)):
        return
    end, rebounds = decay
    peak, last = float(rate.values.max()), float(rate.values[-1])
    if not facts.run.has_steps:
        if len(idle := rate.between(end)) > max(2, min_share * len(rate)):
            message = (
                f"The rate decays to 0 by {facts.at(end)} and stays there for {count(len(idle), 'row')}."
            )
            yield Finding("error", message, spans=(idle.span(),), evidence={"rows": len(idle)})
        return
    evidence = {"schedule_steps": end, "planned_steps": planned, "last_rate": last}
    if end < (1 - min_share) * planned and planned - end > 2:
        later, multiple = rate.between(end + 1), planned / max(end, 1)
        whole = multiple > 1.5 and abs(multiple - round(multiple)) < 0.01 * multiple
        after = (
            "then climbs back, "
            f"{'ending' if facts.progress.status == 'finished' else 'and is now'} at {number(last)}"
            if rebounds
            else "and nothing is learnt after that"
        )
        yield Finding(
            "error" if len(later) else "warning",
            f"The schedule is {end:,} steps long in a run of {planned:,}"
            + (f", {round(multiple)} times too short" if whole else "")
            + (
                f". The rate bottoms out at step {end:,} {after}."
                if len(later)
                else ", so the rate will bottom out early."
            ),
            f"Build the scheduler with `num_training_steps={planned}`"
            + (
                f"; if it ran on {round(multiple)} processes, "
                "set `step_scheduler_with_optimizer=False` on the Accelerator instead."
                if whole
                else "."
            ),
            (later.span(),) if len(later) else (),
            evidence,
            causes=() if whole else schedule_length_mismatch.page.causes[::-1],
            changes={"schedule_steps": planned},
            last_good_step=end if len(later) and not rebounds else None,
        )
    elif facts.progress.status == "finished" and end > 1.2 * planned and last > peak / 2:
        yield Finding(
            "warning",
            f"The schedule is {end:,} steps long in a run of {planned:,}, "
            f"so the rate ends at {percent(last / peak)} of its peak.",
            f"Build the scheduler with `num_training_steps={planned}`, so that the rate decays.",
            evidence=evidence,
            causes=schedule_length_mismatch.page.causes[1:],
            changes={"schedule_steps": planned},
        )


def _decay_end(facts: Facts) -> tuple[int, bool] | None:
    """The step at which the rate bottoms out, and whether it climbs back from there."""
    schedule, curve, rate = facts.rates.schedule, facts.rates.curve, facts.run["learning_rate"].finite
    if schedule:
        rebounds = schedule.kind in _REBOUNDING
        if schedule.kind in ENDLESS_KINDS or (not rebounds and schedule.lowest > 0.01 * schedule.peak):
            return None
        # Fewer cycles than a half is a deliberate way to end above zero.
        span = (schedule.length - schedule.warmup) / (max(2 * schedule.cycles, 1) if rebounds else 1)
        shown = len(rate.between(facts.warmup_end + 1)) >= 4
        return (
            (facts.rates.origin + round((schedule.warmup + span) / schedule.stride), rebounds)
            if shown
            else None
        )
    if curve and curve.end < rate.steps[-1] and curve.floor < 0.01 * curve.peak:
        return round(curve.end), curve.name == "cosine"
    onset = final_stretch(rate.values == 0)
    # A rate printed with few decimals reads 0 too soon, after repeating a value of one digit.
    before = rate.values[max(0, onset - 2) : onset]
    rounded = onset > 1 and before[0] == before[1] == float(f"{before[1]:.1g}")
    return (int(rate.steps[onset]), False) if 0 < onset < len(rate) - 1 and not rounded else None


@rule(EVERY_OBJECTIVE, needs=["learning_rate"], explains=["not-learning", "reward-flat"], seen=True)
def warmup_too_long(facts: Facts, *, min_share: float = 0.4) -> Iterator[Finding]:
    """Most of the run went by below the rate that was asked for.

    Signature: The warmup takes `min_share` of the planned steps or outlasts them. From three quarters of
    that share it is a note.
    Causes:
    - A fixed `warmup_steps` carried over to a smaller dataset or a larger batch. If so, it is a round number.
    - A ratio applied to a wrong step count.
    Fix: Warm up over 3 to 10% of the run.
    Harmless: An early checkpoint of a long run.
    """
    rate = facts.run["learning_rate"].finite
    unsteady = not facts.run.has_steps and facts.progress.status == "finished"
    planned = len(rate) if unsteady else _planned(facts)
    known = facts.recipe.get("warmup_steps")
    shown = len(rate) > 1 and rate.values[0] < rate.values.max()
    warmup = max(facts.warmup_end, int(facts.setting("warmup_steps") or 0))
    # With no rising row, the length is a guess unless a file or the cosine's bend gives it.
    if not (shown or (known and known.certainty in ("given", "exact"))) or warmup < max(
        5, 0.75 * min_share * planned
    ):
        return
    if facts.rates.in_warmup:
        message = (
            f"The rate is still rising at {facts.at(rate.steps[-1])} of {planned:,}, "
            f"having reached {number(rate.values[-1])}."
        )
    else:
        message = (
            f"The warmup takes {warmup:,} of {count(planned, facts.run.unit)} ({percent(warmup / planned)})."
        )
    yield Finding(
        "warning" if warmup >= min_share * planned else "note",
        message,
        f"Use {warmup_share(facts, 0.05)}.",
        ((0, min(warmup, facts.run.last_step)),),
        {"warmup_steps": None if facts.rates.in_warmup else warmup, "planned_steps": planned},
        changes=warmup_change(facts.run.state.max_steps),
    )


@rule(EVERY_OBJECTIVE, needs=["learning_rate"], seen=False)
def lr_never_decays(facts: Facts) -> Iterator[Finding]:
    """A decaying schedule was asked for, and the rate stays flat.

    Signature: The rate is flat after warmup, though the arguments beside the log name a decaying type. With
    no arguments, the logarithmic warmup of DeepSpeed's WarmupLR gets a note.
    Causes:
    - A `scheduler` block in the DeepSpeed file overrides `lr_scheduler_type`. If so, the warmup is
      logarithmic.
    - A scheduler passed in `optimizers=`, which overrides it too.
    Fix: Delete the `scheduler` block from the DeepSpeed file, or make its type WarmupDecayLR or
    WarmupCosineLR.
    Harmless: An intended constant rate, and warmup-stable-decay before its decay.
    """
    schedule, asked = facts.rates.schedule, facts.run.given.get("lr_scheduler_type")
    flat = facts.run["learning_rate"].between(facts.warmup_end + 1)
    if not schedule or schedule.kind not in ("constant", "WarmupLR") or len(flat) < 3:
        return
    message = f"The rate stays at {number(schedule.peak)} from {facts.at(flat.steps[0])} on"
    if asked and asked.value in _DECAYING:
        message += f", though {asked.file} asks for a {asked.value} schedule."
        yield Finding(
            "warning",
            message,
            spans=(flat.span(),),
            evidence={"asked": asked.value},
            changes={"lr_scheduler_type": asked.value},
        )
    elif not asked and schedule.kind == "WarmupLR":
        message += ": this is DeepSpeed's WarmupLR, which overrides any `lr_scheduler_type`."
        advice = "If you wanted a decay, delete the `scheduler` block from the DeepSpeed file."
        yield Finding("note", message, advice, (flat.span(),))


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=[
        "loss-jump-after-resume",
        "loss-spike",
        "divergence",
        "grad-norm-spike",
        "schedule-length-mismatch",
    ],
    seen=True,
)
def lr_reset_after_resume(facts: Facts, *, min_jump: float = 0.1) -> Iterator[Finding]:
    """The rate left its curve at a restart.

    Signature: The rate jumps by `min_jump` of its peak between two pieces of schedule, or at a known resume.
    A smaller jump is a note.
    Causes:
    - The run's length or batch size changed, so the scheduler was rebuilt. If so, the rate joins another
      curve.
    - The scheduler's state was not restored. If so, the rate warms up again.
    Fix: Resume with `trainer.train(resume_from_checkpoint=...)` and unchanged arguments. To train for longer,
    plan the full length from the start, or use `warmup_stable_decay`.
    Harmless: The evenly spaced jumps of `cosine_with_restarts`, and two runs in one console log.
    """
    peak = float(facts.run["learning_rate"].finite.values.max(initial=0))
    changes = facts.rates.changes or ([] if facts.rates.fit else list(_jumps_at_resumes(facts)))
    if not changes:
        return
    worst = max(changes, key=lambda change: abs(change.rate_after - change.rate_before))
    large = abs(worst.rate_after - worst.rate_before) >= min_jump * peak
    resumed = any(abs(worst.step - step) <= facts.run["learning_rate"].interval for step in facts.resumes)
    how = "its schedule starts afresh" if worst.afresh else "it joins another curve"
    yield Finding(
        "warning" if large and resumed else "note",
        f"After {facts.at(worst.step)} the rate jumps from {number(worst.rate_before)} to "
        f"{number(worst.rate_after)}: {how}."
        + (f" It changes course {len(changes)} times in all." if len(changes) > 1 else ""),
        spans=tuple((change.step, change.step) for change in changes),
        evidence={"step": worst.step, "before": worst.rate_before, "after": worst.rate_after},
        causes=lr_reset_after_resume.page.causes[::-1] if worst.afresh and large else (),
    )


def _jumps_at_resumes(facts: Facts) -> Iterator[Change]:
    rate = facts.run["learning_rate"].finite
    for step in facts.resumes:
        before, after = rate.between(0, step).values[-6:], rate.between(step + 1).values[:1]
        if (
            len(before) > 1
            and len(after)
            and abs(after[0] - before[-1]) > max(5 * median(np.abs(np.diff(before))), 0.02 * before[-1])
        ):
            yield Change(step, float(before[-1]), float(after[0]), afresh=bool(after[0] < before[-1] / 2))
