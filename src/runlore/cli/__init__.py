"""The `runlore` command: each subcommand parses, imports what it needs, calls it and prints."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from runlore.cli.compare import compare, report, serve
from runlore.cli.completion import completion
from runlore.cli.explain import demo, explain
from runlore.cli.export import export
from runlore.cli.mcp import mcp
from runlore.cli.models import act, evaluate
from runlore.cli.next import next_step
from runlore.cli.recipe import recipe
from runlore.cli.rules import rules
from runlore.cli.scan import scan
from runlore.cli.shared import INTERRUPTED, printing
from runlore.cli.train import train
from runlore.cli.watch import watch
from runlore.errors import RunloreError
from runlore.words import printable, suggestion

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_WANTS_JSON = "runlore.json"


class _BadInput(click.ClickException):
    exit_code = 2


class _InJson(click.ClickException):
    """The same error, for a program that asked for JSON."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(json.dumps({"schema_version": 1, "error": self.message}), file, err=True)


class _Commands(click.Group):
    """Makes `explain` the default command, and turns bad input into one line and exit status 2."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_WANTS_JSON] = "--format=json" in args or ("--format", "json") in pairwise(args)
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            is_word = args[0].isalpha() and not ctx.resilient_parsing and not Path(args[0][:200]).exists()
            if misspelt := is_word and suggestion(args[0], self.commands):
                kind = _InJson if ctx.meta[_WANTS_JSON] else _BadInput
                raise kind(f"{args[0]}: no such file or command.{misspelt}")
            args = ["explain", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        # What no command begins with is the start of a path.
        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def make_context(self, *arguments: Any, **named: Any) -> click.Context:
        with _exit_statuses(), printing():
            return super().make_context(*arguments, **named)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _exit_statuses():
                return super().invoke(ctx)
        except click.ClickException as error:
            raise (_InJson(error.format_message()) if ctx.meta.get(_WANTS_JSON) else error) from None


@contextmanager
def _exit_statuses() -> Iterator[None]:
    """click would exit with 1 after Ctrl-C or a failed write, and that belongs to `--fail-on`."""
    try:
        try:
            yield
        except BrokenPipeError:
            with printing():
                raise
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (RunloreError, OSError) as error:
        raise _BadInput(printable(str(error))) from None
    except MemoryError:
        raise _BadInput("there is not enough memory for this input") from None


@click.group(
    cls=_Commands,
    commands=[
        explain,
        next_step,
        recipe,
        report,
        serve,
        compare,
        watch,
        scan,
        export,
        train,
        evaluate,
        act,
        mcp,
        rules,
        demo,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="runlore")
def main() -> None:
    """Say what a training run was, what went wrong, and what to do.

    `runlore PATH` is short for `runlore explain PATH`.

    \b
    Examples:
      runlore outputs/my-run
      runlore recipe outputs/my-run --format python
    """
    # The matrices here are tiny, and OpenBLAS's idle threads would burn more CPU than the analysis.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and parsed rows make few cycles, and looking for them takes a tenth of the time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
