"""The report page: one file, with Plotly's script in it, that asks nothing of the network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import groupby
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runlore.compare import Comparison, Entry
from runlore.compare.settings import value_of
from runlore.readers.folders import STATE_NAMES
from runlore.readers.many import home_of
from runlore.render import figure, parts, ranking
from runlore.render.notebook import as_html
from runlore.render.panels import OTHER, epoch_knots, evidence_panel, evidence_steps, overlaid, panels_of
from runlore.render.recipe import recipe_python, recipe_yaml
from runlore.report import Report
from runlore.words import encodable, printable

_SCRIPTS = ("charts.js", "page.js")


@dataclass(frozen=True)
class Page:
    title: str
    content: str
    data: str
    is_live: bool

    @property
    def news(self) -> str:
        """All that a live page replaces."""
        return self.content + self.data

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.news.encode()).hexdigest()[:16]

    def whole(self) -> str:
        scripts = [get_plotlyjs(), *map(_asset, _SCRIPTS), *[_asset("live.js")] * self.is_live]
        digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
        return _template("document.html").render(
            page=self,
            content=Markup(self.content),
            data=Markup(self.data),
            scripts=list(map(Markup, scripts)),
            digests=" ".join(f"'sha256-{digest}'" for digest in digests),
            style=Markup(_asset("page.css")),
        )


def page(comparison: Comparison) -> str:
    return _page(comparison, (), is_live=False).whole()


def live_page(comparison: Comparison, order: Sequence[str]) -> Page:
    """`order` has the runs' keys in the order that gives them their colours."""
    return _page(comparison, order, is_live=True)


def waiting_page(why: str) -> Page:
    text = _template("waiting.html").render(title="Waiting", why=why, groups=[], several=False)
    return Page("Waiting", encodable(text), _as_script({"charts": [], "runs": []}), is_live=True)


def key_of(entry: Entry) -> str:
    """The same while a run grows, and tells nothing of where it lies."""
    place = (home_of(entry.path), entry.report.run.source.position[0] if entry.report else 0)
    return hashlib.sha256(ascii(place).encode()).hexdigest()[:12]


def _page(comparison: Comparison, order: Sequence[str], *, is_live: bool) -> Page:
    entries = [*comparison.ranked, *comparison.unranked]
    rows, places = [entry for entry in entries if entry.report], {key: at for at, key in enumerate(order)}
    drawn = sorted(rows, key=lambda entry: places.get(key_of(entry), 0))
    reports, several = [entry.report for entry in drawn if entry.report], len(entries) > 1
    panels = overlaid(reports, comparison.metric) if several else panels_of(reports[0])
    ranks = {entry.label: rank for rank, entry in enumerate(rows)}
    runs = [
        {
            "key": key_of(entry),
            "name": figure.label(entry.label),
            "rank": ranks[entry.label],
            "epochs": epoch_knots(report),
            "end": report.progress.last_step,
        }
        for entry, report in zip(drawn, reports, strict=True)
    ]
    has_epochs = reports[0].run.unit != "epoch" and all(run["epochs"] for run in runs)
    data = {
        "charts": figure.charts(panels, reports, [entry.label for entry in drawn] if several else ()),
        "runs": runs,
        "unit": reports[0].run.unit,
        "several": several,
        "dark": figure.COLOURS,
    }
    title = f"{len(entries)} runs" if several else _title(reports[0])
    run_of = {entry.label: place for place, entry in enumerate(drawn)}
    text = _template("sweep.html" if several else "run.html").render(
        comparison=comparison,
        shown=[(run_of[entry.label], key_of(entry), entry) for entry in rows],
        several=several,
        report=reports[0],
        title=title,
        groups=[(group, list(own)) for group, own in groupby(enumerate(panels), lambda item: item[1].group)],
        has_epochs=has_epochs,
        target=lambda report, finding: (
            evidence_panel(report, finding, panels),
            *evidence_steps(report, finding),
        ),
    )
    return Page(encodable(title), encodable(text), _as_script(data), is_live)


def _as_script(data: dict[str, Any]) -> str:
    """With no "<" in it, nothing can close the script that holds it."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script class="part" id="data" type="application/json">{text}</script>'


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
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
