"""`runlore next`."""

from typing import Any

import click

from runlore.cli.shared import configured, role_option, rule_options, run_option, show
from runlore.words import printable


@click.command("next", short_help="Tell a job script whether to resume, fix or call it done.")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@rule_options
@role_option
@run_option
def next_step(path: str, position: int | None, **flags: Any) -> None:
    """Print one word, and the reason on standard error.

    `resume`: it is incomplete, and going on can work. `fix`: running it again as it is would fail or waste
    compute. `done`: it ran to its end, and nothing is wrong.

    \b
    Example:
      [ "$(runlore next slurm-42.out)" = resume ] && scontrol requeue 42
    """
    from runlore.diagnose import explain
    from runlore.readers import load
    from runlore.verdict import reason_for_next

    config = configured(**flags)
    report = explain(load(path, run=position), ignore=config.ignore, options=config.options)
    show(report.next)
    click.echo(printable(reason_for_next(report)), err=True)
