from functools import partial

from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Set, found, require_rows, rule
from runlore.schedules import ENDLESS_KINDS
from runlore.series import Series
from runlore.stats import final_stretch
from runlore.words import count, number, percent


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=["not-learning", "reward-flat", "eval-frozen"],
    keeps=True,
    trainer_only=True,
    seen=True,
)
def schedule_length_mismatch(facts: Facts, *, min_share: float = 0.05) -> Findings:
    """The scheduler was built for another number of steps than the run has.

    Signature: The decay ends with over `min_share` of the plan left, so the learning rate sits at 0 or a
    cosine climbs back; or a finished run's decay is so long that it ends above half its peak.
    Causes:
    - A scheduler passed to `accelerator.prepare` steps once per process. If so, the run is a whole multiple
      of its length.
    - A fixed total, such as DeepSpeed's `total_num_steps`, or a length estimated before packing.
    Fix: Let the Trainer build the scheduler, or give it the run's true length.
    Harmless: A floor under the learning rate, deliberate restarts, and a run that is not over yet.
    """
    rate, planned = facts.run.signal("learning_rate").finite, facts.length or facts.run.last_step
    require_rows(len(rate), 3, "learning_rate")
    if not (decay := _decay_end(facts, rate)):
        return
    (end, rebounds), last = decay, float(rate.values[-1])
    later, multiple = rate.between(end + 1), planned / max(end, 1)
    lengths = f"The schedule is {end:,} steps long in a run of {planned:,}"
    advice = Set("schedule_steps", planned, "the scheduler's `num_training_steps`")
    say = partial(found, schedule_steps=end, planned_steps=planned, last_rate=last)
    if not facts.run.has_steps:
        if len(idle := rate.between(end)) > max(2, min_share * len(rate)):
            message = (
                f"The learning rate decays to 0 by {facts.at(end)} and stays there for "
                f"{count(len(idle), 'row')}."
            )
            yield found("error", message, spans=[idle.span()], rows=len(idle))
    elif end < (1 - min_share) * planned and planned - end > 2:
        is_whole = multiple > 1.5 and abs(multiple - round(multiple)) < 0.01 * multiple
        after = (
            f"then climbs back, to {number(last)} at the last row"
            if rebounds
            else "and nothing is learnt after that"
        )
        processes = Do(
            f"If it ran on {round(multiple)} processes, turn off the Accelerator's "
            "`step_scheduler_with_optimizer` instead."
        )
        yield say(
            "error" if len(later) else "warning",
            lengths
            + f", {round(multiple)} times too short" * is_whole
            + (
                f". The learning rate bottoms out at step {end:,} {after}."
                if len(later)
                else ", so the learning rate will bottom out early."
            ),
            advice,
            *[processes] * is_whole,
            spans=[later.span()] if len(later) else [],
            holds=[is_whole, None],
            good_until=end if len(later) and not rebounds else None,
        )
    elif facts.progress.status == "finished" and end > 1.2 * planned and last > rate.values.max() / 2:
        message = f"{lengths}, so the learning rate ends at {percent(last / rate.values.max())} of its peak."
        yield say("warning", message, advice, holds=[False, None])


def _decay_end(facts: Facts, rate: Series) -> tuple[int, bool] | None:
    """The step at which the rate bottoms out, and whether it climbs back from there."""
    schedule, curve = facts.rates.schedule, facts.rates.curve
    if schedule:
        rebounds = schedule.rebounds
        has_floor = not rebounds and schedule.lowest > 0.01 * schedule.peak
        if schedule.kind in ENDLESS_KINDS or has_floor or len(rate.between(facts.warmup_end + 1)) < 4:
            return None
        # Fewer cycles than a half is a deliberate way to end above zero.
        span = (schedule.length - schedule.warmup) / (max(2 * schedule.cycles, 1) if rebounds else 1)
        return facts.rates.origin + round((schedule.warmup + span) / schedule.stride), rebounds
    if curve and curve.end < rate.steps[-1] and curve.floor < 0.01 * curve.peak:
        return round(curve.end), curve.name == "cosine"
    onset = final_stretch(rate.values == 0)
    # A rate printed with few decimals reads 0 too soon, after repeating a value of one digit.
    before = rate.values[max(0, onset - 2) : onset]
    is_coarse = onset > 1 and before[0] == before[1] == float(f"{before[1]:.1g}")
    return (int(rate.steps[onset]), False) if 0 < onset < len(rate) - 1 and not is_coarse else None
