"""Turns what was found about the rates into recipe values, each no surer than the log allows."""

from dataclasses import replace

import numpy as np

from runlore.recover.rate.curves import Curve
from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import warmups_from_ratios
from runlore.recover.rate.proof import Proof
from runlore.recover.rate.ramp import Ramp
from runlore.recover.rate.search import Match
from runlore.report import Certainty, Recipe, Setting
from runlore.run import Run
from runlore.schedules import DEEPSPEED_KINDS, ENDLESS_KINDS
from runlore.words import count, listing, number


def _sure(exact: bool) -> Certainty:
    return "exact" if exact else "likely"


def from_match(match: Match, rates: Observed, *, alone: bool = True) -> Recipe:
    """`alone` is False for one piece of a schedule that changed, of which nothing is certain."""
    proof, schedule = Proof(match, rates, alone), match.fit.schedule
    fits = "fits the one logged rate" if len(rates) == 1 else f"fits all {len(rates):,} rates"
    source = "DeepSpeed's; " if schedule.kind in DEEPSPEED_KINDS else ""
    recipe = {
        "lr_scheduler_type": Setting(schedule.name, _sure(proof.kind), source + fits),
        "learning_rate": Setting(schedule.peak, _sure(proof.peak), _peak_why(proof.peak, proof.flat)),
        "warmup_steps": Setting(
            round(schedule.warmup / schedule.stride), _sure(proof.warmup), _warmup_why(proof)
        ),
    }
    if options := schedule.options():
        if schedule.kind == "warmup_stable_decay" and not proof.on_plan:
            options["num_stable_steps"] = schedule.length - schedule.warmup - schedule.decay_steps
        recipe["lr_scheduler_kwargs"] = Setting(options, "likely", "the roundest values that fit")
    if schedule.kind not in ENDLESS_KINDS:
        why = "the planned length" if proof.on_plan else "where the decay ends"
        recipe["schedule_steps"] = Setting(round(schedule.length / schedule.stride), _sure(proof.length), why)
    # Every type passes through one rate, at some peak and warmup.
    if match.is_guess or np.count_nonzero(rates.values) == 1:
        return {name: replace(setting, certainty="estimate") for name, setting in recipe.items()}
    return recipe


def _peak_why(exact: bool, flat: bool) -> str:
    if flat:
        return "the level that the rate holds"
    return "no other peak fits" if exact else "the roundest peak that fits"


def _warmup_why(proof: Proof) -> str:
    warmup, planned = proof.schedule.warmup, proof.rates.planned
    if 0 < warmup < 1:
        return f"none: warmup_steps={warmup:g} was taken as part of one step, not as a ratio"
    if proof.starts_at_peak:
        return "step 1 runs at the peak"
    if not proof.rising:
        return "from the cosine's bend" if proof.warmup_in_bend else _no_rising_row(proof.rates)
    why = f"{count(proof.rising, 'rate')} show{'s' * (proof.rising == 1)} it"
    if planned and warmup in warmups_from_ratios(planned) and proof.schedule.stride == 1:
        why += f"; {100 * warmup / planned:.2g}% of the run"
    return why


def _no_rising_row(rates: Observed) -> str:
    first = rates.steps[rates.values > 0][0]
    return (
        f"it is at its peak by step {first:.0f}" if first <= 2 else f"unseen: fitted from step {first:,.0f}"
    )


def from_constant(rates: Observed, run: Run, from_start: bool) -> Recipe:
    """Every row shows the same rate."""
    value, rows = float(rates.values[0]), len(rates)
    if not from_start:
        return {
            "learning_rate": Setting(
                value, "estimate", f"the rate in all {count(rows, 'row')} of this excerpt"
            )
        }
    if len(norm := run.signal("grad_norm")) and not len(norm.finite):
        # A scheduler stands still while every step is skipped, whatever its type.
        return {
            "learning_rate": Setting(value, "estimate", "the rate in every row, where steps may be skipped")
        }
    exact = run.source.format == "trainer_state" and rates.reaches_end and rows > 2
    recipe = {
        "lr_scheduler_type": Setting("constant", _sure(exact), f"all {rows:,} logged rates are equal"),
        "learning_rate": Setting(value, _sure(exact), "the level that the rate holds"),
    }
    if run.has_steps:
        recipe["warmup_steps"] = Setting(0, "likely", _no_rising_row(rates))
    return recipe


def from_ramp(ramp: Ramp, rates: Observed) -> Recipe:
    examples = listing([f"{number(peak)} over {warmup:,}" for peak, warmup in ramp.guesses], last="or")
    why = "the log ends in warmup, so it shows only peak / warmup" + (
        f" ({examples} steps?)" if examples else ""
    )
    recipe = {
        "warmup_slope": Setting(
            ramp.slope, _sure(not (rates.rounded or rates.coarse) and len(rates) > 3), why
        )
    }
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
        recipe["lr_scheduler_type"] = Setting(name, "estimate", "within 1% of the logged rates")
    if rates.top > 5 and (rates.values[: rates.top] == rates.values[0]).all() and rates.values[0]:
        # It jumped from a level, which is no warmup.
        recipe["learning_rate"] = Setting(float(rates.values[0]), "estimate", "the level before it jumps")
    elif rates.top < len(rates) - 1 and (from_start or rates.top):
        why = "or more: the highest logged rate"
        recipe["learning_rate"] = Setting(float(f"{rates.values.max():.4g}"), "estimate", why)
        if run.has_steps and rates.top and len(rates) > 3:
            recipe["warmup_steps"] = Setting(
                int(rates.steps[rates.top]), "estimate", "or fewer: the step of the highest rate"
            )
    return recipe


def describe_shape(rates: Observed, unit: str) -> str:
    """The rates in words, as in "rises to 1e-4 at step 30, then falls to 2e-6"."""
    values, moves = rates.values, np.diff(rates.values)
    if np.ptp(values) < 0.01 * values.max():
        return f"stays near {number(values[0])}"
    parts = [f"is first logged at {number(values[0])}"]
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
