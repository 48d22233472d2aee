"""Options and output that the commands have in common."""

import os
import shutil
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from runlore.render.terminal import Screen

_NARROWEST, _WIDEST = 50, 110

run_option = click.option(
    "--run",
    "position",
    type=int,
    metavar="N",
    help="Which run of a console log that holds several.  [default: the last]",
)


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
