"""`runlore compare`, `runlore report` and `runlore serve`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runlore.cli.shared import (
    Command,
    configured,
    format_option,
    output_option,
    plugin_option,
    rule_options,
    screen,
    show,
    writing,
)
from runlore.errors import RunloreError
from runlore.extras import require
from runlore.words import printable

if TYPE_CHECKING:
    from runlore.compare import Comparison, Terms

_OPTIONS: tuple[Callable[[Any], Any], ...] = (
    click.argument(
        "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(allow_dash=True, readable=False)
    ),
    click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME[=ROLE]",
        help="Rank on this metric, or take it for that role.  [default: the one that fits the objective]",
    ),
    click.option(
        "--best", type=click.Choice(["min", "max"]), help="Which way is better, if its name does not say."
    ),
    click.option(
        "--at-step",
        type=click.IntRange(min=1),
        metavar="N",
        help="Rank at this step.  [default: the last that all reached]",
    ),
    rule_options,
    plugin_option,
)


def _ranking_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _terms(metrics: tuple[str, ...], best: str | None, at_step: int | None, **rules: Any) -> "Terms":
    from runlore.readers.names import ROLES

    roles = tuple(
        text for text in metrics if "=" in text and text.rpartition("=")[2].strip().lower() in ROLES
    )
    metric = next((text for text in reversed(metrics) if text not in roles), None)
    return configured(metrics=roles, **rules), metric, best == "max" if best else None, at_step


def _compared(
    paths: tuple[str, ...], baseline: tuple[str, ...] = (), tolerance: float | None = None, **asked: Any
) -> "Comparison":
    from runlore import compare as ranking
    from runlore.readers.many import load_many

    terms = _terms(**asked)
    if baseline:
        return ranking.against(load_many(baseline), load_many(paths), tolerance, *terms)
    return ranking.compare(load_many(paths), *terms)


@click.command(short_help="Rank runs, say how they differ, and what to run next.")
@format_option
@click.option(
    "--baseline",
    multiple=True,
    metavar="PATH",
    help="Say whether PATH... is a regression from this run, or from these repeats of it.",
)
@click.option("--fail-on", type=click.Choice(["regression"]), help="Exit with status 1 if it is one.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="SHARE",
    help="How much worse may pass.  [default: the spread of repeats, else 0.05 of a loss or 0.02 of a score]",
)
@_ranking_options
def compare(form: str, fail_on: str | None, **asked: Any) -> None:
    """Rank runs at a step that all have reached, say how they differ, and what to run next.

    Each PATH is a run, or a folder that holds a sweep.

    \b
    Examples:
      runlore compare outputs/sweep
      runlore compare old-run new-run --metric eval_accuracy
      runlore compare new-run --baseline old-run --fail-on regression --format markdown
    """
    from runlore.render.ranking import comparison_markdown, comparison_text

    if (fail_on or asked["tolerance"] is not None) and not asked["baseline"]:
        raise click.UsageError(f"{'--fail-on regression' if fail_on else '--tolerance'} needs --baseline.")
    comparison = _compared(**asked)
    if form == "json":
        show(json.dumps(comparison.to_dict(), indent=2, allow_nan=False))
    else:
        show(comparison_markdown(comparison) if form == "markdown" else comparison_text(comparison, screen()))
    if fail_on and comparison.regression and comparison.regression.reasons:
        sys.exit(1)


@click.command(short_help="Write a page of charts that works offline.")
@output_option("The page to write, FILE.html.")
@_ranking_options
def report(output: Path, **asked: Any) -> None:
    """Write one self-contained page: a run's story and charts, or several runs overlaid under their ranking.

    \b
    Examples:
      runlore report outputs/my-run -o run.html
      runlore report outputs/sweep -o sweep.html
    """
    require("a page", "report", "jinja2", "plotly")
    if output.suffix.lower() not in (".html", ".htm"):
        raise RunloreError(f"{output}: the page's name must end in .html")
    from runlore.render.page import page

    comparison = _compared(**asked)
    with writing(output) as draft:
        draft.write_text(page(comparison), encoding="utf-8")
    for entry in (entry for entry in comparison.unranked if not entry.report):
        click.echo(printable(f"Could not read {entry.path}: {entry.why}"), err=True)
    click.echo(printable(f"Wrote {output}."), err=True)


@click.command(short_help="Serve the page live, while runs go on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks a free one."
)
@_ranking_options
def serve(paths: tuple[str, ...], port: int, **asked: Any) -> None:
    """Serve the page of `report` on loopback, and print its address. New rows, runs and findings appear by
    themselves.

    \b
    Examples:
      runlore serve outputs/sweep
      runlore serve outputs/my-run --port 0
    """
    require("the live page", "serve", "jinja2", "plotly", "starlette", "uvicorn")
    from runlore.serve import serve_page

    serve_page(paths, _terms(**asked), port, show)
