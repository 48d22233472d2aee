"""Which charts a run gets, grouped by meaning, and what is drawn in each. It knows nothing of Plotly."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from runlore.errors import RunloreError
from runlore.recover.objective import REINFORCEMENT, reward_components
from runlore.report import Finding, Report
from runlore.roles import is_held_out, usual_key
from runlore.rules import RULES
from runlore.series import Series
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
    if best := run.state.best_checkpoint_step or (report.salvage and report.salvage.checkpoint):
        found.append(("best checkpoint" if run.state.best_checkpoint_step else "checkpoint to keep", best))
    epoch = run["epoch"].finite
    ends = np.flatnonzero(np.floor(epoch.values[1:] + 1e-9) > np.floor(epoch.values[:-1] + 1e-9))
    for row in ends.tolist() if report.progress.epochs and len(ends) <= _MOST_EPOCH_ENDS else ():
        around = epoch[row : row + 2]
        step = round(float(np.interp(np.floor(around.values[1] + 1e-9), around.values, around.steps)))
        found += [("epoch", step)] * (step < 0.98 * run.last_step)
    return found[:200]


def evidence_panel(finding: Finding, panels: Sequence[Panel]) -> int:
    """The place of the chart that shows a finding best."""
    needs = [usual_key(name) for need in RULES[finding.rule].needs for name in need.split("|")]
    for name in (finding.evidence.get("metric"), *needs):
        for place, panel in enumerate(panels):
            if name in panel.metrics:
                return place
    return 0
