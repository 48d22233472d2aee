"""`runlore scan`."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import click

from runlore.cli.shared import INTERRUPTED, configured, output_option, role_option, rule_options, screen, show
from runlore.errors import RunloreError
from runlore.extras import require


@click.command(short_help="Write a row for each run under a folder or URL.")
@click.argument("root", type=click.Path(readable=False))
@output_option("The Parquet table to write, or to bring up to date.")
@click.option(
    "--workers", type=click.IntRange(1, 1024), metavar="N", help="Local processes.  [default: one a core]"
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Use this Dask cluster, whose workers must see ROOT too."
)
@rule_options
@role_option
def scan(
    root: str,
    output: Path,
    workers: int | None,
    scheduler: str | None,
    **flags: Any,
) -> None:
    """Explain every run under ROOT, a folder or any fsspec URL, into one table.

    Run it again to go on after an interruption, or to read only what has changed.

    \b
    Examples:
      runlore scan /data/runs -o runs.parquet
      runlore scan s3://team/runs -o runs.parquet --scheduler tcp://10.0.0.5:8786
    """
    require("scanning", "scan", "pyarrow", *["fsspec"] * ("://" in root), *["distributed"] * bool(scheduler))
    if workers and scheduler:
        raise RunloreError("--workers is for local processes; a cluster has its own")
    if output.suffix != ".parquet":
        raise RunloreError(f"{output}: the table's name must end in .parquet")
    from runlore import scan as fleet
    from runlore.render.fleet import summary_text
    from runlore.scan.pools import dask_pool, local_pool

    config, progress = configured(**flags), _Progress()
    try:
        with dask_pool(scheduler) if scheduler else local_pool(workers or _cores()) as pool:
            summary = fleet.scan(root, output, config, pool, progress.advance)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. The same command goes on from here.", err=True)
        sys.exit(INTERRUPTED)
    finally:
        progress.close()
    show(summary_text(summary, str(output), screen()))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Progress:
    """A count and a pace. There is no total, since folders are read while the tree is still being walked."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._done, self._redraws = 0, sys.stderr.isatty()

    def advance(self, folders: int) -> None:
        self._done, now = self._done + folders, time.monotonic()
        if now - self._shown > (0.1 if self._redraws else 5):
            self._shown = now
            text = f"{self._done:,} runs, {self._done / (now - self._started):,.0f} a second"
            click.echo(f"\r{text}\x1b[K" if self._redraws else text, nl=not self._redraws, err=True)

    def close(self) -> None:
        if self._redraws:
            click.echo("\r\x1b[K", nl=False, err=True)
