"""`runlore explain` and `runlore demo`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runlore.cli.shared import run_option, screen, show

if TYPE_CHECKING:
    from runlore.report import Severity

_EXAMPLES = Path(__file__).parents[1] / "examples"


@click.command(short_help="Tell a run's story, recipe and findings.")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "markdown"]), default="text", show_default=True
)
@click.option(
    "--fail-on",
    type=click.Choice(["note", "warning", "error"]),
    help="Exit with status 1 if a finding is this grave or worse.",
)
@click.option(
    "--ignore", multiple=True, metavar="RULE", help="Leave a rule out. Repeat it, or join names with commas."
)
@click.option("--set", "settings", multiple=True, metavar="RULE.OPTION=N", help="Change a rule's threshold.")
@run_option
@click.option(
    "-v", "--verbose", is_flag=True, help="Show the whole recipe, and each rule that was not checked."
)
def explain(
    path: str,
    form: str,
    fail_on: "Severity | None",
    ignore: tuple[str, ...],
    settings: tuple[str, ...],
    position: int | None,
    verbose: bool,
) -> None:
    """Tell a run's story, its recipe, and what is wrong with it.

    PATH is a trainer_state.json or saved console output, a checkpoint folder, an output folder, or - for
    standard input. Rules are also configured by [tool.runlore] in the nearest pyproject.toml.

    \b
    Examples:
      runlore outputs/my-run
      pbpaste | runlore - --format markdown
      runlore outputs/my-run --fail-on warning --ignore warmup-too-long
    """
    from runlore import diagnose
    from runlore.config import find_config, with_flags
    from runlore.readers import load
    from runlore.render.terminal import report_text

    config = with_flags(find_config(Path.cwd()), ignore, settings)
    report = diagnose.explain(load(path, run=position), ignore=config.ignore, options=config.options)
    if form == "json":
        show(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    elif form == "markdown":
        from runlore.render.markdown import report_markdown

        show(report_markdown(report, verbose=verbose, unicode=screen().unicode))
    else:
        show(report_text(report, screen(), verbose=verbose))
    if fail_on and any(finding.reaches(fail_on) for finding in report.findings):
        sys.exit(1)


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
