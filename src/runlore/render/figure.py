"""Panels as Plotly's traces and shapes: for the page to arrange, or stacked into one figure."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runlore.extras import require
from runlore.render import curves
from runlore.render.panels import OTHER, Line, Panel, evidence_panel, horizon, marks, panels_of
from runlore.report import Report
from runlore.series import Series
from runlore.stats import bin_starts, true_spans
from runlore.words import listing, number, printable, shorten

Json = dict[str, Any]

# After Okabe and Ito's palette for the colour-blind, each with its counterpart on a dark page.
COLOURS = {
    "#0072b2": "#56b4e9", "#d98200": "#f0b03c", "#009e73": "#3fcfa5", "#c2559a": "#e69ac8",
    "#d55e00": "#ff8552", "#5b4bc4": "#a79cff", "#7a7a00": "#e0d84a", "#55606e": "#b4bdc9",
}  # fmt: skip
DASHES = ("solid", "dash", "dot", "dashdot")
_SHADES = {
    "error": "rgba(213,70,20,0.11)",
    "warning": "rgba(230,159,0,0.15)",
    "note": "rgba(86,140,200,0.13)",
}
_GREY = "#8a929c"
# At about 45 bytes a bin, a page's curves stay under 1.6 MB.
_BINS_IN_ALL, _MOST_BINS, _FEWEST_BINS = 32_000, 1500, 60
_MOST_SHADES, _MOST_LABELS, _MOST_FIGURE_PANELS = 40, 6, 6
_SMOOTHING_ROWS = 40


def label(text: str) -> str:
    """Plotly reads tags and entities in any text, and a notebook's MathJax reads dollars."""
    return html.escape(printable(shorten(text, 70)), quote=False).replace("$", "&#36;").replace("%", "&#37;")


