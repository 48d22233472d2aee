"""The report page: one file, with Plotly's script in it, that asks nothing of the network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runlore.compare import Comparison
from runlore.compare.settings import value_of
from runlore.readers.folders import STATE_NAMES
from runlore.render import figure, parts, ranking
from runlore.render.notebook import as_html
from runlore.render.panels import OTHER, Panel, evidence_panel, overlaid, panels_of
from runlore.render.recipe import recipe_python, recipe_yaml
from runlore.report import Finding, Report
from runlore.words import encodable, printable


def page(comparison: Comparison) -> str:
    entries = [*comparison.ranked, *comparison.unranked]
    shown = [entry for entry in entries if entry.report]
    reports = [entry.report for entry in shown if entry.report]
    several = len(entries) > 1
    panels = overlaid(reports, comparison.metric) if several else panels_of(reports[0])
    data = {
        "charts": figure.charts(panels, reports, [entry.label for entry in shown] if several else ()),
        "runs": [
            {
                "stepsPerEpoch": _steps_per_epoch(report),
                "end": report.progress.last_step,
            }
            for report in reports
        ],
        "unit": reports[0].run.unit,
        "several": several,
        "dark": figure.COLOURS,
    }
    scripts = [get_plotlyjs(), _asset("page.js")]
    text = _template("sweep.html" if several else "run.html").render(
        comparison=comparison,
        shown=shown,
        several=several,
        report=reports[0],
        title=f"{len(entries)} runs" if several else _title(reports[0]),
        groups=[(group, list(own)) for group, own in groupby(enumerate(panels), lambda item: item[1].group)],
        has_epochs=all(map(_steps_per_epoch, reports)),
        target=lambda report, finding: _target(report, finding, panels),
        # With no "<" in it, nothing can close the script that holds it.
        data=Markup(json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")),
        scripts=list(map(Markup, scripts)),
        digests=" ".join(
            f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts
        ),
        style=Markup(_asset("page.css")),
    )
    return encodable(text)


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"text": printable, "prose": lambda text: Markup(as_html(text))}
    environment.globals |= {
        "parts": parts,
        "ranking": ranking,
        "value_of": value_of,
        "colour_of": figure.colour_of,
        "OTHER": OTHER,
        "dark": figure.COLOURS,
        "as_yaml": recipe_yaml,
        "as_python": recipe_python,
    }
    return environment.get_template(name)


def _title(report: Report) -> str:
    """A page is mailed, so it names the run without the home folder that it lies in."""
    source = report.run.source
    names = [part for part in PurePath(source.path).parts if part not in (*STATE_NAMES, "/")]
    return source.name or ("standard input" if source.path == "-" else "/".join(names[-2:]) or STATE_NAMES[0])


def _steps_per_epoch(report: Report) -> float | None:
    if "steps_per_epoch" in report.recipe:
        return float(report.recipe["steps_per_epoch"].value)
    epochs = report.progress.epochs
    return report.progress.last_step / epochs if epochs and epochs > 1e-9 else None


def _target(report: Report, finding: Finding, panels: Sequence[Panel]) -> dict[str, Any]:
    """Where a click on a finding goes: its chart, and its steps with some of what led up to them."""
    end = report.progress.last_step
    first, last = (finding.spans[0][0], finding.spans[-1][1]) if finding.spans else (0, end)
    margin = max(
        0.15 * (last - first), min(10 * report.run[report.main_metric or "loss"].interval, 0.1 * end), 1
    )
    return {
        "chart": evidence_panel(finding, panels),
        "from": max(0, first - margin),
        "to": min(last + margin, end + 1),
    }
