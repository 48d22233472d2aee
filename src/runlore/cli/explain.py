"""`runlore explain` and `runlore demo`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runlore.cli.shared import (
    configured,
    exit_if_reached,
    fail_on_option,
    format_option,
    role_option,
    rule_options,
    run_option,
    screen,
    show,
)

if TYPE_CHECKING:
    from runlore.report import Severity

_EXAMPLES = Path(__file__).parents[1] / "examples"


@click.command(short_help="Tell a run's story, recipe and findings.")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@format_option
@fail_on_option
@rule_options
@role_option
@run_option
@click.option(
    "-v", "--verbose", is_flag=True, help="Show the whole recipe, and each rule that was not checked."
)
def explain(
    path: str,
    form: str,
    fail_on: "Severity | None",
    position: int | None,
    verbose: bool,
    **flags: Any,
) -> None:
    """Tell a run's story, its recipe, and what is wrong with it.

    PATH is any log, paste or crash, a checkpoint folder, an output folder, hf://owner/model, or - for
    standard input. Rules are also configured by [tool.runlore] in the nearest pyproject.toml.

    \b
    Examples:
      runlore outputs/my-run
      pbpaste | runlore - --format markdown
      runlore outputs/my-run --fail-on warning --ignore warmup-too-long
    """
    from runlore import diagnose
    from runlore.readers import load
    from runlore.render.terminal import report_text

    config = configured(**flags)
    report = diagnose.explain(load(path, run=position), ignore=config.ignore, options=config.options)
    if form == "json":
        show(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    elif form == "markdown":
        from runlore.render.markdown import report_markdown

        show(report_markdown(report, verbose=verbose, unicode=screen().unicode))
    else:
        show(report_text(report, screen(), verbose=verbose))
    exit_if_reached(report.findings, fail_on)


@click.command(short_help="Explain a log that comes with runlore.")
@click.argument("name", type=click.Choice(["overfit", "healthy"]), default="overfit")
def demo(name: str) -> None:
    """Explain one of two real Trainer logs that come with runlore.

    \b
    Example:
      runlore demo healthy
    """
    from dataclasses import replace

    from runlore import diagnose
    from runlore.readers import load
    from runlore.render.terminal import report_text

    run = load(_EXAMPLES / name / "trainer_state.json")
    run = replace(run, source=replace(run.source, path=f"examples/{name}/trainer_state.json"))
    show(report_text(diagnose.explain(run), screen()))
