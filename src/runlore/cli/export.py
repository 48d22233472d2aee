"""`runlore export`."""

from pathlib import Path
from typing import Any

import click

from runlore.cli.shared import output_option, reading, role_option, run_option, writing
from runlore.errors import RunloreError
from runlore.words import printable


@click.command(short_help="Write a run's metrics as CSV, Parquet or a clean state.")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@output_option("The file to write. Its name ends in .csv, .parquet or .json.")
@role_option
@run_option
def export(path: str, output: Path, position: int | None, **flags: Any) -> None:
    """Write the metrics of any log as a table with a row for each step, or as a clean trainer state.

    \b
    Examples:
      runlore export outputs/my-run -o metrics.csv
      runlore export slurm-42.out -o state.json
    """
    from runlore.readers import load
    from runlore.render.exports import WRITERS

    if not (write := WRITERS.get(output.suffix.lower())):
        raise RunloreError(f"{output}: the name must end in .csv, .parquet or .json")
    reading(**flags)
    run = load(path, run=position)
    with writing(output) as draft:
        write(run, draft)
    click.echo(printable(f"Wrote {output}."), err=True)
