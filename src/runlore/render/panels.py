"""Which charts a run gets, grouped by meaning, and what is drawn in each. It knows nothing of Plotly."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import numpy as np

from runlore.errors import RunloreError
from runlore.recover.objective import REINFORCEMENT, reward_components
from runlore.report import Finding, Report
from runlore.roles import Role, is_held_out, usual_key
from runlore.rules import RULES, STUCK
from runlore.series import Series
from runlore.stats import spread_indices
from runlore.words import suggestion

Style = Literal["curve", "points", "plain", "planned", "stacked"]

OTHER = "Other metrics"
# The first that matches a metric's name, without any `eval_`.
_GROUPS = {
    "Optimisation": r"^(learning_rate|grad_norm|loss)$",
    "Speed and memory": r"memory|vram|step_time|throughput|_speed|per_second|runtime",
    OTHER: r"min_|max_|/min|/max|_min$|_max$|/std$|^logits/|"
    r"terminated|num_|tokens|_time$|^episode|index$|^eps$",
    "Preferences": r"^(rewards|logps)/(chosen|rejected|margins|accuracies)|odds",
    "Reward": r"reward|scores",
    "Policy": r"kl|^completions/|clip|ratio|^policy/|^objective/",
    "Loss terms": r"loss",
    "Quality": r"accuracy|entropy",
}
_ORDER = (
    "",
    "Reward",
    "Preferences",
    "Optimisation",
    "Evaluation",
    "Quality",
    "Policy",
    "Loss terms",
    "Speed and memory",
    OTHER,
)
_PAIRS = {"rewards/chosen": "rewards/rejected", "logps/chosen": "logps/rejected"}
_NOT_DRAWN = ("epoch", "elapsed_time", "remaining_time")
_MOST_PANELS, _MOST_STACKED, _MOST_EPOCH_ENDS = 48, 8, 24
_LONGEST_ZOOM, _MOST_EVIDENCE_PANELS = 0.35, 6
# Without spans, these are about how the run ended.
_AT_THE_END = ("overfitting", "run-ended-early")
_MARKED_EVENTS = {
    "resume": "resume", "skipped-step": "skipped", "guard-skip": "skipped", "guard-rollback": "rollback",
    "guard-stop": "stopped", "crash": "crash",
}  # fmt: skip


@dataclass(frozen=True)
class Line:
    name: str
    series: Series
    style: Style
    colour: int
    # Which of several runs it belongs to.
    run: int = 0


@dataclass
class Panel:
    title: str
    # Empty for the chart that leads.
    group: str
    lines: list[Line]
    metrics: list[str] = field(default_factory=list)


def panels_of(report: Report, metrics: Sequence[str] = ()) -> list[Panel]:
    """One for each of these metrics, or else for all that are worth a chart."""
    run, panels = report.run, list[Panel]()
    for name in metrics:
        if not isinstance(name, str):
            raise RunloreError('name each metric by itself, as in figure("loss", "grad_norm")')
        if name not in run:
            raise RunloreError(f"the run has no metric {name!r}.{suggestion(name, run.metrics)}")
    if metrics:
        return [Panel(name, "", [Line(name, run[name], _style(name), 0)], [name]) for name in metrics]
    parts = reward_components(run) if report.objective in REINFORCEMENT else {}
    drawn = set(_NOT_DRAWN)
    if 2 <= len(parts) <= _MOST_STACKED:
        keys = [
            name for name, series in run.metrics.items() if any(series is part for part in parts.values())
        ]
        # A component that pays nothing has no height in a stack, so it gets a chart of its own too.
        keys = [name for name in keys if run[name].values.any()]
        panels.append(Panel("reward, by component", "Reward", list(_stack(report, parts)), keys))
        drawn.update(keys)
    for name in sorted(
        run.metrics,
        key=lambda name: (name != report.main_metric, is_held_out(name), name not in _PAIRS),
    ):
        if name in drawn or (len(run[name]) < 2 and name != report.main_metric):
            continue
        twins = (
            report.eval_losses if name == run.signal("loss").name else (_PAIRS.get(name, ""), f"eval_{name}")
        )
        names = [name, *(twin for twin in twins[:6] if twin in run and twin not in drawn)]
        drawn.update(names)
        lines = [Line(one, run[one], _style(one), place) for place, one in enumerate(names)]
        # A flat line is worth a place only if it may be the fault.
        is_flat = (
            name not in ("learning_rate", "grad_norm")
            and not report.severity
            and (run[name].values == run[name].values[0]).all()
        )
        is_flat |= (
            bool(panels) and not run[name].values.any() and any(run[name] is part for part in parts.values())
        )
        lines += _schedule(report) if name == "learning_rate" else []
        panels.append(
            Panel(
                name, "" if name == report.main_metric else OTHER if is_flat else _group(name), lines, names
            )
        )
    return sorted(panels, key=lambda panel: _ORDER.index(panel.group))[:_MOST_PANELS]


def overlaid(reports: Sequence[Report], metric: str | None) -> list[Panel]:
    """The metrics that say most, with a line for each run that logs them."""
    telling = (
        "eval_loss",
        "loss",
        "learning_rate",
        "grad_norm",
        "kl",
        "objective/kl",
        "rewards/margins",
        "completions/mean_length",
        "entropy",
    )
    names = dict.fromkeys([metric, *(report.main_metric for report in reports), *telling])
    evidence = (name for r in reports for f in (*r.faults, *r.notes) for name in evidence_metrics(r, f)[:1])
    names |= dict.fromkeys(
        [name for name in dict.fromkeys(evidence) if name not in names][:_MOST_EVIDENCE_PANELS]
    )
    panels = [
        Panel(
            name,
            "Curves",
            [
                Line(name, r.run[name], _style(name), place, place)
                for place, r in enumerate(reports)
                if name in r.run
            ],
            [name],
        )
        for name in names
        if name and any(name in report.run for report in reports)
    ]
    for panel in panels[:1]:
        panel.group = ""
    return panels


def _style(name: str) -> Style:
    return "points" if is_held_out(name) else "plain" if name == "learning_rate" else "curve"


def _group(name: str) -> str:
    bare = name.removeprefix("eval_")
    group = next((group for group, pattern in _GROUPS.items() if re.search(pattern, bare)), None)
    if name == bare:
        return group or OTHER
    return OTHER if group in ("Speed and memory", OTHER) else "Evaluation"


def _stack(report: Report, parts: dict[str, Series]) -> Iterator[Line]:
    """On the same steps, and weighted as in the total."""
    weights = report.recipe["reward_weights"].value if "reward_weights" in report.recipe else {}
    steps = max(parts.values(), key=len).steps
    for place, (name, series) in enumerate(parts.items()):
        weight = weights.get(name, 1)
        values = weight * np.nan_to_num(series.finite.at(steps))
        yield Line(name if weight == 1 else f"{weight:g} x {name}", Series(steps, values), "stacked", place)


def _schedule(report: Report) -> list[Line]:
    logged = report.run.signal("learning_rate")
    first = max((event.step for event in report.events if event.kind == "schedule-change"), default=0)
    last = horizon(report)
    knee = report.recipe["warmup_steps"].value if "warmup_steps" in report.recipe else first
    steps = np.sort(np.append(np.linspace(first, last, 400), np.clip([knee, knee + 1], first, last))).round()
    rates = report.scheduled_rates(steps) if len(logged) and report.run.has_steps else None
    if rates is None:
        return []
    for item in report.run.interventions:
        rates = np.where(steps > item.step, rates * item.factor, rates)
    return [Line("recovered schedule", Series(steps.astype(np.int64), rates), "planned", 1)]


def horizon(report: Report) -> int:
    """The last step on the axis: the planned one where there is a forecast that fits."""
    planned, last = report.progress.planned_steps or 0, report.progress.last_step
    return planned if report.forecast and planned <= 20 * last else last


def marks(report: Report) -> list[tuple[str, int]]:
    """What happened at single steps: a word for it, and the step."""
    run = report.run
    found = [(_MARKED_EVENTS[e.kind], e.step) for e in report.events if e.kind in _MARKED_EVENTS]
    # Where the text says what to keep, that is the one, or none is.
    if best := report.salvage.checkpoint if report.salvage else run.state.best_checkpoint_step:
        found.append(("checkpoint to keep" if report.salvage else "best checkpoint", best))
    epoch = run["epoch"].finite
    ends = np.flatnonzero(np.floor(epoch.values[1:] + 1e-9) > np.floor(epoch.values[:-1] + 1e-9))
    for row in ends.tolist() if report.progress.epochs and len(ends) <= _MOST_EPOCH_ENDS else ():
        around = epoch[row : row + 2]
        step = round(float(np.interp(np.floor(around.values[1] + 1e-9), around.values, around.steps)))
        found += [("epoch", step)] * (step < 0.98 * run.last_step)
    return found[:200]


def evidence_metrics(report: Report, finding: Finding) -> list[str]:
    """The logged metrics that show a finding, the most telling first."""
    run, names = report.run, [finding.evidence.get("metric")]
    for part in finding.evidence.get("components", ()):
        names += [f"rewards/{part}/mean", f"rewards/{part}"]
    for need in (name for either in RULES[finding.rule].needs for name in either.split("|")):
        names += [usual_key(need), *(signal.name for signal in run.roles.get(cast(Role, need), ()))]
    return [name for name in names if isinstance(name, str) and name in run]


def evidence_panel(report: Report, finding: Finding, panels: Sequence[Panel]) -> int:
    """The place of the chart that shows a finding best."""
    names = evidence_metrics(report, finding)
    return next((place for name in names for place, panel in enumerate(panels) if name in panel.metrics), 0)


def evidence_steps(report: Report, finding: Finding) -> tuple[float, float]:
    """Where a finding begins, with some of what led up to it. All steps, if all of them are its evidence."""
    end, names = report.progress.last_step, evidence_metrics(report, finding)
    interval = report.run[names[0] if names else report.main_metric or "loss"].interval
    first: float
    last: float
    if finding.spans:
        first, last = finding.spans[0][0], finding.spans[-1][1]
    elif (best := finding.evidence.get("best_step")) is not None:
        first, last = best, end
    else:
        first, last = (0.7 * end if finding.rule in _AT_THE_END else 0), end
    longest = max(_LONGEST_ZOOM * end, 3 * interval)
    # That nothing changed shows only over the whole stretch.
    is_lasting = RULES[finding.rule].shows == STUCK or not (finding.spans or first)
    if last - first > longest and not is_lasting:
        last = min(finding.spans[0][1] if finding.spans else end, first + longest)
    margin = max(0.15 * (last - first), min(10 * interval, max(0.1 * end, interval)), 1)
    return max(0, first - margin), min(last + margin, end + 1)


def epoch_knots(report: Report) -> list[tuple[float, float]]:
    """Steps and their epochs, both rising, to draw straight lines between. Empty where epochs are unknown.

    A resume with another batch size resets the counter, and then its later count is the one that stands.
    """
    last, epochs, logged = report.progress.last_step, report.progress.epochs, report.run["epoch"].finite
    if not (epochs and epochs > 1e-9 and last):
        setting = report.recipe.get("steps_per_epoch")
        return [(0, 0), (float(setting.value), 1)] if setting and setting.value else []
    stands = logged.values <= np.minimum.accumulate(logged.values[::-1])[::-1]
    knots = [(0.0, 0.0)]
    for row in np.flatnonzero(stands)[spread_indices(int(stands.sum()), 24)]:
        step, epoch = float(logged.steps[row]), float(logged.values[row])
        # Within the rounding of two decimals, one straight line says as much.
        if (
            knots[-1][0] < step < last
            and knots[-1][1] < epoch < epochs
            and abs(epoch - epochs * step / last) > 0.01
        ):
            knots.append((step, epoch))
    return [*knots, (last, epochs)]
