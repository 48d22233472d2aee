"""`runlore compare` and `runlore report`."""

import json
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
    from runlore.compare import Comparison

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


def _compared(
    paths: tuple[str, ...], metrics: tuple[str, ...], best: str | None, at_step: int | None, **rules: Any
) -> "Comparison":
    from runlore import compare as ranking
    from runlore.readers.many import load_many
    from runlore.readers.names import ROLES

    roles = tuple(
        text for text in metrics if "=" in text and text.rpartition("=")[2].strip().lower() in ROLES
    )
    config = configured(metrics=roles, **rules)
    metric = next((text for text in reversed(metrics) if text not in roles), None)
    return ranking.compare(load_many(paths), config, metric, best == "max" if best else None, at_step)


@click.command(short_help="Rank runs, and say how they differ.")
@format_option
@_ranking_options
def compare(form: str, **asked: Any) -> None:
    """Rank runs at a step that all have reached, and say how they differ.

    Each PATH is a run, or a folder that holds a sweep.

    \b
    Examples:
      runlore compare outputs/sweep
      runlore compare old-run new-run --metric eval_accuracy --format markdown
    """
    from runlore.render.ranking import comparison_markdown, comparison_text

    comparison = _compared(**asked)
    if form == "json":
        show(json.dumps(comparison.to_dict(), indent=2, allow_nan=False))
    else:
        show(comparison_markdown(comparison) if form == "markdown" else comparison_text(comparison, screen()))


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
