"""Ranks runs at a step that all have reached, and says how they differ."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any

from runlore.compare import fairness, gate, repeats, scores, settings, suggest
from runlore.compare.entry import Entry
from runlore.compare.settings import Link
from runlore.config import Config
from runlore.diagnose import explain
from runlore.errors import RunloreError
from runlore.readers import folders
from runlore.readers.many import Found, home_of
from runlore.report import SCHEMA_VERSION, Report, strict_json
from runlore.roles import role_of
from runlore.run import Run
from runlore.words import listing, suggestion

__all__ = ["Comparison", "Entry", "Terms", "against", "compare"]

# What `compare` takes after the runs: the rules' settings, the metric, its direction and the step.
Terms = tuple[Config, str | None, bool | None, int | None]


@dataclass(frozen=True)
class Comparison:
    metric: str | None
    greater_is_better: bool | None
    at_step: int | None
    ranked: list[Entry]
    unranked: list[Entry]
    # The recovered settings that differ among the ranked runs.
    differing: list[str]
    links: list[Link]
    # Of runs that differ only in their seed, best first.
    groups: list[repeats.Group] = field(default_factory=list)
    between_seeds: repeats.Noise | None = None
    suggestion: suggest.Suggestion | None = None
    regression: gate.Gate | None = None

    @property
    def unit(self) -> str:
        """What `at_step` counts."""
        return next((entry.report.run.unit for entry in self.ranked if entry.report), "step")

    def to_dict(self) -> dict[str, Any]:
        def described(entry: Entry) -> dict[str, Any]:
            fields = {name: value for name, value in vars(entry).items() if name != "report"}
            if not (report := entry.report):
                return {"path": entry.path, "label": entry.label, "error": entry.why}
            return fields | {
                "objective": report.objective,
                "status": report.progress.status,
                "outcome": report.outcome,
                "last_step": report.progress.last_step,
                "findings": entry.faults,
                "notes": [finding.rule for finding in report.notes],
                "settings": {name: settings.value_of(report, name) for name in self.differing},
            }

        document = {
            "schema_version": SCHEMA_VERSION,
            "metric": self.metric,
            "greater_is_better": self.greater_is_better,
            "at_step": self.at_step,
            "step_unit": self.unit,
            "runs": [described(entry) for entry in self.ranked],
            "not_compared": [described(entry) for entry in self.unranked if entry.report],
            "unreadable": [described(entry) for entry in self.unranked if not entry.report],
            "differing_settings": self.differing,
            "goes_with_better": [asdict(link) for link in self.links],
            "groups": [asdict(group) for group in self.groups],
            "spread_between_seeds": self.between_seeds and self.between_seeds.spread,
            "suggestion": self.suggestion and asdict(self.suggestion),
            "regression": self.regression
            and {"found": bool(self.regression.reasons), **asdict(self.regression)},
        }
        return {key: strict_json(value) for key, value in document.items()}


def compare(
    found: Sequence[Found],
    config: Config,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    at_step: int | None = None,
    explained: Mapping[Run, Report] | None = None,
) -> Comparison:
    """`explained` has reports that need not be made again."""

    def report_of(run: Run) -> Report:
        return (explained or {}).get(run) or explain(run, ignore=config.ignore, options=config.options)

    labels = _labels(found)
    stated = [settings.rate_in_name(label) | one.numbers for one, label in zip(found, labels, strict=True)]
    judged = settings.with_stated([report_of(one.run) if one.run else None for one in found], stated)
    entries = [
        Entry(
            one.path,
            label,
            report,
            why=one.error,
            seed=repeats.seed_in_name(label) if one.seed is None else one.seed,
        )
        for one, label, report in zip(found, labels, judged, strict=True)
    ]
    reports = {place: entry.report for place, entry in enumerate(entries) if entry.report}
    if not reports:
        raise RunloreError(listing([f"{entry.path}: {entry.why}" for entry in entries], 3))
    logged_as = {key: name for report in reports.values() for name, key in report.run.logged_as.items()}
    if metric and not any(metric in report.run for report in reports.values()):
        metric = logged_as.get(metric, metric)
    if metric and not any(metric in report.run for report in reports.values()):
        known = {name for report in reports.values() for name in report.run.metrics}
        raise RunloreError(f"no run logs {metric!r}.{suggestion(metric, sorted(known))}")
    asked_step = at_step
    metric, at_step, refusals = _terms(reports, metric, at_step)
    unranked = [
        replace(entry, why=refusals.get(place, entry.why))
        for place, entry in enumerate(entries)
        if place in refusals or not entry.report
    ]
    rivals = [(entries[place], report) for place, report in reports.items() if place not in refusals]
    if not (rivals and metric and at_step is not None):
        return Comparison(metric, None, None, [], unranked, [], [])
    higher = scores.is_higher_better(metric) if greater_is_better is None else greater_is_better
    ranked = _ranked(rivals, metric, higher, at_step)
    in_order = [entry.report for entry in ranked if entry.report]
    differing = settings.differing(in_order)
    values = [scores.as_loss(entry.value or 0, higher) for entry in ranked]
    links = settings.links(in_order, values, [name for name in differing if name != "seed"])
    # In the order given, so that a baseline sets the norm.
    caveats = fairness.caveats([report for _, report in rivals], metric, at_step)
    by_label = {entry.label: own for (entry, _), own in zip(rivals, caveats, strict=True)}
    ranked = [replace(entry, caveats=by_label[entry.label]) for entry in ranked]
    ranked, groups, noise = repeats.with_groups(ranked, higher)
    # Forecasts are of the training loss, which settles nothing about a score.
    if {"loss", "eval_loss"}.intersection(role_of(metric) or ()):
        fair = {entry.label: entry.report for entry in ranked if entry.report and not entry.caveats}
        hopes = dict(zip(fair, suggest.cannot_win(list(fair.values())), strict=True))
        ranked = [
            replace(entry, cannot_win=None if entry.tied else hopes.get(entry.label)) for entry in ranked
        ]
    blown = [entry for entry in unranked if scores.blew_up(entry.report)]
    advice = suggest.suggest([*ranked, *blown], metric, higher, asked_step)
    return Comparison(metric, higher, at_step, ranked, unranked, differing, links, groups, noise, advice)


def against(
    baseline: Sequence[Found],
    new: Sequence[Found],
    tolerance: float | None,
    config: Config,
    metric: str | None = None,
    greater_is_better: bool | None = None,
    at_step: int | None = None,
) -> Comparison:
    """With the gate's judgement. Several runs on one side are taken for repeats."""
    # A folder of runs may hold the baseline too.
    olds = {(home_of(one.path), one.run and one.run.source.position) for one in baseline}
    new = [one for one in new if (home_of(one.path), one.run and one.run.source.position) not in olds] or new
    if unread := [one for one in (*baseline, *new) if not one.run]:
        raise RunloreError(f"{unread[0].path}: {unread[0].error}")
    found = [*baseline, *new]
    comparison = compare(found, config, metric, greater_is_better, at_step)
    by_label = {entry.label: entry for entry in (*comparison.ranked, *comparison.unranked)}
    entries = [by_label[label] for label in _labels(found)]
    measure = gate.Measure(
        comparison.metric, bool(comparison.greater_is_better), comparison.at_step, tolerance
    )
    sides = entries[: len(baseline)], entries[len(baseline) :]
    judged = gate.judge(*sides, measure, is_metric_asked=bool(metric), is_step_asked=bool(at_step))
    return replace(comparison, regression=judged)


