"""The sizes past which input is refused. Each is far above any real log."""

from runlore.errors import RunloreError

MAX_BYTES = 1 << 30
MAX_DECOMPRESSED_BYTES = 1 << 29
# Of JSON that has to be parsed whole, which takes ten times its size.
MAX_DOCUMENT_BYTES = 1 << 28
MAX_NESTING = 100
MAX_METRICS = 20_000
MAX_RUNS = 2000
# What is kept of a log takes 16 bytes a value, and a few times that while it is judged.
MAX_ROWS, MAX_VALUES = 20_000_000, 60_000_000
MAX_SIDE_FILE_BYTES = 1 << 22
MAX_FOLDERS = 20_000
MAX_FOLDER_DEPTH = 4
# Beyond this a float no longer holds every whole number.
MAX_STEP = 1 << 53


def mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"


def check_metric_count(names: int) -> None:
    if names > MAX_METRICS:
        raise RunloreError(f"it has more than the limit of {MAX_METRICS:,} metric names")


def check_size(rows: int, values: int) -> None:
    if rows > MAX_ROWS or values > MAX_VALUES:
        raise RunloreError(f"it has more than the limit of {MAX_ROWS:,} rows or {MAX_VALUES:,} values")


def check_run_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise RunloreError(f"it holds more than the limit of {MAX_RUNS:,} runs")
