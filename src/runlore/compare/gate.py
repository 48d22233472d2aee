"""Whether new runs are a regression from a baseline: worse beyond noise, newly faulty, or clearly slower."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

import numpy as np

from runlore.compare import repeats, scores, settings
from runlore.compare.entry import Entry
from runlore.errors import RunloreError
from runlore.report import SEVERITIES, Report
from runlore.stats import median
from runlore.words import number, percent

# What another seed alone may change, where no repeats show it: of a loss, and of a score or reward.
_TOLERANCES = {False: 0.05, True: 0.02}
# A score that was not asked for is a second chance of a false alarm, so it has to fall further.
_UNASKED_TOLERANCE = 0.05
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


@dataclass(frozen=True)
class Measure:
    metric: str | None
    higher: bool
    step: int | None
    tolerance: float | None


def judge(
    old: Sequence[Entry],
    new: Sequence[Entry],
    measure: Measure,
    *,
    is_metric_asked: bool,
    is_step_asked: bool,
) -> Gate:
    olds, news = ([entry.report for entry in side if entry.report] for side in (old, new))
    before, after = ([entry for entry in side if entry.value is not None] for side in (old, new))
    outcomes, parts_at = [], None
    if measure.metric and measure.step is not None and before and after:
        outcomes.append(_on_metric(before, after, measure))
        outcomes += [] if is_metric_asked else _on_what_else_is_evaluated(before, after, measure)
        assert before[0].report and after[-1].report
        parts_at = scores.parting_step(before[0].report, after[-1].report, measure.metric, measure.step)
    speed = _on_speed(olds, news)
    reasons = [
        *(Reason("metric", message) for is_worse, message in outcomes if is_worse),
        *_new_faults(olds, news),
        *(Reason("slowdown", message) for is_slower, message in speed if is_slower),
    ]
    passed = [message for is_worse, message in (*outcomes, *speed) if not is_worse]
    if not reasons:
        _refuse_a_false_pass(old, new, measure, is_step_asked)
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


def _refuse_a_false_pass(
    old: Sequence[Entry], new: Sequence[Entry], measure: Measure, is_step_asked: bool
) -> None:
    if odd := next(
        (entry for entry in (*new, *old) if entry.why and (entry in new or all(e.why for e in old))), None
    ):
        raise RunloreError(f"{odd.path} cannot be compared: {odd.why}")
    if not any(entry.is_finite for entry in old):
        raise RunloreError(f"{old[0].path} cannot be a baseline: it has no finite {measure.metric}")
    reach = min(entry.report.run.last_step for entry in old if entry.report)
    for entry in new if not is_step_asked else ():
        assert entry.report is not None
        progress, unit = entry.report.progress, entry.report.run.unit
        if entry.final_value is None and progress.last_step < 0.8 * min(
            reach, progress.planned_steps or reach
        ):
            raise RunloreError(
                f"{entry.path} is unfinished: it ends at {unit} {progress.last_step:,}, and the baseline "
                f"goes on to {reach:,}. To judge it so far, add --at-step {measure.step}"
            )


def _on_what_else_is_evaluated(
    old: list[Entry], new: list[Entry], measure: Measure
) -> list[tuple[bool, str]]:
    """The task's score, which can fall while the loss holds; and an evaluation that the new run has lost."""
    reports = [entry.report for entry in (*old, *new) if entry.report]
    task, held_out = (reports[0].run.signal(role) for role in ("score", "eval_loss"))
    outcomes = [
        (False, f"{signal.name} is not compared, since not all runs log it.")
        for signal in (held_out, task)
        if len(signal) and not all(signal.name in report.run for report in reports)
    ]
    if outcomes or not len(task) or task.name == measure.metric or not task.direction:
        return outcomes
    series = [report.run[task.name] for report in reports]
    step = min(scores.common_step(series, task.name), measure.step or 0)
    if any(one.span()[0] > step for one in series):
        return []
    scored = [
        replace(entry, value=score.value, standard_error=score.error)
        for entry, report in zip((*old, *new), reports, strict=True)
        for score in [scores.score(report, task.name, step)]
    ]
    own = Measure(task.name, task.direction > 0, step, max(measure.tolerance or 0, _UNASKED_TOLERANCE))
    return [_on_metric(scored[: len(old)], scored[len(old) :], own)]


def _new_faults(olds: list[Report], news: list[Report]) -> list[Reason]:
    known = {(f.rule, s) for report in olds for f in report.faults for s in SEVERITIES if f.reaches(s)}
    fresh = {f.rule: f for report in news for f in report.faults if (f.rule, f.severity) not in known}
    return [
        Reason("finding", f"New {fault.severity}, {fault.rule}: {fault.message}")
        for fault in fresh.values()
        if fault.caused_by not in fresh
    ]


def _on_metric(old: list[Entry], new: list[Entry], measure: Measure) -> tuple[bool, str]:
    assert new[0].report is not None
    metric, higher, step, tolerance = astuple(measure)
    at = f"at {new[0].report.run.unit} {step:,}"
    old = [entry for entry in old if entry.is_finite]
    if not old:
        return False, f"The baseline has no finite {metric} {at}."
    if not all(entry.is_finite for entry in new):
        return True, f"{metric} is not finite {at}."
    before, after = (float(np.mean([entry.value or 0.0 for entry in side])) for side in (old, new))
    errors = [(entry.standard_error or 0) / len(side) for side in (old, new) for entry in side]
    by_curves = _BEYOND_NOISE * math.hypot(*errors)
    margin, source = (_TOLERANCES[higher] if tolerance is None else tolerance) * abs(before), "the tolerance"
    pooled, own = repeats.noise_of([old, new]), repeats.noise_of([old])
    if pooled and pooled.freedom > 1 and tolerance is None:
        # New runs that scatter widely must not excuse themselves by it.
        most = max(margin, own.margin(len(old), len(new)) if own else 0)
        if (by_seeds := min(pooled.margin(len(old), len(new)), most)) != margin:
            margin, source = by_seeds, "the seeds' margin"
    margin, source = (by_curves, "the curves' noise") if by_curves > margin else (margin, source)
    worse = before - after if higher else after - before
    size = (lambda gap: percent(abs(gap / before))) if abs(before) > max(margin, abs(worse) / 100) else number
    change = f"{size(abs(worse))} {'worse' if worse > 0 else 'better'}" if worse else "the same"
    means = " on average" * (len(old) + len(new) > 2)
    return worse > margin, (
        f"{metric} is {number(after, 4)} against {number(before, 4)}{means} {at}: {change}, "
        f"{'beyond' if abs(worse) > margin else 'within'} {source} of {size(margin)}."
    )


def _on_speed(olds: list[Report], news: list[Report]) -> list[tuple[bool, str]]:
    """By samples where all logs tell, since a larger batch makes a slower step and no slower run."""
    for unit in ("samples", "steps"):
        speeds = [[getattr(r.progress, f"{unit}_per_second") for r in side] for side in (olds, news)]
        if all(map(all, speeds)):
            before, after = (median(np.array(side)) for side in speeds)
            lost = (news[0].progress.seconds_elapsed or math.inf) * (1 - after / before)
            is_slower = before > _SLOWDOWN * after and lost > _LEAST_SECONDS_LOST
            verb = f"is {percent(1 - after / before)} slower, at" if is_slower else "runs at"
            return [(is_slower, f"It {verb} {number(after)} {unit} a second against {number(before)}.")]
    return []