def _terms(
    reports: dict[int, Report], metric: str | None, at_step: int | None
) -> tuple[str | None, int | None, dict[int, str]]:
    """The metric and step to compare on, and the reason for each run that must be left out."""
    units = Counter(report.run.unit for report in reports.values() if report.run.unit != "row")
    unit = "epoch" if units["epoch"] > units["step"] else "step"
    refusals = {place: f"its log has no {unit} numbers" for place, r in reports.items() if r.run.unit != unit}

    def left() -> dict[int, Report]:
        return {place: report for place, report in reports.items() if place not in refusals}

    if not metric and left():
        objective = Counter(report.objective for report in left().values()).most_common(1)[0][0]
        refusals |= {
            p: f"its objective is {r.objective}, not {objective}"
            for p, r in left().items()
            if r.objective != objective
        }
        metric = scores.fitting_metric(list(left().values()))
    refusals |= {
        p: f"it does not log {metric or 'a loss or reward'}"
        for p, r in left().items()
        if (metric or "") not in r.run
    }
    if not (metric and left()):
        return metric, None, refusals
    spans = {place: report.run[metric].span() for place, report in left().items()}
    ends = sorted(last for _, last in spans.values())
    # One run that died at once must not have all the others judged on their first steps.
    least = at_step or (0.05 * ends[len(ends) // 2] if len(ends) > 2 else 0)
    refusals |= {
        p: f"its {metric} ends too soon, at {unit} {last:,}" for p, (_, last) in spans.items() if last < least
    }
    if not left():
        return metric, None, refusals
    # Among several, one that blew up and stopped is simply last.
    sound = [report for report in left().values() if not scores.blew_up(report)]
    step = at_step or scores.common_step(
        [r.run[metric] for r in (sound if len(sound) > 1 else left().values())], metric
    )
    refusals |= {p: f"its {metric} begins after {unit} {step:,}" for p in left() if spans[p][0] > step}
    return metric, step, refusals


def _ranked(rivals: list[tuple[Entry, Report]], metric: str, higher: bool, step: int) -> list[Entry]:
    scored = [(scores.score(report, metric, step), entry, report) for entry, report in rivals]
    scored.sort(key=lambda item: scores.as_loss(item[0].value, higher))
    best, _, leader = scored[0]
    return [
        replace(
            entry,
            value=score.value,
            standard_error=score.error,
            final_value=scores.final_value(report, metric),
            within_noise_of_best=score.ties(best) if place else None,
            within_noise_of_previous=score.ties(scored[place - 1][0]) if place else None,
            parts_from_best_at=scores.parting_step(leader, report, metric, step) if place else None,
        )
        for place, (score, entry, report) in enumerate(scored)
    ]


def _labels(found: Sequence[Found]) -> list[str]:
    """The tracker's name for each run, or else as few of the last parts of its path as tell it apart."""
    paths = [tuple(re.split(r"[/\\]", one.path.rstrip("/\\"))) for one in found]
    for is_inner in (folders.STATE_NAMES.__contains__, folders.is_checkpoint):
        paths = [parts[:-1] if len(parts) > 1 and is_inner(parts[-1]) else parts for parts in paths]
    depth = next(n for n in count(1) if len({parts[-n:] for parts in paths}) == len(set(paths)))
    labels = []
    for one, parts in zip(found, paths, strict=True):
        place, runs = one.run.source.position if one.run else (1, 1)
        labels.append(
            (one.run.source.name if one.run else None) or "/".join(parts[-depth:]) + f" #{place}" * (runs > 1)
        )
    # Two stores can each have a run of one name.
    times = Counter(labels)
    labels = [
        label if times[label] == 1 else f"{label} in {'/'.join(parts[-depth:])}"
        for label, parts in zip(labels, paths, strict=True)
    ]
    times = Counter(labels)
    return [label if times[label] == 1 else f"{label} ({place})" for place, label in enumerate(labels, 1)]
