"""Whether new runs are a regression from a baseline: worse beyond noise, newly faulty, or clearly slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from runlore.compare import repeats, scores, settings
from runlore.compare.entry import Entry
from runlore.errors import RunloreError
from runlore.report import SEVERITIES, Report
from runlore.roles import is_held_out
from runlore.stats import median, noise
from runlore.words import number, percent

# What another seed alone may change, where no repeats show it: of a loss, and of a score or reward.
_TOLERANCES = {False: 0.05, True: 0.02}
# Standard errors, for about one false alarm in forty.
_BEYOND_NOISE = 1.96
_SLOWDOWN, _LEAST_SECONDS_LOST = 1.25, 2


@dataclass(frozen=True)
class Reason:
    kind: Literal["metric", "finding", "slowdown"]
    message: str


@dataclass(frozen=True)
class Gate:
    baseline: list[str]
    new: list[str]
    reasons: list[Reason]
    # What was found of the metric and the speed, where it is no regression.
    passed: list[str]
    parts_at: int | None
    # Each one's value in the baseline and in the new run.
    settings: dict[str, tuple[Any, Any]]


def judge(
    old: Sequence[Entry],
    new: Sequence[Entry],
    metric: str | None,
    higher: bool,
    step: int | None,
    tolerance: float | None,
) -> Gate:
    olds, news = ([entry.report for entry in side if entry.report] for side in (old, new))
    reasons, passed = _new_faults(olds, news), []
    before, after = ([entry for entry in side if entry.value is not None] for side in (old, new))
    parts_at = None
    if metric and step is not None and before and after:
        is_worse, message = _on_metric(before, after, metric, higher, step, tolerance)
        reasons, passed = [Reason("metric", message)] * is_worse + reasons, [message] * (not is_worse)
        assert before[0].report and after[-1].report
        parts_at = scores.parting_step(before[0].report, after[-1].report, metric, step)
    elif not reasons:
        odd = next(entry for entry in (*new, *old) if entry.why)
        raise RunloreError(f"{odd.path} cannot be compared: {odd.why}")
    if speed := _on_speed(olds, news):
        reasons, passed = (
            reasons + [Reason("slowdown", speed[1])] * speed[0],
            passed + [speed[1]] * (not speed[0]),
        )
    pair = (olds[0], news[0])
    changed = {
        name: (settings.value_of(pair[0], name), settings.value_of(pair[1], name))
        for name in settings.differing(pair)
    }
    if (
        len(old) == len(new) == 1
        and None not in (seeds := (old[0].seed, new[0].seed))
        and seeds[0] != seeds[1]
    ):
        changed["seed"] = seeds
    elif len(old) + len(new) > 2:
        changed.pop("seed", None)
    return Gate([e.path for e in old], [e.path for e in new], reasons, passed, parts_at, changed)


def _new_faults(olds: list[Report], news: list[Report]) -> list[Reason]:
    known = {(f.rule, s) for report in olds for f in report.faults for s in SEVERITIES if f.reaches(s)}
    fresh = {f.rule: f for report in news for f in report.faults if (f.rule, f.severity) not in known}
    return [
        Reason("finding", f"New {fault.severity}, {fault.rule}: {fault.message}")
        for fault in fresh.values()
        if fault.caused_by not in fresh
    ]


def _on_metric(
    old: list[Entry], new: list[Entry], metric: str, higher: bool, step: int, tolerance: float | None
) -> tuple[bool, str]:
    assert new[0].report is not None
    at = f"at {new[0].report.run.unit} {step:,}"
    old = [entry for entry in old if entry.is_finite]
    if not old:
        return False, f"The baseline has no finite {metric} {at}."
    if not all(entry.is_finite for entry in new):
        return True, f"{metric} is not finite {at}."
    before, after = (float(np.mean([entry.value or 0.0 for entry in side])) for side in (old, new))
    between_seeds = repeats.noise_of([old, new])
    by_curves = _BEYOND_NOISE * _error_of_gap(old, new, metric, step)
    if between_seeds and between_seeds.freedom > 1 and tolerance is None:
        margin, source = between_seeds.margin(len(old), len(new)), "the spread between seeds"
    else:
        margin, source = (
            (_TOLERANCES[higher] if tolerance is None else tolerance) * abs(before),
            "the tolerance",
        )
    margin, source = (by_curves, "the curves' noise") if by_curves > margin else (margin, source)
    worse = before - after if higher else after - before
    size = (lambda gap: percent(abs(gap / before))) if abs(before) > max(margin, abs(worse) / 100) else number
    change = f"{size(abs(worse))} {'worse' if worse > 0 else 'better'}" if worse else "the same"
    means = " on average" * (len(old) + len(new) > 2)
    return worse > margin, (
        f"{metric} is {number(after, 4)} against {number(before, 4)}{means} {at}: {change}, "
        f"{'beyond' if abs(worse) > margin else 'within'} {source} of {size(margin)}."
    )


def _error_of_gap(old: list[Entry], new: list[Entry], metric: str, step: int) -> float:
    error = math.sqrt(sum((e.standard_error or 0) ** 2 / len(side) ** 2 for side in (old, new) for e in side))
    if is_held_out(metric) and old[0].report and new[0].report:
        # Among few evaluations the bend of the curve passes for noise, and in their difference it cancels.
        ours, theirs = (
            side[0].report.run[metric].finite.between(0, step) for side in (old, new) if side[0].report
        )
        if 5 <= len(gaps := (ours.values - theirs.at(ours.steps))[np.isin(ours.steps, theirs.steps)]) < 20:
            return min(error, 1.5 * noise(gaps))
    return error


def _on_speed(olds: list[Report], news: list[Report]) -> tuple[bool, str] | None:
    """By samples where all logs tell, since a larger batch makes a slower step and no slower run."""
    for unit in ("samples", "steps"):
        speeds = [[getattr(r.progress, f"{unit}_per_second") for r in side] for side in (olds, news)]
        if all(map(all, speeds)):
            before, after = (median(np.array(side)) for side in speeds)
            lost = (news[0].progress.seconds_elapsed or math.inf) * (1 - after / before)
            is_slower = before > _SLOWDOWN * after and lost > _LEAST_SECONDS_LOST
            verb = f"is {percent(1 - after / before)} slower, at" if is_slower else "runs at"
            return is_slower, f"It {verb} {number(after)} {unit} a second against {number(before)}."
    return None
