"""`runlore watch`."""

import json
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runlore.cli.shared import (
    configured,
    exit_if_reached,
    fail_on_option,
    role_option,
    rule_options,
    screen,
    show,
)
from runlore.errors import RunloreError
from runlore.words import printable

if TYPE_CHECKING:
    from runlore.report import Finding, Severity
    from runlore.watch import Update, Watcher

_COMMAND_SECONDS = 60
_SECONDS = click.FloatRange(min=0.01, max=1e9)


@click.command(short_help="Follow a running job.")
@click.argument("path", type=click.Path(readable=False))
@fail_on_option
@click.option(
    "--on-finding",
    "command",
    metavar="COMMAND",
    help="Run this shell command for each finding, with the finding as JSON on its standard input.",
)
@click.option(
    "--stall-after",
    type=_SECONDS,
    metavar="SECONDS",
    help="How long without a new step is a stall.  [default: from the job's pace]",
)
@click.option(
    "--interval", type=_SECONDS, default=1, show_default=True, metavar="SECONDS", help="Time between looks."
)
@rule_options
@role_option
def watch(
    path: str,
    fail_on: "Severity | None",
    command: str | None,
    stall_after: float | None,
    interval: float,
    **flags: Any,
) -> None:
    """Follow a job's output folder or growing log until the run ends.

    On a terminal it shows the progress, the curve and the findings. Piped, it prints a line for each event.

    \b
    Examples:
      runlore watch outputs/my-run
      runlore watch slurm-42.out --fail-on error || scancel 42
      runlore watch outputs/my-run --on-finding 'mail -s runlore "$USER"'
    """
    from runlore.render.terminal import report_text
    from runlore.watch import Watcher

    if path in ("-", "") or "://" in path:
        raise RunloreError("watch follows a local file or folder; send a pipe through `tee FILE`")
    watcher, redraws = Watcher(str(Path(path)), configured(**flags), stall_after), screen().colour
    while not watcher.is_over:
        updates = watcher.poll()
        if redraws and updates:
            _redraw(path, watcher, updates[-1])
        for update in () if redraws else updates:
            show(f"{time.strftime('%H:%M:%S')} {_line(watcher, update)}")
        findings = [update.finding for update in updates if update.finding]
        for finding in findings if command else ():
            _run(str(command), path, finding)
        exit_if_reached(findings, fail_on)
        time.sleep(0 if watcher.is_over else interval)
    if redraws and watcher.report:
        click.clear()
        show(report_text(watcher.report, screen()))


def _line(watcher: "Watcher", update: "Update") -> str:
    from runlore.render.watching import finding_line, progress_line

    if update.finding:
        return f"finding {finding_line(update.finding)}"
    if update.kind == "progress" and watcher.report:
        return f"progress {progress_line(watcher.report, watcher.seconds_left)}"
    return f"{update.kind} {printable(update.text)}"


def _redraw(path: str, watcher: "Watcher", last: "Update") -> None:
    from runlore.render.watching import dashboard, progress_line

    report, height = watcher.report, shutil.get_terminal_size().lines
    is_waiting = last.kind == "waiting"
    status = (
        f"Waiting. {last.text}" if is_waiting or not report else progress_line(report, watcher.seconds_left)
    )
    title = f"{path}  (as of {time.strftime('%H:%M:%S')}; Ctrl-C to leave)"
    text = dashboard(title, report, status, watcher.findings.values(), screen(), height)
    click.clear()
    show(text)


def _run(command: str, path: str, finding: "Finding") -> None:
    """The command is the user's own. Nothing from the log reaches it but on standard input."""
    import subprocess

    from runlore.report import strict_json

    given = json.dumps(strict_json({**finding.to_dict(), "path": path})) + "\n"
    try:
        done = subprocess.run(command, shell=True, input=given.encode(), stdout=2, timeout=_COMMAND_SECONDS)
        problem = done.returncode and f"ended with status {done.returncode}"
    except subprocess.TimeoutExpired:
        problem = f"was ended after {_COMMAND_SECONDS} seconds"
    if problem:
        click.echo(f"The --on-finding command {problem}.", err=True)
