"""Options and output that the commands have in common."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from runlore.errors import RunloreError

if TYPE_CHECKING:
    from runlore.config import Config
    from runlore.render.terminal import Screen
    from runlore.report import Finding, Severity
    from runlore.run import Run

Command = TypeVar("Command", bound=Callable[..., Any])

INTERRUPTED = 130
_NARROWEST, _WIDEST = 50, 110

run_option = click.option(
    "--run",
    "position",
    type=int,
    metavar="N",
    help="Which run of a file that holds several.  [default: the last]",
)
format_option = click.option(
    "--format", "form", type=click.Choice(["text", "json", "markdown"]), default="text", show_default=True
)
fail_on_option = click.option(
    "--fail-on",
    type=click.Choice(["note", "warning", "error"]),
    help="Exit with status 1 if a finding is this grave or worse.",
)


def output_option(what: str) -> Callable[[Command], Command]:
    kind = click.Path(dir_okay=False, readable=False, path_type=Path)
    return click.option("-o", "--output", required=True, type=kind, help=what)


@contextmanager
def writing(output: Path, inputs: "Iterable[Run]") -> Iterator[Path]:
    """A draft that replaces `output` once it is whole, unless that is a log."""
    from runlore.files import replacing
    from runlore.readers.folders import OWN_LOGS, STATE_NAMES
    from runlore.readers.trees import cause_of

    logs = [Path(path) for run in inputs for path in (run.source.path, *run.source.merged)]
    try:
        if output.exists() and any(log.exists() and log.samefile(output) for log in logs):
            raise RunloreError(f"{output} is the log itself; name another file")
        if output.exists() and output.name in (*STATE_NAMES, *OWN_LOGS):
            raise RunloreError(
                f"{output} is a run's own log, which runlore never replaces; name another file"
            )
        with replacing(output) as draft:
            yield draft
    except OSError as error:
        raise RunloreError(f"{output} cannot be written: {cause_of(error)}") from None


def rule_options(command: Command) -> Command:
    """`--ignore` and `--set`, which `rule_config` reads."""
    command = click.option(
        "--set", "settings", multiple=True, metavar="RULE.OPTION=N", help="Change a rule's threshold."
    )(command)
    return click.option(
        "--ignore",
        multiple=True,
        metavar="RULE",
        shell_complete=complete_rule,
        help="Leave a rule out. Repeat it, or join names with commas.",
    )(command)


def rule_config(ignore: tuple[str, ...], settings: tuple[str, ...]) -> "Config":
    from runlore.config import find_config, with_flags

    return with_flags(find_config(Path.cwd()), ignore, settings)


def complete_rule(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    from runlore.rules import RULES

    return [name for name in RULES if name.startswith(typed)]


def exit_if_reached(findings: "Iterable[Finding]", fail_on: "Severity | None") -> None:
    if fail_on and any(finding.reaches(fail_on) for finding in findings):
        sys.exit(1)


def screen() -> "Screen":
    from runlore.render.terminal import Screen

    interactive = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if interactive or "COLUMNS" in os.environ else 80
    colour = interactive and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Screen(max(_NARROWEST, min(width, _WIDEST)), colour, _encoding().lower().startswith("utf"))


def show(text: str) -> None:
    """Print, spelling out whatever the terminal's encoding lacks."""
    click.echo(text.encode(_encoding(), "backslashreplace").decode(_encoding()))


def _encoding() -> str:
    return sys.stdout.encoding or "ascii"
