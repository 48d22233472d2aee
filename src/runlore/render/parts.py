"""The pieces of a report that read the same in a terminal and in Markdown."""

from collections import defaultdict
from pathlib import PurePath
from typing import Any

import numpy as np

from runlore.render.chart import LABEL_WIDTH, Canvas, plot
from runlore.report import Finding, Report
from runlore.roles import Role
from runlore.series import NO_SERIES
from runlore.words import count, listing, number, shorten

_REPAIRS = {
    "abridged": "passed over a '...' among the rows",
    "byte-order-mark": "dropped a byte-order mark",
    "colour-codes": "dropped terminal codes",
    "damaged-lines": "passed over lines that are no rows",
    "decimal-commas": "took commas for decimal marks",
    "curly-quotes": "straightened curly quotes",
    "footer-rows": "passed over the lines below the table",
    "gzip": "unpacked gzip",
    "history-only": "found only the list of rows, without the state around it",
    "not-utf-8": "passed over bytes that are not UTF-8",
    "quoted-lines": "dropped a '>' before each line",
    "repeated-lines": "dropped lines that were printed more than once",
    "steps-inferred": "inferred the steps from the epochs or the logging interval",
    "stray-commas": "passed over stray or missing commas",
    "stray-entries": "dropped history entries that are not rows",
    "superseded-rows": "dropped rows that a resume ran again",
    "surrounding-text": "ignored the text around the log",
    "table-pipes": "dropped table pipes around each line",
    "title-rows": "passed over the lines above the header",
    "truncated": "found it cut short, and kept only whole values",
    "utf-16": "decoded UTF-16",
    "utf-32": "decoded UTF-32",
    "zero-filled": "found zero bytes from an interrupted write",
}
_ROUTINE = (
    "logging_steps", "eval_steps", "max_steps", "seed", "save_strategy", "save_total_limit", "optim",
    "load_best_model_at_end", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm",
)  # fmt: skip
_MAIN_ROLES: tuple[Role, ...] = ("loss", "eval_loss", "score", "reward", "learning_rate", "grad_norm")
_MOST_CHART_COLUMNS = 100


def value_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={value_text(item)}" for name, item in value.items())
    if isinstance(value, bool):
        return str(value).lower()
    return (
        f"{value:,}"
        if isinstance(value, int)
        else number(value, 7)
        if isinstance(value, float)
        else str(value)
    )


def recipe_rows(report: Report, everything: bool) -> list[tuple[str, str, str, str]]:
    """Name, value, certainty and reason. Unless asked for, what adds nothing to the story is left out."""
    recipe = report.recipe
    plain = {*_ROUTINE, *(name for name in ("fp16", "bf16") if name in recipe and not recipe[name].value)}
    if "schedule_steps" in recipe and recipe["schedule_steps"].value == report.progress.planned_steps:
        plain.add("schedule_steps")
    return [
        (name, value_text(s.value), s.certainty, s.why)
        for name, s in recipe.items()
        if everything or name not in plain
    ]


def disagreements(report: Report) -> list[str]:
    return [
        f"{item.file} has {item.setting}={value_text(item.given)}, "
        f"but the log shows {value_text(item.logged)}."
        for item in report.disagreements
    ]


def place(report: Report, finding: Finding) -> str:
    if not finding.spans:
        return ""
    first, last, unit = finding.spans[0][0], finding.spans[-1][1], report.run.unit
    if len(finding.spans) > 1:
        return f"{len(finding.spans)} places in {unit}s {first:,}-{last:,}"
    return f"{unit} {first:,}" if first == last else f"{unit}s {first:,}-{last:,}"


def footnotes(report: Report, everything: bool) -> list[str]:
    return provenance(report) + _unchecked(report, everything) * bool(report.run.metrics or everything)


