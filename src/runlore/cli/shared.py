"""Options and output that the commands have in common."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click

from runlore.errors import RunloreError

if TYPE_CHECKING:
    from runlore.config import Config
    from runlore.render.terminal import Screen
    from runlore.report import Finding, Severity

Command = TypeVar("Command", bound=Callable[..., Any])

# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED, CLOSED_PIPE = 130, 141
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
def writing(output: Path) -> Iterator[Path]:
    """A draft that replaces `output` once it is whole, unless that is a log."""
    from runlore.files import replacing
    from runlore.readers.folders import OWN_LOGS, STATE_NAMES
    from runlore.readers.trees import cause_of, was_read

    try:
        if was_read(output):
            raise RunloreError(
                f"{output} is the log itself, or a file that was read with it; name another file"
            )
        if output.exists() and output.resolve().name in (*STATE_NAMES, *OWN_LOGS):
            raise RunloreError(
                f"{output} is a run's own log, which runlore never replaces; name another file"
            )
        with replacing(output) as draft:
            yield draft
    except OSError as error:
        raise RunloreError(f"{output} cannot be written: {cause_of(error)}") from None


def plugin_option(command: Command) -> Command:
    return click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="MODULE",
        help="Load your own rules and engines from this module or .py file.",
    )(command)


def role_option(command: Command) -> Command:
    """`--metric` and `--plugin`, which `reading` takes."""
    return click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME=ROLE",
        help=(
            "Take this key for loss, eval_loss, score, reward, learning_rate, grad_norm, step, epoch or none."
        ),
    )(plugin_option(command))


def rule_options(command: Command) -> Command:
    """`--ignore` and `--set`, which `configured` takes."""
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


def reading(metrics: Iterable[str], plugins: Iterable[str]) -> dict[str, str]:
    """Loads the plugins, and reads keys with the roles that were asked for until the command ends."""
    from runlore.readers.names import taking
    from runlore.readers.trees import noting_reads

    click.get_current_context().with_resource(noting_reads())
    for name in plugins:
        from runlore.plugins import load

        load(name)
    if bare := next((text for text in metrics if "=" not in text), None):
        raise RunloreError(f"--metric takes NAME=ROLE, as in '{bare}=loss'")
    roles = {
        name.strip(): role.strip().lower() for name, _, role in (text.rpartition("=") for text in metrics)
    }
    click.get_current_context().with_resource(taking(roles))
    return roles


def configured(
    ignore: tuple[str, ...], settings: tuple[str, ...], metrics: tuple[str, ...], plugins: tuple[str, ...]
) -> "Config":
    from dataclasses import replace

    from runlore.config import find_config, with_flags

    roles = reading(metrics, plugins)
    return replace(with_flags(find_config(Path.cwd()), ignore, settings), roles=roles, plugins=plugins)


def complete_rule(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    from runlore.rules import RULES

    return [name for name in RULES if name.startswith(typed)]


def exit_if_reached(findings: "Iterable[Finding]", fail_on: "Severity | None") -> None:
    if fail_on and any(finding.reaches(fail_on) for finding in findings):
        sys.exit(1)


def screen() -> "Screen":
    from runlore.render.terminal import Screen

    interactive = _output().isatty()
    width = shutil.get_terminal_size().columns if interactive or "COLUMNS" in os.environ else 80
    colour = interactive and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Screen(max(_NARROWEST, min(width, _WIDEST)), colour, _encoding().lower().startswith("utf"))


def show(text: str) -> None:
    """Print, spelling out whatever the terminal's encoding lacks."""
    with printing():
        click.echo(text.encode(_encoding(), "backslashreplace").decode(_encoding()))


@contextmanager
def printing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python would try to write the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(CLOSED_PIPE)
        raise RunloreError(
            f"standard output cannot be written: {(error.strerror or str(error)).lower()}"
        ) from None


def _output() -> TextIO:
    if sys.stdout is None:
        raise RunloreError("standard output is closed")
    return sys.stdout


def _encoding() -> str:
    return _output().encoding or "ascii"
