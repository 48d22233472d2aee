"""Turns what was found about the rates into recipe values, each no surer than the log allows."""

import numpy as np

from runlore.recover.rate.curves import Curve
from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import warmups_from_ratios
from runlore.recover.rate.ramp import Ramp
from runlore.recover.rate.search import Match
from runlore.report import Certainty, Recipe, Setting
from runlore.run import Run
from runlore.schedules import DEEPSPEED_KINDS, ENDLESS_KINDS, Schedule
from runlore.words import count, listing, number

# A float32 still pins a round peak this closely; four digits do not.
_PINNED = 1e-6


def _sure(exact: bool) -> Certainty:
    return "exact" if exact else "likely"


def from_match(match: Match, rates: Observed, rows: int, *, alone: bool = True) -> Recipe:
    """`alone` is False for one piece of a schedule that changed, of which nothing is certain."""
    fit, schedule = match.fit, match.fit.schedule
    steps = fit.updates(rates.steps) * schedule.stride
    rising = int((rates.changes & (steps > 0) & (steps < schedule.warmup)).sum())
    falling = int((rates.changes & (steps > schedule.warmup) & (rates.values < schedule.peak)).sum())
    flat = schedule.kind in ("constant", "WarmupLR")
    on_plan = schedule.kind in ENDLESS_KINDS or (schedule.length == rates.planned and schedule.stride == 1)
    ended = (
        rates.planned is not None and rates.steps[-1] + np.diff(rates.steps, prepend=0).max() >= rates.planned
    )

    def unrivalled(*fields: str) -> bool:
        return alone and all(getattr(r, f) == getattr(schedule, f) for r in match.rivals for f in fields)

    # A flat rate may yet decay, and each option or free length needs a row of its own to prove it.
    needed = 3 + len(schedule.options()) + (not on_plan) + 3 * rates.rounded
    shape_shown = (ended and rows > 2) if flat else falling >= needed
    type_exact = shape_shown and unrivalled("kind")
    starts_at_peak = schedule.warmup == 0 and steps[0] == 0 and rates.steps[0] <= 1
    pins = 1 if on_plan and schedule.kind in ("linear", "cosine") and not rates.rounded else 2
    warmup_shown = starts_at_peak or (
        rising >= pins and (falling >= 2 or (flat and (rates.values == rates.values[-1]).sum() > 1))
    )
    # A cosine's bend gives its span, and so where it began.
    bend_shown = (
        schedule.kind == "cosine" and on_plan and type_exact and not rates.rounded and not schedule.options()
    )
    warmup_exact = (
        (warmup_shown or (bend_shown and not schedule.warmup % 1))
        and unrivalled("warmup")
        and schedule.stride == 1
    )
    # A cosine's bend gives its height, and so does a flat top; a line could have begun anywhere.
    peak_shown = (
        warmup_shown
        or (flat and shape_shown)
        or (type_exact and on_plan and schedule.kind in ("cosine", "warmup_stable_decay"))
    )
    same_peak = alone and all(abs(rival.peak / schedule.peak - 1) < _PINNED for rival in match.rivals)
    peak_exact = peak_shown and same_peak and fit.peak_doubt < _PINNED

    gives = f"gives {'the one logged rate' if rows == 1 else f'all {rows:,} logged rates'}"
    source = "DeepSpeed's scheduler; " if schedule.kind in DEEPSPEED_KINDS else ""
    recipe = {
        "lr_scheduler_type": Setting(schedule.name, _sure(type_exact), source + gives),
        "learning_rate": Setting(schedule.peak, _sure(peak_exact), _peak_why(peak_exact, flat)),
        "warmup_steps": Setting(
            round(schedule.warmup / schedule.stride),
            _sure(warmup_exact),
            _warmup_why(schedule, rising, starts_at_peak, bend_shown, rates),
        ),
    }
    if options := schedule.options():
        if schedule.kind == "warmup_stable_decay" and not on_plan:
            options["num_stable_steps"] = schedule.length - schedule.warmup - schedule.decay_steps
        recipe["lr_scheduler_kwargs"] = Setting(options, "likely", "the roundest values that give the rates")
    if schedule.kind not in ENDLESS_KINDS:
        why = "the planned length" if on_plan else "where the decay ends"
        exact = (
            type_exact
            and unrivalled("length")
            and not rates.rounded
            and (on_plan or (warmup_exact and rising > 1))
        )
        recipe["schedule_steps"] = Setting(round(schedule.length / schedule.stride), _sure(exact), why)
    return recipe