def colour_of(place: int) -> tuple[str, str]:
    """A colour, and a dash pattern for when the colours run out."""
    return list(COLOURS)[place % len(COLOURS)], DASHES[place // len(COLOURS) % len(DASHES)]


def charts(panels: Sequence[Panel], reports: Sequence[Report], run_names: Sequence[str] = ()) -> list[Json]:
    """For each panel its traces, shapes and annotations, and the range of its values without outliers."""
    share = _BINS_IN_ALL // max(1, sum(len(panel.lines) for panel in panels))
    bins = min(max(share, _FEWEST_BINS), _MOST_BINS)
    findings = [
        (run, finding, evidence_panel(report, finding, panels))
        for run, report in enumerate(reports)
        for finding in report.findings
    ]
    marked = [] if run_names else marks(reports[0])
    found = []
    for place, panel in enumerate(panels):
        shown = [
            (run, finding)
            for run, finding, home in findings
            if home == place or (not place and finding.reaches("warning"))
        ]
        # An effect's shade over its cause's would only muddy it.
        causes = {(run, finding.rule) for run, finding in shown}
        shown = [(run, finding) for run, finding in shown if (run, finding.caused_by) not in causes]
        chart: Json = {"traces": [], "shapes": [], "annotations": [], "gaps": [], "limits": _limits(panel)}
        for line in panel.lines:
            onsets = [span[0] for run, finding in shown if run == line.run for span in finding.spans[:2]][:4]
            name = run_names[line.run] if run_names else line.name
            # Among several runs each has its own, so that hiding one frees the axis.
            limits = chart["limits"] and (
                list(curves.limits([line.series])) if run_names else chart["limits"]
            )
            traces = _traces(line, label(name), bins, onsets, limits, alone=not run_names)
            chart["traces"] += [trace | {"meta": trace["meta"] | {"limits": limits}} for trace in traces]
            _add_gaps(chart, line, label(name) if len(panel.lines) > 1 else None)
        for run, finding in shown:
            spans = finding.spans[:_MOST_SHADES]
            chart["shapes"] += [_band(*span, _SHADES[finding.severity], "finding", run) for span in spans]
        if not run_names:
            _add_marks(chart, marked, horizon(reports[0]), labelled=not place)
            if reports[0].forecast and reports[0].forecast.metric == panel.title:
                _add_forecast(chart, reports[0])
        ahead = [max(t["x"]) for t in chart["traces"] if t["meta"]["role"] in ("forecast", "planned")]
        found.append(chart | {"planned": max(ahead, default=0)})
    return found


def _limits(panel: Panel) -> list[float] | None:
    """None where nothing needs cutting off."""
    if any(line.style in ("stacked", "plain") for line in panel.lines):
        return None
    return list(curves.limits(line.series for line in panel.lines))


def _points(series: Series) -> Json:
    values = [float(f"{value:.5g}") if abs(value) < 1e300 else None for value in series.values.tolist()]
    return {"x": series.steps.tolist(), "y": values}


def _traces(
    line: Line, name: str, bins: int, onsets: list[int], limits: list[float] | None, alone: bool
) -> list[Json]:
    (colour, dash), series = colour_of(line.colour), line.series
    pen = {"color": colour, "dash": dash, "width": 2 if alone else 1.5}
    base = {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "line": pen,
        "meta": {"role": line.style, "run": line.run},
    }
    if line.style == "stacked":
        fill = {
            "stackgroup": "paid" if series.values.mean() >= 0 else "charged",
            "fillcolor": _translucent(colour),
        }
        return [base | fill | {"line": pen | {"width": 1}} | _points(curves.averaged(series, bins))]
    drawn = base | _points(curves.thinned(series, bins, onsets))
    if line.style == "planned":
        return [drawn | {"line": pen | {"dash": "dot", "width": 2}}]
    if line.style == "plain" and alone:
        # Wide, so that it shows on both sides of the schedule that lies over it.
        drawn |= {"line": pen | {"width": 5}, "opacity": 0.55}
    if len(series) <= (60 if line.style == "points" else 12):
        drawn |= {"mode": "lines+markers", "marker": {"color": colour, "size": 6 if alone else 4}}
    if line.style != "curve" or len(series.finite) < 30:
        return [drawn | {"meta": {"role": "plain", "run": line.run}}]
    # One outlier would lift the smoothed curve for as long as it is in the window.
    low, high = _loosened(limits)
    calm = series[(series.values >= low) & (series.values <= high) & np.isfinite(series.values)]
    smooth = {"role": "smooth", "run": line.run, "noisy": curves.is_noisy(series)}
    return [drawn, base | {"meta": smooth} | _points(curves.averaged(calm, bins))]


def _loosened(limits: list[float] | None) -> tuple[float, float]:
    low, high = limits or (-math.inf, math.inf)
    return low - (high - low), high + (high - low)


def _translucent(colour: str) -> str:
    return "rgba({},{},{},0.45)".format(*bytes.fromhex(colour[1:]))


def _band(first: float, last: float, fill: str, role: str, run: int) -> Json:
    # The outline keeps a span of one step visible.
    place = {"x0": first, "x1": last, "y0": 0, "y1": 1, "yref": "y domain"}
    return {
        "type": "rect",
        **place,
        "fillcolor": fill,
        "line": {"color": fill, "width": 3},
        "layer": "below",
        "name": f"{role} {run}",
    }


def _note(step: float, text: str, **changes: Any) -> Json:
    place = {"x": step, "y": 1, "yref": "y domain", "yanchor": "bottom"}
    return {"text": text, **place, "showarrow": False, "font": {"size": 11}, "name": "note 0"} | changes


def _add_gaps(chart: Json, line: Line, name: str | None) -> None:
    """Where values are not finite: as a band, or as a named strip where other lines go on."""
    series = line.series
    if len(series.finite) == len(series):
        return
    starts = bin_starts(len(series), 400)
    broken = ~np.isfinite(series.values)
    spans = true_spans(broken, bridge=len(series) // len(starts) - 1)
    for place, (first, last) in enumerate(spans[:_MOST_SHADES]):
        start, end = series.span(first, last)
        chart["shapes"].append(
            _band(start, end, "rgba(128,128,128,0.28)", "gap", line.run) | {"y0": 0.9 if name else 0}
        )
        if not place:
            word = "NaN" if np.isnan(series.values[first]) else "inf"
            chart["gaps"].append({"run": line.run, "name": name, "word": word, "step": (start + end) / 2})


def _gap_notes(gaps: list[Json]) -> list[Json]:
    """One for all, so that none is set over another. The page does the same for the runs that it shows."""
    if not gaps:
        return []
    names = [gap["name"] for gap in gaps if gap["name"]]
    text = f"{listing(names, 2)}: " * bool(names) + " or ".join(dict.fromkeys(gap["word"] for gap in gaps))
    return [_note(gaps[0]["step"], text, y=0.95 if names else 0.5, yanchor="middle")]


def _add_marks(chart: Json, marked: list[tuple[str, int]], end: int, labelled: bool) -> None:
    last_labelled: list[int] = []
    # What is rarest is labelled first, and no label is set over another.
    for word, step in sorted(marked, key=lambda mark: (mark[0] == "epoch", mark[0] == "skipped")):
        pen = {"color": _GREY, "width": 1, "dash": "dot" if word == "epoch" else "dash"}
        place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "y domain"}
        opacity = 0.5 if word == "epoch" else 0.9
        chart["shapes"].append(
            {"type": "line", **place, "line": pen, "opacity": opacity, "layer": "below", "name": "mark 0"}
        )
        is_clear = all(abs(step - other) > 0.14 * end for other in last_labelled)
        if labelled and is_clear and len(last_labelled) < _MOST_LABELS:
            last_labelled.append(step)
            side = "left" if step < 0.06 * end else "right" if step > 0.9 * end else "center"
            chart["annotations"].append(_note(step, "epoch end" if word == "epoch" else word, xanchor=side))


def _add_forecast(chart: Json, report: Report) -> None:
    forecast, planned = report.forecast, report.progress.planned_steps
    if not forecast or not planned or horizon(report) != planned:
        return
    loss, colour = report.run[forecast.metric].finite, colour_of(0)[0]
    now, level = int(loss.steps[-1]), float(loss.values[-max(1, len(loss) // 30) :].mean())
    # It is a forecast for the last tenth; the way there is only a guide for the eye.
    start = max(0.9 * planned, now)
    base = {"type": "scatter", "mode": "lines", "meta": {"role": "forecast", "run": 0}, "hoverinfo": "skip"}
    band = {
        "x": [now, start, planned, planned, start],
        "y": [level, forecast.high, forecast.high, forecast.low, forecast.low],
    }
    chart["traces"] += [
        base
        | band
        | {
            "name": "90% interval",
            "fill": "toself",
            "fillcolor": "rgba(70,150,210,0.17)",
            "line": {"width": 0},
        },
        base
        | {"name": "forecast", "x": [now, start, planned], "y": [level, forecast.value, forecast.value]}
        | {"line": {"color": colour, "width": 1.5, "dash": "dash"}},
    ]
    text = f"forecast {number(forecast.value)}"
    chart["annotations"].append(_note(planned, text, xanchor="right"))
    if chart["limits"]:
        chart["limits"] = [min(chart["limits"][0], forecast.low), max(chart["limits"][1], forecast.high)]


def figure(report: Report, metrics: Sequence[str] = ()) -> Any:
    """The charts of these metrics, or the first few, one above the other on one axis."""
    require("a figure", "report", "plotly")
    from plotly.subplots import make_subplots

    panels = panels_of(report, metrics)
    panels = panels if metrics else [panel for panel in panels if panel.group != OTHER][:_MOST_FIGURE_PANELS]
    titles = [label(panel.title) for panel in panels]
    whole = make_subplots(max(len(panels), 1), shared_xaxes=True, vertical_spacing=0.22 / max(len(panels), 2))
    shapes, annotations = [], []
    for row, chart in enumerate(charts(panels, [report]), 1):
        for trace in _smoothed(chart["traces"]):
            whole.add_trace(trace, row, 1)
        axes = {"xref": f"x{row if row > 1 else ''}", "yref": f"y{row if row > 1 else ''} domain"}
        shapes += [shape | axes for shape in chart["shapes"]]
        annotations += [note | axes for note in chart["annotations"] + _gap_notes(chart["gaps"])]
        low, high = chart["limits"] or (0, 0)
        span = [low - 0.06 * (high - low), high + 0.06 * (high - low)] if high > low else None
        whole.update_yaxes(title_text=titles[row - 1], range=span, exponentformat="e", row=row, col=1)
    whole.update_xaxes(title_text=report.run.unit, row=max(len(panels), 1), col=1)
    return whole.update_layout(
        title_text=label(report.verdict), template="plotly_white", height=140 + 190 * len(panels),
        hovermode="x unified", showlegend=False, shapes=shapes, annotations=annotations,
    )  # fmt: skip


def _smoothed(traces: list[Json]) -> list[Json]:
    """The page does this itself, by as much as its reader likes."""
    shown: list[Json] = []
    for trace in traces:
        if trace["meta"]["role"] != "smooth":
            shown.append(trace)
        elif trace["meta"]["noisy"]:
            shown[-1] |= {"opacity": 0.3, "line": shown[-1]["line"] | {"width": 1}}
            values, window = (
                np.array(trace["y"], float),
                np.ones(2 * (len(trace["y"]) // _SMOOTHING_ROWS) + 1),
            )
            means = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
            shown.append(trace | {"y": means.tolist(), "name": f"{trace['name']}, smoothed"})
    return shown