def provenance(report: Report) -> list[str]:
    """How the log was read, and what wrote it."""
    source, release, speed = report.run.source, report.release.to_dict(), report.progress.steps_per_second
    notes = []
    if source.position[1] > 1:
        which = "{} of {}".format(*source.position) + (
            f" ({shorten(source.name, 60)})" if source.name else ""
        )
        notes.append(f"This is run {which} in the file; choose another with `--run N`.")
    notes += _roles(report)
    if source.merged:
        notes.append(f"Merged with {listing([PurePath(path).name for path in source.merged])}.")
    if source.repairs:
        notes.append(f"To read it, runlore {listing([_REPAIRS[repair] for repair in source.repairs], 20)}.")
    notes += [f"Could not read {problem}." for problem in report.run.unread]
    facts = []
    if release["oldest"]:
        newest = release["newest"]
        facts.append(
            f"Written by transformers {release['oldest']}"
            + (" or later." if not newest else "." if newest == release["oldest"] else f" to {newest}.")
        )
    if speed:
        samples = report.progress.samples_per_second
        facts.append(
            f"True speed: {number(speed)} steps/s{f', {number(samples)} samples/s' if samples else ''}."
        )
    if report.no_forecast and report.progress.status == "unfinished" and not report.run.crash:
        facts.append(f"No forecast: {report.no_forecast}.")
    return notes + [" ".join(facts)] * bool(facts)


def _roles(report: Report) -> list[str]:
    """Which key was taken for what, unless all have the Trainer's own names."""
    run = report.run
    keys = {
        role: run.logged_as.get(run.signal(role).name, run.signal(role).name)
        for role in _MAIN_ROLES
        if role in run.roles
    }
    if run.is_trainers and not any(run.logged_as.get(run.signal(role).name) for role in keys):
        return []
    counter = {"step" if run.has_steps else "epoch": run.logged_as["step"]} if "step" in run.logged_as else {}
    taken = [f"{role} = {shorten(key, 60)}" for role, key in (keys | counter).items()]
    return [f"Roles: {', '.join(taken)}. `--metric NAME=ROLE` changes one."] * bool(taken)


def _unchecked(report: Report, everything: bool) -> list[str]:
    reasons = defaultdict(list)
    for item in report.not_checked:
        reasons[item.why].append(item.rule)
    if everything:
        return [f"Not checked ({why}): {listing(names, 50)}." for why, names in reasons.items()]
    missing = [
        why[3:]
        for why in sorted(reasons, key=lambda why: -len(reasons[why]))
        if why.startswith("no ") and " " not in why[3:]
    ]
    lacking = (
        ", for lack of "
        f"{listing([*missing[:3], 'other data'] if len(reasons) > len(missing[:3]) else missing, last='or')}"
        if missing
        else ""
    )
    return [f"{count(len(report.not_checked), 'rule')} not checked{lacking} (`-v` lists them)."] * bool(
        reasons
    )


def charts(report: Report, width: int, unicode: bool) -> list[str]:
    """The metric that matters above the rate, on one axis of steps."""
    run, name = report.run, report.main_metric
    main, rate = run[name] if name else NO_SERIES, run.signal("learning_rate")
    marks = run.signal("eval_loss") if name == run.signal("loss").name else NO_SERIES
    # A second evaluation at one step is of the reloaded best model, or of another set.
    marks, held_out = marks[np.diff(marks.steps, prepend=-1) > 0], run.signal("eval_loss").name
    shown = [series for series in (main, rate, marks) if len(series)]
    if len(main) < 3 and len(rate) < 3:
        return []
    first, last = min(series.span()[0] for series in shown), max(series.span()[1] for series in shown)
    canvas = Canvas(min(width - LABEL_WIDTH - 2, _MOST_CHART_COLUMNS), first, last, unicode)
    lines = []
    with np.errstate(all="ignore"):
        if len(main) >= 3:
            drawn, logarithmic = plot(canvas, main, 5 if unicode else 7, marks)
            keys = (
                ["log scale"] * logarithmic
                + [f"o {shorten(held_out if run.is_trainers else run.logged_as.get(held_out, held_out), 30)}"]
                * bool(len(marks.finite))
                + ["x NaN"] * (len(main.finite) < len(main))
            )
            lines += [shorten(str(name), 40) + (f"  ({', '.join(keys)})" if keys else ""), *drawn]
        if len(rate) >= 3:
            lines += ["learning_rate", *plot(canvas, rate, 2 if unicode else 4, from_zero=True)[0]]
    return lines + canvas.axis(run.unit)