def _peak_why(exact: bool, flat: bool) -> str:
    if flat:
        return "the level that the rate holds"
    return "the only peak that gives the rates" if exact else "the roundest peak that gives the rates"


def _warmup_why(
    schedule: Schedule, rising: int, starts_at_peak: bool, bend_shown: bool, rates: Observed
) -> str:
    if 0 < schedule.warmup < 1:
        return f"none: warmup_steps={schedule.warmup:g} was taken as part of one step, not as a ratio"
    if starts_at_peak:
        return "the first step runs at the peak rate"
    if bend_shown and not rising:
        return "no row is in warmup, but the cosine's bend shows where it began"
    if not rising:
        return f"no row shows a warmup; the first is at step {rates.steps[0]:,.0f}"
    why = f"shown by {count(rising, 'rising rate')}"
    if rates.planned and schedule.warmup in warmups_from_ratios(rates.planned) and schedule.stride == 1:
        why += f"; {100 * schedule.warmup / rates.planned:.2g}% of the plan"
    return why


def from_constant(rates: Observed, run: Run, from_start: bool) -> Recipe:
    """Every row shows the same rate."""
    value, rows = float(rates.values[0]), len(rates)
    ended = rates.planned is not None and run.last_step >= rates.planned
    if not from_start:
        return {
            "learning_rate": Setting(
                value, "estimate", f"the rate in all {count(rows, 'row')} of this excerpt"
            )
        }
    exact = run.source.format == "trainer_state" and ended and rows > 2
    recipe = {
        "lr_scheduler_type": Setting("constant", _sure(exact), f"all {rows:,} logged rates are equal"),
        "learning_rate": Setting(value, _sure(exact), "the level that the rate holds"),
    }
    if run.has_steps:
        why = f"no row shows a warmup; the first is at step {rates.steps[0]:,.0f}"
        recipe["warmup_steps"] = Setting(0, "likely", why)
    return recipe


def from_ramp(ramp: Ramp, rates: Observed) -> Recipe:
    examples = listing([f"{number(peak)} over {warmup:,}" for peak, warmup in ramp.guesses], last="or")
    why = "the log ends in warmup, so it shows only peak / warmup" + (
        f" ({examples} steps?)" if examples else ""
    )
    recipe = {"warmup_slope": Setting(ramp.slope, _sure(not rates.rounded and len(rates) > 3), why)}
    if ramp.clear:
        peak, warmup = ramp.guesses[0]
        why = "the only usual pair of peak and warmup with the logged slope"
        recipe = {
            "learning_rate": Setting(peak, "likely", why),
            "warmup_steps": Setting(warmup, "likely", why),
            **recipe,
        }
    return recipe


def from_loose_fit(curve: Curve | None, rates: Observed, run: Run, from_start: bool) -> Recipe:
    """Estimates, for rates that no schedule gives exactly."""
    recipe: Recipe = {}
    if curve and rates.decaying.values.min() < 0.9 * curve.peak:
        name = "cosine_with_min_lr" if curve.floor > 0.01 * curve.peak else curve.name
        recipe["lr_scheduler_type"] = Setting(
            name, "estimate", "within 1% of the logged rates, not equal to them"
        )
    if rates.top < len(rates) - 1 and (from_start or rates.top):
        recipe["learning_rate"] = Setting(
            float(f"{rates.values.max():.4g}"), "estimate", "the highest logged rate"
        )
        if run.has_steps and rates.top and len(rates) > 3:
            recipe["warmup_steps"] = Setting(
                int(rates.steps[rates.top]), "estimate", "where the rate first peaks"
            )
    return recipe


def describe_shape(rates: Observed, unit: str) -> str:
    """The rates in words, as in "rises to 1e-4 at step 30, then falls to 2e-6"."""
    values, moves = rates.values, np.diff(rates.values)
    parts = [f"starts at {number(values[0])}"]
    if rates.top:
        parts.append(f"rises to {number(values[rates.top])} at {unit} {rates.steps[rates.top]:,.0f}")
    if rates.last_top > rates.top:
        parts.append(f"holds until {unit} {rates.steps[rates.last_top]:,.0f}")
    later = moves[rates.last_top :]
    directions = np.sign(later[later != 0])
    if turns := int((np.diff(directions) > 0).sum()):
        parts.append(f"falls and rises again {count(turns, 'time')}, ending at {number(values[-1])}")
    elif len(later):
        manner = f" in {count(len(directions), 'drop')}" if len(directions) < len(later) / 3 else ""
        parts.append(f"falls{manner} to {number(values[-1])}")
    return listing(parts)
