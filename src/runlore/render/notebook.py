"""A report as static HTML for a notebook's cell. It needs no extra, and takes the notebook's own colours."""

import html
import re

import numpy as np

from runlore.render import parts
from runlore.render.curves import limits, thinned
from runlore.report import Finding, Report
from runlore.series import NO_SERIES
from runlore.words import number, printable

_COLOURS = {"error": "#d1441e", "warning": "#b87700", "note": "#3283c0", "good": "#12896a"}
_WIDTH, _HEIGHT, _LEFT = 640, 130, 52
_CELL = 'style="text-align:left;padding:1px 14px 1px 0"'


def as_html(text: str) -> str:
    """Text that renders as it reads, with what is between backticks as code."""
    coded = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(printable(text)))
    # A browser would break a line inside "1e-5".
    return re.sub(r"\b\d[\d.]{0,20}e-\d+", r'<span style="white-space:nowrap">\g<0></span>', coded)


def report_html(report: Report) -> str:
    rows = [
        "".join(f"<td {_CELL}>{as_html(text)}</td>" for text in row)
        for row in parts.recipe_rows(report, False)
    ]
    headline = f"font-size:1.25em;font-weight:600;color:{_COLOURS[report.tone]}"
    blocks = [
        f'<p style="{headline}">{as_html(report.verdict)}</p>',
        f"<p>{as_html(' '.join(report.story))}</p>",
        _chart(report),
        *(_finding(report, finding) for finding in report.findings),
        f"<p><b>{as_html(report.salvage.advice)}</b></p>" if report.salvage else "",
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>",
        f'<p style="opacity:.7">{as_html(" ".join(parts.provenance(report)))}</p>',
    ]
    # The classes keep MathJax off a "$" in a log's text.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:48em">{"".join(blocks)}</div>'


def _finding(report: Report, finding: Finding) -> str:
    colour = _COLOURS[finding.severity]
    return (
        f'<p style="border-left:3px solid {colour};padding-left:10px">'
        f'<b style="color:{colour}">{finding.severity}</b> <b>{finding.rule}</b> '
        f"{parts.place(report, finding)}<br>{as_html(finding.message)}<br>{as_html(finding.sequel)}</p>"
    )


def _chart(report: Report) -> str:
    name = report.main_metric or "loss"
    held_out = report.run.signal("eval_loss")
    main, marks = (
        report.run[name].finite,
        held_out.finite if name == report.run.signal("loss").name else NO_SERIES,
    )
    if len(main) < 3:
        return ""
    (first, last), (low, high) = main.span(), limits([main, marks])

    def places(steps: np.ndarray, values: np.ndarray) -> list[tuple[float, float]]:
        across = np.interp(steps, (first, last), (_LEFT, _WIDTH - 4)).round(1)
        down = np.interp(values, (low, high), (_HEIGHT - 22, 6)).round(1)
        return list(zip(across.tolist(), down.tolist(), strict=True))

    line, dots = thinned(main, 300), thinned(marks, 40)
    labels = (
        (_LEFT - 6, 12, "end", number(high)),
        (_LEFT - 6, _HEIGHT - 20, "end", number(low)),
        (_LEFT, _HEIGHT - 4, "start", f"{name}{f', with {held_out.name} as dots' * bool(len(marks))}"),
        (_WIDTH - 4, _HEIGHT - 4, "end", f"{report.run.unit}s {first:,} to {last:,}"),
    )
    points = " ".join(f"{x},{y}" for x, y in places(line.steps, line.values))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" style="max-width:{_WIDTH}px;font-size:11px" '
        'fill="currentColor">'
        f'<polyline points="{points}" fill="none" stroke="{_COLOURS["note"]}" stroke-width="1.3"/>'
        + "".join(
            f'<circle cx="{x}" cy="{y}" r="3" fill="#e69f00"/>' for x, y in places(dots.steps, dots.values)
        )
        + "".join(
            f'<text x="{x}" y="{y}" text-anchor="{side}">{as_html(text)}</text>'
            for x, y, side, text in labels
        )
        + "</svg>"
    )
